"""The kernel and shape rule of `contract`, the product of two tensors into which `xp.einsum` divides its work.

The attributes `left`, `right` and `output` give an integer label to each axis of the two operands and of the result. No
tuple repeats a label, and each label is in at least two of them. The gradient of a contraction is therefore another
contraction. A label that `output` lacks is summed over, and a length of 1 broadcasts.
"""

import math

import numpy as np

from eagerly_core.ops import shapes
from eagerly_core.ops.specs import Array, Shape

Labels = tuple[int, ...]


def contract(a: Array, b: Array, *, left: Labels, right: Labels, output: Labels) -> Array:
    """Return the contraction of two arrays, computed as one product of stacks of matrices."""
    lengths = _lengths(a.shape, b.shape, left, right)
    batch = [label for label in output if label in left and label in right]
    rows, columns = ([label for label in output if label not in other] for other in (right, left))
    summed = [label for label in left if label not in output]

    def as_matrices(x: Array, labels: Labels, *groups: list[int]) -> Array:
        full = np.broadcast_to(x, [lengths[label] for label in labels])
        ordered = full.transpose([labels.index(label) for group in groups for label in group])
        return ordered.reshape([math.prod(lengths[label] for label in group) for group in groups])

    first, second = as_matrices(a, left, batch, rows, summed), as_matrices(b, right, batch, summed, columns)
    product, order = first @ second if summed else first * second, batch + rows + columns
    return product.reshape([lengths[label] for label in order]).transpose([order.index(label) for label in output])


def contraction_shape(a: Shape, b: Shape, *, left: Labels, right: Labels, output: Labels) -> Shape:
    """Return the shape of a contraction."""
    lengths = _lengths(a, b, left, right)
    if not {*left} ^ {*right} <= {*output} <= {*lengths}:
        raise ValueError("each label must belong to at least two of the operands and the result")
    return tuple(lengths[label] for label in output)


def _lengths(a: Shape, b: Shape, left: Labels, right: Labels) -> dict[int, int]:
    """Return the length of each label, after broadcasting."""
    in_a, in_b = dict(zip(left, a, strict=True)), dict(zip(right, b, strict=True))
    return {label: shapes.broadcast((in_a.get(label, 1),), (in_b.get(label, 1),))[0] for label in in_a | in_b}
