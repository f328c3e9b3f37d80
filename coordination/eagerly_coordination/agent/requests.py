"""One function for each request that an agent can send to the coordinator.

Each function validates its arguments and returns an `AgentRequest`, which holds the message and says how to read the
reply. Nothing here does I/O, so blocking, asyncio and in-process agents all share these functions. The methods of
`Agent` document what each request means to a user.

An agent is a client of the coordinator. It belongs to a *run*, which is one namespace of keys and barriers, and it is a
*member* of that run if it has registered as a task.
"""

import numbers
import operator
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from eagerly_coordination import limits
from eagerly_coordination.agent.results import Member, read_member
from eagerly_coordination.checks import (
    checked_name,
    checked_page_start,
    checked_transaction,
    checked_ttl,
    checked_value,
    normal_directory,
    normal_key,
)
from eagerly_core import errors
from eagerly_core.cluster.names import TaskName, canonical_task
from eagerly_core.error_wire import decode_missing
from eagerly_core.waiting import Deadline
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos.errors_pb2 import Error

T = TypeVar("T")

_NOTHING = pb.Nothing()


@dataclass(slots=True)
class AgentRequest(Generic[T]):
    """A request's message, together with what a caller needs in order to wait for the reply and decode it.

    Attributes:
        request: The message to send.
        description: Completes "waiting for ..." in log lines and errors.
        result: Converts the reply to the caller's return value.
        deadline: Set if the coordinator may hold the request, as it does until a key exists.
    """

    request: pb.Request
    description: str
    result: Callable[[pb.Reply], T]
    deadline: Deadline | None = None

    def read(self, outcome: pb.Reply | errors.EagerlyError) -> T:
        """Return the result in a reply, or raise if the outcome is an error."""
        if isinstance(outcome, errors.EagerlyError):
            raise outcome
        return self.result(outcome)


def _no_result(_: pb.Reply) -> None:
    return None


def _integer_result(reply: pb.Reply) -> int:
    return reply.integer


def _describe_write(verb: str, key: str) -> str:
    """Describe a write for a timeout error, which must warn that the write's outcome is unknown."""
    return f"the {verb} of {key!r}, which may or may not take effect"


def welcome() -> AgentRequest[None]:
    """Build a request that has no effect, and whose reply shows that the coordinator has accepted the agent.

    An `end` request cancels the request with the given number, and no request has the number 0.
    """
    return AgentRequest(pb.Request(end=0), "a connection", _no_result)


def insert(
    key: str, value: bytes | str, overwrite: bool, ephemeral: bool, ttl: float | None = None
) -> AgentRequest[None]:
    """Build a request that stores a value under a key. With a `ttl`, the key expires unless it is written again."""
    command = pb.Insert(
        key=normal_key(key), value=checked_value(value), overwrite=bool(overwrite), ephemeral=bool(ephemeral)
    )
    if ttl is None:
        request = pb.Request(insert=command)
    else:
        request = pb.Request(insert_with_ttl=pb.InsertWithTtl(insert=command, ttl=checked_ttl(ttl)))
    return AgentRequest(request, _describe_write("insert", key), _no_result)


def get(key: str, timeout: float | None) -> AgentRequest[bytes]:
    """Build a request that waits for a key and returns its value."""
    request = pb.Request(get=pb.Key(name=normal_key(key)))
    return AgentRequest(request, f"the key {key!r}", lambda reply: reply.value, Deadline(timeout))


def try_get(key: str) -> AgentRequest[bytes | None]:
    """Build a request that returns a key's value, or None if the key does not exist."""
    request = pb.Request(try_get=pb.Key(name=normal_key(key)))
    return AgentRequest(request, f"the key {key!r}", lambda reply: reply.value if reply.HasField("value") else None)


def list_keys(directory: str, limit: int | None = None, after: str | None = None) -> AgentRequest[dict[str, bytes]]:
    """Build a request that returns the keys below a directory with their values: all of them, or one page."""
    path = normal_directory(directory)
    if limit is None and after is None:
        request = pb.Request(list=pb.Key(name=path))
    else:
        page = pb.ListPage(directory=path, after="" if after is None else checked_page_start(path, after))
        if limit is not None:
            if isinstance(limit, bool) or not isinstance(limit, int | numbers.Integral) or limit < 1:
                raise errors.InvalidArgumentError(f"limit is {limit!r}. Give a whole number above 0, or no limit.")
            page.limit = min(int(limit), limits.MAX_KEYS_PER_RUN)
        request = pb.Request(list_page=page)
    return AgentRequest(
        request, f"the keys in {directory!r}", lambda reply: {event.key: event.value for event in reply.events}
    )


