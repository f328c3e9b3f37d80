"""The operations that the JAX and TensorFlow protocols have in common. Most return the response message.

An *agent* is a client of the coordinator's state machine. A *launch* is one execution of the framework's job. Its keys
are ephemeral keys of the job's *launch agent*, so they are deleted when the launch ends and that agent is removed.
"""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from eagerly_coordination.agent import requests
from eagerly_coordination.compat.gets import OpenGets
from eagerly_coordination.compat.job import FrameworkClient, FrameworkJob
from eagerly_coordination.serving.in_process import InProcessAgent
from eagerly_core import errors
from eagerly_protos import stock_pb2 as pb
from eagerly_protos.coordination_pb2 import Request
from eagerly_protos.errors_pb2 import Error

EMPTY = pb.Empty()

_DEADLINE_MARGIN_S = 1.0


class CallInfo(NamedTuple):
    """What gRPC knows about a call: the caller's address, and the seconds to its deadline if it has one."""

    peer: str
    time_left_s: float | None

    @property
    def timeout_s(self) -> float | None:
        """How long to wait, if the call has a deadline. The wait ends early, so that its error reaches the client."""
        return self.time_left_s and max(self.time_left_s - _DEADLINE_MARGIN_S, self.time_left_s / 2)


async def insert(job: FrameworkJob, entry: pb.Entry, overwrite: bool) -> pb.Empty:
    """Write a key that is deleted when the launch ends."""
    await (await job.launch_agent()).ask(requests.insert(entry.key, entry.value, overwrite, ephemeral=True))
    return EMPTY


async def get(gets: OpenGets, key: str) -> pb.Found:
    """Wait until the key exists, and return it with its value."""
    return _found(key, await gets.get(key))


async def try_get(agent: InProcessAgent, key: str) -> pb.Found:
    """Return the key with its value, or raise NotFoundError."""
    value = await agent.ask(requests.try_get(key))
    if value is None:
        raise errors.NotFoundError(f"There is no key {key!r}.")
    return _found(key, value)


async def increment(job: FrameworkJob, key: str, by: int) -> pb.Found:
    """Add to an integer key, which starts at 0, and return the key with its new value."""
    agent = await job.launch_agent()
    # Create the key as ephemeral, so that it is deleted when the launch ends.
    with contextlib.suppress(errors.AlreadyExistsError):
        await agent.ask(requests.insert(key, b"0", overwrite=False, ephemeral=True))
    return _found(key, b"%d" % await agent.ask(requests.increment(key, by)))


async def list_keys(agent: InProcessAgent, key: str) -> pb.Directory:
    """Return the keys below a directory, with their values."""
    found = await agent.ask(requests.list_keys(key))
    return pb.Directory(key=key, entries=[pb.Entry(key=name, value=value) for name, value in found.items()])


async def delete(agent: InProcessAgent, key: str) -> pb.Empty:
    """Delete a key and all keys below it."""
    await agent.ask(requests.delete(key))
    return EMPTY


async def barrier(job: FrameworkJob, client: FrameworkClient, name: str, tasks: list[str], timeout_s: float) -> None:
    """Wait at a barrier of `tasks`, or of all declared tasks if the list is empty."""
    if not tasks and job.has_evaluator:  # eagerly's default omits evaluator tasks. The frameworks include them.
        tasks = job.tasks
    with client.watchdog.synchronizing(tasks):
        await client.agent.ask(requests.barrier(name, tasks or None, max(timeout_s, 0.001)))


async def cancel_barrier(client: FrameworkClient, name: str) -> pb.Empty:
    """Fail the named barrier for all of its participants."""
    await client.agent.ask(requests.cancel_barrier(name))
    return EMPTY


async def heartbeat(job: FrameworkJob, client: FrameworkClient, call: CallInfo) -> pb.Greeting:
    """Record a heartbeat, and raise the client's failure if it has one."""
    client.record_heartbeat(job.settings.heartbeat_timeout_s, call.time_left_s)
    if job.waiting_successors:  # A waiting registration may join this launch once a heartbeat arrives.
        job.notify_change()
    await job.check(client)
    return pb.Greeting(service=job.incarnation)


async def report(client: FrameworkClient, code: int, message: str) -> pb.Empty:
    """Mark the client's task as failed, with this status code and message."""
    # `report_error` takes no status code, so build an empty report and then fill in the code and the message.
    agent_request = requests.report_error("")
    agent_request.request.MergeFrom(Request(report_error=Error(code=code, message=message)))
    await client.agent.ask(agent_request)
    return EMPTY


async def alive_among(job: FrameworkJob, client: FrameworkClient, tasks: Iterable[str]) -> list[FrameworkClient]:
    """Wait until each of these tasks that is alive has made the same call, and return the clients of those tasks."""
    among = set(tasks)
    with client.watchdog.synchronizing(among):
        subset = () if among == set(job.tasks) else among  # An empty list means all tasks.
        alive = await client.agent.ask(requests.alive_tasks(timeout=None, among=subset))
    return list(map(job.find, alive))


def _found(key: str, value: bytes) -> pb.Found:
    return pb.Found(entry=pb.Entry(key=key, value=value))
