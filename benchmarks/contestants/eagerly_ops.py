"""Ops, functions and transfers on two eagerly workers."""

import eagerly as eg
from benchmarks.contestants.ops import TransferOps, chained, mlp_problem, serve_ops
from eagerly import xp

FIRST, SECOND = "/job:worker/task:0", "/job:worker/task:1"


@eg.function
def three_tasks(x):
    with eg.device(FIRST):
        y = x + x
    with eg.device(SECOND):
        y = y * y
    with eg.device("/job:localhost"):
        return y + 1


@eg.function
def train_step():
    with eg.GradientTape() as tape:
        with eg.device(FIRST):
            hidden = eg.nn.relu(pixels @ weights[0])
        with eg.device(SECOND):
            loss = eg.nn.cross_entropy(hidden @ weights[1], labels)
    for variable, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
        variable.assign_sub(0.01 * gradient)
    return loss


def double(x):
    with eg.device(x.device):
        return x + x


def last(x):
    with eg.device(x.device):
        return x[-1].numpy()


with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
    ones = xp.ones((4, 4), dtype=xp.float32, device=FIRST)
    pixels, labels, *weights = (
        xp.asarray(array, device=device) for array, device in zip(mlp_problem(), [FIRST, SECOND] * 2, strict=True)
    )
    weights = list(map(eg.Variable, weights))
    serve_ops(
        on_first_worker=lambda: eg.device(FIRST),
        add_up=lambda length: chained(ones, length).numpy(),
        add=lambda: (ones + ones).numpy(),
        three_tasks=lambda: three_tasks(ones).numpy(),
        train_step=lambda: train_step().numpy(),
        transfer_ops=TransferOps(
            lambda x: xp.asarray(x, device=FIRST), lambda x: x.to_device(SECOND), eg.Tensor.numpy, double, last
        ),
        worker_pid=cluster.pid(FIRST),
    )
