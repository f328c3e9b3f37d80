"""Einstein summation, which NumPy has and the array API standard lacks.

The client reduces an expression to simpler ops, so `einsum` needs no gradient rule. It takes the diagonal for a label
that one operand repeats, sums over the labels that only one operand uses, and then contracts two operands at a time.
Each axis has an integer label: a letter's code, or for an axis of `...` its negative position within those axes.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection
from typing import NamedTuple

from eagerly.tensors.tensor import Tensor
from eagerly.xp import reductions
from eagerly.xp.arguments import TensorLike, as_tensor, run_op
from eagerly.xp.dtypes import astype, isdtype, result_type
from eagerly.xp.manipulation import moveaxis, permute_dims
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.contraction import Labels
from eagerly_core.ops.specs import UNKNOWN

MAX_OPERANDS = 32
"""Choosing the order of the contractions takes a time that is more than cubic in the number of operands."""

ASSUMED_LENGTH = 128
"""Stands for a length that a trace does not know, when the order of the contractions is chosen."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a label for each of its axes."""

    tensor: Tensor
    labels: Labels


def einsum(subscripts: str, /, *operands: TensorLike) -> Tensor:
    """Multiply tensors and sum over axes that are named by letters, as `np.einsum` does.

    Args:
        subscripts: A letter for each axis of each operand, with commas between the operands, and then `->` and the
            letters of the result. Letters that the result lacks are summed over. Without `->`, the result has the
            letters that occur once, in alphabetical order. `...` stands for any further axes. An axis of length 1
            broadcasts with the other operands.
        *operands: From 1 to 32 tensors. They are contracted in pairs, taking the pair with the smallest result first.

    Returns:
        The result, in the promoted dtype of the operands.

    Raises:
        InvalidArgumentError: The subscripts are malformed or do not match the operands, or one letter names axes of
            different lengths.

    Example:
        ```python
        queries, keys = xp.ones((8, 5, 16)), xp.ones((8, 7, 16))
        assert xp.einsum("bqd,bkd->bqk", queries, keys).shape == (8, 5, 7)
        ```
    """
    if not isinstance(subscripts, str):
        raise InvalidTypeError("The first argument of einsum must be a string of subscripts, such as 'ij,jk->ik'.")
    if not 1 <= len(operands) <= MAX_OPERANDS:
        raise InvalidArgumentError(f"einsum takes from 1 to {MAX_OPERANDS} operands, not {len(operands)}.")
    tensors = list(map(as_tensor, operands))
    terms, output = _parse(subscripts, tensors)
    lengths, dtype = _lengths(terms), result_type(*tensors)
    for position, term in enumerate(terms):
        promoted = term if term.tensor.dtype == dtype else _Term(astype(term.tensor, dtype), term.labels)
        terms[position] = _sum_except(_take_diagonals(promoted), _needed_labels(terms, [position], output))
    while len(terms) > 1:
        results = {pair: _product_labels(terms, pair, output) for pair in itertools.combinations(range(len(terms)), 2)}
        pair = min(results, key=lambda pair: math.prod(lengths[label] for label in results[pair]))
        second, first = terms.pop(pair[1]), terms.pop(pair[0])
        product = run_op(
            "contract", first.tensor, second.tensor, left=first.labels, right=second.labels, output=results[pair]
        )
        terms.append(_Term(product, results[pair]))
    return permute_dims(terms[0].tensor, [terms[0].labels.index(label) for label in output])


