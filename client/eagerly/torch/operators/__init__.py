"""The lowerings of ATen operators to eagerly's ops. Importing this package fills the table in `table.py`."""

from eagerly.torch.operators import (
    convolution,
    creation,
    dropout,
    fused,
    indexing,
    normalisation,
    pooling,
    runtime,
    views,
)

__all__ = ["convolution", "creation", "dropout", "fused", "indexing", "normalisation", "pooling", "runtime", "views"]
