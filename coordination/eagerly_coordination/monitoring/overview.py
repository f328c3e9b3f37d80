"""Summarises every run of a coordinator, and ranks the runs that are in trouble first.

A *run* is one namespace of keys, locks, members and barriers, and an *agent* is a client. A *member* is an agent that
has registered as a *task*, which is one numbered process of a job.
These functions read the state machine, so only the I/O thread, which runs the coordinator's event loop, may call them.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from eagerly_coordination.machine.run import Run
from eagerly_coordination.machine.status import WAITING_COMMANDS
from eagerly_core.text import duration
from eagerly_protos.coordination_pb2 import Member

LONG_WAIT_S = 30.0
"""A run is in trouble once a request has waited for this long."""
RECENT_S = 3600.0
"""A run that has had no agent for this long is over, and its problems no longer rank it first."""


class RunOverview(NamedTuple):
    """One run's row in the overview.

    Attributes:
        name: The run's name.
        alive: The number of live members.
        tasks: The number of tasks that the run expects or that have registered.
        keys: The number of keys.
        idle: The seconds for which the run has had no agent, or None if it is in use.
        problems: A phrase for each kind of trouble, such as "2 dead".
        longest_wait: The age in seconds of the oldest waiting request, and what it waits for, if there is one. A wait
            for a queue's next item does not count.
    """

    name: str
    alive: int
    tasks: int
    keys: int
    idle: float | None
    problems: list[str]
    longest_wait: tuple[float, str] | None

    @property
    def is_troubled(self) -> bool:
        """Whether the run has problems, and is in use or was so recently."""
        return bool(self.problems) and (self.idle or 0) < RECENT_S


def rank(runs: Iterable[Run], now: float) -> list[RunOverview]:
    """Return the troubled runs, then the others that are in use, and then the rest. Each group is sorted by name."""
    overviews = []
    for run in runs:
        overview = _summarize(run, now)
        # An empty run is listed only if a request is waiting in it, which may mean a mistyped run name.
        if overview.longest_wait is not None or not run.is_empty:
            overviews.append(overview)
    return sorted(overviews, key=lambda run: (not run.is_troubled, run.idle is not None, run.name))


def _summarize(run: Run, now: float) -> RunOverview:
    registry = run.registry
    states = Counter(registry.records[task].member.state for task in registry.departed)
    unregistered_count = len(run.liveness_rounds.unregistered())
    counts = {"failed": states[Member.FAILED], "dead": states[Member.DEAD], "never registered": unregistered_count}
    problems = ["run failed"] if registry.settings.HasField("error") else []
    problems += [f"{number:,} {state}" for state, number in counts.items() if number]
    if next(run.preemptions.describe(copies=1), None) is not None:
        problems.append("preemption notice")
    calls = (call for agent in run.agents.values() for call in agent.waits.values())
    # A consumer that waits in `take` for a work queue's next item is idle, and not stuck.
    blocked_calls = (call for call in calls if call.command in WAITING_COMMANDS and call.command != "take")
    longest_wait = max(((now - call.issued, call.activity) for call in blocked_calls), default=None)
    if longest_wait is not None and longest_wait[0] >= LONG_WAIT_S:
        problems.append(f"waiting for {duration(longest_wait[0])}")
    return RunOverview(
        name=run.name,
        alive=len(registry.alive),
        tasks=len(registry.records) + unregistered_count,
        keys=len(run.keys),
        idle=None if run.idle_since is None else now - run.idle_since,
        problems=problems,
        longest_wait=longest_wait,
    )