def _parse(subscripts: str, tensors: list[Tensor]) -> tuple[list[_Term], Labels]:
    """Return the operands with their labels, and the labels of the result."""
    inputs, arrow, output_text = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(tensors):
        raise InvalidArgumentError(f"{subscripts!r} describes {len(texts)} operands, but einsum got {len(tensors)}.")
    terms = []
    for text, tensor in zip(texts, tensors, strict=True):
        labels = _labels(text, tensor.ndim - len(text.replace("...", "")))
        if len(labels) != tensor.ndim:
            raise InvalidArgumentError(
                f"The subscripts {text!r} do not match an operand of shape {tensor.shape}. Give one letter for each "
                "axis, or use '...'."
            )
        terms.append(_Term(tensor, labels))
    used = [label for term in terms for label in term.labels]
    unnamed = {label for label in used if label < 0}
    if not arrow:
        return terms, tuple(sorted(unnamed | {label for label in used if used.count(label) == 1}))
    output = _labels(output_text, len(unnamed))
    if len(set(output)) != len(output) or not unnamed <= set(output) <= set(used):
        raise InvalidArgumentError(
            f"The result of {subscripts!r} must use only letters of the operands, each at most once, and must have "
            "'...' if that stands for any axes."
        )
    return terms, output


def _labels(text: str, unnamed_axes: int) -> Labels:
    """Return the labels for the subscripts of one tensor, in which `...` stands for `unnamed_axes` axes."""
    if not (match := _TERM.fullmatch(text)):
        raise InvalidArgumentError(f"The subscripts {text!r} must consist of letters and at most one '...'.")
    before, ellipsis, after = match.groups()
    return (*map(ord, before), *range(-unnamed_axes if ellipsis else 0, 0), *map(ord, after))


def _lengths(terms: list[_Term]) -> dict[int, int]:
    """Return the length of each label, after checking that the operands agree on it."""
    lengths: dict[int, int] = {}
    for term in terms:
        for label, length in zip(term.labels, term.tensor.shape, strict=True):
            if length not in (1, UNKNOWN) and lengths.setdefault(label, length) != length:
                raise InvalidArgumentError(
                    f"In einsum, {_name(label)!r} names axes of the lengths {lengths[label]} and {length}."
                )
    for term in terms:
        for label, length in zip(term.labels, term.tensor.shape, strict=True):
            lengths.setdefault(label, ASSUMED_LENGTH if length is UNKNOWN else length)
    return lengths


def _name(label: int) -> str:
    return "..." if label < 0 else chr(label)


def _take_diagonals(term: _Term) -> _Term:
    """Replace the axes that share a label with their diagonal."""
    tensor, labels = term
    while repeated := [label for label in labels if labels.count(label) > 1]:
        axes = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        if len({tensor.shape[axis] for axis in axes} - {UNKNOWN}) > 1:
            raise InvalidArgumentError(
                f"In einsum, {_name(repeated[0])!r} names axes of different lengths in the shape {term.tensor.shape}."
            )
        tensor = run_op("diagonal", moveaxis(tensor, axes, (-2, -1)), offset=0)
        labels = (*(label for axis, label in enumerate(labels) if axis not in axes), repeated[0])
    return _Term(tensor, labels)


def _sum_except(term: _Term, kept: Collection[int]) -> _Term:
    """Sum over the axes whose labels are not in `kept`, without changing the dtype."""
    tensor, labels = term
    if axes := tuple(axis for axis, label in enumerate(labels) if label not in kept):
        tensor = reductions.sum(tensor, axis=axes)
        if isdtype(tensor.dtype, "integral"):  # `sum` widens integers and booleans.
            tensor = astype(tensor, term.tensor.dtype)
    return _Term(tensor, tuple(label for label in labels if label in kept))


def _needed_labels(terms: list[_Term], positions: Collection[int], output: Labels) -> set[int]:
    """Return the labels of the result and of all terms but those at the given positions."""
    return set(output).union(*(term.labels for position, term in enumerate(terms) if position not in positions))


def _product_labels(terms: list[_Term], pair: tuple[int, int], output: Labels) -> Labels:
    """Return the labels that remain when two of the terms are contracted."""
    needed = _needed_labels(terms, pair, output)
    return tuple(label for label in dict.fromkeys(terms[pair[0]].labels + terms[pair[1]].labels) if label in needed)
