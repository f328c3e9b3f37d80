"""Each op gives the same outcome on our task as in TensorFlow itself.

A process can connect TensorFlow to a cluster, but cannot disconnect it. So these tests need a pytest run of their own.
"""
