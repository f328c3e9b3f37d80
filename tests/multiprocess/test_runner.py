"""`run`, MultiProcessRunner and Pool."""

import json
import os
import signal
import socket
import sys
import threading

import psutil
import pytest

import eagerly as eg
from eagerly.testing import MultiProcessRunner, Pool
from tests.support.arrays import W0, W1, W2
from tests.support.waiting import eventually

CHIEF = "/job:chief/task:0"


def forever(task):
    task.agent.insert(f"up/{task.index}/{task.incarnation}", "")
    task.agent.get("never")


def test_each_task_gets_its_arguments_its_identity_and_a_shared_barrier():
    suffix = "!"

    def body(task, greeting):
        config = json.loads(os.environ["TF_CONFIG"])
        assert config["task"] == {"type": task.job, "index": task.index} and config["rpc_layer"] == "grpc"
        assert config["cluster"] == task.cluster.as_dict()
        host, port = config["cluster"][task.job][task.index].split(":")
        with socket.socket() as server:
            server.bind((host, int(port)))
            task.agent.barrier("all")
        names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "EXTRA"]
        return greeting + suffix, *(os.environ[name] for name in names)

    assert eg.testing.run(body, {"worker": 2, "chief": 1}, args=["hi"], env={"EXTRA": "x"}) == {
        task: ("hi!", rank, rank, "3", "127.0.0.1", "x") for task, rank in [(CHIEF, "0"), (W0, "1"), (W1, "2")]
    }


def test_invalid_arguments_are_refused():
    lock = threading.Lock()
    for fn, jobs, expected_message in [
        (forever, {"chief": 2}, "only one chief"),
        (forever, {"worker": 0}, "no task"),
        ("forever", {"worker": 1}, "Give a function"),
        (lambda _: lock, {"worker": 1}, "must be picklable"),
    ]:
        with pytest.raises(eg.errors.InvalidArgumentError, match=expected_message):
            MultiProcessRunner(fn, jobs)
    runner = MultiProcessRunner(lambda _: None, {"worker": 1})
    with pytest.raises(eg.errors.FailedPreconditionError, match="not been started"):
        runner.join()
    runner.start()
    with pytest.raises(eg.errors.FailedPreconditionError, match="already been started"):
        runner.start()
    with pytest.raises(eg.errors.InvalidArgumentError, match=W1):
        runner.kill(W1)
    runner.join()
    for again in (runner.join, lambda: runner.start_task(W0), lambda: runner.restart(W0)):
        with pytest.raises(eg.errors.FailedPreconditionError, match="already been joined"):
            again()


def test_a_childs_exception_is_raised_again_with_the_partial_results(capsys):
    class Refusal(ValueError):
        pass

    def body(task):
        print("from", task.index)
        if task.index == 1:
            raise Refusal("no")
        return task.index

    with pytest.raises(Refusal, match=rf"(?s)no.*{W1} raised.*raise Refusal") as caught:
        eg.testing.run(body, {"worker": 2})
    results = caught.value.results
    assert (results[W0].value, results[W0].exit_code, results[W0].output) == (0, 0, "from 0\n")
    assert (results[W1].error, results[W1].exit_code) == (caught.value, 1)
    assert f"[{W1}] from 1\n" in capsys.readouterr().out


def test_without_check_every_kind_of_exit_is_returned_as_a_result():
    def body(task):
        return [lambda: sys.exit(3), lambda: os._exit(0), threading.Lock, lambda: (yield)][task.index]()

    with MultiProcessRunner(body, {"worker": 4}) as runner:
        results = list(runner.join(check=False).values())
    assert [result.exit_code for result in results] == [3, 0, 1, 1]
    expected_messages = ["SystemExit: 3", "status 0 before its function returned", "cannot be sent", "body never ran"]
    assert all(
        expected_message in str(result.error)
        for expected_message, result in zip(expected_messages, results, strict=True)
    )


def test_after_a_timeout_tasks_are_asked_to_stop_and_then_killed():
    def body(task):
        if task.index == 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return "early" if task.index == 2 else forever(task)

    with MultiProcessRunner(body, {"worker": 3}) as runner:
        runner.agent.get("up/0/1"), runner.agent.get("up/1/1")
        eventually(lambda: not runner.is_alive(W2))
        runner.pause(W0)
        with pytest.raises(TimeoutError, match=r"after 0.1 s waiting for /job:worker/task:0-1") as caught:
            runner.join(0.1)
    assert [(result.value, result.exit_code) for result in caught.value.results.values()] == [
        (None, -15),
        (None, -9),
        ("early", 0),
    ]
    assert str(caught.value).count("in forever") == 2


def test_a_run_time_limit_kills_every_task_even_without_join():
    with MultiProcessRunner(forever, {"worker": 1}, max_run_time=0.2) as runner:
        eventually(lambda: not runner.is_alive(W0))
        with pytest.raises(TimeoutError, match=r"after 0\.2 s"):
            runner.join()


def test_a_requested_kill_is_not_a_failure_and_survivors_are_notified():
    def body(task):
        task.agent.barrier("start")
        if task.index == 1:
            forever(task)
        with pytest.raises(eg.errors.InternalError) as caught:
            task.agent.barrier("end")
        return list(caught.value.missing)

    with MultiProcessRunner(body, {"worker": 2}) as runner:
        runner.agent.get("up/1/1")
        assert runner.is_alive(W1) and runner.exit_code(W1) is None and psutil.pid_exists(runner.pid(W1))
        runner.kill(W1)
        assert not runner.is_alive(W1) and runner.exit_code(W1) == -9
        results = runner.join()
        assert runner.agent.list("up") == {"up/1/1": b""}
    assert (results[W0].value, results[W1].error) == ([W1], None)


