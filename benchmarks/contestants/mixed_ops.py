"""Eleven kinds of everyday op on 4x4 float32. The same lines run on NumPy's arrays and on remote tensors.

The argument is `numpy` or `eagerly`. A measure queues its op many times, and ends when the last result is back.
"""

import contextlib
import sys

import numpy as np

from benchmarks.contestants.measuring import require, serve, timed

KINDS = {
    "two tensors": "x + y",
    "a scalar operand": "x * 0.5",
    "a comparison": "x > y",
    "a unary op": "xp.tanh(x)",
    "a reduction": "xp.sum(x, axis=0)",
    "matmul": "x @ y",
    "reshape": "xp.reshape(x, (2, 8))",
    "slicing": "x[1:3, :2]",
    "where": "xp.where(mask, x, y)",
    "concat": "xp.concat([x, y])",
    "a cast": "xp.astype(x, xp.float64)",
}


def loop_over(line):
    """Return a function that evaluates the line in a plain loop, so that no call of ours is in the time."""
    namespace = {}
    exec(f"def loop(xp, x, y, mask, times):\n for _ in range(times):\n  result = {line}\n return result", namespace)
    return namespace["loop"]


def main():
    x, y = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)
    arrays, loops = (x, y, x > y), {kind: loop_over(line) for kind, line in KINDS.items()}
    with contextlib.ExitStack() as stack:
        xp = np
        if sys.argv[1] == "eagerly":
            import eagerly as eg

            xp = eg.xp
            stack.enter_context(eg.connect(stack.enter_context(eg.LocalCluster({"worker": 1}))))
            stack.enter_context(eg.device("/job:worker/task:0"))
        operands = [xp.asarray(array) for array in arrays]

        def seconds_per_op(kind, times):
            elapsed, result = timed(lambda: np.asarray(loops[kind](xp, *operands, times)))
            require(np.allclose(result, loops[kind](np, *arrays, 1)), kind)
            return elapsed / times

        serve(seconds_per_op)


if __name__ == "__main__":
    main()
