"""The released commit, and the stored format, history and backups that came after it."""

import signal

import pytest

import eagerly as eg
from eagerly import errors
from tests.slow.test_release import TOKEN, Client, Revision, released_tree  # noqa: F401
from tests.support.etcd import Etcd
from tests.support.waiting import TEST_TIMEOUT_S, Background, eventually

TOO_NEW = r"has format version 2, and eagerly \S+ reads up to version 1. Upgrade eagerly"


@pytest.fixture
def released(released_tree):  # noqa: F811
    return Revision(released_tree, direct=True)


def test_a_file_is_migrated_by_its_first_write_and_a_restore_evicts_a_released_agent(
    released, processes, fixed_address
):
    state, arguments = processes.folder / "state.db", ("coordinator", "--listen", fixed_address, "--state", "state.db")
    old = released.server(processes, *arguments)
    for command in (["events"], ["backup", "backup.db"]):
        refused = processes.eagerly(*command, "--coordinator", fixed_address, EAGERLY_TOKEN=TOKEN)
        assert refused.returncode == 1 and b"Upgrade" in refused.stderr
    assert not list(processes.folder.glob("*backup*"))

    def wait_across_the_restore():
        with eg.Agent(fixed_address) as agent:
            agent.insert("waiting", "1")
            with pytest.raises(errors.AbortedError, match="restored from a backup"):
                agent.get("never")

    waiting = Background(Client(released, processes).run, wait_across_the_restore)
    with eg.Agent(fixed_address, token=TOKEN) as agent:
        agent.get("waiting", timeout=TEST_TIMEOUT_S)
    old.kill()
    with eg.Coordinator(fixed_address, state=state, token=TOKEN):
        result = processes.eagerly("backup", "backup.db", "--coordinator", fixed_address, EAGERLY_TOKEN=TOKEN)
        assert result.returncode == 0, result.stderr
    before = state.read_bytes()
    released.start(processes, *arguments).expect(TOO_NEW)
    assert state.read_bytes() == before
    with eg.Coordinator(fixed_address, state=processes.folder / "backup.db", token=TOKEN):
        waiting.result()


def test_a_released_standby_never_leads_once_a_current_leader_has_written(released, processes, keep):
    etcd = Etcd(processes, 1)
    arguments = "coordinator", "--listen", "127.0.0.1:0", "--state", etcd.url("mixed")

    def stored_format():
        return etcd.control("get", "--print-value-only", "/mixed/format").stdout.strip()

    old_leader = released.server(processes, *arguments)
    with eg.Agent(old_leader.address, token=TOKEN) as agent:
        agent.increment("n")
        current = keep(eg.Coordinator(state=etcd.url("mixed"), token=TOKEN))
        agent.increment("n")
    assert stored_format() == "eagerly 1"  # A current standby leaves the format and the released leader alone.

    old_leader.signal(signal.SIGTERM)
    old_leader.finish()
    eventually(lambda: etcd.control("get", "/mixed/leader").stdout)  # The current coordinator has won the lease.
    old_standby = released.server(processes, *arguments)
    agent = keep(eg.Agent(f"{old_standby.address},{current.address}", token=TOKEN))
    assert (agent.increment("n"), stored_format()) == (3, "eagerly 2")

    current.stop()
    old_standby.expect(TOO_NEW)
    current.start()  # The released standby keeps the lease although it cannot lead, so this must take it away.
    assert agent.increment("n") == 4
    assert "Leading" not in old_standby.output
