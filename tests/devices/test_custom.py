import contextlib

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, MM, M, assert_equals, cpu

NAME = "/job:localhost/replica:0/task:0/device:CUSTOM:{}"


class Logging(eg.CustomDevice):
    def __init__(self, number):
        super().__init__(NAME.format(number))
        self.log = []

    def copy_in(self, tensor):
        self.log.append("in")
        return super().copy_in(tensor)

    def execute(self, op, *inputs):
        self.log.append(op.name)
        return op(*inputs)


@pytest.fixture
def make(keep):
    return lambda number, device_class=Logging: keep(contextlib.closing(device_class(number)))


def test_a_device_name_must_be_complete_and_unused(make):
    make(0)
    with pytest.raises(eg.errors.InvalidArgumentError, match="full name"):
        eg.CustomDevice("/device:CUSTOM:0")
    for taken in (NAME.format(0), cpu(LOCAL)):
        with pytest.raises(eg.errors.AlreadyExistsError):
            eg.CustomDevice(taken)


def test_copies_and_ops_call_their_own_hooks(make):
    custom = make(0)
    x = xp.asarray(M).to_device(custom)
    assert (custom.log, x.device) == (["in"], custom.name)
    with eg.device(custom.name):
        product = x @ x
    assert (custom.log, product.device, (xp.asarray(M) @ M).device) == (["in", "matmul"], custom.name, cpu(LOCAL))
    assert_equals(product, MM)


def test_a_variable_on_a_custom_device_attracts_unplaced_ops(make):
    custom = make(0)
    with eg.device(custom):
        variable = eg.Variable(0)
    value = variable.assign(111).read()
    assert (value.device, int(custom.unwrap(value))) == (custom.name, 111)
    variable.destroy()
    assert custom.log == ["in", "variable", "assign", "read", "destroy"]


def test_an_unplaced_op_follows_its_inputs_to_one_custom_device(make):
    first, second = make(0), make(1)
    x, y = (xp.asarray(M, device=device) for device in (first, second))
    assert (x + x).device == (xp.asarray(M) + x).device == first.name
    with pytest.raises(eg.errors.InvalidArgumentError, match=r"CUSTOM:0 and .*CUSTOM:1"):
        x + y


def test_an_op_placed_elsewhere_needs_a_copy_out_and_a_device_may_refuse_unplaced_ops(make):
    class Closed(Logging):
        attracts_ops = False

        def copy_out(self, value):
            raise eg.errors.UnimplementedError("nothing leaves")

    custom, closed = make(0), make(1, Closed)
    x, y = (xp.asarray(M, device=device) for device in (custom, closed))
    with eg.device(LOCAL):
        assert_equals(x @ x, MM)
        with pytest.raises(NotImplementedError, match="nothing leaves"):
            y @ y
    with pytest.raises(eg.errors.InvalidArgumentError, match="only ops that are placed there"):
        y @ y
    assert custom.log == closed.log == ["in"]


def test_a_custom_device_can_store_any_python_value(make):
    class Halved(Logging):
        def copy_in(self, tensor):
            return {"half": xp.astype(tensor, xp.float16)}

        def copy_out(self, value):
            return xp.astype(value["half"], xp.float32)

        def execute(self, op, *inputs):
            return self.copy_in(op(*map(self.copy_out, inputs)))

    x = xp.asarray(M / 3, device=make(0, Halved))
    rounded = (M / 3).astype(np.float16)
    for double in (xp.add, eg.function(xp.add)):
        assert_equals(double(x, x), (rounded * 2).astype(np.float32))
