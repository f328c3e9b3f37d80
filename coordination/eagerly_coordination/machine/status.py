"""Read-only views of the state machine, for `eagerly status`, the status page and the metrics.

A *run* is one namespace of keys, locks, members and barriers. An *agent* is a client of the coordinator, and a *member*
is an agent that has registered as a task.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Set
from typing import NamedTuple

from eagerly_coordination.machine.calls import Call
from eagerly_coordination.machine.queues import QueueItems
from eagerly_coordination.machine.registry import with_truncated_error
from eagerly_coordination.machine.run import Run
from eagerly_core import VERSION
from eagerly_core.cluster.names import TaskName
from eagerly_protos.coordination_pb2 import Member, RunStatus, RunSummary

MAX_ROWS = 1000
MAX_ROWS_PER_QUEUE = 100
WAITING_COMMANDS = ("get", "lock", "take", "barrier", "wait_for_all", "alive_tasks")


def summarize(run: Run, now: float) -> RunSummary:
    """Return the run's row in the list of runs."""
    return RunSummary(
        name=run.name,
        keys=len(run.keys),
        members=len(run.registry.records),
        alive=len(run.registry.alive),
        idle=None if run.idle_since is None else now - run.idle_since,
    )


def describe(run: Run, now: float) -> RunStatus:
    """Return the run's members and open waits, with the tasks that each wait is missing."""
    registry, liveness_rounds = run.registry, run.liveness_rounds

    def wait(name: str, calls: Collection[Call], absent: Set[str] = frozenset()) -> RunStatus.Wait:
        return RunStatus.Wait(
            name=name,
            waiters=_labels(calls),
            waited=now - min(call.issued for call in calls),
            missing=registry.explain(absent, copies=MAX_ROWS),
        )

    barriers = [
        wait(name, [calls[0] for calls in current.arrivals.values()], current.absent)
        for name, current in list(run.barriers.open.items())[:MAX_ROWS]
    ]
    if liveness_rounds.waiting_for_all:
        barriers.append(wait("wait_for_all()", liveness_rounds.waiting_for_all, liveness_rounds.unregistered()))
    for among, arrivals in liveness_rounds.alive_tasks_rounds.items():
        barriers.append(
            wait("alive_tasks()", [calls[0] for calls in arrivals.values()], liveness_rounds.absent_from_round(among))
        )
    # The locks that have waiters come first, so that a list that is cut still has them.
    lock_names = dict.fromkeys([*run.locks.waiting.queues, *run.locks.held])
    queue_names = dict.fromkeys([*run.queues.by_name, *run.queues.takers])
    lengths = {
        "barriers": len(run.barriers.open),
        "gets": len(run.keys.waiting.queues),
        "locks": len(lock_names),
        "queues": len(queue_names),
    }
    return RunStatus(
        run=run.name,
        version=VERSION,
        now=now,
        strict=registry.settings.strict,
        error=registry.settings.error.message,
        keys=len(run.keys),
        members=[
            with_truncated_error(registry.records[task].member) for task in sorted(registry.records, key=TaskName.parse)
        ],
        unregistered=registry.explain(liveness_rounds.unregistered()),
        deaths=registry.settings.deaths,
        first_failure=run.history.first_failure,
        preemptions=itertools.islice(run.preemptions.describe(copies=MAX_ROWS), MAX_ROWS),
        barriers=barriers,
        gets=[wait(key, calls) for key, calls in list(run.keys.waiting.queues.items())[:MAX_ROWS]],
        locks=[_describe_lock(run, name, now) for name in itertools.islice(lock_names, MAX_ROWS)],
        queues=[_describe_queue(run, name, now) for name in itertools.islice(queue_names, MAX_ROWS)],
        omitted={name: length - MAX_ROWS for name, length in lengths.items() if length > MAX_ROWS},
    )


def _describe_lock(run: Run, name: str, now: float) -> RunStatus.Lock:
    lock = run.locks.held[name]
    holder = run.agents[lock.agent]
    waited_by_label: dict[str, float] = {}
    for call in run.locks.waiting.calls(name):
        waited_by_label.setdefault(call.agent.label, now - call.issued)
    activities = (call.activity for call in holder.waits.values() if call.activity)
    return RunStatus.Lock(
        name=name,
        holder=holder.label,
        fence=lock.fence,
        waiters=list(waited_by_label),
        waited=waited_by_label.values(),
        held=now - lock.granted if lock.HasField("granted") else None,
        host=holder.host,
        pid=holder.pid,
        activity="disconnected, and may yet come back" if holder.stream is None else next(activities, ""),
    )


def _describe_queue(run: Run, name: str, now: float) -> RunStatus.Queue:
    items, takers = run.queues.by_name.get(name, QueueItems()), run.queues.takers.get(name, ())
    held_items = []
    for item in itertools.islice(items.held.values(), MAX_ROWS_PER_QUEUE):
        assert item.holding is not None
        held_items.append(
            RunStatus.Queue.HeldItem(
                holder=run.agents[item.holding.agent].label,
                held_for=now - item.holding.since,
                deliveries=item.deliveries,
                lease_left=run.queues.leases.remaining(item),
            )
        )
    return RunStatus.Queue(
        name=name,
        waiting=len(items.waiting),
        held=len(items.held),
        held_items=held_items,
        takers=_labels(takers),
        waited=next((now - call.issued for call in takers), 0.0),
    )


def _labels(calls: Collection[Call]) -> list[str]:
    """Return the labels of the agents that made these calls, in order and without duplicates."""
    return list(dict.fromkeys(call.agent.label for call in calls))


class Totals(NamedTuple):
    """Counts over all runs, for the metrics."""

    runs: int
    agents: int
    keys: int
    key_bytes: int
    queue_items: dict[str, int]  # The number of items that are "waiting", and of those that are "held".
    queue_bytes: int
    members: dict[str, int]  # The number of members in each state.
    waits: dict[str, int]  # The number of waiting calls for each command.
    oldest_wait: float  # When the oldest waiting call started, or infinity if no call is waiting.


def totals(runs: Collection[Run]) -> Totals:
    """Count the agents, keys, items, members and waiting calls of these runs. Watches do not count as waiting calls."""
    states = Counter(record.member.state for run in runs for record in run.registry.records.values())
    calls = [call for run in runs for agent in run.agents.values() for call in agent.waits.values() if call.activity]
    commands = Counter(call.command for call in calls)
    queues = [items for run in runs for items in run.queues.by_name.values()]
    return Totals(
        runs=sum(not run.is_empty for run in runs),
        agents=sum(len(run.agents) for run in runs),
        keys=sum(len(run.keys) for run in runs),
        key_bytes=sum(run.keys.size_bytes for run in runs),
        queue_items={
            "waiting": sum(len(items.waiting) for items in queues),
            "held": sum(len(items.held) for items in queues),
        },
        queue_bytes=sum(run.queues.size_bytes for run in runs),
        members={name.lower(): states[state] for name, state in Member.State.items() if state != Member.UNSPECIFIED},
        waits={command: commands[command] for command in WAITING_COMMANDS},
        # A consumer that waits for work is idle, not stuck.
        oldest_wait=min((call.issued for call in calls if call.command != "take"), default=math.inf),
    )
