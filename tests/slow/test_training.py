import re

import numpy as np
import pytest

from examples.training import data_parallel, mlp, model_parallel, parameter_server


def accuracy(capsys):
    return float(re.search(r"held-out digits: ([\d.]+)%", capsys.readouterr().out)[1])


@pytest.mark.parametrize("example", [model_parallel, parameter_server])
def test_an_example_learns_the_digits(example, capsys):
    example.main()
    assert accuracy(capsys) >= 95


def test_data_parallel_training_finds_the_weights_that_one_process_does(capsys):
    found = data_parallel.main()
    assert accuracy(capsys) >= 95
    variables, training = mlp.layer(64, 64) + mlp.layer(64, 10), mlp.load()[0]
    for _ in range(mlp.STEPS):
        model_parallel.step(variables, *training)
    for weights, expected in zip(found, variables, strict=True):
        np.testing.assert_allclose(weights, expected.numpy(), atol=1e-3)
