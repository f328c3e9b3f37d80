"""The rules of the table's ops. In each, `g` is the gradient of the result `y`. They are made of ops, so they nest."""

from eagerly.gradients.registry import RULES
from eagerly.gradients.rules import elementwise, linalg, manipulation, reductions

for _module in (elementwise, linalg, manipulation, reductions):
    RULES.update(_module.RULES)
