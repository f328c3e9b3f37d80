"""The local task serves every context of the process, and each queued op keeps the context that issued it."""

import pytest

import eagerly as eg
from eagerly import xp


def store_after_gate():
    eg.keys.insert("result", eg.keys.get("gate", (), xp.uint8) + 1)


@pytest.mark.parametrize("issue", [store_after_gate, eg.function(store_after_gate)], ids=["eager", "traced"])
def test_a_queued_key_op_uses_the_run_that_issued_it(coordinator, issue):
    with eg.connect(coordinator.address, run="first") as first:
        issue()
        with eg.connect(coordinator.address, run="second") as second:
            issue()
            second.agent.insert("gate", b"\x14")
            first.agent.insert("gate", b"\x0a")
            assert (first.agent.get("result"), second.agent.get("result")) == (b"\x0b", b"\x15")


def test_local_named_variables_belong_to_the_current_contexts_run(coordinator, request):
    name = request.node.name
    with eg.connect(coordinator.address, run="first") as first:
        variable = eg.Variable(1, name=name)
        with eg.connect(coordinator.address, run="second") as second:
            assert name not in second.variables()
            assert int(first.variables()[name]) == 1
        variable.destroy()
