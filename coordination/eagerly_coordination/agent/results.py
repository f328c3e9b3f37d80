"""The records that agents (the coordinator's clients) return, and their conversion from protocol messages."""

from dataclasses import dataclass
from typing import Literal, cast

from eagerly_protos import coordination_pb2 as pb

MemberState = Literal["alive", "left", "dead", "failed"]


@dataclass(frozen=True, slots=True)
class Member:
    """A task that has registered in a run, which is one namespace of the coordinator.

    Attributes:
        task: The task's name, such as "/job:worker/task:0".
        state: "alive"; "left" after a clean close; "failed" after a reported error; or "dead" if the coordinator lost
            contact with the task.
        incarnation: The number of the task's latest registration. It starts at 1, or higher after a restore.
        address: The "host:port" at which the task serves as a worker, or None.
        error: Why this incarnation or an earlier one last died or failed, or None.
        host: The name of the machine on which the task runs or last ran, or None if the task did not report it.
        pid: The id of the task's process on that machine, or None if the task did not report it.
    """

    task: str
    state: MemberState
    incarnation: int
    address: str | None
    error: str | None
    host: str | None = None
    pid: int | None = None


@dataclass(frozen=True, slots=True)
class Event:
    """A key's value as a watch reports it.

    Attributes:
        key: The full key.
        value: The new value, or None if the key was deleted.
        revision: The position of the change in the run's history. It increases with every change.
    """

    key: str
    value: bytes | None
    revision: int


def read_member(event: pb.Event) -> Member:
    """Convert an event from a watch or a listing of members to a `Member`."""
    member = event.member
    return Member(
        task=member.task,
        state=state_of(member),
        incarnation=member.incarnation,
        address=member.address or None,
        error=member.error or None,
        host=member.host or None,
        pid=member.pid or None,
    )


def state_of(member: pb.Member) -> MemberState:
    """Return a member's state as a lower-case word."""
    return cast(MemberState, pb.Member.State.Name(member.state).lower())


def read_event(event: pb.Event) -> Event:
    """Convert an event from a watch of keys to an `Event`."""
    return Event(event.key, event.value if event.HasField("value") else None, event.revision)
