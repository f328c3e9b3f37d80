"""Four pytest runs at once, five times over, with no failure and no process left."""

import secrets
import sys

import psutil

TESTS = """
import os, socket, subprocess
import pytest

@pytest.mark.multiprocess(worker=3)
def test_ports_and_barriers(task):
    subprocess.Popen(["sleep", "600"])
    port = task.cluster.as_dict()["worker"][task.index].partition(":")[2]
    servers = [socket.socket() for _ in range(1 if task.index else 2)]
    for server, number in zip(servers, [port, os.environ["MASTER_PORT"]]):
        server.bind(("127.0.0.1", int(number)))
        server.listen()
    task.agent.increment("count")
    task.agent.barrier("all")
    assert task.agent.get("count") == b"3"
"""


def test_concurrent_runs_neither_conflict_nor_leak_processes(processes):
    (processes.folder / "test_crowd.py").write_text(TESTS)
    mark = secrets.token_hex(8)
    command = [sys.executable, "-m", "pytest", "-p", "eagerly.pytest_plugin", "-p", "no:cacheprovider"]
    for _ in range(5):
        runs = [processes.start(*command, CROWD=mark, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1") for _ in range(4)]
        for run in runs:
            assert run.finish() == 0 and "1 passed" in run.output, run.output
    assert [
        process for process in psutil.process_iter(["environ"]) if (process.info["environ"] or {}).get("CROWD") == mark
    ] == []
