"""Parameter-server training: three client processes update one network that is stored on a worker.

Run `python -m examples.training.parameter_server`.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, wait

from rich.progress import Progress

import eagerly as eg
from eagerly import xp
from examples.training import mlp

CLIENTS = 3


def shared_variables():
    """Return the network's named variables on the parameter server. The first client to call this creates them."""
    with eg.device("/job:ps/task:0"):
        return mlp.layer(64, 64, "hidden") + mlp.layer(64, 10, "output")


@eg.function
def step(variables, pixels, labels):
    with eg.device("/job:localhost"), eg.GradientTape() as tape:
        loss = eg.nn.cross_entropy(mlp.scores(variables, pixels), labels)
    for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
        variable -= mlp.RATE / CLIENTS * gradient
    return loss


def train(coordinator, token, run, index):
    pixels, labels = (xp.asarray(data[index::CLIENTS]) for data in mlp.load()[0])
    with eg.connect(coordinator, token=token, run=run) as ctx:
        variables = shared_variables()
        for _ in range(mlp.STEPS):
            float(step(variables, pixels, labels))
            ctx.agent.increment("steps")


def main():
    pool = ProcessPoolExecutor(CLIENTS, multiprocessing.get_context("spawn"))
    with eg.LocalCluster({"ps": 1}) as cluster, eg.connect(cluster) as ctx, pool:
        connection_arguments = cluster.coordinator_address, cluster.token, cluster.run
        clients = [pool.submit(train, *connection_arguments, index) for index in range(CLIENTS)]
        with Progress() as progress:
            bar = progress.add_task("Training", total=CLIENTS * mlp.STEPS)
            while not progress.finished and not any(client.exception() for client in wait(clients, 0.1).done):
                progress.update(bar, completed=int(ctx.agent.try_get("steps") or 0))
        for client in clients:
            client.result()
        mlp.report(shared_variables(), *mlp.load()[1])


if __name__ == "__main__":
    main()
