"""The lowerings of ATen operators to eagerly's ops. Importing this package fills the table in `table.py`."""

from eagerly.torch.operators import (
    activations,
    convolution,
    creation,
    dropout,
    elementwise,
    fourier,
    fused,
    indexing,
    linear_algebra,
    normalisation,
    pooling,
    reductions,
    runtime,
    sorting,
    views,
)

__all__ = [
    "activations",
    "convolution",
    "creation",
    "dropout",
    "elementwise",
    "fourier",
    "fused",
    "indexing",
    "linear_algebra",
    "normalisation",
    "pooling",
    "reductions",
    "runtime",
    "sorting",
    "views",
]
