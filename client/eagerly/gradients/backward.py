"""The backward pass of reverse-mode differentiation.

*Targets* are the values that are differentiated, and *sources* are the values for which gradients are wanted.

A forward sweep over a tape's entries finds the values that depend on the sources. The backward sweep then visits the
entries in reverse. For each entry that lies between a source and a target, it calls the op's gradient rule and adds the
results to the gradients of the op's operands.

Each backward op runs on the device of its forward op, and each gradient is accumulated on the device of its value.
A value is identified by its *handle*, the reference to its data on a task. In a traced function, a placeholder called
a *symbol* takes the place of the handle.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from eagerly import xp
from eagerly.gradients.registry import RULES, stops_gradient
from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.operations import COPY
from eagerly.runtime.scopes import colocate_with
from eagerly.tensors.tensor import Tensor, tensor_meta
from eagerly.xp.arguments import as_tensor
from eagerly_core import errors
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.op import Attributes
from eagerly_core.ops.specs import SCALAR_TYPES, UNKNOWN

REGISTERED_RULE: Any = object()
"""Marks an entry whose gradient rule is looked up in `RULES` by the name of its op."""


class TapeEntry(NamedTuple):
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
    """One backward pass. Call `seed` for each target, and then call `run` once.

    Args:
        entries: The recorded entries in order. `run` empties this list, which frees each value as early as possible.
        watched: The handles that the tape tracks.
        sources: The handles for which gradients are wanted.
    """

    def __init__(self, entries: list[TapeEntry], watched: set[Any], sources: list[Any]) -> None:
        self._entries, self._sources, self._source_set = entries, sources, set(sources)
        self._totals: dict[Any, Tensor] = {}  # The gradient that has been accumulated so far for each value.
        self._dependents = watched.intersection(sources)
        for entry in entries:
            if not self._dependents.isdisjoint(entry.operands) and not stops_gradient(entry.name):
                self._dependents.update(watched.intersection(entry.results))

    @property
    def dependents(self) -> set[Any]:
        """The sources and the recorded values that depend on them. `run` consumes this set."""
        return self._dependents

    def seed(self, target: Any, gradient: Tensor | None) -> None:
        """Add an initial gradient for a target. None stands for a gradient of ones."""
        if target in self._dependents or target in self._source_set:
            _accumulate(self._totals, target, full_like_handle(target, 1) if gradient is None else gradient)

    def run(self) -> list[Tensor | None]:
        """Propagate the seeds backwards, and return each source's gradient, or None if no target depends on it."""
        totals, dependents = self._totals, self._dependents
        while self._entries:
            entry = self._entries.pop()
            # A source's total is kept for the result. Any other total is not needed after this entry, so it is freed.
            gradients = [
                totals.get(result) if result in self._source_set else totals.pop(result, None)
                for result in entry.results
            ]
            dependents.difference_update(entry.results)
            if any(gradient is not None for gradient in gradients) and not dependents.isdisjoint(entry.operands):
                with _explain_unknown_lengths(entry):
                    for operand, gradient in _differentiate(entry, gradients, dependents):
                        _accumulate(totals, operand, gradient)
        return [_copy_to_device_of(totals[source], source) if source in totals else None for source in self._sources]


@contextlib.contextmanager
def _explain_unknown_lengths(entry: TapeEntry) -> Iterator[None]:
    """Give a clear error when a gradient rule raises `TypeError` because an operand has a length of None."""
    try:
        yield
    except TypeError as error:
        reraise_if_from_signal_handler(error)
        if all(type(operand) in SCALAR_TYPES or operand.meta.spec.is_known for operand in entry.operands):
            raise
        raise errors.InvalidTypeError(
            f"The gradient of {entry.name} needs a length that depends on data, which a trace cannot know. Use "
            "xp.where in place of a mask, or put the tape around the function."
        ) from error


