"""Converting a recorded tensor to NumPy or Python and using the result as a constant causes a warning.

A value that is only logged causes no warning.
"""

import math
import pickle

import numpy as np
import pytest

import eagerly as eg
from eagerly import nn, xp

pytestmark = pytest.mark.filterwarnings("error")


def gradient(fn):
    x = xp.asarray([0.25, 1.5, 0.75])
    with eg.GradientTape() as tape:
        tape.watch(x)
        target = fn(x)
    return tape.gradient(target, x)


def through_ufunc(x):
    hidden = 2 * np.tanh(x) + 1
    return xp.exp(xp.asarray(hidden)) * x


def through_reduction(x):
    total = np.sum(x)
    return x / total


def through_float(x):
    norm = float(xp.linalg.vector_norm(x))
    return x / norm


def through_array(x):
    values = (x * 3).numpy()
    return xp.sum(xp.asarray(values))


def through_assignment(x):
    state = eg.Variable([0.0, 0.0, 0.0])
    state.assign(x * x)
    return state * x


@pytest.mark.parametrize(
    ("fn", "line"),
    [
        (through_ufunc, "hidden = "),
        (through_reduction, "total = "),
        (through_float, "norm = "),
        (through_array, "values = "),
        (through_assignment, "state.assign"),
        (lambda x: eg.Variable(x * x) * x, "eg.Variable"),
        (lambda x: x * math.exp(x[0]), "math.exp"),
        (lambda x: x / np.linalg.norm(x), "np.linalg.norm"),
        (lambda x: xp.linspace(x[0], x[1], 3), "xp.linspace"),
        (lambda x: pickle.loads(pickle.dumps(x)) * x, "pickle"),
        (lambda x: eg.function(xp.multiply)(x, np.exp(x)), "np.exp"),
    ],
)
def test_a_value_that_returns_as_a_constant_is_reported_with_its_line(fn, line):
    with pytest.warns(RuntimeWarning, match=rf"(?s)gradient is incomplete.*{line}.*stop_gradient") as caught:
        gradient(fn)
    assert [warning.filename for warning in caught] == [__file__]


def test_logging_and_metrics_in_a_training_loop_cause_no_warning():
    random, weights, running, log = np.random.default_rng(0), eg.Variable(np.eye(3)), eg.Variable(0.0), []
    with eg.GradientTape() as tape:
        total = 0.0
        for _ in range(3):
            logits, labels = random.normal(size=(4, 3)) @ weights, np.eye(3)[random.integers(3, size=4)]
            log.append(np.mean(np.argmax(logits, axis=1) == labels.argmax(1)))
            assert np.isfinite(logits).all()
            loss = nn.cross_entropy(logits, labels)
            log += [float(loss), f"{loss:.3f}", repr(loss), logits.numpy(), np.exp(loss), np.mean(logits)]
            running.assign_add(loss)
            total = total + loss / np.sqrt(9.0) * (0.5 if float(loss) > 0 else 1.0)
    assert tape.gradient(total, weights).shape == (3, 3)


@pytest.mark.parametrize("size", [2, 8, 3000])
def test_a_metric_in_the_shape_of_the_labels_causes_no_warning(size):
    random, weights, log = np.random.default_rng(0), eg.Variable(np.eye(3)), []
    inputs, targets = random.normal(size=(2, size, 3))
    one_hot = np.eye(3)[inputs.argmax(axis=1)]
    with eg.GradientTape() as tape:
        outputs = inputs @ weights
        log += [np.abs(outputs - targets).mean(), np.exp(nn.log_softmax(1000 * outputs)).max()]
        loss = xp.mean((outputs - targets) ** 2) + nn.cross_entropy(outputs, one_hot)
    assert tape.gradient(loss, weights).shape == (3, 3)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * np.tanh(eg.stop_gradient(x)),
        lambda x: x * eg.stop_gradient(xp.asarray(np.tanh(x))),
        lambda x: x * (np.tanh(x) > 0),
        lambda x: x * int(x[1]),
        lambda x: x * np.tanh(xp.asarray([1.0, 2.0, 3.0])),
    ],
)
def test_a_deliberate_or_harmless_constant_causes_no_warning(fn):
    assert gradient(fn).shape == (3,)


def test_only_an_escape_between_the_requested_source_and_target_is_reported():
    a, b = eg.Variable(0.5), eg.Variable(3.0)
    with eg.GradientTape(persistent=True) as tape:
        complete, incomplete = a * b, b * np.exp(a)
    assert float(tape.gradient(complete, a)) == 3
    assert float(tape.gradient(incomplete, b)) == np.exp(0.5)
    with pytest.warns(RuntimeWarning, match="incomplete"):
        assert tape.gradient(incomplete, a) is None


def test_an_optimiser_step_inside_a_tape_causes_no_warning():
    weight = eg.Variable(1.0)
    with eg.GradientTape(persistent=True) as tape:
        for _ in range(2):
            weight -= 0.25 * tape.gradient(weight * weight, weight)
    assert float(weight) == 0.25
