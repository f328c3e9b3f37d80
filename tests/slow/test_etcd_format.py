"""Each version of the format in etcd still opens.

The files etcd_format_*.json must never change. Each has the keys of a coordinator, except for the leader's leased key,
with their values in base64. Commit 931d4eb wrote version 1.
"""

import base64
import json
import subprocess
from pathlib import Path

import pytest

import eagerly as eg
from eagerly import errors
from tests.coordination.staging import status_of, task
from tests.coordination.test_format import check_second_format
from tests.support.arrays import W0, W1
from tests.support.etcd import Etcd


def etcd_with_fixture(processes, version):
    etcd = Etcd(processes, 1)
    for key, value in json.loads(Path(__file__).with_name(f"etcd_format_{version}.json").read_text()).items():
        command = ["etcdctl", "--endpoints", etcd.addresses[0], "put", key]
        subprocess.run(command, input=base64.b64decode(value), check=True, timeout=60)
    return etcd


def test_etcd_state_of_the_second_format_opens(processes, keep):
    coordinator = keep(eg.Coordinator(state=etcd_with_fixture(processes, 2).url("released")))
    check_second_format(
        lambda index: keep(eg.Agent(coordinator.address, run="old", task=None if index is None else task(index)))
    )


def test_etcd_state_written_by_the_first_release_opens(processes, keep):
    etcd = etcd_with_fixture(processes, 1)
    coordinator = keep(eg.Coordinator(state=etcd.url("released")))

    assert keep(eg.Agent(coordinator.address, run="other")).list() == {"binary": b"\0\xff"}
    assert keep(eg.Agent(coordinator.address, run="old")).try_get("owned") == b""
    agent = keep(eg.Agent(coordinator.address, run="old", task=W0))
    assert agent.list() == {"config/rate": b"0.1", "steps": b"7"}  # The previous coordinator's ephemeral key is gone.
    members = agent.members().values()
    assert [(member.state, member.incarnation) for member in members] == [("alive", 2), ("alive", 1), ("failed", 1)]
    assert list(members)[2].error == "out of memory"
    with pytest.raises(errors.DeadlineExceededError, match=W1), agent.lock("lock", timeout=0.05):
        pass
    with pytest.raises(errors.FailedPreconditionError, match="already failed"):
        agent.cancel_barrier("b")
    assert agent.increment("steps") == 8
    assert status_of(agent).first_failure.detail == "out of memory"
