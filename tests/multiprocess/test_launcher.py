"""Tests of the `eagerly run` command."""

import os
import signal
import sys
import tempfile
import textwrap

import pytest

from tests.support.arrays import W0, W1
from tests.support.processes import EAGERLY


@pytest.fixture
def launch(processes):
    def start(flags, source, **env):
        program = "import os, signal, sys, time\nimport eagerly as eg\n" + textwrap.dedent(source)
        return processes.start(*EAGERLY, "run", *flags.split(), "--", sys.executable, "-c", program, **env)

    return start


@pytest.mark.parametrize("name", ["x" * 120, "é" * 60, "a b?c%41#"], ids=["long", "long in bytes", "URL characters"])
def test_any_temporary_folder_works(launch, name):
    source = """
        import grpc
        grpc.channel_ready_future(grpc.insecure_channel(os.environ["JAX_COORDINATOR_ADDRESS"])).result(timeout=20)
    """
    with tempfile.TemporaryDirectory(prefix=name, dir="/tmp") as folder:
        job = launch("-n 1", source, TMPDIR=folder)
        assert job.finish() == 0, job.output
        assert os.listdir(folder) == []


def test_each_task_joins_a_fresh_run_and_its_output_is_labelled(launch, coordinator):
    source = """
        agent = eg.Agent.from_env()
        agent.insert(f"rank/{os.environ['RANK']}", "")
        agent.barrier("all")
        print(len(agent.list("rank")), os.environ["WORLD_SIZE"], file=sys.stderr)
    """
    for flags in ["-n 2 --job ps=1", *[f"--job worker=2 --job ps=1 --coordinator {coordinator.address}"] * 2]:
        job = launch(flags, source)
        assert job.finish() == 0, job.output
        assert sorted(job.output.splitlines()[1:]) == [f"[{task}] 3 3" for task in ("/job:ps/task:0", W0, W1)]


def test_the_first_failure_sets_the_exit_status_even_if_another_task_exits_earlier(launch):
    job = launch(
        "-n 3",
        """
        import psutil
        agent, rank = eg.Agent.from_env(), int(os.environ["RANK"])
        agent.insert(f"pid/{rank}", str(os.getpid()))
        agent.barrier("start")
        if rank == 1:
            follower = psutil.Process(int(agent.get("pid/0")))
            agent.close()
            follower.wait()
            sys.exit(7)
        time.sleep(600) if rank == 2 else agent.barrier("end")
        """,
    )
    assert job.finish() == 7
    assert job.output.endswith(f"eagerly: {W1} exited with status 7\n")


@pytest.mark.parametrize(("restarts", "status"), [(1, 128 + signal.SIGKILL), (2, 0)])
def test_a_failed_task_is_started_again_up_to_a_limit(launch, restarts, status):
    source = "if eg.Agent.from_env().incarnation < 3: os.kill(os.getpid(), signal.SIGKILL)"
    job = launch(f"-n 1 --max-restarts {restarts}", source)
    assert job.finish() == status
    assert job.output.count("was killed by SIGKILL, and is started again") == restarts


def test_signals_are_forwarded_to_the_tasks(launch):
    job = launch(
        "-n 2 --max-restarts 5",
        """
        signal.signal(signal.SIGUSR1, lambda *_: print("checkpoint"))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
        print("ready")
        while True: time.sleep(0.05)
        """,
    )
    job.expect("ready"), job.expect("ready")
    job.signal(signal.SIGUSR1)
    job.expect("checkpoint"), job.expect("checkpoint")
    job.signal(signal.SIGTERM)
    assert job.finish() == 5 and "started again" not in job.output


@pytest.mark.parametrize(
    ("arguments", "expected_message"), [(["-n", "2", "no-such-program"], b"Cannot run"), (["true"], b"how many tasks")]
)
def test_bad_arguments_get_an_error_without_a_traceback(processes, arguments, expected_message):
    result = processes.eagerly("run", *arguments)
    assert result.returncode == 1 and expected_message in result.stderr and b"Traceback" not in result.stderr
