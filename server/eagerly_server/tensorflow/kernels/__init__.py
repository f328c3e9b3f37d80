"""The kernels of TensorFlow's ops. Importing this package fills the table in `table.py`."""

from eagerly_server.tensorflow.kernels import basics, elementwise, fused, matrices, neural, reductions

__all__ = ["basics", "elementwise", "fused", "matrices", "neural", "reductions"]
