"""The allow-list of what an agent with a read-only token may ask of the coordinator.

An *agent* is a client of the coordinator, and a *run* is one namespace of keys, locks, members and barriers.

A read-only agent is never admitted to its run. The machine answers each of its requests and keeps nothing, so the agent
has no stored record, keeps no run in use, and cannot replace another agent.
"""

from eagerly_coordination.checks import checked_name
from eagerly_core.errors import PermissionDeniedError
from eagerly_protos.coordination_pb2 import Hello, Request

COMMANDS = frozenset({"status", "list_runs", "members", "history", "queue_length"})
"""The commands that a read-only token may send. Each must answer at once, change nothing and reveal no key's value."""

STATUS_KEYS = frozenset({("list", "torchrun-nodes"), ("try_get", "eagerly-run/state")})
"""The two reads with which `eagerly status` gets the launchers' own records, as a command and its key."""

_ADVICE = "Use a token from the coordinator's --token-file."


def check_hello(hello: Hello) -> None:
    """Raise PermissionDeniedError if the first message of a read-only agent would change its run."""
    checked_name(hello.run, "run's name")
    checked_name(hello.agent, "agent's id")
    if hello.task or hello.address:
        raise PermissionDeniedError(f"The token is read-only, so it cannot register a task. {_ADVICE}")
    if hello.jobs or hello.inferred_jobs or hello.strict:
        raise PermissionDeniedError(f"The token is read-only, so it cannot declare jobs or a strict run. {_ADVICE}")


def refusal(request: Request) -> PermissionDeniedError | None:
    """Return the error with which to answer a request, or None if the request is in the allow-list."""
    command = request.WhichOneof("command") or "unknown"
    reads_status_key = any(command == read and getattr(request, read).name == key for read, key in STATUS_KEYS)
    if command in COMMANDS or reads_status_key:
        return None
    return PermissionDeniedError(
        f"The token is read-only, so it shows status, runs and events but cannot make the request {command!r}. "
        f"{_ADVICE}"
    )
