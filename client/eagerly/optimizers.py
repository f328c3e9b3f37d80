"""Optimisers, which update variables from their gradients.

```python
import eagerly as eg

weights = eg.Variable([3.0, -2.0])
optimizer = eg.optimizers.AdamW([weights], learning_rate=0.1, weight_decay=0.01)
for _ in range(100):
    with eg.GradientTape() as tape:
        loss = eg.xp.sum(weights**2)
    optimizer.apply(tape.gradient(loss, [weights]))
```

An update consists of ordinary ops, so it works eagerly and in traced functions. The ops run on the device of the
variable, whatever the current device scope is, and the optimiser's state for that variable is stored there too. The
formulas are those of `torch.optim`. A sparse gradient changes only its own rows of the variable and of the state.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.devices.sharded import ShardedVariable, from_shards, shard_gradients
from eagerly.runtime.handles import CustomHandle
from eagerly.tensors.indices import normalise
from eagerly.tensors.row_shards import on_device_of
from eagerly.tensors.sparse import sparse_parts
from eagerly.tensors.structures import MAX_DEPTH
from eagerly.tensors.tensor import Tensor, stored_handle
from eagerly.tensors.variable import Variable
from eagerly.xp.arguments import as_tensor, run_op
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.specs import DType, category

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer"]


class Optimizer:
    """The base class of the optimisers, for annotations and `isinstance`. Construct one of its subclasses."""

    def __init__(
        self, variables: Any, learning_rate: float | Variable, slot_names: Sequence[str], counts_steps: bool = False
    ) -> None:
        # A *slot* is one piece of state with the shape of its variable, such as a momentum.
        self._learning_rate = _checked_learning_rate(learning_rate)
        self._variables = _checked_variables(variables)
        self._slots = {
            slot_name: {name: _create_slot(variable) for name, variable in self._variables.items()}
            for slot_name in slot_names
        }
        # The shards of a variable share one counter, so that a checkpoint fits any number of shards.
        self._steps = {name: _create_counter(variable) for name, variable in self._variables.items() if counts_steps}

    @property
    def learning_rate(self) -> float | Variable:
        """The learning rate as it was given. To change it during training, give a variable and assign to that."""
        return self._learning_rate

    @property
    def state(self) -> dict[str, Any]:
        """The variables that hold the optimiser's state, which `save` and `restore` use.

        Each kind of state maps the names of the trained variables to their state, as in `state["momentum"]["dense/0"]`.
        A name joins the keys and positions that lead to the variable in `variables`. A learning rate that is a variable
        is included as "learning_rate". The trained variables themselves are not included.
        """
        state: dict[str, Any] = {slot_name: dict(slots) for slot_name, slots in self._slots.items()}
        if self._steps:
            state["step"] = dict(self._steps)
        if isinstance(self._learning_rate, Variable):
            state["learning_rate"] = self._learning_rate
        return state

    def apply(self, gradients: Any) -> None:
        """Update each variable from its gradient. The call returns without waiting for the updates.

        Args:
            gradients: The gradients, in the same structure as the optimiser's variables, which is how
                `GradientTape.gradient` returns them. A variable whose gradient is None is left unchanged, and so is its
                state.

        Raises:
            InvalidArgumentError: The structure or a shape does not match the variables, or every gradient is None.
                Nothing is updated.
            InvalidTypeError: A gradient is not a tensor or an array of real numbers. Nothing is updated.
        """
        for name, gradient in _checked_gradients(gradients, self._variables).items():
            self._update(name, gradient)

    def _update(self, name: str, gradient: Tensor) -> None:
        """Update one variable and its state, shard by shard."""
        variable, step = self._variables[name], None
        gradients = shard_gradients(variable, gradient) if isinstance(variable, ShardedVariable) else [gradient]
        for index, (shard, shard_gradient) in enumerate(zip(_shards_of(variable), gradients, strict=True)):
            if shard_gradient is None:
                continue
            with _beside(shard):
                # Without state, an update is linear in the gradient, so repeated rows need not be summed first.
                rows = _Rows(shard, shard_gradient, sums_repeats=bool(self._slots))
                if step is None and self._steps:
                    step = _count_step(self._steps[name], rows.gradient)
                slots = [_shards_of(slots[name])[index] for slots in self._slots.values()]
                direction = self._direction(rows, shard, slots, step)
                rate: float | Tensor = self._learning_rate
                if isinstance(rate, Variable):
                    rate = _bring(rate, direction.dtype)
                # Adding the change, instead of assigning the result, preserves the updates of concurrent steps.
                rows.add(shard, direction * -rate)

    def _direction(self, rows: _Rows, variable: Variable, slots: list[Variable], step: Tensor | None) -> Tensor:
        """Update the slots, and return the amount to subtract from the rows for a learning rate of 1.

        Args:
            rows: The rows to update, with their gradient.
            variable: The variable or the shard that is being updated.
            slots: Its slots, in the order of their names in the constructor.
            step: The number of this update, starting from 1, or None if the optimiser does not count steps.
        """
        raise NotImplementedError


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    An update computes `velocity = momentum * velocity + gradient`, and subtracts `learning_rate * velocity`.

    Args:
        variables: The variables to train: a floating-point `Variable` or `ShardedVariable`, or several nested in
            tuples, lists, dicts and dataclasses.
        learning_rate: The step size, as a number or a scalar variable.
        momentum: The share of the velocity that an update keeps. With 0, the optimiser has no state.

    Raises:
        InvalidArgumentError: A setting is out of range, there are no variables, or one of them appears twice.
        InvalidTypeError: `variables` holds anything but floating-point variables, or a setting is not a number.
    """

    def __init__(self, variables: Any, learning_rate: float | Variable = 0.001, *, momentum: float = 0.0) -> None:
        self._momentum = _checked_setting("momentum", momentum, below=1)
        super().__init__(variables, learning_rate, ["momentum"] if self._momentum else [])

    def _direction(self, rows: _Rows, variable: Variable, slots: list[Variable], step: Tensor | None) -> Tensor:
        if not slots:
            return rows.gradient
        velocity = self._momentum * rows.read(slots[0]) + rows.gradient
        rows.write(slots[0], velocity)
        return velocity


