"""GradientTape: checks arguments and handles nested structures, and leaves the rest to its `Recording`."""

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
from eagerly.tensors.structures import components, map_tensors
from eagerly.tensors.tensor import Tensor, stored_handle
from eagerly.xp.arguments import as_tensor, run_op
from eagerly_core import errors
from eagerly_core.interrupts import InterruptSafeBlock, set_or_restore, update_effect
from eagerly_core.ops.specs import SCALAR_TYPES


class GradientTape(InterruptSafeBlock):
    """Records the ops of a `with` block that depend on a variable or a watched tensor, to differentiate them.

    Unless it is `persistent`, it answers once. Tapes nest, which gives higher derivatives.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._recording = Recording(persistent)
        self._trace = CURRENT.get().trace

    def __enter__(self) -> Self:
        if self._recording in TAPES.get():
            raise errors.FailedPreconditionError("This tape is recording already. To nest, make another.")
        self._trace = CURRENT.get().trace
        set_or_restore(TAPES, (*TAPES.get(), self._recording))
        return self

    def _exit_effect(self) -> Callable[[], object]:
        # Tapes may be left in any order, so this removes the tape wherever it is among the open ones.
        is_other = functools.partial(operator.is_not, self._recording)
        return update_effect(TAPES, functools.partial(filter, is_other), tuple)

    def watch(self, tensors: Any) -> None:
        """Takes a tensor, or tuples, lists, dicts and dataclasses of them. Only floating dtypes have gradients."""
        for component in _checked_components(tensors, "watch"):
            self._recording.watch(component)

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradient of the sum of the targets, weighted by `output_gradients`, in the structure of the sources.

        Each is on its source's device. A source on which no target depends gets None. A RuntimeWarning reports
        a value that left the tape, through NumPy, `float` or a variable, and that a target then used as a constant.
        """
        if self._recording.is_consumed:
            raise errors.InternalError("This tape has given its gradient. For several, use persistent=True.")
        if self._trace is not CURRENT.get().trace:
            raise errors.FailedPreconditionError(
                "Record a tape and ask it in one place: both inside a traced function, or both outside."
            )
        targets, source_components = _checked_components(target, "target"), _checked_components(sources, "sources")
        with set_temporarily(CURRENT, CURRENT.get().physical):
            seeds = [None] * len(targets) if output_gradients is None else _seeds(output_gradients, targets)
            gradients = iter(map(_conjugate, self._recording.backpropagate(targets, seeds, source_components)))
            return map_tensors(sources, lambda source: _assemble(source, gradients.__next__))


def stop_gradient(x: Tensor, /) -> Tensor:
    """The same value, through which no gradient passes."""
    return run_op("stop_gradient", as_tensor(x))


def _checked_components(value: Any, argument_name: str) -> list[Tensor]:
    def require_tensor(leaf: Any) -> None:
        if not isinstance(leaf, Tensor):
            raise errors.InvalidTypeError(
                f"A tape needs tensors for {argument_name}, not a {type(leaf).__name__}. Use xp.asarray."
            )

    map_tensors(value, require_tensor)
    if type(value) in SCALAR_TYPES or value is None:
        require_tensor(value)
    return components(value)


def _seeds(output_gradients: Any, targets: list[Tensor]) -> list[Tensor]:
    seeds = components(map_tensors(output_gradients, as_tensor)) or [as_tensor(output_gradients)]
    if len(seeds) not in (1, len(targets)):
        raise errors.InvalidArgumentError(f"There are {len(seeds)} output gradients for {len(targets)} targets.")
    pairs = zip(seeds * len(targets), targets, strict=False)
    return [_conjugate(unbroadcast(xp.asarray(seed), target, "output_gradients")) for seed, target in pairs]


def _conjugate(gradient: Any) -> Any:
    """So that, as in TensorFlow and PyTorch, a step against the gradient of a real loss goes downhill."""
    return xp.conj(gradient) if gradient is not None and gradient.dtype.kind == "c" else gradient


def _assemble(source: Tensor, next_gradient: Callable[[], Tensor | None]) -> Tensor | None:
    """For a tensor on a custom device, the gradients of its components are put together likewise."""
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
    handle = stored_handle(like)
    if type(handle) is not CustomHandle:
        return next(gradients)
    payload = map_tensors(handle.payload, functools.partial(_wrap_like, gradients))
    return Tensor(CustomHandle(TensorMeta(handle.meta.spec, None, False), handle.owner, payload))
