"""Gradient rules for convolution and pooling.

In each rule, `y` is the op's result and `g` is the gradient of `y`. The ops that compute these gradients have rules
too, in which `h` is the gradient that the op received. Those rules need no further ops, so derivatives of any order
exist.
"""

from eagerly.gradients.registry import GradientRule, per_input
from eagerly.xp.arguments import run_op

RULES: dict[str, GradientRule | None] = {
    "conv": per_input(
        lambda g, y, x, weight, **window: run_op("conv_input_gradient", g, weight, x, **window),
        lambda g, y, x, weight, **window: run_op("conv_weight_gradient", g, x, weight, **window),
    ),
    "conv_input_gradient": per_input(
        lambda g, y, h, weight, x, **window: run_op("conv", g, weight, **window),
        lambda g, y, h, weight, x, **window: run_op("conv_weight_gradient", h, g, weight, **window),
    ),
    "conv_weight_gradient": per_input(
        lambda g, y, h, x, weight, **window: run_op("conv", x, g, **window),
        lambda g, y, h, x, weight, **window: run_op("conv_input_gradient", h, g, x, **window),
    ),
    "max_pool": lambda g, y, x, **window: run_op("max_pool_gradient", g, x, **window),
    "max_pool_gradient": per_input(lambda g, y, h, x, **window: run_op("max_pool_select", g, x, **window)),
    "max_pool_select": per_input(lambda g, y, values, x, **window: run_op("max_pool_gradient", g, x, **window)),
    "avg_pool": lambda g, y, x, **window: run_op("avg_pool_gradient", g, x, **window),
    "avg_pool_gradient": per_input(lambda g, y, h, x, **window: run_op("avg_pool", g, **window)),
}
