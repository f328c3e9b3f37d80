"""The kernels of TensorFlow's ops. Importing this package fills the table in `table.py`."""

from eagerly_server.tensorflow.kernels import (
    basics,
    checkpoints,
    creation,
    elementwise,
    fused,
    indexing,
    joining,
    matrices,
    neural,
    optimisers,
    random_numbers,
    reductions,
    segments,
    shapes,
    strings,
    variable_updates,
)

__all__ = [
    "basics",
    "checkpoints",
    "creation",
    "elementwise",
    "fused",
    "indexing",
    "joining",
    "matrices",
    "neural",
    "optimisers",
    "random_numbers",
    "reductions",
    "segments",
    "shapes",
    "strings",
    "variable_updates",
]
