"""The public `GradientTape`, which validates arguments and handles nested structures.

The tape's `Recording` does the recording and the backward pass. It works on flat lists of ordinary tensors, so this
module replaces a tensor on a custom device with its *components*, the tensors that it wraps, and wraps their gradients
in the same way afterwards.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

from eagerly import xp
from eagerly.gradients.backward import full_like_handle, unbroadcast
from eagerly.gradients.recording import Recording
from eagerly.runtime.dispatch import resolve
from eagerly.runtime.handles import CustomHandle, TensorMeta
from eagerly.runtime.scopes import set_temporarily
from eagerly.runtime.state import CURRENT, TAPES
from eagerly.tensors.row_shards import RowShards, ShardedGradient
from eagerly.tensors.structures import Mode, components, flatten, map_tensors
from eagerly.tensors.tensor import Tensor, storage_of, stored_handle
from eagerly.xp.arguments import as_tensor, run_op
from eagerly_core import errors, trees
from eagerly_core.interrupts import InterruptSafeBlock, set_unless_interrupted, update_effect
from eagerly_core.ops.specs import SCALAR_TYPES

_Source = Tensor | RowShards[Any]


class GradientTape(InterruptSafeBlock):
    """Records the ops in a `with` block, so that their results can be differentiated.

    The tape records every op that depends on a variable or on a tensor that was passed to `watch`. To compute higher
    derivatives, call one tape's `gradient` inside the block of another.

    Args:
        persistent: Whether `gradient` may be called more than once. By default, the first call frees the recorded
            values.

    Example:
        ```python
        x = xp.asarray(3.0)
        with eg.GradientTape() as tape:
            tape.watch(x)
            y = x * x
        assert float(tape.gradient(y, x)) == 6
        ```
    """

    def __init__(self, persistent: bool = False) -> None:
        self._recording = Recording(persistent)
        self._trace = CURRENT.get().trace

    def __enter__(self) -> Self:
        if self._recording in TAPES.get():
            raise errors.FailedPreconditionError("This tape is recording already. To nest tapes, create another one.")
        self._trace = CURRENT.get().trace
        set_unless_interrupted(TAPES, (*TAPES.get(), self._recording))
        return self

    def _exit_effect(self) -> Callable[[], object]:
        """Return what `__exit__` calls. It is built from C callables, so Ctrl-C cannot interrupt it halfway."""
        # The blocks of several tapes may end in any order, so this filters the tape out of `TAPES` wherever it is.
        is_other = functools.partial(operator.is_not, self._recording)
        return update_effect(TAPES, functools.partial(filter, is_other), tuple)

    def watch(self, tensors: Any) -> None:
        """Record the ops that depend on these tensors from now on. Variables are watched automatically.

        Args:
            tensors: A tensor, or tensors nested in tuples, lists, dicts and dataclasses. A tensor whose dtype is
                neither floating-point nor complex is ignored.

        Raises:
            InvalidTypeError: A number, an array or None was passed in place of a tensor.
        """
        for component in _components_of(_flatten_tensors(tensors, "watch")[0]):
            self._recording.watch(component)

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """Compute the gradient of the sum of the target's elements with respect to each source.

        No gradient passes through NumPy, `float` or an assignment to a variable. If the target appears to use a value
        that left the tape in one of those ways, this method issues a `RuntimeWarning`.

        Args:
            target: The tensor to differentiate, or a nested structure of tensors.
            sources: A watched tensor, a variable or a sharded variable, or a nested structure of them.
            output_gradients: Weights for the elements of the targets: one value for all targets, or one for each
                target. By default, every weight is 1.

        Returns:
            The gradients, in the structure of `sources`. Each is on its source's device. The gradient is None for a
            source that is not watched, or on which no target depends.

        Raises:
            FailedPreconditionError: The ops were recorded inside a traced function and this call is outside it, or the
                reverse.
            InternalError: The tape is not persistent, and has already computed a gradient.
            InvalidArgumentError: An op between a source and a target has no gradient rule, or the number of output
                gradients does not match the number of targets.
            InvalidTypeError: A target or a source is not a tensor.
        """
        if self._recording.is_consumed:
            raise errors.InternalError("This tape has already computed a gradient. For more, use persistent=True.")
        if self._trace is not CURRENT.get().trace:
            raise errors.FailedPreconditionError(
                "A tape's block and its gradient() call must be both inside a traced function, or both outside."
            )
        targets = _components_of(_flatten_tensors(target, "target")[0])
        flat_sources, structure = _flatten_tensors(sources, "sources")
        with set_temporarily(CURRENT, CURRENT.get().without_custom_device):
            seeds = [None] * len(targets) if output_gradients is None else _seeds(output_gradients, targets)
            gradients = map(_conjugate, self._recording.backpropagate(targets, seeds, _components_of(flat_sources)))
            return trees.rebuild(structure, iter([_assemble(source, gradients.__next__) for source in flat_sources]))


def stop_gradient(x: Tensor, /) -> Tensor:
    """Return a tensor with the same value, which differentiation treats as a constant.

    Args:
        x: The tensor.

    Returns:
        A tensor that equals `x`, and through which no gradient passes.
    """
    return run_op("stop_gradient", as_tensor(x))


def _flatten_tensors(value: Any, argument_name: str) -> tuple[list[_Source], Any]:
    """Return the tensors in a nested argument and its structure, and raise if it has an array in place of a tensor."""
    leaves: list[Any] = []
    structure = flatten(value, leaves, Mode.SHARDED)
    for leaf in [value] if type(value) in SCALAR_TYPES or value is None else leaves:
        if not isinstance(leaf, Tensor | RowShards):
            raise errors.InvalidTypeError(
                f"A tape needs tensors for {argument_name}, not a {type(leaf).__name__}. Use xp.asarray."
            )
    return leaves, structure


def _components_of(tensors: list[_Source]) -> list[Tensor]:
    """Return `components(tensors)`, in which the components of a sharded variable are its shards."""
    found: list[Tensor] = []
    for tensor in tensors:
        if isinstance(tensor, RowShards):
            found += map(storage_of, tensor.shards)
        else:  # Only a tensor on a custom device needs the traversal in `components`.
            found += components(tensor) if type(stored_handle(tensor)) is CustomHandle else [storage_of(tensor)]
    return found


def _seeds(output_gradients: Any, targets: list[Tensor]) -> list[Tensor]:
    """Return the initial gradient of each target, with the target's shape and dtype."""
    seeds = components(map_tensors(output_gradients, as_tensor)) or [as_tensor(output_gradients)]
    if len(seeds) not in (1, len(targets)):
        raise errors.InvalidArgumentError(f"There are {len(seeds)} output gradients for {len(targets)} targets.")
    # Repeating the list gives a single seed to every target. If each target has its own, `zip` ignores the repeats.
    pairs = zip(seeds * len(targets), targets, strict=False)
    return [_conjugate(unbroadcast(xp.asarray(seed), target, "output_gradients")) for seed, target in pairs]


