"""Unmodified JAX, using our coordinator as its coordination service."""

import json
import os
import signal
import time

import pytest

import eagerly as eg
from tests.support.waiting import eventually

JOIN = """
import jax
from jax._src.distributed import global_state
rank = int(sys.argv[2])
jax.distributed.initialize(
    sys.argv[1], 3, rank, coordinator_bind_address="127.0.0.1:0", cluster_detection_method="deactivate"
)
client = global_state.client
"""
WORK = """
from jax.experimental import multihost_utils
print("gathered", multihost_utils.process_allgather(jax.numpy.asarray(rank * 10)).tolist())
client.key_value_set(f"rank/{rank}", "here")
for _ in range(2):
    client.wait_at_barrier("all", 60_000)
print("keys", len(client.key_value_dir_get("rank")), sorted(client.get_live_nodes([0, 1, 2])))
client.blocking_key_value_get("go on", 60_000)
jax.distributed.shutdown()
"""
WAIT = """
print("joined")
try:
    client.wait_at_barrier("never", 600_000) if rank < 2 else time.sleep(600)
except jax.errors.JaxRuntimeError as error:
    print("caught", str(error).splitlines()[0])
    time.sleep(float(sys.argv[3]))
    print("alive", sorted(client.get_live_nodes([0, 1, 2])))
"""


def launch(processes, address, body, *arguments):
    return [processes.script(JOIN + body, address, rank, *arguments, JAX_PLATFORMS="cpu") for rank in range(3)]


def test_a_job_runs_twice_on_one_coordinator_and_shows_in_the_command_line(processes):
    server = processes.server(
        "coordinator", "--listen", "127.0.0.1:0", "--stock-listen", "127.0.0.1:0", "--stock-job", "worker=3"
    )
    address, flags = server.expect(r"Stock clients call (\S+)\.")[1], ["--coordinator", server.address]
    for _ in range(2):
        job = launch(processes, address, WORK)
        for process in job:
            process.expect(r"keys 3 \[0, 1, 2\]")
        status = json.loads(processes.eagerly("status", "--json", *flags).stdout)
        assert [member["state"] for member in status["members"]] == ["alive"] * 3
        assert processes.eagerly("kv", "get", "rank/2", *flags).stdout.strip() == b"here"
        processes.eagerly("kv", "put", "go on", "yes", *flags)
        for process in job:
            assert process.finish() == 0, process.output
            assert "gathered [0, 10, 20]" in process.output
        # This key was not written by JAX, so it was kept.
        assert processes.eagerly("kv", "rm", "go on", *flags).returncode == 0


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_killed_process_is_named_to_the_survivors_within_three_seconds(processes, is_strict):
    with eg.Coordinator(stock_listen="127.0.0.1:0", stock_jobs={"worker": 3}, stock_strict=is_strict) as coordinator:
        *survivors, victim = job = launch(processes, coordinator.stock_address, WAIT, 600 if is_strict else 0)
        for process in job:
            process.expect("joined")
        eventually(lambda: b"never" in processes.eagerly("status", "--coordinator", coordinator.address).stdout)
        victim.kill()
        killed_at = time.monotonic()
        for process in survivors:
            process.expect("/job:worker/task:2.*its connection closed")
        assert time.monotonic() - killed_at < 3
        for process in survivors:
            assert (process.finish() != 0) == is_strict, process.output
            assert is_strict or "alive [0, 1]" in process.output


FREEZE = """
from jax.experimental import multihost_utils
multihost_utils.process_allgather(jax.numpy.asarray(rank))
if rank == 2:
    print("idle in", os.getpid())
    time.sleep(600)
elif rank == 1:
    multihost_utils.process_allgather(jax.numpy.asarray(rank))
try:
    client.wait_at_barrier("never", 600_000)
except jax.errors.JaxRuntimeError:
    client.blocking_key_value_get("the other survivor has ended", 600_000)
    time.sleep(8)  # This outlasts the grace period that the peer's exit would start.
    print("alive", sorted(client.get_live_nodes([0, 1, 2])))
"""


def test_a_suspended_peer_terminates_a_survivor_in_a_collective_but_not_one_that_catches_the_error(processes):
    with eg.Coordinator(stock_listen="127.0.0.1:0", stock_jobs={"worker": 3}, heartbeat_timeout=2) as coordinator:
        catcher, stuck, victim = launch(processes, coordinator.stock_address, FREEZE)
        os.kill(int(victim.expect(r"idle in (\d+)")[1]), signal.SIGSTOP)
        stuck.expect("may be stuck in a collective.*/job:worker/task:2")
        assert stuck.finish() != 0
        with eg.Agent(coordinator.address) as agent:
            agent.insert("the other survivor has ended", "yes")
        catcher.expect(r"alive \[0\]")


