"""The state that the first release kept in etcd still opens.

etcd_format_1.json must never change. It has the keys of a running coordinator of commit 931d4eb, except for the
leader's leased key, with their values in base64.
"""

import base64
import json
import subprocess
from pathlib import Path

import pytest

import eagerly as eg
from eagerly import errors
from tests.support.arrays import W0, W1
from tests.support.etcd import Etcd


def test_etcd_state_written_by_the_first_release_opens(processes, keep):
    etcd = Etcd(processes, 1)
    for key, value in json.loads(Path(__file__).with_name("etcd_format_1.json").read_text()).items():
        command = ["etcdctl", "--endpoints", etcd.addresses[0], "put", key]
        subprocess.run(command, input=base64.b64decode(value), check=True, timeout=60)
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