class Adagrad(Optimizer):
    """Adagrad, which divides each element's gradient by the root of the sum of its squared gradients so far.

    Rows that are rarely updated keep a large step size, which suits embedding tables.

    Args:
        variables: The variables to train: a floating-point `Variable` or `ShardedVariable`, or several nested in
            tuples, lists, dicts and dataclasses.
        learning_rate: The step size, as a number or a scalar variable.
        eps: Added to the divisor, to keep it above zero.

    Raises:
        InvalidArgumentError: A setting is out of range, there are no variables, or one of them appears twice.
        InvalidTypeError: `variables` holds anything but floating-point variables, or a setting is not a number.
    """

    def __init__(self, variables: Any, learning_rate: float | Variable = 0.01, *, eps: float = 1e-10) -> None:
        self._eps = _checked_eps(eps)
        super().__init__(variables, learning_rate, ["sum_of_squares"])

    def _direction(self, rows: _Rows, variable: Variable, slots: list[Variable], step: Tensor | None) -> Tensor:
        rows.add(slots[0], xp.square(rows.gradient))
        return rows.gradient / (xp.sqrt(rows.read(slots[0])) + self._eps)


class Adam(Optimizer):
    """Adam, which divides a moving average of the gradient by the root of a moving average of its square.

    Both averages start at zero, and are corrected for that bias by the number of updates that the variable has had.

    Args:
        variables: The variables to train: a floating-point `Variable` or `ShardedVariable`, or several nested in
            tuples, lists, dicts and dataclasses.
        learning_rate: The step size, as a number or a scalar variable.
        betas: The share of each average that an update keeps: first for the gradient, and then for its square.
        eps: Added to the divisor, to keep it above zero.

    Raises:
        InvalidArgumentError: A setting is out of range, there are no variables, or one of them appears twice.
        InvalidTypeError: `variables` holds anything but floating-point variables, or a setting is not a number.
    """

    def __init__(
        self,
        variables: Any,
        learning_rate: float | Variable = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not (isinstance(betas, Sequence) and len(betas) == 2):
            raise InvalidTypeError(f"betas is {betas!r}. Give a pair of numbers, such as (0.9, 0.999).")
        self._betas = [_checked_setting(f"betas[{index}]", beta, below=1) for index, beta in enumerate(betas)]
        self._eps = _checked_eps(eps)
        super().__init__(variables, learning_rate, ["first_moment", "second_moment"], counts_steps=True)

    def _direction(self, rows: _Rows, variable: Variable, slots: list[Variable], step: Tensor | None) -> Tensor:
        corrected = []
        for slot, beta, sample in zip(slots, self._betas, [rows.gradient, xp.square(rows.gradient)], strict=True):
            average = beta * rows.read(slot) + (1 - beta) * sample
            rows.write(slot, average)
            # In float32, `1 - 0.999**step` would have only four correct digits.
            corrected.append(average / xp.astype(1 - beta ** _bring(step, xp.float64), average.dtype))
        return corrected[0] / (xp.sqrt(corrected[1]) + self._eps)


class AdamW(Adam):
    """Adam with decoupled weight decay: an update also subtracts `learning_rate * weight_decay * variable`.

    Args:
        variables: The variables to train: a floating-point `Variable` or `ShardedVariable`, or several nested in
            tuples, lists, dicts and dataclasses.
        learning_rate: The step size, as a number or a scalar variable.
        betas: The share of each moving average that an update keeps: first for the gradient, and then for its square.
        eps: Added to the divisor, to keep it above zero.
        weight_decay: The strength of the decay. With a sparse gradient, only that gradient's rows decay.

    Raises:
        InvalidArgumentError: A setting is out of range, there are no variables, or one of them appears twice.
        InvalidTypeError: `variables` holds anything but floating-point variables, or a setting is not a number.
    """

    def __init__(
        self,
        variables: Any,
        learning_rate: float | Variable = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        self._weight_decay = _checked_setting("weight_decay", weight_decay)
        super().__init__(variables, learning_rate, betas=betas, eps=eps)

    def _direction(self, rows: _Rows, variable: Variable, slots: list[Variable], step: Tensor | None) -> Tensor:
        return super()._direction(rows, variable, slots, step) + self._weight_decay * rows.read(variable)


class _Rows:
    """The rows of a variable that one gradient updates: all rows for a dense gradient, and its own for a sparse one.

    The methods access those rows in the variable or in one of its slots, so each formula is written once for both kinds
    of gradient. Create and use the object in the scope of the variable's device.

    A sparse gradient may name a row several times, and a formula that is not linear needs the sum of those entries.
    Removing the repeats would give a length that depends on data, for which an eager op has to wait. Instead, every
    repeat gets the whole sum. The repeats then compute identical values, so `write` may store any of them, and `add`
    uses only the first.

    Args:
        variable: The variable or the shard that is being updated.
        gradient: Its gradient.
        sums_repeats: Whether to sum the entries of a repeated row. Otherwise `add` adds each of them.

    Attributes:
        gradient: The gradient of the rows, on the variable's device and in the dtype of its slots.
    """

    def __init__(self, variable: Variable, gradient: Tensor, sums_repeats: bool) -> None:
        indices, values = sparse_parts(gradient) or (None, gradient)
        self.gradient = _bring(values, _slot_dtype(variable))
        self._indices = None if indices is None else _bring(indices, xp.int64)
        self._is_first: Tensor | None = None
        if self._indices is not None and sums_repeats:
            self._sum_repeats(self._indices)

    def read(self, variable: Variable) -> Tensor:
        """Return the rows' current values in the dtype of the gradient."""
        values = variable.read() if self._indices is None else variable[self._indices]
        return xp.astype(values, self.gradient.dtype, copy=False)

    def write(self, slot: Variable, values: Tensor) -> None:
        """Replace the rows."""
        if self._indices is None:
            slot.assign(values)
        else:
            slot[self._indices] = values

    def add(self, variable: Variable, values: Tensor) -> None:
        """Add to the rows atomically."""
        if self._indices is None:
            variable.assign_add(values)
        else:
            once = values if self._is_first is None else xp.where(self._is_first, values, 0)
            variable.scatter_add(self._indices, once)

    def _sum_repeats(self, indices: Tensor) -> None:
        order = xp.argsort(indices)
        first_position = order[xp.searchsorted(indices[order], indices)]  # Where each entry's row first occurs.
        index = normalise(first_position, self.gradient.shape)
        sums = run_op("add_at", xp.zeros_like(self.gradient), self.gradient, *index.operands, pattern=index.pattern)
        self.gradient = sums[first_position]
        positions = xp.sort(order)  # Unlike `arange`, this also works in a trace that does not know the length.
        self._is_first = (first_position == positions)[(..., *[None] * (sums.ndim - 1))]


def _beside(variable: Variable) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that places ops on the variable's device, even if a trace does not know it yet."""
    return variable.device if type(stored_handle(variable)) is CustomHandle else on_device_of(variable)


def _bring(value: Any, dtype: DType) -> Tensor:
    """Copy a value to the current device and convert it. The copy is explicit, as `placement="explicit"` requires."""
    return xp.asarray(value, dtype=dtype, copy=True)


def _count_step(counter: Variable, gradient: Tensor) -> Tensor:
    """Add one to the counter unless the gradient fails to compute, and return the new count."""
    one = run_op("after", xp.ones((), dtype=counter.dtype), gradient)
    with _beside(counter):
        return counter.assign_add(_bring(one, counter.dtype)).read()


def _shards_of(variable: Variable | ShardedVariable) -> Sequence[Variable]:
    return variable.shards if isinstance(variable, ShardedVariable) else [variable]


def _slot_dtype(variable: Variable) -> DType:
    """Return at least float32, because squared gradients and `eps` underflow in half precision."""
    return xp.float64 if variable.dtype == xp.float64 else xp.float32


def _create_slot(variable: Variable | ShardedVariable) -> Variable | ShardedVariable:
    shards = []
    for shard in _shards_of(variable):
        with _beside(shard):
            shards.append(Variable(xp.zeros(shard.shape, dtype=_slot_dtype(shard))))
    return from_shards(shards) if isinstance(variable, ShardedVariable) else shards[0]


def _create_counter(variable: Variable | ShardedVariable) -> Variable:
    with _beside(_shards_of(variable)[0]):
        return Variable(xp.zeros((), dtype=xp.int64))


def _by_name(structure: Any, path: tuple[str, ...] = ()) -> list[tuple[str, Any]]:
    """Return each leaf of a nested structure with its name. A leaf that is in no container is named "0"."""
    if len(path) > MAX_DEPTH:
        raise InvalidArgumentError(f"An optimiser's variables and gradients can be nested at most {MAX_DEPTH} deep.")
    children: Mapping[Any, Any]
    if isinstance(structure, Mapping):
        children = structure
    elif isinstance(structure, list | tuple):
        children = dict(zip(getattr(structure, "_fields", range(len(structure))), structure, strict=True))
    elif isinstance(structure, SimpleNamespace):
        children = vars(structure)
    elif dataclasses.is_dataclass(type(structure)):
        children = {field.name: getattr(structure, field.name) for field in dataclasses.fields(structure)}
    else:
        return [("/".join(path) if path else "0", structure)]
    return [pair for key, child in children.items() for pair in _by_name(child, (*path, str(key)))]


def _checked_variables(structure: Any) -> dict[str, Variable | ShardedVariable]:
    """Return the variables by name. None, which may stand for a layer's missing bias, is left out."""
    variables: dict[str, Variable | ShardedVariable] = {}
    names: dict[int, str] = {}
    for name, variable in _by_name(structure):
        if variable is None:
            continue
        if not isinstance(variable, Variable | ShardedVariable):
            raise InvalidTypeError(
                f"An optimiser updates variables, and {name!r} is a {type(variable).__name__}. Pass eg.Variable or "
                "eg.ShardedVariable objects, nested in tuples, lists, dicts and dataclasses."
            )
        if category(variable.dtype) != "f":
            raise InvalidTypeError(
                f"An optimiser needs real floating-point variables, and {name!r} is {variable.dtype}."
            )
        if name in variables:
            raise InvalidArgumentError(f"Two variables have the name {name!r}. Change one of their keys.")
        if (other := names.setdefault(id(variable), name)) != name:
            raise InvalidArgumentError(
                f"{other!r} and {name!r} are the same variable, which would be updated twice. List it once."
            )
        variables[name] = variable
    if not variables:
        raise InvalidArgumentError("An optimiser needs at least one variable.")
    return variables


def _checked_gradients(structure: Any, variables: Mapping[str, Variable | ShardedVariable]) -> dict[str, Tensor]:
    """Return the gradients that are not None, by the names of their variables."""
    given = dict(_by_name(structure))
    present = {name: gradient for name, gradient in given.items() if gradient is not None}
    missing = [name for name in variables if name not in given]
    unexpected = [name for name in present if name not in variables]
    if missing or unexpected:
        raise InvalidArgumentError(
            f"The gradients do not have the structure of the optimiser's variables: {len(missing)} missing "
            f"{missing[:5]}, and {len(unexpected)} unexpected {unexpected[:5]}. Pass the same structure to the "
            "optimiser and to tape.gradient."
        )
    if not present:
        raise InvalidArgumentError(
            "Every gradient is None, so there is nothing to update. Compute the loss from the optimiser's variables, "
            "inside the tape's block."
        )
    for name, gradient in present.items():
        if not isinstance(gradient, Tensor | np.ndarray | np.number) or category(gradient.dtype) not in "iuf":
            raise InvalidTypeError(f"The gradient of {name!r} must be a tensor or an array of real numbers.")
        if not _is_compatible(gradient.shape, variables[name].shape):
            raise InvalidArgumentError(
                f"The gradient of {name!r} has the shape {gradient.shape}, and the variable has "
                f"{variables[name].shape}."
            )
    return {name: as_tensor(gradient) for name, gradient in present.items()}


def _is_compatible(shape: Sequence[int | None], expected: Sequence[int]) -> bool:
    """Return whether the shapes are equal, apart from lengths that a trace does not know."""
    return len(shape) == len(expected) and all(
        length in (None, other) for length, other in zip(shape, expected, strict=True)
    )


def _checked_learning_rate(learning_rate: Any) -> float | Variable:
    if not isinstance(learning_rate, Tensor):
        return _checked_setting("learning_rate", learning_rate)
    if not (isinstance(learning_rate, Variable) and learning_rate.shape == () and category(learning_rate.dtype) == "f"):
        raise InvalidTypeError("learning_rate must be a number or a scalar floating-point eg.Variable.")
    return learning_rate


def _checked_eps(eps: Any) -> float:
    if (number := _checked_setting("eps", eps)) == 0:
        raise InvalidArgumentError("eps is 0, so a gradient of zero would give NaN. Give a small positive number.")
    return number


def _checked_setting(name: str, value: Any, below: float = math.inf) -> float:
    """Return a setting as a float, after checking that it is at least 0 and less than `below`."""
    if not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} is a {type(value).__name__}. Give a number.")
    if not 0 <= float(value) < below:
        raise InvalidArgumentError(f"{name} is {value}. It must be at least 0 and less than {below}.")
    return float(value)
