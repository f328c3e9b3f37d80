"""Finds workers in a coordinator's registry, which lists the members of a run and their addresses.

A run is the namespace of one launch of a program, and a member is a process that has registered in it as a task. An
agent is a client of the coordinator.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Mapping

from eagerly_coordination.agent.blocking import Agent
from eagerly_coordination.agent.results import Member
from eagerly_core.cluster.names import TaskName, describe_missing
from eagerly_core.errors import DeadlineExceededError
from eagerly_core.waiting import Deadline


def await_workers(agent: Agent, wanted: Mapping[str, int], deadline: Deadline) -> dict[str, Member]:
    """Wait until enough workers have registered, and return all members of the run by task name.

    Args:
        agent: An agent that is connected to the coordinator.
        wanted: The least number of live workers for each job.
        deadline: When to stop waiting.

    Raises:
        DeadlineExceededError: The time ran out. `.missing` maps each absent task to the reason.
    """
    members = agent.members()

    def missing() -> dict[str, str]:
        return _missing(members, wanted)

    # The wait is split into intervals, between which a long wait is logged. They run out at the deadline.
    wait_intervals = deadline.wait_intervals(lambda: describe_missing(missing()))
    while missing() and (interval_s := next(wait_intervals, 0)):
        with contextlib.suppress(DeadlineExceededError), agent.watch_members(timeout=interval_s) as changes:
            while missing() and deadline.remaining:
                member = next(changes)
                members[member.task] = member
    if absent := missing():
        raise DeadlineExceededError(
            f"Timed out after {deadline.timeout:g} s waiting for the workers {dict(wanted)} in the run {agent.run!r}. "
            f"Missing: {describe_missing(absent)}.",
            missing=absent,
        )
    return members


def live_workers(members: Mapping[str, Member]) -> dict[TaskName, str]:
    """Return the address of each live worker. Members without an address are not workers."""
    return {
        TaskName.parse(member.task): member.address
        for member in members.values()
        if member.state == "alive" and member.address
    }


def _missing(members: Mapping[str, Member], wanted: Mapping[str, int]) -> dict[str, str]:
    """Map each missing task to the reason. In a job with too few workers, the lowest free numbers count as missing."""
    workers = live_workers(members)
    counts, missing = Counter(task.job for task in workers), {}
    for job, size in wanted.items():
        absent = (task for index in itertools.count() if (task := TaskName(job, index)) not in workers)
        for name in map(str, itertools.islice(absent, max(size - counts[job], 0))):
            missing[name] = _absence_reason(members.get(name))
    return missing


def _absence_reason(member: Member | None) -> str:
    if member is None:
        return "never registered"
    if member.state == "alive":
        return "a member, but not a worker"
    return "left" if member.state == "left" else f"{member.state}: {member.error}"
