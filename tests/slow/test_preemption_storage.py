"""Preemption on a coordinator whose state is in etcd, or whose disk is full."""

import sys

import pytest

import eagerly as eg
from tests.coordination.conftest import deploy, durable  # noqa: F401
from tests.coordination.staging import task
from tests.coordination.test_full_storage import FillableFile
from tests.coordination.test_preemption import (  # noqa: F401
    at_steps,
    stop_step,
    test_the_agreement_waits_for_a_disconnected_member_across_restarts,
)
from tests.slow.test_etcd import etcd, store  # noqa: F401
from tests.support.relay import Relay
from tests.support.waiting import eventually


@pytest.mark.skipif(sys.platform != "linux", reason="It needs prlimit.")
def test_a_report_that_full_storage_refuses_is_sent_again_without_the_user(processes, fixed_address):
    storage = FillableFile(processes, fixed_address)
    with (
        Relay(storage.address) as relay,
        eg.Agent(storage.address) as observer,
        eg.Agent(relay.address, task=task(0)) as member,
    ):
        at_steps([member], [3])
        relay.lose_replies()
        observer.preempt()
        storage.fill()
        session = member._connection.session
        last_number = session.last_number
        relay.cut()
        eventually(lambda: session.last_number > last_number and not session.unanswered)
        storage.free_space()
        assert stop_step(observer) == 4
