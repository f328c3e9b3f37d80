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
    assert accuracy(capsys.readouterr().out) >= 94


def test_data_parallel_training_that_loses_a_worker_finds_the_weights_that_one_process_does(capsys):
    found = data_parallel.main()
    output = capsys.readouterr().out
    assert output.count("A worker was lost. Resuming from step 50.") == 1
    assert accuracy(output) >= 95

    model = {name: digits.weights(*weights.shape) for name, weights in found.items()}
    optimizer = eg.optimizers.Adam(model, learning_rate=0.02)
    for images, labels in map(digits.batch, range(data_parallel.STEPS)):
        with eg.GradientTape() as tape:
            loss = eg.nn.cross_entropy(data_parallel.predict(model, images), labels)
        optimizer.apply(tape.gradient(loss, model))
    for name, weights in found.items():
        np.testing.assert_allclose(weights, model[name].numpy(), atol=1e-3)