def _conjugate(gradient: Any) -> Any:
    """Conjugate a complex gradient, so that a step against it reduces a real loss, as in TensorFlow and PyTorch."""
    return xp.conj(gradient) if gradient is not None and gradient.dtype.kind == "c" else gradient


def _assemble(source: _Source, next_gradient: Callable[[], Tensor | None]) -> Tensor | None:
    """Build a source's gradient by calling `next_gradient` once for each of the source's components.

    The result is None if no component has a gradient. Otherwise, a component without a gradient gets zeros.
    """
    if isinstance(source, RowShards):
        parts = [next_gradient() for _ in source.shards]
        return None if all(part is None for part in parts) else ShardedGradient(source, parts)
    if type(stored_handle(source)) is not CustomHandle:
        return next_gradient()
    source_components = components(source)
    component_gradients = [next_gradient() for _ in source_components]
    if all(gradient is None for gradient in component_gradients):
        return None
    gradients = iter(
        [
            full_like_handle(resolve(component, CURRENT.get()), 0) if gradient is None else gradient
            for gradient, component in zip(component_gradients, source_components, strict=True)
        ]
    )

    return _wrap_like(gradients, source)


def _wrap_like(gradients: Iterator[Tensor], like: Tensor) -> Tensor:
    """Take one gradient for each component of `like`, and wrap them for the same custom devices as `like`."""
    handle = stored_handle(like)
    if type(handle) is not CustomHandle:
        return next(gradients)
    payload = map_tensors(handle.payload, functools.partial(_wrap_like, gradients))
    return Tensor(CustomHandle(TensorMeta(handle.meta.spec, device=None, is_resource=False), handle.owner, payload))
