"""Converts a run's status into the JSON document from which `eagerly status` and the status page are drawn.

A *run* is one namespace of keys and barriers in the coordinator, and its *members* are the tasks that have registered
in it. A member that has an address is a *worker*, which holds tensors in one *context* for each connected client.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from eagerly_coordination.agent.results import state_of
from eagerly_coordination.monitoring import torchrun
from eagerly_core.cluster.addresses import Address
from eagerly_core.error_wire import decode_missing
from eagerly_core.errors import EagerlyError
from eagerly_core.network.security import Credentials
from eagerly_core.transport.describe import describe
from eagerly_protos.coordination_pb2 import HistoryEntry, Member, RunHistory, RunStatus

MAX_CONCURRENT_QUERIES = 64
MAX_EVENTS = 10

Document = dict[str, Any]


def document(run: RunStatus, history: RunHistory, torchrun_keys: Mapping[str, bytes]) -> Document:
    """Describe a run as JSON values. Each "age", "waited" and "held_for" is in seconds.

    The document's "workers" is empty until the caller sets it to the result of `workers`. Its "omitted" has the number
    of items that each cut list leaves out.

    Args:
        run: The status that the coordinator reported.
        history: The run's history, of which the document keeps the latest entries.
        torchrun_keys: The run's keys below `torchrun.DIRECTORY`, with their values. torchrun's launchers record
            themselves there, because they are not members.
    """

    def describe_member(member: Member) -> Document:
        details = _optional_fields(member, "incarnation", "address", "version", "error", "host", "pid")
        return {"task": member.task, "state": state_of(member), **details, "age": run.now - member.since}

    def describe_event(entry: HistoryEntry) -> Document:
        details = _optional_fields(entry, "task", "incarnation", "host", "detail")
        return {"kind": kind_of(entry), **details, "age": run.now - entry.time}

    events = history.entries[-MAX_EVENTS:]
    omitted = {**run.omitted, "events": history.dropped + len(history.entries) - len(events)}
    return {
        "run": run.run,
        "version": run.version,
        "recoverable": not run.strict,
        "error": run.error or None,
        "first_failure": describe_event(run.first_failure) if run.HasField("first_failure") else None,
        "keys": run.keys,
        "members": list(map(describe_member, run.members)),
        "unregistered": list(decode_missing(run.unregistered)),
        "torchrun": torchrun.read_jobs(torchrun_keys),
        "deaths": list(map(describe_member, run.deaths)),
        "barriers": [
            {**_describe_wait(barrier), "missing": decode_missing(barrier.missing)} for barrier in run.barriers
        ],
        "gets": list(map(_describe_wait, run.gets)),
        "locks": list(map(_describe_lock, run.locks)),
        "queues": list(map(_describe_queue, run.queues)),
        "preemptions": [
            {
                "task": notice.task or None,
                "age": run.now - notice.since,
                "stop_step": notice.stop_step if notice.HasField("stop_step") else None,
                "missing": decode_missing(notice.missing),
            }
            for notice in run.preemptions
        ],
        "events": list(map(describe_event, events)),
        "workers": [],
        "omitted": {name: number for name, number in omitted.items() if number},
    }


def kind_of(entry: HistoryEntry) -> str:
    """Return the name of the entry's kind. A newer coordinator may send a kind that this version does not know."""
    return HistoryEntry.Kind.Name(entry.kind).lower() if entry.kind in HistoryEntry.Kind.values() else "unknown"


def members_by_urgency(run: Document) -> list[Document]:
    """Return copies of the run's members, with those that need attention first.

    The members that died or failed come first, starting with the earliest. They are followed by the live members that a
    barrier is waiting for, whose state is "late". The "reason" of both kinds says why, and that of the others is empty.
    """
    awaited = {task: reason for barrier in run["barriers"] for task, reason in barrier["missing"].items()}
    lost, late, others = [], [], []
    for member in run["members"]:
        if member["state"] in ("dead", "failed"):
            lost.append({**member, "reason": member["error"] or member["state"]})
        elif member["state"] == "alive" and member["task"] in awaited:
            late.append({**member, "state": "late", "reason": awaited[member["task"]]})
        else:
            others.append({**member, "reason": ""})
    return [*sorted(lost, key=lambda member: -member["age"]), *late, *others]


def live_workers(run: Document) -> list[Document]:
    """Return the live members that have an address, starting with those that a barrier is waiting for."""
    return [member for member in members_by_urgency(run) if member["state"] in ("alive", "late") and member["address"]]


def workers(members: list[Document], credentials: Credentials) -> list[Document]:
    """Query some of the `live_workers` concurrently, for their contexts and their memory use.

    Returns:
        One document for each worker. A worker that cannot be queried has the reason in its "error" field.
    """

    def query_worker(member: Document) -> Document:
        try:
            description = describe(Address.parse(member["address"]), credentials)
        except EagerlyError as error:
            return {"task": member["task"], "error": str(error), "contexts": []}
        # "op" is the operation that the context is running, and "op_age" is the seconds for which it has run.
        fields = ("client", "run", "connected", "tensors", "bytes", "op", "op_age")
        return {
            "task": member["task"],
            "error": None,
            "contexts": [{name: getattr(context, name) for name in fields} for context in description.contexts],
            "variables": description.variables,
            "bytes": description.variable_bytes + sum(context.bytes for context in description.contexts),
            "memory_limit": description.memory_limit or None,
        }

    with ThreadPoolExecutor(MAX_CONCURRENT_QUERIES) as pool:
        return list(pool.map(query_worker, members))


def _describe_wait(wait: RunStatus.Wait) -> Document:
    return {"name": wait.name, "waiters": list(wait.waiters), "waited": wait.waited}


def _describe_lock(lock: RunStatus.Lock) -> Document:
    return {
        "name": lock.name,
        "holder": lock.holder,
        **_optional_fields(lock, "host", "pid", "activity"),
        "held_for": lock.held if lock.HasField("held") else None,
        "fence": lock.fence,
        "waiters": list(lock.waiters),
        "waited": list(lock.waited),  # An older coordinator reports no times, so this can be empty.
    }


def _describe_queue(queue: RunStatus.Queue) -> Document:
    return {
        "name": queue.name,
        "waiting": queue.waiting,
        "held": queue.held,
        "held_items": [
            {
                "holder": item.holder,
                "held_for": item.held_for,
                "deliveries": item.deliveries,
                "lease_left": item.lease_left if item.HasField("lease_left") else None,
            }
            for item in queue.held_items
        ],
        "takers": list(queue.takers),
        "waited": queue.waited,
    }


def _optional_fields(message: object, *names: str) -> Document:
    """Return these fields of a message, with None in place of an empty string or a zero."""
    return {name: getattr(message, name) or None for name in names}
