"""The coordination services that unmodified JAX and TensorFlow call, translated into requests to the state machine.

The coordinator's `stock_*` options configure these services. All code here runs on the coordinator's event loop.
"""
