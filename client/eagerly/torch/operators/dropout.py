"""The lowering of dropout. Each call of the converted model draws a new mask.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from eagerly import xp
from eagerly.random import seed_operand
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.table import lowers
from eagerly.xp.arguments import run_op


@lowers("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    # torch treats `train=None` as training.
    if train is False or p == 0:
        return x, xp.ones_like(x, dtype=xp.bool)
    is_kept = run_op("random_mask", x, seed_operand(None), 1 - float(p))
    scale = 1 / (1 - p) if p < 1 else 0
    return x * is_kept * scale, is_kept
