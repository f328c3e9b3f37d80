"""Kernels of the fused ops with which tf_keras's legacy optimisers update a variable and its slots.

A *slot* is a variable in which an optimiser keeps state, such as a velocity.

Each optimiser is written once, as a *rule*: a function that changes arrays in place. The rule's positional parameters
are the inputs of its dense op, in order, beginning with the variables. The dense kernel passes it the variables' own
arrays. The sparse kernel, whose op has the indices after the gradient, passes it copies of those rows, and then stores
them. The rules keep TensorFlow's order of operations, so that they round as it does.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import Array
from eagerly_server.tensorflow.indices import check_indices
from eagerly_server.tensorflow.kernels.table import implements
from eagerly_server.tensorflow.kernels.variable_updates import distinct_batches

Rule = Callable[..., None]


def _optimiser(name: str, variable_count: int, has_sparse_op: bool = True) -> Callable[[Rule], Rule]:
    """Return a decorator that enters a rule in the table as `ResourceApply<name>` and `ResourceSparseApply<name>`."""

    def enter(rule: Rule) -> Rule:
        gradient_index = list(inspect.signature(rule).parameters).index("gradient") - variable_count

        @implements(f"ResourceApply{name}")
        @functools.wraps(rule)  # This shows the table which attributes the rule takes.
        def apply_dense(*inputs: Any, **attributes: bool) -> None:
            variables, operands = inputs[:variable_count], inputs[variable_count:]
            for variable in variables:
                variable.check_matches(operands[gradient_index])
            before, after = _scalars(operands[:gradient_index]), _scalars(operands[gradient_index + 1 :])
            rule(
                *[variable.writable() for variable in variables],
                *before,
                operands[gradient_index],
                *after,
                **attributes,
            )

        @functools.wraps(rule)
        def apply_sparse(*inputs: Any, **attributes: bool) -> None:
            variables, operands = inputs[:variable_count], inputs[variable_count:]
            gradient, rows = operands[gradient_index : gradient_index + 2]
            for variable in variables:
                variable.check_matches(variables[0].read())
            variables[0].check_dtype(gradient)
            _check_sparse_gradient(variables[0].read().shape, gradient, rows)
            before, after = _scalars(operands[:gradient_index]), _scalars(operands[gradient_index + 2 :])
            tables = [variable.writable() for variable in variables]
            for batch in distinct_batches(rows):
                parts = [table[rows[batch]] for table in tables]
                rule(*parts, *before, gradient[batch], *after, **attributes)
                for table, part in zip(tables, parts, strict=True):
                    table[rows[batch]] = part

        if has_sparse_op:
            implements(f"ResourceSparseApply{name}")(apply_sparse)
        return rule

    return enter


def _scalars(hyperparameters: Sequence[Array]) -> list[Any]:
    """Return the hyperparameters as NumPy scalars, whose arithmetic is much faster than that of arrays."""
    for value in hyperparameters:
        if value.ndim:
            raise InvalidArgumentError(f"a hyperparameter must be a scalar, but one has the shape {list(value.shape)}")
    return [value[()] for value in hyperparameters]


def _check_sparse_gradient(shape: tuple[int, ...], gradient: Array, rows: Array) -> None:
    if not shape or rows.ndim != 1 or gradient.shape != rows.shape + shape[1:]:
        raise InvalidArgumentError(
            f"a gradient of the shape {list(gradient.shape)} with indices of the shape {list(rows.shape)} does not "
            f"fit a variable of the shape {list(shape)}"
        )
    check_indices(rows, shape[0])


def _update_average(average: Array, value: Array, decay: Array) -> None:
    """Move an exponential moving average towards a value."""
    change = value - average
    change *= 1 - decay
    average += change


@_optimiser("GradientDescent", variable_count=1, has_sparse_op=False)
def _gradient_descent(weights: Array, rate: Array, gradient: Array) -> None:
    weights -= gradient * rate


@_optimiser("Momentum", variable_count=2)
def _momentum(
    weights: Array, velocity: Array, rate: Array, gradient: Array, momentum: Array, *, use_nesterov: bool = False
) -> None:
    velocity *= momentum
    velocity += gradient
    weights -= gradient * rate + velocity * momentum * rate if use_nesterov else velocity * rate


@_optimiser("KerasMomentum", variable_count=2)
def _keras_momentum(
    weights: Array, velocity: Array, rate: Array, gradient: Array, momentum: Array, *, use_nesterov: bool = False
) -> None:
    step = gradient * rate
    velocity *= momentum
    velocity -= step
    weights += velocity * momentum - step if use_nesterov else velocity


@_optimiser("Adam", variable_count=3, has_sparse_op=False)
def _adam(
    weights: Array,
    mean: Array,
    mean_square: Array,
    beta1_power: Array,
    beta2_power: Array,
    rate: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    gradient: Array,
    *,
    use_nesterov: bool = False,
) -> None:
    _update_average(mean, gradient, beta1)
    _update_average(mean_square, gradient * gradient, beta2)
    direction = gradient * (1 - beta1) + beta1 * mean if use_nesterov else mean
    weights -= direction * (rate * np.sqrt(1 - beta2_power) / (1 - beta1_power)) / (np.sqrt(mean_square) + epsilon)


@_optimiser("AdamWithAmsgrad", variable_count=4, has_sparse_op=False)
def _amsgrad(
    weights: Array,
    mean: Array,
    mean_square: Array,
    peak_square: Array,
    beta1_power: Array,
    beta2_power: Array,
    rate: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    gradient: Array,
) -> None:
    _update_average(mean, gradient, beta1)
    _update_average(mean_square, gradient * gradient, beta2)
    np.maximum(peak_square, mean_square, out=peak_square)
    weights -= mean * (rate * np.sqrt(1 - beta2_power) / (1 - beta1_power)) / (np.sqrt(peak_square) + epsilon)


@_optimiser("AdaMax", variable_count=3, has_sparse_op=False)
def _adamax(
    weights: Array,
    mean: Array,
    norm: Array,
    beta1_power: Array,
    rate: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    gradient: Array,
) -> None:
    _update_average(mean, gradient, beta1)
    np.maximum(beta2 * norm, np.abs(gradient), out=norm)
    weights -= rate / (1 - beta1_power) * (mean / (norm + epsilon))


@_optimiser("AdagradV2", variable_count=2)
def _adagrad(
    weights: Array, squares: Array, rate: Array, epsilon: Array | int, gradient: Array, *, update_slots: bool = True
) -> None:
    if update_slots:
        squares += gradient * gradient
    weights -= gradient * rate / (np.sqrt(squares) + epsilon)


@_optimiser("Adagrad", variable_count=2)
def _adagrad_without_epsilon(
    weights: Array, squares: Array, rate: Array, gradient: Array, *, update_slots: bool = True
) -> None:
    _adagrad(weights, squares, rate, 0, gradient, update_slots=update_slots)


@_optimiser("Adadelta", variable_count=3)
def _adadelta(
    weights: Array, mean_square: Array, step_square: Array, rate: Array, rho: Array, epsilon: Array, gradient: Array
) -> None:
    mean_square[...] = mean_square * rho + gradient * gradient * (1 - rho)
    step = np.sqrt(step_square + epsilon) / np.sqrt(mean_square + epsilon) * gradient
    weights -= step * rate
    step_square[...] = step_square * rho + step * step * (1 - rho)


@_optimiser("RMSProp", variable_count=3)
def _rmsprop(
    weights: Array,
    mean_square: Array,
    velocity: Array,
    rate: Array,
    rho: Array,
    momentum: Array,
    epsilon: Array,
    gradient: Array,
) -> None:
    _update_average(mean_square, gradient * gradient, rho)
    velocity *= momentum
    velocity += gradient * rate / np.sqrt(mean_square + epsilon)
    weights -= velocity


@_optimiser("CenteredRMSProp", variable_count=4)
def _centred_rmsprop(
    weights: Array,
    mean: Array,
    mean_square: Array,
    velocity: Array,
    rate: Array,
    rho: Array,
    momentum: Array,
    epsilon: Array,
    gradient: Array,
) -> None:
    _update_average(mean_square, gradient * gradient, rho)
    _update_average(mean, gradient, rho)
    velocity *= momentum
    velocity += gradient * rate / np.sqrt(mean_square - mean * mean + epsilon)
    weights -= velocity


@_optimiser("FtrlV2", variable_count=3)
def _ftrl(
    weights: Array,
    squares: Array,
    linear: Array,
    gradient: Array,
    rate: Array,
    l1: Array,
    l2: Array,
    shrinkage: Array | int,
    power: Array,
    *,
    multiply_linear_by_lr: bool = False,
) -> None:
    is_rate_valid = rate >= 0 if multiply_linear_by_lr else rate > 0
    if not (is_rate_valid and l1 >= 0 and l2 >= 0 and shrinkage >= 0 and power <= 0):
        raise InvalidArgumentError(
            f"FTRL needs lr > 0, l1 >= 0, l2 >= 0, l2_shrinkage >= 0 and lr_power <= 0, but they are {rate}, {l1}, "
            f"{l2}, {shrinkage} and {power}"
        )
    multiplier, divisor = (rate, 1) if multiply_linear_by_lr else (1, rate)
    old_scale = squares**-power
    squares += gradient * gradient
    scale = squares**-power
    linear += (gradient + 2 * shrinkage * weights) * multiplier - (scale - old_scale) / divisor * weights
    threshold = l1 * multiplier
    unclipped = (threshold * np.sign(linear) - linear) / (scale / divisor + 2 * l2 * multiplier)
    weights[...] = np.where(np.abs(linear) > threshold, unclipped, 0)


@_optimiser("Ftrl", variable_count=3)
def _ftrl_without_shrinkage(
    weights: Array,
    squares: Array,
    linear: Array,
    gradient: Array,
    rate: Array,
    l1: Array,
    l2: Array,
    power: Array,
    *,
    multiply_linear_by_lr: bool = False,
) -> None:
    _ftrl(weights, squares, linear, gradient, rate, l1, l2, 0, power, multiply_linear_by_lr=multiply_linear_by_lr)
