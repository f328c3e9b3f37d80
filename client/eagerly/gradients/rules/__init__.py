"""The gradient rules of the built-in ops. Importing this package registers them.

`registry.py` describes how a rule is called. Rules are written with ordinary ops, so they can be differentiated too.
"""

from eagerly.gradients.registry import RULES
from eagerly.gradients.rules import elementwise, fourier, layers, linalg, manipulation, reductions, windows

for _module in (elementwise, fourier, layers, linalg, manipulation, reductions, windows):
    RULES.update(_module.RULES)
