"""GradientTape. It sees handles, or in a trace symbols, and for a custom device those of the ops that it issues."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from eagerly import xp
from eagerly.gradients.backward import BY_NAME, Backward, Entry, filled, fitted
from eagerly.gradients.escapes import EscapeTracker
from eagerly.gradients.registry import stops_gradient
from eagerly.runtime.dispatch import resolve
from eagerly.runtime.handles import Kind, Wrapped
from eagerly.runtime.operations import Operation
from eagerly.runtime.scopes import CURRENT, TAPES, setting
from eagerly.tensors.structures import components, map_tensors
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import run, tensor
from eagerly_core import errors
from eagerly_core.interrupts import InterruptSafeBlock, set_or_restore, update_effect
from eagerly_core.ops.op import Op, Subject
from eagerly_core.ops.specs import SCALAR_TYPES, category


class GradientTape(InterruptSafeBlock):
    """Records the ops of a `with` block that depend on a variable or a watched tensor, to differentiate them.

    Unless it is `persistent`, it answers once. Tapes nest, which gives higher derivatives.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._is_persistent = persistent
        self._is_used_up = False
        self._entries: list[Entry] = []
        self._watched: set[Any] = set()
        self._bundles: dict[Any, Entry] = {}
        self._as_watched: dict[int, tuple[Tensor, Any]] = {}  # A tensor may change in place afterwards.
        self._escapes = EscapeTracker()
        self._trace = CURRENT.get().trace

    def __enter__(self) -> Self:
        if self in TAPES.get():
            raise errors.FailedPreconditionError("This tape is recording already. To nest, make another.")
        self._trace = CURRENT.get().trace
        set_or_restore(TAPES, (*TAPES.get(), self))
        return self

    def _exit_effect(self) -> Callable[[], object]:
        # Tapes may be left in any order, so this removes the tape wherever it is among the open ones.
        return update_effect(TAPES, functools.partial(filter, functools.partial(operator.is_not, self)), tuple)

    def watch(self, tensors: Any) -> None:
        """Takes a tensor, or tuples, lists, dicts and dataclasses of them. Only floating dtypes have gradients."""
        for part in _parts(tensors, "watch"):
            if _is_differentiable(handle := _handle_of(part)):
                self._watched.add(handle)
                self._as_watched[id(part)] = part, handle

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradient of the sum of the targets, weighted by `output_gradients`, in the structure of the sources.

        Each is on its source's device. A source on which no target depends gets None. A RuntimeWarning reports
        a value that left the tape, through NumPy, `float` or a variable, and that a target then used as a constant.
        """
        if self._is_used_up:
            raise errors.InternalError("This tape has given its gradient. For several, use persistent=True.")
        if self._trace is not CURRENT.get().trace:
            raise errors.FailedPreconditionError(
                "Record a tape and ask it in one place: both inside a traced function, or both outside."
            )
        targets, wanted = _parts(target, "target"), _parts(sources, "sources")
        with setting(CURRENT, CURRENT.get().physical):
            seeds = [None] * len(targets) if output_gradients is None else _seeds(output_gradients, targets)
            self._is_used_up = not self._is_persistent
            found = iter(map(_conjugate, self._backpropagate(targets, seeds, wanted)))
            return map_tensors(sources, lambda source: _assemble(source, found.__next__))

    def _watches(self, handle: Any) -> bool:
        return handle in self._watched

    def _record_read(self, handle: Any, data: Any, is_ufunc_result: bool) -> None:
        """Note that the host obtained floating-point `data` from a tensor."""
        if handle in self._watched:
            self._escapes.note_read(handle.id, data, is_ufunc_result)

    def _track_escapes(self, op: Op, operands: Sequence[Any], result: Any) -> None:
        """Report an op that stores a recorded value in a variable, or that may use a value which has escaped."""
        if op.subject is Subject.CONTENT and operands[1] in self._watched:
            self._escapes.note_assignment(operands[1].id, operands[0].id)
        elif op.name == "variable" and operands[0] in self._watched:
            self._escapes.note_assignment(operands[0].id, result.id)
        elif self._escapes.is_active and op.has_result and _is_differentiable(result) and not stops_gradient(op.name):
            # full_like uses only the shape of its first operand.
            self._escapes.note_op(operands[1:] if op.name == "full_like" else operands, result.id)

    def _record(self, operation: Operation, operands: Sequence[Any], result: Any) -> None:
        self._track_escapes(operation.op, operands, result)
        name, watched = operation.op.name, self._watched
        if name == "pick" and operands[0] in self._bundles:
            self._bundles[operands[0]].results[operation.attributes["at"]] = result
            watched.update([result] if _is_differentiable(result) else [])
            return
        if self._is_used_up or not operation.op.has_result or not _is_differentiable(result):
            return
        if name == "read":
            watched.add(operands[0])
        elif operation.anchors or watched.isdisjoint(operands):
            return
        watched.add(result)
        parts = result.kind.spec.parts
        results = [None] * len(parts) if parts else [result]
        self._entries.append(Entry(name, operands, results, operation.attributes, result, bool(parts)))
        if parts:
            self._bundles[result] = self._entries[-1]

    def _record_construct(self, name: str, operands: list[Any], results: list[Any], rule: Any) -> None:
        if not (self._is_used_up or self._watched.isdisjoint(operands)):
            self._watched.update(filter(_is_differentiable, results))
            self._entries.append(Entry(name, operands, results, {}, None, True, rule or BY_NAME))

    def _backpropagate(self, targets: list[Tensor], seeds: Sequence[Any], sources: list[Tensor]) -> list[Tensor | None]:
        wanted = [self._as_watched[id(it)][1] if id(it) in self._as_watched else _handle_of(it) for it in sources]
        backward = Backward(list(self._entries), self._watched, wanted)
        handles = list(map(_handle_of, targets))
        self._escapes.warn(handles, wanted, backward.dependents)
        if not self._is_persistent:  # So that each value goes as soon as the backward pass is done with it.
            self._entries, self._watched, self._bundles, self._as_watched = [], set(), {}, {}
            self._escapes = EscapeTracker()
        for handle, seed in zip(handles, seeds, strict=True):
            if _is_differentiable(handle):
                backward.seed(handle, seed)
        return backward.run()


def stop_gradient(x: Tensor, /) -> Tensor:
    """The same value, through which no gradient passes."""
    return run("stop_gradient", tensor(x))


def _is_differentiable(handle: Any) -> bool:
    return any(category(it.dtype) in "fc" for it in handle.kind.spec.parts or [handle.kind.spec])


def _handle_of(part: Tensor) -> Any:
    return resolve(part, CURRENT.get())


def _parts(value: Any, what: str) -> list[Tensor]:
    def require_tensor(leaf: Any) -> None:
        if not isinstance(leaf, Tensor):
            raise errors.InvalidTypeError(
                f"A tape needs tensors for {what}, not a {type(leaf).__name__}. Use xp.asarray."
            )

    map_tensors(value, require_tensor)
    if type(value) in SCALAR_TYPES or value is None:
        require_tensor(value)
    return components(value)


def _seeds(given: Any, targets: list[Tensor]) -> list[Tensor]:
    seeds = components(map_tensors(given, tensor)) or [tensor(given)]
    if len(seeds) not in (1, len(targets)):
        raise errors.InvalidArgumentError(f"There are {len(seeds)} output gradients for {len(targets)} targets.")
    pairs = zip(seeds * len(targets), targets, strict=False)
    return [_conjugate(fitted(xp.asarray(seed), target, "output_gradients")) for seed, target in pairs]


def _conjugate(gradient: Any) -> Any:
    """So that, as in TensorFlow and PyTorch, a step against the gradient of a real loss goes downhill."""
    return xp.conj(gradient) if gradient is not None and gradient.dtype.kind == "c" else gradient


def _assemble(source: Tensor, take: Callable[[], Tensor | None]) -> Tensor | None:
    """For a tensor on a custom device, the gradients of its components are put together likewise."""
    parts = components(source)
    found = [take() for _ in parts]
    if all(it is None for it in found):
        return None
    gradients = iter([filled(_handle_of(part), 0) if it is None else it for it, part in zip(found, parts, strict=True)])

    return _in_the_form_of(gradients, source)


def _in_the_form_of(gradients: Iterator[Tensor], like: Tensor) -> Tensor:
    handle = like._stored._handle
    if type(handle) is not Wrapped:
        return next(gradients)
    payload = map_tensors(handle.payload, functools.partial(_in_the_form_of, gradients))
    return Tensor(Wrapped(Kind(handle.kind.spec, None, False), handle.owner, payload))
