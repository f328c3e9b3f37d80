"""Helpers that bring a run to a known state before a test acts on it."""

import contextlib
import sqlite3
import textwrap
from collections import Counter

import pytest

from eagerly_coordination.agent import requests
from tests.support.waiting import Background, eventually


def task(index):
    return f"/job:worker/task:{index}"


def status_of(agent):
    """Return the status that `eagerly status` prints, without the cost of starting a process."""
    return agent._connection.ask(requests.status())


def waiters(agent, name):
    """Return the waiters of the barrier, key or lock that has this name."""
    status = status_of(agent)
    return [
        waiter
        for wait in (*status.barriers, *status.gets, *status.locks)
        if wait.name == name
        for waiter in wait.waiters
    ]


def await_waiters(agent, name, count=1):
    eventually(lambda: len(waiters(agent, name)) == count)


def arrive(agent, name, **options):
    """Call `agent.barrier` in the background, and return its future once the coordinator has seen the arrival."""
    call = Background(agent.barrier, name, **options)
    eventually(lambda: call.done() or agent.task in waiters(agent, name))
    return call


def together(agents, method, *arguments, **options):
    """Call the named method on all agents concurrently, and return the results."""
    calls = [Background(getattr(agent, method), *arguments, **options) for agent in agents]
    return [call.result() for call in calls]


def failure(call, error_class, match=None):
    """Assert that a background call raises `error_class`, and return the error."""
    with pytest.raises(error_class, match=match) as caught:
        call.result()
    return caught.value


def member_process(processes, address, index, body="time.sleep(600)", **options):
    """Start a process that joins the run and then executes `body`, in which `agent` is defined."""
    start = f"agent = eg.Agent({address!r}, task={task(index)!r}, **{options!r})\nprint('joined')\n"
    process = processes.script(start + textwrap.dedent(body))
    process.expect("joined")
    return process


def coordinator_process(processes, *flags, address="127.0.0.1:0", state="state.db"):
    return processes.server("coordinator", "--listen", address, "--state", state, *flags)


def stored_kinds(path):
    """Count the records of each kind in the state file of a stopped coordinator."""
    with contextlib.closing(sqlite3.connect(path)) as database:
        return Counter(kind for (kind,) in database.execute("SELECT kind FROM records"))
