"""A run's history and `eagerly events`."""

import json
import socket
import time
from datetime import datetime
from pathlib import Path

import pytest

from eagerly import errors
from eagerly_coordination import limits
from eagerly_coordination.agent import requests
from eagerly_protos.coordination_pb2 import HistoryEntry
from tests.coordination.staging import status_of, task
from tests.coordination.test_storage import run_sql


def history_of(agent):
    return agent._connection.ask(requests.history())


def kinds(history):
    return [HistoryEntry.Kind.Name(entry.kind).lower() for entry in history.entries]


def test_events_shows_what_happened_and_when_after_a_restart(durable, processes):
    began = time.time()
    first, _ = durable.join(0), durable.join(1)
    first.insert("key", "A write is not an event.")
    durable.join(2).close()
    first.cancel_barrier("unwanted")
    with pytest.raises(errors.DeadlineExceededError):
        first.barrier("late", timeout=0.01)
    durable.join(1).report_error("out of\nmemory \x1b[31m")
    durable.restart()

    document = json.loads(processes.eagerly("events", "--json", "--coordinator", durable.address).stdout)
    events = document["events"]
    assert [(event["kind"], event["task"], event["incarnation"]) for event in events] == [
        *[("joined", task(index), 1) for index in range(3)],
        ("left", task(2), 1),
        ("barrier_cancelled", None, None),
        ("barrier_failed", None, None),
        ("died", task(1), 1),
        ("joined", task(1), 2),
        ("failed", task(1), 2),
    ]
    assert (document["dropped"], document["first_failure"]) == (0, events[5])
    assert task(1) in events[5]["detail"]
    assert [event["detail"] for event in events[6:8]] == ["replaced by a new incarnation", None]
    assert {event["host"] for event in events if event["task"]} == {socket.gethostname()}
    assert all(began - 1 < event["time"] < time.time() + 1 for event in events)

    _, *rows = processes.eagerly("events", "--coordinator", durable.address).stdout.decode().splitlines()
    assert len(rows) == len(events)
    assert datetime.fromisoformat(rows[0].split()[0]).timestamp() == pytest.approx(events[0]["time"], abs=0.01)
    assert "barrier failed (first failure)" in rows[5]
    assert rows[-1].endswith(r"out of memory \x1b[31m")


def test_the_first_failure_outlasts_every_limit_and_joins_displace_no_failure(durable, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_HISTORY_ENTRIES", 3)
    monkeypatch.setattr(limits, "KEPT_DEATHS", 2)
    reader = durable.join()
    durable.join(0).report_error("Traceback " + "x" * 5000 + " the root cause")
    for index in range(1, 6):
        with durable.join(index) as agent:
            agent.report_error(f"follow-on {index}")
        if index == 3:
            durable.restart()
    for index in (10, 11):
        durable.join(index).close()
    before = history_of(reader)
    durable.restart()

    history = history_of(reader)
    assert history == before
    assert kinds(history) == ["failed"] * 4 + ["left", "joined", "left"]
    assert [entry.detail for entry in history.entries[1:4]] == ["follow-on 3", "follow-on 4", "follow-on 5"]
    assert history.dropped == 16 - 7
    failure = status_of(reader).first_failure
    assert failure == history.first_failure == history.entries[0]
    assert failure.detail.startswith("Traceback") and failure.detail.endswith("the root cause")
    assert len(failure.detail) <= limits.MAX_HISTORY_DETAIL_CHARACTERS


def test_a_strict_runs_failure_follows_its_cause_and_goes_with_the_run(deploy):
    deployment = deploy()
    deployment.join(0, recoverable=False).report_error("NaN")
    reader = deployment.join()
    assert kinds(history_of(reader)) == ["joined", "failed", "run_failed"]
    deployment.join(run="other")._connection.ask(requests.remove_run("default", force=True))
    assert not history_of(deployment.join()).ByteSize()


def test_state_of_the_first_format_gets_its_first_failure_from_its_members(deploy, state):
    run_sql(state, Path(__file__).with_name("format_1.sql").read_text())
    deployment = deploy(state=state)
    agent = deployment.join(0, run="old")
    deployment.restart()
    failure = status_of(agent).first_failure
    assert (failure.task, failure.detail) == (task(2), "out of memory")
    assert kinds(history_of(agent)) == ["failed", "died", "joined"]
