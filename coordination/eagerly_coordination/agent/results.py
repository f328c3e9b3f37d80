"""What agents return."""

from dataclasses import dataclass
from typing import Literal, cast

from eagerly_protos import coordination_pb2 as pb

MemberState = Literal["alive", "left", "dead", "failed"]


@dataclass(frozen=True, slots=True)
class Member:
    """A task that has registered. `error` is why it, or an earlier incarnation of it, last died or failed."""

    task: str
    state: MemberState
    incarnation: int
    address: str | None
    error: str | None


@dataclass(frozen=True, slots=True)
class Event:
    """A key's new value, which is None if the key was deleted. Revisions rise with every change in a run."""

    key: str
    value: bytes | None
    revision: int


def read_member(event: pb.Event) -> Member:
    member = event.member
    return Member(member.task, state_of(member), member.incarnation, member.address or None, member.error or None)


def state_of(member: pb.Member) -> MemberState:
    return cast(MemberState, pb.Member.State.Name(member.state).lower())


def read_event(event: pb.Event) -> Event:
    return Event(event.key, event.value if event.HasField("value") else None, event.revision)
