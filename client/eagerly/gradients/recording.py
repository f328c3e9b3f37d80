"""The ops that a gradient tape has recorded, and the start of the backward pass over them."""

from collections.abc import Sequence
from typing import Any

from eagerly.gradients.backward import REGISTERED_RULE, Backward, TapeEntry
from eagerly.gradients.escapes import EscapeTracker
from eagerly.gradients.lookups import lookup_gradient
from eagerly.gradients.registry import stops_gradient
from eagerly.runtime.dispatch import resolve
from eagerly.runtime.operations import Operation
from eagerly.runtime.state import CURRENT
from eagerly.tensors.tensor import Tensor
from eagerly_core.ops.op import EffectKind, Op
from eagerly_core.ops.specs import category

_DIFFERENTIABLE_KINDS = frozenset("fc")
_VARIABLE_UPDATE = EffectKind.VARIABLE_UPDATE  # Looking up a member of an enum is slow, and every op needs this one.


class Recording:
    """The state of one `GradientTape`. This object, and not the tape, is in `TAPES` while the tape is open.

    It identifies a value by its *handle*, the reference to its data on a task. In a traced function, a placeholder
    called a *symbol* takes the place of the handle. For a custom device, it records the ordinary ops that the device
    issues.

    Args:
        is_persistent: Whether the entries are kept after a backward pass.

    Attributes:
        is_consumed: Whether a recording that is not persistent has run its one backward pass.
    """

    def __init__(self, is_persistent: bool) -> None:
        self.is_consumed = False
        self._is_persistent = is_persistent
        self._entries: list[TapeEntry] = []
        self._watched: set[Any] = set()
        # An op with several results returns one tuple value, and a "pick" op then extracts each result. This maps the
        # tuple's handle to the op's entry, whose results are filled in as they are extracted.
        self._tuple_entries: dict[Any, TapeEntry] = {}
        # Each watched tensor with the handle that it had then, keyed by the tensor's id. A change in place gives a
        # tensor a new handle, but its gradient is taken with respect to the value that was watched.
        self._watched_handles: dict[int, tuple[Tensor, Any]] = {}
        self._escapes = EscapeTracker()

    def watch(self, tensor: Tensor) -> None:
        """Record from now on the ops that depend on the tensor's current value, if its dtype has gradients."""
        if _is_differentiable(handle := _resolve_handle(tensor)):
            self._watched.add(handle)
            self._watched_handles[id(tensor)] = tensor, handle

    def watches(self, handle: Any) -> bool:
        """Return whether the value is watched, or was computed from a watched value or a variable."""
        return handle in self._watched

    def record_read(self, handle: Any, data: Any, is_ufunc_result: bool) -> None:
        """Note that the host obtained floating-point `data` from a tensor."""
        if handle in self._watched:
            self._escapes.note_read(handle.id, data, is_ufunc_result)

    def _track_escapes(self, op: Op, operands: Sequence[Any], result: Any) -> None:
        """Report an op that stores a recorded value in a variable, or that may use a value which has escaped.

        A value *escapes* when it is read into NumPy or Python, or stored in a variable, where no gradient follows it.
        """
        # An update's operands are the variable and the new value. The op "variable" creates one from its operand.
        if op.effect_kind is _VARIABLE_UPDATE and operands[1] in self._watched:
            self._escapes.note_assignment(operands[1].id, operands[0].id)
        elif op.name == "variable" and operands[0] in self._watched:
            self._escapes.note_assignment(operands[0].id, result.id)
        elif self._escapes.is_active and op.has_result and _is_differentiable(result) and not stops_gradient(op.name):
            # full_like uses only the shape of its first operand.
            self._escapes.note_op(operands[1:] if op.name == "full_like" else operands, result.id)

    def record(self, operation: Operation, operands: Sequence[Any], result: Any) -> None:
        """Record an op that dispatch has issued, if it reads a variable or has a watched operand."""
        self._track_escapes(operation.op, operands, result)
        name, watched = operation.op.name, self._watched
        if name == "pick" and operands[0] in self._tuple_entries:
            self._tuple_entries[operands[0]].results[operation.attributes["at"]] = result
            watched.update([result] if _is_differentiable(result) else [])
            return
        if self.is_consumed or not operation.op.has_result or not _is_differentiable(result):
            return
        if name == "read":  # Reading a variable watches it automatically.
            watched.add(operands[0])
        elif operation.returns_resource or watched.isdisjoint(operands):
            return
        watched.add(result)
        parts = result.meta.spec.parts
        results = [None] * len(parts) if parts else [result]
        # A variable is looked up by a read with an index, or else by a gather that is colocated with a plain read.
        is_lookup = name in ("read", "gather") and operation.is_colocated and "pattern" in operation.attributes
        rule = lookup_gradient if is_lookup else REGISTERED_RULE
        self._entries.append(TapeEntry(name, operands, results, operation.attributes, result, bool(parts), rule))
        if parts:
            self._tuple_entries[result] = self._entries[-1]

    def record_control_flow(self, name: str, operands: list[Any], results: list[Any], rule: Any) -> None:
        """Record a traced branch or loop as one entry. `rule` is its gradient rule, or None if it has none."""
        if not (self.is_consumed or self._watched.isdisjoint(operands)):
            self._watched.update(filter(_is_differentiable, results))
            # `name` has no registered rule, so without `rule` the backward pass raises if it reaches this entry.
            rule = rule or REGISTERED_RULE
            self._entries.append(
                TapeEntry(name, operands, results, attributes={}, device=None, has_multiple_results=True, rule=rule)
            )

    def backpropagate(self, targets: list[Tensor], seeds: Sequence[Any], sources: list[Tensor]) -> list[Tensor | None]:
        """Return the gradient for each source, or None if no target depends on it.

        `seeds` holds the initial gradient of each target, in which None stands for ones.
        """
        self.is_consumed = not self._is_persistent
        source_handles = [
            self._watched_handles[id(source)][1] if id(source) in self._watched_handles else _resolve_handle(source)
            for source in sources
        ]
        backward = Backward(list(self._entries), self._watched, source_handles)
        target_handles = list(map(_resolve_handle, targets))
        self._escapes.warn(target_handles, source_handles, backward.dependents)
        if not self._is_persistent:  # Drop these references, so that the backward pass frees each value after its use.
            self._entries, self._watched, self._tuple_entries, self._watched_handles = [], set(), {}, {}
            self._escapes = EscapeTracker()
        pairs = zip(target_handles, seeds, strict=True)
        return backward.run([(handle, seed) for handle, seed in pairs if _is_differentiable(handle)])


def _is_differentiable(handle: Any) -> bool:
    """Return whether a value, or any item of a tuple value, is floating-point or complex."""
    spec = handle.meta.spec
    if spec.parts:
        return not _DIFFERENTIABLE_KINDS.isdisjoint([category(part.dtype) for part in spec.parts])
    return category(spec.dtype) in _DIFFERENTIABLE_KINDS


def _resolve_handle(tensor: Tensor) -> Any:
    """Return a tensor's handle, or its symbol in a trace."""
    return resolve(tensor, CURRENT.get())
