"""The kernels of TensorFlow's ops. Importing this package fills the table in `table.py`."""

from eagerly_server.tensorflow.kernels import (
    basics,
    checkpoints,
    elementwise,
    fused,
    matrices,
    neural,
    optimisers,
    random_numbers,
    reductions,
    strings,
    variable_updates,
)

__all__ = [
    "basics",
    "checkpoints",
    "elementwise",
    "fused",
    "matrices",
    "neural",
    "optimisers",
    "random_numbers",
    "reductions",
    "strings",
    "variable_updates",
]
