"""The coordination services that stock JAX and TensorFlow call, as translations onto our one state machine."""