def _differentiate(entry: TapeEntry, gradients: list[Any], dependents: set[Any]) -> list[tuple[Any, Tensor]]:
    """Apply an entry's gradient rule, and return each operand that depends on a source with its gradient.

    `gradients` has an item for each of the entry's results, in which None stands for zeros.
    """
    if entry.rule is REGISTERED_RULE and entry.name not in RULES:
        remedy = "Give it one with eg.register_gradient" if entry.device else "Put the tape around the traced function"
        raise errors.InvalidArgumentError(
            f"There is no gradient for {entry.name}. {remedy}, or keep it off the path with eg.stop_gradient."
        )
    rule = RULES[entry.name] if entry.rule is REGISTERED_RULE else entry.rule
    if rule is None:
        return []
    inputs, results = (
        [operand if type(operand) in SCALAR_TYPES else Tensor(operand) for operand in entry.operands],
        list(map(Tensor, entry.results)),
    )
    with colocate_with(entry.device) if entry.device else contextlib.nullcontext():
        complete = [
            full_like_handle(result, 0) if gradient is None else gradient
            for gradient, result in zip(gradients, entry.results, strict=True)
        ]
        upstream, outputs = (
            (tuple(complete), tuple(results)) if entry.has_multiple_results else (complete[0], results[0])
        )
        attributes = (
            entry.attributes if entry.device else {"needed": [operand in dependents for operand in entry.operands]}
        )
        input_gradients = rule(upstream, outputs, *inputs, **attributes)
        input_gradients = input_gradients if isinstance(input_gradients, tuple | list) else [input_gradients]
        if len(input_gradients) != len(inputs):
            raise errors.InternalError(
                f"The gradient rule of {entry.name} gave {len(input_gradients)} results for {len(inputs)} inputs."
            )
        needed = [
            (operand, gradient() if callable(gradient) else gradient)
            for operand, gradient in zip(entry.operands, input_gradients, strict=True)
            if operand in dependents
        ]
        return [
            (operand, unbroadcast(as_tensor(gradient), Tensor(operand), entry.name))
            for operand, gradient in needed
            if gradient is not None
        ]


def unbroadcast(gradient: Tensor, value: Tensor, name: str) -> Tensor:
    """Convert a gradient to the shape and dtype of `value`, which undoes an op's broadcasting and type promotion.

    Raises:
        InternalError: The shapes are incompatible. The message gives `name` as the gradient's origin.
    """
    if tensor_meta(gradient).spec == tensor_meta(value).spec:
        return gradient
    if (extra := gradient.ndim - value.ndim) > 0:
        gradient = xp.sum(gradient, axis=tuple(range(extra)))
    # Broadcasting aligns shapes at their ends. Each item is a negative axis, with its length in both shapes.
    pairs = list(zip(range(-1, -gradient.ndim - 1, -1), gradient.shape[::-1], value.shape[::-1], strict=False))
    if any(actual != expected and {actual, expected}.isdisjoint([1, UNKNOWN]) for _, actual, expected in pairs):
        raise errors.InternalError(
            f"{name} gave a gradient of shape {gradient.shape} for a tensor of shape {value.shape}."
        )
    if broadcast_axes := tuple([axis for axis, actual, expected in pairs if expected == 1 != actual]):
        gradient = xp.sum(gradient, axis=broadcast_axes, keepdims=True)
    if gradient.dtype != value.dtype:
        gradient = xp.astype(gradient if value.dtype.kind == "c" else xp.real(gradient), value.dtype)
    if gradient.shape == value.shape:
        return gradient
    # `broadcast_to` needs a known shape. If a length depends on data, adding zeros broadcasts when the op runs.
    return gradient + xp.zeros_like(value) if value.size is None else xp.broadcast_to(gradient, value.shape)


def _accumulate(totals: dict[Any, Tensor], handle: Any, gradient: Tensor) -> None:
    """Add a gradient to the running total for a value, on that value's device."""
    if tensor_meta(gradient).device is not handle.meta.device:
        gradient = _copy_to_device_of(gradient, handle)
    if handle in totals:
        with colocate_with(handle):
            gradient = totals[handle] + gradient
    totals[handle] = gradient


def full_like_handle(handle: Any, value: int) -> Tensor:
    """Return a tensor that is filled with `value`, and has the dtype, shape and device of a handle."""
    with colocate_with(handle):
        like = Tensor(handle)
        return xp.full_like(like, value) if like.size is None else xp.full(like.shape, value, dtype=like.dtype)


def _copy_to_device_of(gradient: Tensor, handle: Any) -> Tensor:
    """Copy a gradient to a handle's device. The result is always a new tensor, so no two sources share one."""
    with colocate_with(handle):
        return Tensor(dispatch(COPY, gradient))
