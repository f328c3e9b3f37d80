"""What the lowerings of convolution, pooling, normalisation and resampling share.

Their tensors have the shape `(batch, channels, *spatial)`. Some operators also take a tensor without the batch axis.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from collections.abc import Sequence

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.promotion import widen


def per_axis(values: int | Sequence[int], spatial_ndim: int) -> tuple[int, ...]:
    """Return an option with one integer for each spatial axis. torch lets a single integer stand for all of them."""
    integers = tuple(values) if isinstance(values, Sequence) else (values,)
    return integers * spatial_ndim if len(integers) == 1 else integers


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """Reshape a vector so that it broadcasts along the channels of `x`."""
    return xp.reshape(vector, (vector.shape[0], *[1] * (x.ndim - 2)))


def all_but_channels(x: Tensor) -> tuple[int, ...]:
    """Return the batch axis and the spatial axes."""
    return (0, *range(2, x.ndim))


def as_floating(x: Tensor) -> Tensor:
    """Return `x` in the dtype for sums and statistics: float32 for half precision, and float64 for integers."""
    return xp.astype(x, xp.float64) if xp.isdtype(x.dtype, ("integral", "bool")) else widen(x)
