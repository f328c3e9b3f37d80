"""A traced function warns when the Python values that it read have changed, and reports unbounded recursion."""

import functools
import gc
import logging
import types
import weakref

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0

pytestmark = pytest.mark.filterwarnings("error")

SCALE = 2.0


class Layer:
    __slots__ = ("owner", "weight")

    def __init__(self, owner):
        self.owner, self.weight = owner, eg.Variable(2.0)

    def __call__(self, x):
        return x * self.weight

    def step(self, x):
        return x


class Model:
    offset = 0.0

    def __init__(self):
        self.layers = [Layer(self), Layer(self)]
        self.scale, self.unused = xp.asarray(2.0), xp.asarray(2.0)
        self.table = np.ones(1000)
        self.config = {"rate": 0.5, "epoch": 0}
        self.options = types.SimpleNamespace(training=True, axes=(0,))
        self.activation = xp.abs
        self.step = self.traces = 0
        self._momentum = 0.75

    @property
    def momentum(self):
        return self._momentum

    @staticmethod
    def rescale(x):
        return x * SCALE

    @eg.function
    def apply(self, x):
        self.traces += 1
        logging.getLogger(__name__).debug("tracing")
        for layer in self.layers:
            x = layer(self.layers[0].step(x))
        if self.options.training:
            x = xp.sum(x * self.table, axis=self.options.axes) * self.config["rate"] * (1 - self.momentum)
        return self.activation(self.rescale(x)) * self.scale + self.offset


@pytest.mark.parametrize(
    ("change", "label"),
    [
        (lambda model: setattr(model, "scale", xp.asarray(7.0)), "self.scale"),
        (lambda model: setattr(model, "offset", 1.0), "self.offset"),
        (lambda model: setattr(model, "_momentum", 0.5), "self._momentum"),
        (lambda model: setattr(model, "activation", lambda x: -x), "self.activation"),
        (lambda model: setattr(model, "activation", xp.tanh), "self.activation"),
        (lambda model: setattr(model.layers[1], "weight", model.layers[1].weight - 1), r"self.layers\[1\].weight"),
        (lambda model: model.layers.__setitem__(0, Layer(model)), r"self.layers\[0\].weight"),
        (lambda model: model.config.update(rate=xp.asarray(0.5)), r"self.config\['rate'\]"),
        (lambda model: setattr(model.options, "training", False), "self.options.training"),
        (lambda model: setattr(model.options, "axes", ()), "self.options.axes"),
        (lambda model: setattr(model, "table", np.zeros(1000)), "self.table"),
        (lambda model: model.table.fill(3), "self.table"),
    ],
)
def test_a_changed_attribute_causes_one_warning_at_the_line_of_the_call(change, label):
    model, one = Model(), xp.asarray(1.0)
    assert float(model.apply(one)) == 2000
    change(model)
    with pytest.warns(RuntimeWarning, match=f"^{label} changed after apply was traced") as caught:
        model.apply(one)
    assert [warning.filename for warning in caught] == [__file__]
    assert float(model.apply(one)) == 2000


def test_a_changed_global_is_found_through_the_functions_that_are_called(monkeypatch):
    model = Model()
    outer = eg.function(functools.partial(lambda inner, x: inner(x), lambda x: model.apply(x)))
    outer(xp.asarray(1.0))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    with pytest.warns(RuntimeWarning, match="^SCALE changed"):
        outer(xp.asarray(1.0))


def test_a_rebound_closure_variable_is_reported_by_a_call_under_a_tape_and_by_saving():
    weight = xp.asarray(1.0)
    called, saved = (eg.function(lambda x: x * weight) for _ in range(2))
    called(2.0), saved(2.0)
    weight = weight - 0.5
    with pytest.warns(RuntimeWarning, match="^weight changed"), eg.GradientTape():
        called(2.0)
    with pytest.warns(RuntimeWarning, match="^weight changed"):
        saved.to_bytes(2.0)


def test_an_attribute_of_an_argument_is_watched():
    layer, apply = Layer(None), eg.function(lambda layer, x: layer(x))
    apply(layer, 1.0)
    layer.weight = eg.Variable(5.0)
    with pytest.warns(RuntimeWarning, match=r"^args\[0\].weight changed"):
        apply(layer, 1.0)


def test_changes_that_a_trace_follows_or_does_not_depend_on_cause_no_warning():
    model, one = Model(), xp.asarray(1.0)
    model.apply(one)
    model.apply(xp.ones(1))
    model.scale *= 2
    model.layers[0].weight -= 1.5
    model.unused, model.step, model.table = one, 1, np.ones(1000)
    model.config = {"rate": float("0.5"), "epoch": 1}
    assert (float(model.apply(one)), model.traces) == (1000, 2)


def test_a_trace_does_not_keep_alive_an_instance_that_its_attributes_refer_to():
    model = Model()
    model.apply(xp.asarray(1.0))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_recursion_that_depends_on_a_tensor_is_refused_with_advice():
    @eg.function
    def factorial(n):
        return eg.cond(n > 1, lambda: n * factorial(n - 1), lambda: n)

    @eg.function
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    with pytest.raises(eg.errors.ResourceExhaustedError, match=r"Tracing factorial.*eg.while_loop"):
        factorial(xp.asarray(5))
    with pytest.raises(eg.errors.ResourceExhaustedError, match="Tracing power"):
        power(xp.asarray(2), 0)
    assert int(power(xp.asarray(2), 10)) == 1024


def test_a_method_that_is_reached_through_super_is_searched():
    class Shifted(Layer):
        def __call__(self, x):
            return super().__call__(x) + 1

    apply = eg.function(layer := Shifted(None))
    apply(1.0)
    layer.weight = eg.Variable(5.0)
    with pytest.warns(RuntimeWarning, match="^self.weight changed"):
        apply(1.0)


def test_branches_nest_as_deeply_as_a_worker_can_decode_and_no_deeper(ctx):
    @eg.function
    def nested(x, depth):
        return eg.cond(x > 0, lambda: nested(x + 1, depth - 1), lambda: x) if depth else x

    one = xp.asarray(1, device=W0)
    with pytest.raises(eg.errors.ResourceExhaustedError, match="96 nested branches"):
        nested(one, 97)
    assert int(nested(one, 96)) == 97


def test_only_the_captured_arrays_of_a_list_are_watched():
    batches = [{"x": np.full(3, float(number))} for number in range(100)]
    apply = eg.function(lambda x: x * batches[7]["x"])
    apply(1.0)
    batches[8]["x"] += 1
    apply(1.0)
    batches[7]["x"] += 1
    with pytest.warns(RuntimeWarning, match=r"^batches\[7\]\['x'\] changed after"):
        apply(1.0)
