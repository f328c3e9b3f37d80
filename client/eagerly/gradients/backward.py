"""The backward pass of reverse-mode differentiation.

*Targets* are the values that are differentiated, and *sources* are the values for which gradients are wanted.

A forward sweep over a tape's entries finds the values that depend on the sources. The backward sweep then visits the
entries in reverse. For each entry that lies between a source and a target, it calls the op's gradient rule and adds the
results to the gradients of the op's operands.

Each backward op runs on the device of its forward op, and each gradient is accumulated on the device of its value.
Sparse gradients are summed separately, so the sum stays sparse unless the value also has a dense gradient.
A value is identified by its *handle*, the reference to its data on a task. In a traced function, a placeholder called
a *symbol* takes the place of the handle.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from eagerly import xp
from eagerly.gradients.registry import RULES, stops_gradient
from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.operations import COPY
from eagerly.runtime.scopes import colocate_with, colocated_scope, set_temporarily
from eagerly.runtime.state import CURRENT
from eagerly.tensors.sparse import SparseRows, sparse_parts, sum_sparse
from eagerly.tensors.tensor import Tensor, tensor_meta
from eagerly.xp.arguments import as_tensor
from eagerly_core import errors
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.op import Attributes
from eagerly_core.ops.specs import SCALAR_TYPES, UNKNOWN

REGISTERED_RULE: Any = object()
"""Marks an entry whose gradient rule is looked up in `RULES` by the name of its op."""


@dataclass(slots=True)
class TapeEntry:
    """One op, branch or loop that a tape has recorded.

    Attributes:
        name: The op's name.
        operands: The operands, as handles and Python scalars.
        results: The handles of the results.
        attributes: The op's attributes, which its rule receives as keyword arguments.
        device: A handle on whose device the backward ops run. It is None for a branch or a loop, whose rule places its
            own ops and receives the keyword argument `needed` in place of attributes.
        has_multiple_results: Whether the rule takes tuples of gradients and of results.
        rule: The gradient rule, or `REGISTERED_RULE`.
    """

    name: str
    operands: Sequence[Any]
    results: list[Any]
    attributes: Attributes
    device: Any
    has_multiple_results: bool
    rule: Any = REGISTERED_RULE


class Backward:
    """One backward pass. Call `run` once.

    Args:
        entries: The recorded entries in order. `run` empties this list, which frees each value as early as possible.
        watched: The handles that the tape tracks.
        sources: The handles for which gradients are wanted.
    """

    def __init__(self, entries: list[TapeEntry], watched: set[Any], sources: list[Any]) -> None:
        self._entries, self._sources, self._source_set = entries, sources, set(sources)
        self._outer_scope = CURRENT.get()
        self._totals: dict[Any, Tensor] = {}  # The gradient that has been accumulated so far for each value.
        # The sparse gradients that are not yet in `_totals`. Joining them one at a time would take quadratic time.
        self._sparse_terms: dict[Any, list[Tensor]] = {}
        self._dependents = watched.intersection(sources)
        for entry in entries:
            if not self._dependents.isdisjoint(entry.operands) and not stops_gradient(entry.name):
                self._dependents.update(watched.intersection(entry.results))

    @property
    def dependents(self) -> set[Any]:
        """The sources and the recorded values that depend on them. `run` consumes this set."""
        return self._dependents

    def run(self, seeds: list[tuple[Any, Tensor | None]]) -> list[Tensor | None]:
        """Propagate the seeds backwards, and return each source's gradient, or None if no target depends on it.

        Each seed is a target's handle with its initial gradient, in which None stands for ones.
        """
        # The methods below set `CURRENT` directly, and this one block restores it. A `with` block for each entry would
        # cost more than the entry's ops.
        with set_temporarily(CURRENT, self._outer_scope):
            for target, seed in seeds:
                if target in self._dependents or target in self._source_set:
                    self._accumulate(target, full_like_handle(target, 1) if seed is None else seed)
            while self._entries:
                entry = self._entries.pop()
                gradients = self._take_gradients(entry.results)
                if gradients and not self._dependents.isdisjoint(entry.operands):
                    try:
                        self._differentiate(entry, gradients)
                    except TypeError as error:
                        reraise_if_from_signal_handler(error)
                        _explain_unknown_lengths(entry, error)
                        raise
            for source in self._sources:
                self._add_sparse_terms(source)
            return [
                self._copy_to_device_of(self._totals[source], source) if source in self._totals else None
                for source in self._sources
            ]

    def _take_gradients(self, results: list[Any]) -> list[Any]:
        """Return the total for each of an entry's results, with None for zeros, or an empty list if none has one."""
        gradients, has_gradient = [], False
        for result in results:
            if self._sparse_terms:
                self._add_sparse_terms(result)
            # A source's total is kept for the result. Any other total is not needed after this entry, so it is freed.
            gradient = self._totals.get(result) if result in self._source_set else self._totals.pop(result, None)
            gradients.append(gradient)
            has_gradient |= gradient is not None
            self._dependents.discard(result)
        return gradients if has_gradient else []

    def _differentiate(self, entry: TapeEntry, gradients: list[Any]) -> None:
        """Apply an entry's gradient rule, and add to the total of each operand that depends on a source."""
        rule = _rule_of(entry)
        if rule is None:
            return
        operands = entry.operands
        inputs = [operand if type(operand) in SCALAR_TYPES else Tensor(operand) for operand in operands]
        if entry.device is not None:
            scope, attributes = colocated_scope(entry.device, self._outer_scope), entry.attributes
        else:
            scope, attributes = self._outer_scope, {"needed": [operand in self._dependents for operand in operands]}
        CURRENT.set(scope)
        if entry.has_multiple_results:
            complete = [
                full_like_handle(result, 0) if gradient is None else gradient
                for gradient, result in zip(gradients, entry.results, strict=True)
            ]
            input_gradients = rule(tuple(complete), tuple(map(Tensor, entry.results)), *inputs, **attributes)
        else:
            input_gradients = rule(gradients[0], Tensor(entry.results[0]), *inputs, **attributes)
        if not isinstance(input_gradients, (tuple, list)):
            input_gradients = [input_gradients]
        if len(input_gradients) != len(inputs):
            raise errors.InternalError(
                f"The gradient rule of {entry.name} gave {len(input_gradients)} results for {len(inputs)} inputs."
            )
        needed = []
        for position, operand in enumerate(operands):
            if operand in self._dependents:
                gradient = input_gradients[position]
                if callable(gradient):
                    gradient = gradient()
                if gradient is not None:
                    needed.append((operand, unbroadcast(as_tensor(gradient), Tensor(operand), entry.name)))
        for operand, gradient in needed:
            self._accumulate(operand, gradient)

    def _accumulate(self, handle: Any, gradient: Tensor) -> None:
        """Add a gradient to the running total for a value, on that value's device. This may change `CURRENT`."""
        if tensor_meta(gradient).device is not handle.meta.device:
            gradient = self._copy_to_device_of(gradient, handle)
        if sparse_parts(gradient):
            self._sparse_terms.setdefault(handle, []).append(gradient)
        else:
            self._add_to_total(handle, gradient)

    def _add_sparse_terms(self, handle: Any) -> None:
        """Complete a value's total with its sparse gradients, if it has any. This may change `CURRENT`."""
        if terms := self._sparse_terms.pop(handle, None):
            self._add_to_total(handle, sum_sparse(terms))

    def _add_to_total(self, handle: Any, gradient: Tensor) -> None:
        if handle in self._totals:
            CURRENT.set(colocated_scope(handle, self._outer_scope))
            gradient = self._totals[handle] + gradient
        self._totals[handle] = gradient

    def _copy_to_device_of(self, gradient: Tensor, handle: Any) -> Tensor:
        """Copy a gradient to a handle's device, as a new tensor that no other source shares. This changes `CURRENT`."""
        CURRENT.set(colocated_scope(handle, self._outer_scope))
        if parts := sparse_parts(gradient):
            return SparseRows(Tensor(dispatch(COPY, parts[0])), Tensor(dispatch(COPY, parts[1])), gradient.shape)
        return Tensor(dispatch(COPY, gradient))