def delete(key: str) -> AgentRequest[int]:
    """Build a request that deletes a key and all keys below it, and returns their number."""
    return AgentRequest(
        pb.Request(delete=pb.Key(name=normal_key(key))), _describe_write("deletion", key), _integer_result
    )


def increment(key: str, by: int) -> AgentRequest[int]:
    """Build a request that adds to a counter and returns the sum."""
    request = pb.Request()
    # Filling the field in place takes less than half the time of copying a message into it.
    command = request.increment
    try:
        command.key, command.by = normal_key(key), operator.index(by)
    except errors.EagerlyError:  # The error for a bad key must not be reported as a bad `by` below.
        raise
    except (TypeError, ValueError):
        raise errors.InvalidTypeError(f"by is {by!r}. Give a whole number that fits in 64 bits.") from None
    return AgentRequest(request, _describe_write("increment", key), _integer_result)


def compare_and_swap(key: str, expected: bytes | str | None, value: bytes | str) -> AgentRequest[bool]:
    """Build a request that writes a key if it has the expected value, and returns whether it wrote."""
    old = None if expected is None else checked_value(expected)
    new = checked_value(value)
    if len(old or b"") + len(new) > limits.MAX_SWAP_BYTES:
        raise errors.ResourceExhaustedError(
            f"The two values of a compare_and_swap may together have {limits.MAX_SWAP_BYTES >> 20} MiB. "
            "Swap a small key that names the large one."
        )
    command = pb.CompareAndSwap(key=normal_key(key), expected=old, value=new)
    return AgentRequest(
        pb.Request(compare_and_swap=command), _describe_write("swap", key), lambda reply: bool(reply.integer)
    )


def transaction(
    expect: Mapping[str, bytes | str | None] | None, write: Mapping[str, bytes | str | None] | None
) -> AgentRequest[bool]:
    """Build a request that makes several writes if several keys have the expected values, and returns if it did."""
    for name, argument in (("expect", expect), ("write", write)):
        if not isinstance(argument, Mapping | None):
            raise errors.InvalidTypeError(
                f"`{name}` is a dict from keys to values or None, not {type(argument).__name__}."
            )
    expected, written = checked_transaction((expect or {}).items(), (write or {}).items())
    command = pb.Transaction(
        expect=[pb.Transaction.Entry(key=key, value=value) for key, value in expected.items()],
        write=[pb.Transaction.Entry(key=key, value=value) for key, value in written.items()],
    )
    description = "a transaction, which may or may not take effect"
    return AgentRequest(pb.Request(transaction=command), description, lambda reply: bool(reply.integer))


def lock(name: str, timeout: float | None) -> AgentRequest[int]:
    """Build a request that waits for a lock and returns its fencing number."""
    request = pb.Request(lock=pb.Key(name=checked_name(name, "lock's name")))
    return AgentRequest(request, f"the lock {name!r}", _integer_result, Deadline(timeout))


def unlock(lock_request: AgentRequest[int]) -> AgentRequest[None]:
    """Build a request that releases the lock that `lock_request` acquired."""
    return AgentRequest(
        pb.Request(end=lock_request.request.number), f"the release of {lock_request.description}", _no_result
    )


def barrier(name: str, tasks: Iterable[str] | None, timeout: float | None) -> AgentRequest[None]:
    """Build a request that waits at a barrier for `tasks`, or for all tasks if that is None."""
    participants = (
        [] if isinstance(tasks, str) or not isinstance(tasks, Iterable) else [canonical_task(task) for task in tasks]
    )
    if tasks is not None and not participants:
        raise errors.InvalidArgumentError(
            f"tasks is {tasks!r}. List the tasks that meet here, like ['/job:worker/task:0'], or give None for all."
        )
    request = pb.Request(barrier=pb.Arrival(name=checked_name(name, "barrier's name"), tasks=participants))
    return AgentRequest(
        request, f"the barrier {name!r} (`eagerly status` shows who is missing)", _no_result, Deadline(timeout)
    )


def cancel_barrier(name: str) -> AgentRequest[None]:
    """Build a request that fails a barrier's current round."""
    request = pb.Request(cancel_barrier=pb.Key(name=checked_name(name, "barrier's name")))
    return AgentRequest(request, _describe_write("cancelling", name), _no_result)


def wait_for_all(timeout: float | None) -> AgentRequest[None]:
    """Build a request that waits until every declared task has registered."""
    return AgentRequest(pb.Request(wait_for_all=_NOTHING), "all tasks to register", _no_result, Deadline(timeout))


