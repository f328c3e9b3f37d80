"""Normalisation gives torch's values, gradients and running statistics, and dropout draws fresh masks."""

import numpy as np
import pytest
import torch

import eagerly as eg
from tests.slow.torch_models.operators import assert_same, check_operators, floats, in_groups, sample

X, WEIGHT, BIAS = floats(3, 4, 5), floats(4), floats(4)
RUNNING = floats(4), floats(4, low=0.5)
GROUP_STATISTICS = torch.ops.aten.native_group_norm(X, None, None, 3, 4, 5, 2, 1e-5)[1:]
LAYER_STATISTICS = torch.ops.aten.native_layer_norm(X, [5], None, None, 1e-5)[1:]
ALL = [True] * 3

SAMPLES = {
    "batch_norm": [
        sample(X, WEIGHT, BIAS, None, None, True, 0.1, 1e-5, False),
        sample((X * 200).half(), None, None, None, None, True, 0.1, 1e-5, False),
    ],
    "_native_batch_norm_legit_no_training": [
        sample(X, WEIGHT, BIAS, *RUNNING, 0.1, 1e-3).without_gradient(),
        sample(X.bfloat16(), None, None, *(each.bfloat16() for each in RUNNING), 0.1, 1e-3).without_gradient(),
    ],
    "_native_batch_norm_legit.no_stats": [sample(floats(6, 4), None, BIAS, True, 0.1, 1e-3)],
    "_native_batch_norm_legit_functional": [sample(X, WEIGHT, BIAS, *RUNNING, True, 0.3, 1e-3).without_gradient()],
    "_native_batch_norm_legit": [sample(X, WEIGHT, BIAS, *RUNNING, False, 0.3, 1e-3).without_gradient()],
    "native_group_norm": [sample(X, WEIGHT, BIAS, 3, 4, 5, 2, 1e-3).without_gradient()],
    "group_norm": [sample(X, 2, WEIGHT, BIAS), sample((X * 200).half(), 1)],
    "native_group_norm_backward": [
        sample(floats(3, 4, 5), X, *GROUP_STATISTICS, WEIGHT, 3, 4, 5, 2, ALL).without_gradient()
    ],
    "native_layer_norm_backward": [
        sample(floats(3, 4, 5), X, [5], *LAYER_STATISTICS, floats(5), floats(5), ALL).without_gradient()
    ],
}


@in_groups(SAMPLES)
def test_an_operator_agrees_with_torch(samples, clusters):
    check_operators(samples, clusters)


@pytest.mark.parametrize("training", [False, True])
def test_running_statistics_and_gradients_follow_torch(training, clusters):
    layers = torch.nn.BatchNorm1d(4), torch.nn.Tanh(), torch.nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
    module, seed = torch.nn.Sequential(*layers).double().train(training), floats(3, 4, 5)
    with eg.connect(clusters["numpy"]):
        model = eg.torch.convert(module, (X,), devices="/job:worker/task:0")
        parameters = dict(module.named_parameters())
        for batch in (X, floats(3, 4, 5)):
            with eg.GradientTape() as tape:
                result = model(batch)
                loss = eg.xp.sum(result * seed.numpy())
            gradients = tape.gradient(loss, [model.variables[name] for name in parameters])
            expected = module(batch)
            assert_same(result, expected)
            for pair in zip(gradients, torch.autograd.grad(expected, list(parameters.values()), seed), strict=True):
                assert_same(*pair)
        torch.testing.assert_close(model.state_dict(), dict(module.state_dict()))


class Dropouts(torch.nn.Module):
    def forward(self, x):
        return [torch.native_dropout(x, p, train) for p, train in [(0.25, True), (0.25, True), (1, True), (0.5, False)]]


def test_dropout_draws_a_new_mask_that_its_values_and_gradient_agree_with(clusters):
    x = floats(50, 80, low=1, dtype=torch.float32).numpy()
    for cluster in clusters.values():
        with eg.connect(cluster):
            model, tensor = eg.torch.convert(Dropouts(), (x,), devices="/job:worker/task:0"), eg.xp.asarray(x)
            with eg.GradientTape() as tape:
                tape.watch(tensor)
                (values, mask), (_, second_mask), all_dropped, none_dropped = model(tensor)
            mask = mask.numpy()
            assert abs(mask.mean() - 0.75) < 0.05  # This is seven standard deviations.
            np.testing.assert_allclose(values.numpy(), x * mask / 0.75, 1e-6)
            np.testing.assert_allclose(tape.gradient(values, tensor).numpy(), mask / 0.75, 1e-6)
            assert (mask != second_mask.numpy()).any()
            assert (mask != model(tensor)[0][1].numpy()).any()
            assert not any(each.numpy().any() for each in all_dropped)
            assert (none_dropped[0].numpy() == x).all()
            assert none_dropped[1].numpy().all()
