"""`eagerly coordinator`, `kv`, `worker` and `cluster`."""

import json
import signal

import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import MM, W0, W1, M, assert_equals
from tests.support.processes import EAGERLY


def test_kv_commands_write_and_read_keys(processes):
    server = processes.server("coordinator", "--listen", "127.0.0.1:0")
    assert str(processes.folder / "eagerly-state.db") in server.output

    def kv(*arguments, **options):
        return processes.eagerly("kv", *arguments, EAGERLY_COORDINATOR=server.address, **options)

    watcher = processes.start(*EAGERLY, "kv", "watch", "dir", "--coordinator", server.address)
    assert kv("put", "dir/a", "[bold]é\x1b[2J").returncode == 0
    watcher.expect(r"put\tdir/a\t\[bold\]é\\x1b\[2J$")
    assert kv("put", "dir/b", "-", stdin=b"\0\xff\n").returncode == 0
    assert kv("get", "/dir//b").stdout == b"\0\xff\n"
    assert kv("ls", "dir").stdout.decode() == "dir/a\t[bold]é\\x1b[2J\ndir/b\t\\x00\\xff\\n\n"
    again = kv("put", "dir/a", "2")
    assert again.returncode == 1 and b"--overwrite" in again.stderr and b"Traceback" not in again.stderr
    assert b"no key 'dir/a' in the run 'other'" in kv("get", "dir/a", "--run", "other").stderr
    assert kv("rm", "dir").stdout == b"Deleted 2 keys.\n"
    watcher.expect(r"rm\tdir/b$")
    server.signal(signal.SIGTERM)
    assert server.finish() == 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_one_file_starts_every_worker_and_a_signal_stops_each_cleanly(processes, tmp_path, stop):
    spec = eg.ClusterSpec.local({"worker": 2})
    (tmp_path / "cluster.pb").write_bytes(eg.ServerDef(spec, "worker").to_bytes())
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    tf_config = json.dumps({"cluster": spec.as_dict(), "task": {"type": "worker", "index": 0}})
    workers = [
        processes.server("worker", TF_CONFIG=tf_config, EAGERLY_TOKEN="sesame"),
        processes.server("worker", "--server-def", "cluster.pb", "--task", "1", "--token-file", "token"),
    ]
    with eg.connect(spec, token="sesame"), eg.device(W1):
        assert_equals(xp.asarray(M, device=W0) @ M, MM)
        for worker in workers:
            worker.signal(stop)
        assert [worker.finish() for worker in workers] == [0, 0]


def test_a_worker_with_no_address_is_found_through_the_registry(processes, coordinator):
    processes.start(
        *EAGERLY, "worker", "--job", "ps", "--task", "3", "--coordinator", coordinator.address, "--run", "r"
    )
    with eg.connect(coordinator.address, run="r", wait_for={"ps": 1}):
        assert_equals(xp.asarray(M, device="/job:ps/task:3"), M)


def test_the_cluster_command_prints_worker_commands_that_work(processes):
    cluster = processes.start(*EAGERLY, "cluster", "--job", "worker=2")
    cluster.expect("Ctrl-C")
    commands = [line for line in cluster.output.splitlines() if line.startswith(("export", "python"))]
    client = processes.start("sh", "-ec", "\n".join(commands).replace("python -c", f"{EAGERLY[0]} -c"))
    assert client.finish() == 0 and "/job:worker/replica:0/task:1/device:CPU:0" in client.output
    cluster.signal(signal.SIGINT)
    assert cluster.finish() == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["worker"], b"Say which task this is"),
        (["worker", "--job", "w", "--listen", "0.0.0.0:0"], b"Refusing to listen"),
        (["coordinator", "--listen", "7411"], b"'host:port'"),
        (["cluster", "--job", "worker"], b"--job worker=2"),
    ],
)
def test_a_mistake_gets_one_line_of_advice(processes, arguments, expected_message):
    result = processes.eagerly(*arguments)
    assert result.returncode == 1 and expected_message in result.stderr and result.stderr.count(b"\n") == 1


@pytest.mark.parametrize("command, argument", [("kv get", "KEY"), ("kv put", "KEY"), ("check", "FILE")])
def test_a_missing_argument_is_named(processes, fixed_address, command, argument):
    done = processes.eagerly(*command.split(), EAGERLY_COORDINATOR=fixed_address)
    assert done.returncode == 2
    assert f"Missing argument '{argument}'".lower() in done.stderr.decode().lower()
