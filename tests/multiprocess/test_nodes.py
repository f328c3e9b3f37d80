"""Tests of `eagerly run` with several nodes, which all run on this machine. Most tasks are cheap shell scripts."""

import json
import os
import signal
import sys

import pytest
from typer.testing import CliRunner

import eagerly as eg
from eagerly.cli import app
from tests.support.processes import EAGERLY
from tests.support.waiting import eventually

# The task succeeds once the file `done` exists.
TASK = 'echo "rank $RANK of $WORLD_SIZE, attempt $EAGERLY_ATTEMPT, pid $$"; until [ -e done ]; do sleep 0.1; done'


@pytest.fixture
def node(processes, coordinator):
    def start(flags, *command, address=coordinator.address):
        meeting = ["--run", "job", "--coordinator", address]
        return processes.start(*EAGERLY, "run", *meeting, *flags.split(), "--", *(command or ["sh", "-c", TASK]))

    return start


def started(launcher, size):
    """Wait for a launcher's next task in a job of this size, and return its rank, attempt and process id."""
    return tuple(map(int, launcher.expect(rf"rank (\d+) of {size}, attempt (\d+), pid (\d+)").groups()))


def test_nodes_form_one_job_with_global_ranks(node, processes, coordinator):
    source = "import json, os; print(json.dumps(dict(os.environ)))"
    first = node("--nnodes 2 -n 2", sys.executable, "-S", "-c", source)
    first.expect(r"waiting for 1 more node \(1 of 2 here")
    mismatched = node("--nnodes 3 -n 1")
    assert mismatched.finish() == 1 and "have `--nnodes 2 --restart all --max-restarts 3`" in mismatched.output
    second = node("--nnodes 2 -n 1 --job chief=1 --advertise localhost", sys.executable, "-S", "-c", source)
    assert (first.finish(), second.finish()) == (0, 0), first.output + second.output

    lines = [line.partition("] ")[2] for line in (first.output + second.output).splitlines() if line.startswith("[")]
    tasks = sorted(map(json.loads, lines), key=lambda env: env["RANK"])
    assert [[env[name] for name in ("EAGERLY_TASK", "RANK", "LOCAL_RANK", "GROUP_RANK")] for env in tasks] == [
        ["/job:chief/task:0", "0", "0", "0"],
        ["/job:worker/task:0", "1", "1", "0"],
        ["/job:worker/task:1", "2", "0", "1"],
        ["/job:worker/task:2", "3", "1", "1"],
    ]
    shared = ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "JAX_COORDINATOR_ADDRESS", "EAGERLY_RUN")
    ((size, master, *_, run),) = {tuple(env[name] for name in shared) for env in tasks}
    assert (size, master) == ("4", "localhost")
    configs = [json.loads(env["TF_CONFIG"]) for env in tasks]
    assert [f"/job:{c['task']['type']}/task:{c['task']['index']}" for c in configs] == [
        e["EAGERLY_TASK"] for e in tasks
    ]
    (cluster,) = {eg.ClusterSpec(config["cluster"]) for config in configs}
    assert [address.split(":")[0] for address in cluster.as_dict()["worker"]] == ["localhost", "127.0.0.1", "127.0.0.1"]
    with pytest.raises(eg.errors.InvalidArgumentError, match="chief/task:0, /job:worker/task:0-2"):
        eg.Agent(coordinator.address, run=run, task="/job:worker/task:3")
    status = CliRunner().invoke(app, ["status", "--coordinator", coordinator.address, "--run", "job"]).output
    assert "attempt 1 succeeded" in status and run in status

    # The name can be used again, with other flags.
    alone = node("--nnodes 3 -n 1 --join-timeout 1")
    assert alone.finish() == 1 and "Gave up after 1 s of waiting" in alone.output


def test_only_failures_use_up_restarts_and_a_spare_replaces_the_first_node(node, coordinator):
    flags = "--nnodes 2 -n 1 --max-restarts 1"
    first = node(flags)
    first.expect("waiting for 1 more node")
    second = node(flags)
    assert started(first, size=2)[:2] == (0, 1)
    *_, pid = started(second, size=2)
    spare = node(flags)
    spare.expect("waiting as a spare")

    os.kill(pid, signal.SIGKILL)
    first.expect("stopping all tasks, because /job:worker/task:1 was killed by SIGKILL")
    assert started(first, size=2)[:2] == (0, 2)
    *_, pid = started(second, size=2)

    # As with a collective, the surviving task fails before the loss of the node is detected.
    first.kill()
    os.kill(pid, signal.SIGKILL)
    assert started(second, size=2)[:2] == (0, 3)
    *_, pid = started(spare, size=2)

    os.kill(pid, signal.SIGTERM)
    for launcher in (second, spare):
        assert launcher.finish() == 128 + signal.SIGTERM
        assert launcher.output.endswith("the job has failed: /job:worker/task:1 was killed by SIGTERM\n")
    runs = json.loads(CliRunner().invoke(app, ["runs", "ls", "--json", "--coordinator", coordinator.address]).output)
    assert [run["name"].partition("-")[0] for run in runs] == ["job", "job.3"]


