"""Lowerings of the layers that transformers are made of. Each is kept whole, because its parts would be slower."""

from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.table import lowers


@lowers("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = x @ (weight.mT if weight.ndim > 1 else weight)
    return product if bias is None else product + bias
