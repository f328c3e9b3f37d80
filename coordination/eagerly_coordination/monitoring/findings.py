"""Says in a few sentences what is wrong with a run, and what it is waiting for.

These *findings* open the status page and `eagerly status`. They name only the oldest few waits of each kind, and the
tables that follow them list the rest.

A *run* is one namespace of the coordinator, and a *member* is a client that has registered in it as a task. A parameter
named `run` is the dictionary that `document` in `report.py` builds from the run's status.
"""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from eagerly_coordination.monitoring import phrases, torchrun
from eagerly_coordination.monitoring.report import Document, members_by_urgency
from eagerly_coordination.monitoring.text import Name, Text, count
from eagerly_core.cluster.names import fold_tasks
from eagerly_core.text import duration

MAX_FINDINGS_OF_A_KIND = 3
LONG_OP_S = 30.0


class Finding(NamedTuple):
    """One statement about a run."""

    severity: Literal["failure", "wait", "note"]
    text: Text


def headline(run: Document) -> str:
    """Count the run's live members and its keys. Declared tasks that have never registered count as members."""
    alive = sum(member["state"] == "alive" for member in run["members"])
    total = len(run["members"]) + len(run["unregistered"])
    keys = count(run["keys"], "key")
    # A run that only torchrun's launchers use has no members, and "0 of 0 members alive" would mislead.
    return f"{alive:,} of {total:,} members alive, {keys}" if total or not run["torchrun"] else keys


def findings(run: Document) -> list[Finding]:
    """Return the findings in display order: failures, preemption notices, absent tasks, waits and worker problems."""
    preemptions = _first_few(run["preemptions"], _preemption, "preemption notice", run["omitted"].get("preemptions", 0))
    return [*_failures(run), *preemptions, *_absences(run), *_waits(run), *_worker_problems(run)]


def _failures(run: Document) -> Iterator[Finding]:
    first_failure = run["first_failure"]
    lost = [member for member in members_by_urgency(run) if member["state"] in ("dead", "failed")]
    if first_failure is not None:
        severity: Literal["failure", "note"] = "failure" if lost or run["error"] else "note"
        yield Finding(severity, f"First failure, {duration(first_failure['age'])} ago: {phrases.event(first_failure)}")
    if run["error"]:
        yield Finding("failure", run["error"])
    if len(lost) > 1:
        yield Finding("failure", f"Dead or failed: {fold_tasks(member['task'] for member in lost)}")
    elif lost and not _is_about(first_failure, lost[0]):  # Otherwise the first finding has named this member.
        (member,) = lost
        verb = "died" if member["state"] == "dead" else "failed"
        yield Finding("failure", f"{phrases.with_process(member['task'], member)} {verb}: {member['reason']}")


def _is_about(event: Document | None, member: Document) -> bool:
    return event is not None and (event["task"], event["incarnation"]) == (member["task"], member["incarnation"])


def _absences(run: Document) -> Iterator[Finding]:
    if run["unregistered"]:
        yield Finding("wait", f"Never registered: {fold_tasks(run['unregistered'])}")
    for job in run["torchrun"]:
        is_complete = len(job["nodes"]) >= job["expected"] and all(node["state"] == "alive" for node in job["nodes"])
        yield Finding("note" if is_complete else "wait", torchrun.headline(job))


def _waits(run: Document) -> Iterator[Finding]:
    def oldest_first(waits: list[Document]) -> list[Document]:
        return sorted(waits, key=lambda wait: -wait["waited"])

    contended = [lock for lock in run["locks"] if lock["waiters"]]
    contended.sort(key=lambda lock: -max(lock["waited"], default=0))
    yield from _first_few(oldest_first(run["barriers"]), _barrier, "open barrier", run["omitted"].get("barriers", 0))
    yield from _first_few(contended, _lock, "contended lock")
    yield from _first_few(oldest_first(run["gets"]), _get, "awaited key", run["omitted"].get("gets", 0))
    unserved = [queue for queue in run["queues"] if queue["waiting"] and not queue["held"]]
    yield from _first_few(unserved, _queue, "unserved queue")


def _worker_problems(run: Document) -> Iterator[Finding]:
    if silent := [worker["task"] for worker in run["workers"] if worker["error"]]:
        yield Finding("wait", f"Registered, but not answering: {fold_tasks(silent)}")
    ops = [{**context, "task": worker["task"]} for worker in run["workers"] for context in worker["contexts"]]
    long_ops = sorted((op for op in ops if op["op"] and op["op_age"] >= LONG_OP_S), key=lambda op: -op["op_age"])
    yield from _first_few(long_ops, _op, "long op")


def _first_few(
    items: list[Document], describe: Callable[[Document], Text], noun: str, omitted: int = 0
) -> Iterator[Finding]:
    """Describe the first few items, and count the rest. `omitted` counts further items that the document lacks."""
    for item in items[:MAX_FINDINGS_OF_A_KIND]:
        yield Finding("wait", describe(item))
    remaining_count = len(items[MAX_FINDINGS_OF_A_KIND:]) + omitted
    if remaining_count:
        yield Finding("wait", f"And {count(remaining_count, f'more {noun}')}.")


def _preemption(notice: Document) -> Text:
    opening = f"Preemption: {notice['task'] or 'the run'} got a notice {duration(notice['age'])} ago."
    if notice["stop_step"] is not None:
        return f"{opening} The members stop at step {notice['stop_step']}"
    if not notice["missing"]:
        return f"{opening} No member has called should_stop yet"
    missing = phrases.missing(notice["missing"])
    return f"{opening} The members cannot agree on a step to stop at until they hear from {missing}"


def _barrier(barrier: Document) -> Text:
    missing = phrases.missing(barrier["missing"])
    separator = ":\n" if "\n" in missing else " "
    return "The barrier ", Name(barrier["name"]), f" has waited {duration(barrier['waited'])} for{separator}{missing}"


def _lock(lock: Document) -> Text:
    held_for = "" if lock["held_for"] is None else f" for {duration(lock['held_for'])}"
    activity = f", which is {lock['activity']}" if lock["activity"] else ""
    holder = phrases.with_process(lock["holder"], lock)
    waiters = phrases.waiters(lock["waiters"])
    return "The lock ", Name(lock["name"]), f" has been held{held_for} by {holder}{activity}. It blocks {waiters}"


def _get(get: Document) -> Text:
    waiters = phrases.waiters(get["waiters"])
    return (
        "Nobody has inserted the key ",
        Name(get["name"]),
        f". It has blocked {waiters} for {duration(get['waited'])}",
    )


def _queue(queue: Document) -> Text:
    return "The queue ", Name(queue["name"]), f" has {count(queue['waiting'], 'item')}, and nobody is taking them"


def _op(op: Document) -> Text:
    return f"{op['task']} has been running the op ", Name(op["op"]), f" for {duration(op['op_age'])}"