def test_a_failure_names_the_first_error_even_if_another_task_exits_first(node):
    source = """if True:
        import eagerly as eg, signal
        agent = eg.Agent.from_env()
        if agent.task.endswith("1"):
            agent.report_error("no data")
            signal.pause()
        agent.barrier("start")
    """
    launcher = node("--nnodes 1 -n 2 --max-restarts 0", sys.executable, "-c", source)
    launcher.expect("the job has failed: /job:worker/task:0 .*first error was in /job:worker/task:1: .*no data")
    assert launcher.finish() == 1


def test_an_elastic_job_grows_and_shrinks_and_survives_restarts_of_the_coordinator(node, processes, fixed_address):
    def start():
        return node("--nnodes 1:2 -n 1 --max-restarts 0", address=fixed_address)

    state = processes.folder / "state.db"
    first = start()
    first.expect("waiting to join the run 'job'")
    with eg.Coordinator(fixed_address, state=state):
        assert started(first, size=1)[:2] == (0, 1)
    first.expect("cannot reach the coordinator")
    with eg.Coordinator(fixed_address, state=state):
        second = start()
        first.expect(rf"because the node .*{second.pid}\) joined")
        assert [started(launcher, size=2)[:2] for launcher in (first, second)] == [(0, 2), (1, 2)]
    # This coordinator has lost the state.
    with eg.Coordinator(fixed_address), eg.Agent(fixed_address, run="job") as agent:
        eventually(lambda: len(agent.list("eagerly-run/nodes")) == 2)
        first.signal(signal.SIGTERM)
        assert first.finish() == 128 + signal.SIGTERM
        second.expect(rf"because the node .*{first.pid}\) was lost")
        assert started(second, size=1)[:2] == (0, 3)
        (processes.folder / "done").touch()
        assert second.finish() == 0


def test_restart_all_on_one_machine_uses_processes_that_have_already_imported(processes):
    (processes.folder / "heavy.py").write_text("import os; print('imported in', os.getpid())")
    (processes.folder / "train.py").write_text(
        "import heavy, os, signal, sys\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "print(__name__, sys.argv[1:], 'attempt', os.environ['EAGERLY_ATTEMPT'], 'in', os.getpid())\n"
        "if os.environ['EAGERLY_ATTEMPT'] == '1': signal.pause()\n"
    )
    flags = ["-n", 2, "--restart", "all", "--preload", "json,absent,heavy", "--stop-timeout", 0.1]
    job = processes.start(*EAGERLY, "run", *flags, "--", sys.executable, "-u", "train.py", "--rate", 1)
    pids = [job.expect(r"__main__ \['--rate', '1'\] attempt 1 in (\d+)")[1] for _ in range(2)]
    standbys = {job.expect(r"\[standby\] imported in (\d+)")[1] for _ in range(2)}
    os.kill(int(pids[0]), signal.SIGKILL)
    assert {job.expect(r"task:\d\] __main__ .* attempt 2 in (\d+)")[1] for _ in range(2)} == standbys
    assert job.finish() == 0, job.output
    assert "--preload cannot import absent" in job.output


def test_a_spare_that_ran_nothing_says_so(node, processes):
    first = node("--nnodes 1 -n 1")
    started(first, size=1)
    spare = node("--nnodes 1 -n 1")
    spare.expect("waiting as a spare")
    (processes.folder / "done").touch()
    assert (first.finish(), spare.finish()) == (0, 0)
    assert "did not need this spare" in spare.output and "spare" not in first.output


@pytest.mark.parametrize("flags", ["", "--nnodes 1 --restart one"])
def test_restarting_one_task_says_when_to_restart_all(processes, flags):
    script = 'echo started; [ "$RANK" = 0 ] && exit; exit 4'
    job = processes.start(*EAGERLY, "run", "-n", 2, "--max-restarts", 1, *flags.split(), "--", "sh", "-c", script)
    assert job.finish() == 4
    assert job.output.count("task:1] started") == 2 and job.output.count("use --restart all") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nnodes 3:2 true", "a range such as 2:4"),
        ("--nnodes 0 true", "from 1 to 1,024"),
        ("--nnodes 2 --run job true", "a place to meet"),
        ("--nnodes 2 --coordinator 127.0.0.1:1 true", "a place to meet"),
        ("--nnodes 1 no-such-program", "Cannot run"),
        ("--nnodes 1 --advertise localhost:80 true", "without a port"),
        ("--nnodes 1 --join-timeout nan true", "more than 0"),
        ("--nnodes 1 --max-restarts -1 true", "from 0"),
        ("--tls-ca ca.pem true", "Pass --coordinator"),
        ("--preload json python a.py", "needs --restart all"),
        ("--restart all --preload json sh a.sh", "python SCRIPT"),
        ("--restart all --preload a,,b python a.py", "Name modules"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(arguments, message):
    error = CliRunner().invoke(app, ["run", "-n", "1", *arguments.split()]).exception
    assert isinstance(error, eg.errors.InvalidArgumentError) and message in str(error)


def test_a_record_in_a_newer_format_is_refused(node, join):
    join(run="job").insert("eagerly-run/state", '{"format": 2}')
    launcher = node("--nnodes 2 -n 1")
    assert launcher.finish() == 1 and "same version of eagerly" in launcher.output