def test_a_process_outside_the_job_is_refused_without_retrying(processes):
    with eg.Coordinator(stock_listen="127.0.0.1:0", stock_jobs={"worker": 2}) as coordinator:
        outsider = processes.script(JOIN, coordinator.stock_address, 2, JAX_PLATFORMS="cpu")
        assert outsider.finish() != 0  # With retries, the process would run for 300 s.
        assert "There is no process 2" in outsider.output


POLL = """
from jaxlib import _jax

client = _jax.get_distributed_runtime_client(sys.argv[1], 0)
client.connect()
codes = set()
for number in range(10_500):
    try:
        client.blocking_key_value_get(f"absent/{number}", 1)
    except Exception as error:
        codes.add(str(error).partition(":")[0])
client.wait_at_barrier("still works", 60_000)
client.key_value_set("late", "here")
print("polled", codes, client.blocking_key_value_get("late", 60_000))
"""


def test_gets_that_time_out_in_the_client_do_not_use_up_its_waits(processes):
    with eg.Coordinator(stock_listen="127.0.0.1:0", stock_jobs={"worker": 1}) as coordinator:
        processes.script(POLL, coordinator.stock_address).expect("polled {'DEADLINE_EXCEEDED'} here")


SCRIPTED = """
import json
from concurrent.futures import ThreadPoolExecutor
from jaxlib import _jax

if sys.argv[2] == "theirs":
    service = _jax.get_distributed_runtime_service(sys.argv[1], 3)
a, b, c = clients = [_jax.get_distributed_runtime_client(sys.argv[1], rank) for rank in range(3)]
pool = ThreadPoolExecutor(3)

def outcome(call, *arguments):
    try:
        result = call(*arguments)
        return repr(sorted(result) if isinstance(result, dict) else result)
    except Exception as error:
        return str(error).partition(":")[0]

def together(*calls):
    return list(pool.map(lambda call: outcome(*call), calls))

print("outcomes", json.dumps([
    together(*[(client.connect,) for client in clients]),
    outcome(a.key_value_set, "/dir//a/", "1"), outcome(b.blocking_key_value_get, "dir/a", 5000),
    outcome(b.key_value_set, "dir/a", "2"), outcome(b.key_value_set, "dir/a", "3", True),
    outcome(c.key_value_try_get, "dir/a"), outcome(c.key_value_try_get, "absent"),
    outcome(c.blocking_key_value_get, "absent", 50),
    outcome(a.key_value_set_bytes, "dir/sub/b", b"\\0\\xff"), outcome(a.key_value_set, "dir0", ""),
    outcome(b.key_value_dir_get_bytes, "dir"), outcome(b.key_value_dir_get, "dir/sub/b"),
    outcome(a.key_value_increment, "count", 5), outcome(b.key_value_increment, "count", -7),
    outcome(a.key_value_set, "word", "many"), outcome(b.key_value_increment, "word", 1),
    outcome(a.key_value_delete, "dir"), outcome(a.key_value_delete, "dir"),
    outcome(b.key_value_dir_get, "dir"), outcome(b.key_value_try_get, "dir0"),
    together((a.blocking_key_value_get, "late", 5000), (b.key_value_set, "late", "now")),
    [together(*[(client.wait_at_barrier, "all", 5000) for client in clients]) for _ in range(2)],
    together((a.wait_at_barrier, "pair", 5000, [0, 2]), (c.wait_at_barrier, "pair", 5000, [2, 0])),
    outcome(a.wait_at_barrier, "alone", 50), outcome(b.wait_at_barrier, "alone", 5000),
    outcome(a.wait_at_barrier, "not mine", 5000, [1]), outcome(a.wait_at_barrier, "unknown", 5000, [0, 7]),
    together((a.get_live_nodes, [0, 1]), (b.get_live_nodes, [0, 1])), outcome(a.get_live_nodes, [1]),
    together(*[(client.shutdown,) for client in clients]),
]), flush=True)
os._exit(0)
"""


def test_calls_give_the_same_results_as_xlas_own_service(processes, fixed_address):
    with eg.Coordinator(stock_listen="127.0.0.1:0", stock_jobs={"worker": 3}) as coordinator:
        by_eagerly, by_xla = (
            json.loads(processes.script(SCRIPTED, *arguments).expect("outcomes (.*)")[1])
            for arguments in [(coordinator.stock_address, "ours"), (fixed_address, "theirs")]
        )
    assert by_eagerly == by_xla
    assert {"ALREADY_EXISTS", "NOT_FOUND", "DEADLINE_EXCEEDED", "INVALID_ARGUMENT"} <= set(map(str, by_eagerly))