def _rule_of(entry: TapeEntry) -> Any:
    """Return an entry's gradient rule, or None if no gradient passes through it. Raise if it is not differentiable."""
    rule = RULES.get(entry.name, REGISTERED_RULE) if entry.rule is REGISTERED_RULE else entry.rule
    if rule is REGISTERED_RULE:
        remedy = "Give it one with eg.register_gradient" if entry.device else "Put the tape around the traced function"
        raise errors.InvalidArgumentError(
            f"There is no gradient for {entry.name}. {remedy}, or keep it off the path with eg.stop_gradient."
        )
    return rule


def _explain_unknown_lengths(entry: TapeEntry, error: TypeError) -> None:
    """Raise a clearer error if an entry whose gradient rule raised `error` has an operand with a length of None."""
    if not all(type(operand) in SCALAR_TYPES or operand.meta.spec.is_known for operand in entry.operands):
        raise errors.InvalidTypeError(
            f"The gradient of {entry.name} needs a length that depends on data, which a trace cannot know. Use "
            "xp.where in place of a mask, or put the tape around the function."
        ) from error


def unbroadcast(gradient: Tensor, value: Tensor, name: str) -> Tensor:
    """Convert a gradient to the shape and dtype of `value`, which undoes an op's broadcasting and type promotion.

    Raises:
        InternalError: The shapes are incompatible. The message gives `name` as the gradient's origin.
    """
    if tensor_meta(gradient).spec == tensor_meta(value).spec:
        return gradient
    if (extra := gradient.ndim - value.ndim) > 0:
        gradient = xp.sum(gradient, axis=tuple(range(extra)))
    shape, value_shape, broadcast_axes = gradient.shape, value.shape, []
    for axis in range(-len(shape), 0):  # Broadcasting aligns shapes at their ends.
        actual, expected = shape[axis], value_shape[axis]
        if expected == 1 != actual:
            broadcast_axes.append(axis)
        elif actual != expected and actual not in (1, UNKNOWN) and expected is not UNKNOWN:
            raise errors.InternalError(f"{name} gave a gradient of shape {shape} for a tensor of shape {value_shape}.")
    if broadcast_axes:
        gradient = xp.sum(gradient, axis=tuple(broadcast_axes), keepdims=True)
    if gradient.dtype != value.dtype:
        gradient = xp.astype(gradient if value.dtype.kind == "c" else xp.real(gradient), value.dtype)
    if gradient.shape == value.shape:
        return gradient
    # `broadcast_to` needs a known shape. If a length depends on data, adding zeros broadcasts when the op runs.
    return gradient + xp.zeros_like(value) if value.size is None else xp.broadcast_to(gradient, value.shape)


def full_like_handle(handle: Any, value: int) -> Tensor:
    """Return a tensor that is filled with `value`, and has the dtype, shape and device of a handle."""
    with colocate_with(handle):
        like = Tensor(handle)
        return xp.full_like(like, value) if like.size is None else xp.full(like.shape, value, dtype=like.dtype)