def test_tasks_can_be_restarted_paused_and_resumed():
    def body(task):
        task.agent.insert(f"up/{task.incarnation}", "")
        return task.incarnation, task.agent.get("go")

    with MultiProcessRunner(body, {"worker": 1}) as runner:
        runner.agent.get("up/1")
        runner.restart(W0)
        runner.agent.get("up/2")
        runner.pause(W0)
        assert psutil.Process(runner.pid(W0)).status() == psutil.STATUS_STOPPED
        runner.agent.insert("go", "now")
        runner.resume(W0)
        assert runner.join()[W0].value == (2, b"now")


def test_a_task_can_start_late_with_its_own_function_and_cluster_or_run_in_the_parent():
    def body(task, label="first"):
        task.agent.barrier("all")
        return label, list(task.cluster.as_dict()), os.getpid()

    with MultiProcessRunner(body, {"worker": 3}, late=[W1, W2]) as runner:
        assert not runner.is_alive(W1)
        runner.start_task(W1, lambda task, word: body(task, word * 2), args=["la"], cluster={"own": ["127.0.0.1:1"]})
        assert runner.run_in_parent(W2) == ("first", ["worker"], os.getpid())
        assert [result.value[:2] for result in runner.join().values()][:2] == [("first", ["worker"]), ("lala", ["own"])]
    assert "TF_CONFIG" not in os.environ


def test_when_the_chief_ends_the_others_are_stopped():
    def body(task):
        return task.agent.get("up/0/1") if task.job == "chief" else forever(task)

    with MultiProcessRunner(body, {"chief": 1, "worker": 1}, chief_grace=0.1) as runner:
        assert [(result.error, result.exit_code) for result in runner.join().values()] == [(None, 0), (None, -15)]


def test_automatic_restart_covers_failures_and_kills_and_only_the_last_outcome_counts():
    def body(task):
        if task.incarnation == 1:
            raise ValueError("first try")
        return forever(task) if task.incarnation == 2 else "third try"

    with MultiProcessRunner(body, {"chief": 1}, max_restarts=2) as runner:
        runner.agent.get("up/0/2")
        runner.kill(CHIEF)
        assert runner.join()[CHIEF].value == "third try"


def test_restarts_stop_at_their_limit_and_at_a_timeout():
    with MultiProcessRunner(lambda task: {}[task.incarnation], {"worker": 1}, max_restarts=1) as runner:
        assert runner.join(check=False)[W0].error.args == (2,)
    with MultiProcessRunner(forever, {"worker": 1}, max_restarts=100) as runner, pytest.raises(TimeoutError):
        runner.join(0.1)
    assert not runner.is_alive(W0)


def test_a_pool_reuses_its_processes_with_a_fresh_run_each_time():
    def body(task):
        task.agent.insert(f"once/{task.index}", "")
        task.agent.barrier("all")
        print("in", task.agent.run)
        return os.getpid(), sys.greeted

    def greet(task):
        sys.greeted = [*getattr(sys, "greeted", []), task.index]

    with Pool({"worker": 2}, initializer=greet) as pool:
        first = pool.run(body)
        assert [greeted for _, greeted in first.values()] == [[0], [1]]
        with pytest.raises(ZeroDivisionError) as caught:
            pool.run(lambda task: print("dividing") or 1 / task.index)
        assert caught.value.results[W0].output == "dividing\n"
        assert pool.run(body) == first
        with pytest.raises(TimeoutError, match="in forever"):
            pool.run(forever, timeout=0.5)
        assert pool.run(body)[W0][0] != first[W0][0]
        with pytest.raises(eg.errors.UnavailableError, match=f"{W1} exited with status 1"):
            pool.run(lambda task: task.index and os._exit(1))
        with pytest.raises(eg.errors.FailedPreconditionError, match=f"closed when {W1} died"):
            pool.run(body)


def test_a_script_needs_no_main_guard_and_a_notebook_no_file(processes):
    source = "n = 5\ndef body(task): return n * task.index\nprint(eg.testing.run(body, {'worker': 2}))"
    cell = f"import code; code.InteractiveConsole().runsource({'import eagerly as eg; ' + source!r}, '<cell>', 'exec')"
    assert processes.output_of(source) == processes.output_of(cell) == f"{ ({W0: 0, W1: 5}) }\n"


@pytest.mark.parametrize("moment", ["starting", "running"])
def test_killing_the_parent_kills_its_descendants_and_no_other_process(processes, moment):
    bystander = processes.start("sleep", "600")
    parent = processes.script(
        """
        import subprocess
        def body(task):
            subprocess.Popen(["sleep", "600"])
            task.agent.barrier("all")
            task.agent.insert(f"up/{task.index}", "")
            time.sleep(600)
        runner = eg.testing.MultiProcessRunner(body, {"worker": 2}).start()
        print("starting")
        runner.agent.get("up/0")
        runner.pause("/job:worker/task:1")
        print("running")
        time.sleep(600)
        """
    )
    parent.expect(moment)
    descendants = psutil.Process(parent.pid).children(recursive=True)
    assert len(descendants) >= {"starting": 4, "running": 6}[moment]
    parent.kill()
    eventually(lambda: all(map(has_exited, descendants)))
    assert bystander.exit_code is None


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
