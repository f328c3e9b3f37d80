"""Relays a request for Python stacks to a *member*, which is a client that has registered as a task.

The coordinator holds the request, asks the member on the member's own connection, and passes the answer on. Nothing is
stored: after a restart of the coordinator, the requester sends its request again.
"""

from collections.abc import Mapping

from eagerly_coordination import limits
from eagerly_coordination.checks import checked_name
from eagerly_coordination.machine.calls import Call, RemoteAgent, WaitQueues
from eagerly_coordination.machine.registry import Registry, with_truncated_error
from eagerly_core import errors
from eagerly_protos.coordination_pb2 import Event, Member, Reply


class StackRequests:
    """The requests of one run that wait for a member's stacks."""

    def __init__(self, run: str, registry: Registry, agents: Mapping[str, RemoteAgent]) -> None:
        self._run = run
        self._registry = registry
        self._agents = agents
        self._waiting = WaitQueues()  # Keyed by the id of the member's agent.

    def get(self, call: Call, task: str) -> None:
        """Ask a task for its stacks, or raise an error that says why the task cannot answer."""
        record = self._registry.records.get(checked_name(task, "task's name"))
        if record is None:
            raise errors.NotFoundError(
                f"{task} has not registered in the run {self._run!r}.{errors.suggest(task, self._registry.records)}"
            )
        # A member that has reported an error is no longer alive, but it can answer for as long as it is connected.
        agent = self._agents.get(record.agent)
        member = record.member
        if agent is None:
            raise _departed_error(member)
        if not agent.pid:
            raise errors.FailedPreconditionError(
                f"{task} cannot report its stacks, its host or its pid, because it is an older release of eagerly, or "
                f"JAX's or TensorFlow's own client. {_advice(member)}"
            )
        if agent.stream is None:
            raise _silent_error(agent, member)
        activity = f"waiting for the stacks of {task}"
        self._waiting.hold(agent.id, call, activity, lambda: call.fail(_silent_error(agent, member)))
        agent.send(Reply(wants_stacks=True), pushed=True)

    def report(self, call: Call, text: bytes) -> None:
        """Pass a member's stacks to the requests that wait for them."""
        for request in self._waiting.calls(call.agent.id):
            member = with_truncated_error(self._registry.records[call.agent.task].member)
            request.answer(Reply(value=text[: limits.MAX_STACKS_BYTES], events=[Event(member=member)]))
        call.answer(Reply())

    def on_removed(self, agent: RemoteAgent) -> None:
        """Fail the requests that wait for an agent which is being removed. Its departure must be recorded already."""
        for request in self._waiting.calls(agent.id):
            request.fail(_departed_error(self._registry.records[agent.task].member))


def describe_process(member: Member) -> str:
    """Return a member's task, with its pid and host if they are known."""
    return f"{member.task} (pid {member.pid} on {member.host})" if member.pid else member.task


def _departed_error(member: Member) -> errors.EagerlyError:
    if member.state == Member.LEFT:
        reason = "it left the run"
    else:
        reason = f"its state is {Member.State.Name(member.state).lower()} ({with_truncated_error(member).error})"
    return errors.UnavailableError(f"{describe_process(member)} cannot answer: {reason}. {_advice(member)}")


def _silent_error(agent: RemoteAgent, member: Member) -> errors.EagerlyError:
    """Return the error for a member that is disconnected, or that is connected but did not answer in time."""
    if agent.stream is None:
        return errors.UnavailableError(
            f"{describe_process(member)} cannot answer: it is disconnected, and may yet come back. {_advice(member)}"
        )
    return errors.DeadlineExceededError(
        f"{describe_process(member)} did not answer in time. It may be stopped, which `ps -o stat -p {member.pid}` "
        f"shows as T, or native code may be holding the GIL. {_advice(member)}"
    )


def _advice(member: Member) -> str:
    return f"If the process still exists, run `py-spy dump --pid {member.pid or 'PID'}` on its host."
