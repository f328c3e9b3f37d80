"""Each op gives the same outcome on our task as in TensorFlow itself.

A process can connect TensorFlow to a cluster, but cannot disconnect it. So these tests need a pytest run of their own.
"""

import os

# On some processors, importing TensorFlow replaces its kernels with oneDNN's, which give wrong shapes for empty inputs.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
