"""Faults that a task injects with `task.runner`. tests/slow/test_partitions.py has those that need namespaces."""

import os
import signal

import psutil
import pytest

import eagerly as eg
from eagerly.testing import MultiProcessRunner, Pool
from tests.support.arrays import W0, W1, W2


def test_a_task_pauses_kills_and_restarts_tasks_and_gets_clear_errors():
    def body(task):
        if task.index == 1:
            task.agent.insert("pid", str(os.getpid()))
            task.agent.get("never")
        if task.incarnation == 1:
            inject_faults(task)
        return "restarted"

    def inject_faults(task):
        other = psutil.Process(int(task.agent.get("pid")))
        task.runner.pause(W1)
        assert other.status() == psutil.STATUS_STOPPED
        task.runner.resume(W1)
        assert other.status() != psutil.STATUS_STOPPED

        with pytest.raises(eg.errors.InvalidArgumentError, match="not one of this runner's tasks"):
            task.runner.restart(W2)
        with pytest.raises(eg.errors.InvalidArgumentError, match="signal is 'TERM'"):
            task.runner.kill(W1, "TERM")
        with pytest.raises(eg.errors.FailedPreconditionError, match="Pass isolate_network=True"):
            task.runner.partition(W1)

        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            task.runner.kill(task.name, signal.SIGUSR1)
        with pytest.raises(
            eg.errors.FailedPreconditionError
        ):  # The interrupted call's reply is not taken for this one.
            task.runner.heal()

        task.runner.kill(W1)
        assert not other.is_running()
        task.runner.restart(task.name)  # No process is running for a moment, which must not end `join`.

    with MultiProcessRunner(body, {"worker": 2}) as runner:
        results = runner.join()
    assert (results[W0].value, results[W1].exit_code) == ("restarted", -signal.SIGKILL)


def test_a_pool_survives_the_restarts_and_kills_that_its_tasks_ask_for():
    def restart_once(task):
        if task.incarnation == 1:
            task.runner.restart(task.name)
        return task.incarnation, os.environ["INITIALIZED"]

    with Pool({"worker": 1}, initializer=lambda task: os.environ.update(INITIALIZED="yes")) as pool:
        assert pool.run(restart_once) == {W0: (2, "yes")}
        assert pool.run(lambda task: task.runner.kill(task.name) or "survived") == {W0: None}
        assert pool.run(lambda task: os.environ["INITIALIZED"]) == {W0: "yes"}
