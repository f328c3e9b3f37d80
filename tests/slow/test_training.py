import re

import numpy as np
import pytest

import eagerly as eg
from examples.training import data_parallel, digits, model_parallel, parameter_server


def accuracy(output):
    return float(re.search(r"held-out digits: ([\d.]+)%", output)[1])


@pytest.mark.parametrize("example", [model_parallel, parameter_server])
def test_an_example_learns_the_digits(example, capsys):
    example.main()
    assert accuracy(capsys.readouterr().out) >= 90


def test_asynchronous_training_continues_after_a_parameter_server_is_restored(tmp_path):
    with eg.LocalCluster({"ps": 1, "worker": 2}) as cluster, eg.connect(cluster) as ctx:
        table = eg.ShardedVariable(np.zeros(4), ["/job:ps/task:0"] * 2)
        optimizer = eg.optimizers.Adagrad(table, learning_rate=1)

        def step(ids):
            with eg.GradientTape() as tape:
                loss = eg.xp.sum(table[ids])
            optimizer.apply(tape.gradient(loss, table))

        with ctx.executor("worker") as executor:
            list(executor.map(step, [np.array([0, 3, 3])] * 10))
            eg.save(tmp_path, [table, optimizer])
            cluster.restart("/job:ps/task:0")
            eg.restore(tmp_path, [table, optimizer])
            list(executor.map(step, [np.array([0, 3, 3])] * 10))
        assert optimizer.state["sum_of_squares"]["0"].numpy().tolist() == [20, 0, 0, 80]
        np.testing.assert_allclose(table.numpy(), -np.sum(np.arange(1, 21) ** -0.5) * np.array([1, 0, 0, 1]))


def test_data_parallel_training_that_loses_a_worker_finds_the_weights_that_one_process_does(capsys):
    found = data_parallel.main()
    output = capsys.readouterr().out
    assert set(re.findall(r"Resuming from step (\d+)", output)) == {"50"}
    assert accuracy(output) >= 95

    model = {name: digits.weights(*weights.shape) for name, weights in found.items()}
    optimizer = eg.optimizers.Adam(model, learning_rate=0.02)
    for images, labels in map(digits.batch, range(data_parallel.STEPS)):
        with eg.GradientTape() as tape:
            loss = eg.nn.cross_entropy(data_parallel.predict(model, images), labels)
        optimizer.apply(tape.gradient(loss, model))
    for name, weights in found.items():
        np.testing.assert_allclose(weights, model[name].numpy(), atol=1e-3)
