"""The backward pass over a tape's entries. Each backward op runs where its forward op ran."""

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
from eagerly_core.interrupts import reraise_interrupt
from eagerly_core.ops.op import Attributes
from eagerly_core.ops.specs import SCALAR_TYPES, UNKNOWN

BY_NAME: Any = object()


class TapeEntry(NamedTuple):
    name: str
    operands: Sequence[Any]
    results: list[Any]
    attributes: Attributes
    device: Any  # The handle beside which its backward ops run, if any.
    has_several: bool
    rule: Any = BY_NAME


class Backward:
    def __init__(self, entries: list[TapeEntry], watched: set[Any], sources: list[Any]) -> None:
        self._entries, self._sources, self._kept = entries, sources, set(sources)
        self._totals: dict[Any, Tensor] = {}
        self._on_a_path = watched.intersection(sources)
        for entry in entries:
            if not self._on_a_path.isdisjoint(entry.operands) and not stops_gradient(entry.name):
                self._on_a_path.update(watched.intersection(entry.results))

    @property
    def dependents(self) -> set[Any]:
        """The sources and the recorded values that depend on them. `run` consumes this set."""
        return self._on_a_path

    def seed(self, target: Any, gradient: Tensor | None) -> None:
        if target in self._on_a_path or target in self._kept:
            _accumulate(self._totals, target, filled(target, 1) if gradient is None else gradient)

    def run(self) -> list[Tensor | None]:
        totals, on_a_path = self._totals, self._on_a_path
        while self._entries:
            entry = self._entries.pop()
            gradients = [totals.get(it) if it in self._kept else totals.pop(it, None) for it in entry.results]
            on_a_path.difference_update(entry.results)
            if any(it is not None for it in gradients) and not on_a_path.isdisjoint(entry.operands):
                with _minding_unknown_lengths(entry):
                    for operand, gradient in _differentiate(entry, gradients, on_a_path):
                        _accumulate(totals, operand, gradient)
        return [_moved(totals[it], it) if it in totals else None for it in self._sources]


@contextlib.contextmanager
def _minding_unknown_lengths(entry: TapeEntry) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        reraise_interrupt(error)
        if all(type(it) in SCALAR_TYPES or it.meta.spec.is_known for it in entry.operands):
            raise
        raise errors.InvalidTypeError(
            f"The gradient of {entry.name} needs a length that depends on data, which a trace cannot know. Use "
            "xp.where in place of a mask, or put the tape around the function."
        ) from error


def _differentiate(entry: TapeEntry, gradients: list[Any], on_a_path: set[Any]) -> list[tuple[Any, Tensor]]:
    if entry.rule is BY_NAME and entry.name not in RULES:
        remedy = "Give it one with eg.register_gradient" if entry.device else "Put the tape around the traced function"
        raise errors.InvalidArgumentError(
            f"There is no gradient for {entry.name}. {remedy}, or keep it off the path with eg.stop_gradient."
        )
    rule = RULES[entry.name] if entry.rule is BY_NAME else entry.rule
    if rule is None:
        return []
    inputs, results = (
        [it if type(it) in SCALAR_TYPES else Tensor(it) for it in entry.operands],
        list(map(Tensor, entry.results)),
    )
    with colocate_with(entry.device) if entry.device else contextlib.nullcontext():
        whole = [filled(result, 0) if it is None else it for it, result in zip(gradients, entry.results, strict=True)]
        given, made = (tuple(whole), tuple(results)) if entry.has_several else (whole[0], results[0])
        attributes = entry.attributes if entry.device else {"needed": [it in on_a_path for it in entry.operands]}
        found = rule(given, made, *inputs, **attributes)
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != len(inputs):
            raise errors.InternalError(
                f"The gradient rule of {entry.name} gave {len(found)} results for {len(inputs)} inputs."
            )
        needed = [
            (it, made() if callable(made) else made)
            for it, made in zip(entry.operands, found, strict=True)
            if it in on_a_path
        ]
        return [
            (it, fitted(as_tensor(gradient), Tensor(it), entry.name)) for it, gradient in needed if gradient is not None
        ]


def fitted(gradient: Tensor, value: Tensor, name: str) -> Tensor:
    """Undoes the forward op's broadcasting and promotion."""
    if tensor_meta(gradient).spec == tensor_meta(value).spec:
        return gradient
    if (extra := gradient.ndim - value.ndim) > 0:
        gradient = xp.sum(gradient, axis=tuple(range(extra)))
    pairs = list(zip(range(-1, -gradient.ndim - 1, -1), gradient.shape[::-1], value.shape[::-1], strict=False))
    if any(ours != theirs and {ours, theirs}.isdisjoint([1, UNKNOWN]) for _, ours, theirs in pairs):
        raise errors.InternalError(
            f"{name} gave a gradient of shape {gradient.shape} for a tensor of shape {value.shape}."
        )
    if stretched := tuple([axis for axis, ours, theirs in pairs if theirs == 1 != ours]):
        gradient = xp.sum(gradient, axis=stretched, keepdims=True)
    if gradient.dtype != value.dtype:
        gradient = xp.astype(gradient if value.dtype.kind == "c" else xp.real(gradient), value.dtype)
    if gradient.shape == value.shape:
        return gradient
    return gradient + xp.zeros_like(value) if value.size is None else xp.broadcast_to(gradient, value.shape)


def _accumulate(totals: dict[Any, Tensor], handle: Any, gradient: Tensor) -> None:
    if tensor_meta(gradient).device is not handle.meta.device:
        gradient = _moved(gradient, handle)
    if handle in totals:
        with colocate_with(handle):
            gradient = totals[handle] + gradient
    totals[handle] = gradient


def filled(handle: Any, value: int) -> Tensor:
    with colocate_with(handle):
        like = Tensor(handle)
        return xp.full_like(like, value) if like.size is None else xp.full(like.shape, value, dtype=like.dtype)


def _moved(gradient: Tensor, handle: Any) -> Tensor:
    """Always another tensor, since one gradient may serve several sources."""
    with colocate_with(handle):
        return Tensor(dispatch(COPY, gradient))
