"""Read-only views of the state machine, for `eagerly status`, the status page and the metrics.

A *run* is one namespace of keys, locks, members and barriers. An *agent* is a client of the coordinator, and a *member*
is an agent that has registered as a task.
"""

import math
from collections import Counter
from collections.abc import Collection, Set
from typing import NamedTuple

from eagerly_coordination.machine.calls import Call
from eagerly_coordination.machine.registry import with_truncated_error
from eagerly_coordination.machine.run import Run
from eagerly_core import VERSION
from eagerly_core.cluster.names import TaskName
from eagerly_protos.coordination_pb2 import Member, RunStatus, RunSummary

MAX_ROWS = 1000
WAITING_COMMANDS = ("get", "lock", "barrier", "wait_for_all", "alive_tasks")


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
            waited=now - min(call.started for call in calls),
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
        barriers=barriers,
        gets=[wait(key, calls) for key, calls in list(run.keys.waiting.queues.items())[:MAX_ROWS]],
        locks=[
            RunStatus.Lock(
                name=name,
                holder=run.locks.holder(name),
                fence=lock.fence,
                waiters=_labels(run.locks.waiting.calls(name)),
            )
            for name, lock in list(run.locks.held.items())[:MAX_ROWS]
        ],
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
    members: dict[str, int]  # The number of members in each state.
    waits: dict[str, int]  # The number of waiting calls for each command.
    oldest_wait: float  # When the oldest waiting call started, or infinity if no call is waiting.


def totals(runs: Collection[Run]) -> Totals:
    """Count the agents, keys, members and waiting calls of these runs. Watches do not count as waiting calls."""
    states = Counter(record.member.state for run in runs for record in run.registry.records.values())
    calls = [call for run in runs for agent in run.agents.values() for call in agent.waits.values() if call.activity]
    commands = Counter(call.command for call in calls)
    return Totals(
        runs=sum(not run.is_empty for run in runs),
        agents=sum(len(run.agents) for run in runs),
        keys=sum(len(run.keys) for run in runs),
        key_bytes=sum(run.keys.size_bytes for run in runs),
        members={name.lower(): states[state] for name, state in Member.State.items() if state != Member.UNSPECIFIED},
        waits={command: commands[command] for command in WAITING_COMMANDS},
        oldest_wait=min((call.started for call in calls), default=math.inf),
    )