def members() -> AgentRequest[dict[str, Member]]:
    """Build a request that returns the run's members, sorted by job and index."""

    def by_task(reply: pb.Reply) -> dict[str, Member]:
        listed = sorted(map(read_member, reply.events), key=lambda member: TaskName.parse(member.task))
        return {member.task: member for member in listed}

    return AgentRequest(pb.Request(members=_NOTHING), "the list of members", by_task)


def alive_tasks(timeout: float | None, among: Iterable[str] = ()) -> AgentRequest[list[str]]:
    """Build a request that waits until all live tasks have sent it, and returns their names.

    If `among` is not empty, only those tasks take part.
    """
    description = "all live tasks to call alive_tasks"
    request = pb.Request(alive_tasks=pb.Tasks(names=among))
    # The reply lists the live tasks in the compact encoding that errors use for missing tasks.
    return AgentRequest(request, description, lambda reply: list(decode_missing(reply.tasks)), Deadline(timeout))


def report_error(error: BaseException | str) -> AgentRequest[None]:
    """Build a request that marks the member as failed. An error that is not eagerly's is sent as `UnknownError`."""
    error_class = type(error) if isinstance(error, errors.EagerlyError) else errors.UnknownError
    text = "".join(traceback.format_exception_only(error)) if isinstance(error, BaseException) else str(error)
    # Protobuf refuses a string with lone surrogates, so they are escaped.
    message = text.strip()[: limits.MAX_ERROR_CHARACTERS].encode(errors="backslashreplace").decode()
    code_number, _ = error_class.code.value  # A gRPC status code's value is its number and its name.
    request = pb.Request(report_error=Error(code=code_number, message=message))
    return AgentRequest(request, "the report of an error", _no_result)


def preempt(task: str) -> AgentRequest[None]:
    """Build a request that gives a preemption notice for a task, or for the run if `task` is empty."""
    return AgentRequest(pb.Request(preempt=task), "the preemption notice, which may or may not take effect", _no_result)


def get_stacks(task: str, timeout: float) -> AgentRequest[tuple[pb.Member, str]]:
    """Build a request that returns a task's record, and the Python stacks of its process as text."""
    return AgentRequest(
        pb.Request(get_stacks=task),
        f"the stacks of {task}",
        lambda reply: (reply.events[0].member, reply.value.decode(errors="replace")),
        Deadline(timeout),
    )


def advertise(address: str) -> AgentRequest[None]:
    """Build a request that sets the address at which the member serves. An empty string clears the address."""
    return AgentRequest(pb.Request(advertise=address), "the registration of an address", _no_result)


def forget(agent_prefix: str) -> AgentRequest[None]:
    """Build a request that evicts the other agents whose ids have this prefix, and erases their membership."""
    return AgentRequest(pb.Request(forget=agent_prefix), "the end of an earlier launch", _no_result)


def leave() -> pb.Request:
    """Build the message with which an agent leaves its run."""
    return pb.Request(leave=_NOTHING)


def watch_keys(directory: str) -> pb.Request:
    """Build the message that starts a watch of keys. A watch has many replies, so `watches` decodes them."""
    return pb.Request(watch=pb.Watch(directory=normal_directory(directory)))


def watch_members() -> pb.Request:
    """Build the message that starts a watch of the run's members."""
    return pb.Request(watch=pb.Watch(members=_NOTHING))


def status() -> AgentRequest[pb.RunStatus]:
    """Build a request that returns the run's members, barriers and waits, for `eagerly status`."""
    return AgentRequest(pb.Request(status=_NOTHING), "the run's status", lambda reply: reply.status)


def history() -> AgentRequest[pb.RunHistory]:
    """Build a request that returns the run's history, for `eagerly events`."""
    return AgentRequest(pb.Request(history=_NOTHING), "the run's history", lambda reply: reply.history)


def backup_part(number: int) -> AgentRequest[pb.BackupPart]:
    """Build a request that returns the next part of a backup of all runs. Part 0 starts the backup."""
    return AgentRequest(pb.Request(backup=number), "the backup", lambda reply: reply.backup)


def list_runs() -> AgentRequest[list[pb.RunSummary]]:
    """Build a request that returns a summary of each run on the coordinator."""
    return AgentRequest(pb.Request(list_runs=_NOTHING), "the list of runs", lambda reply: list(reply.runs))


def remove_run(name: str, force: bool) -> AgentRequest[None]:
    """Build a request that removes a run. With `force`, it also evicts the run's agents."""
    command = pb.RemoveRun(name=checked_name(name, "run's name"), force=force)
    return AgentRequest(pb.Request(remove_run=command), _describe_write("removal", name), _no_result)
