"""What the two protocols do alike."""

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
        """How long to wait. It ends before the deadline, because only the coordinator's error says who is missing."""
        return self.time_left_s and max(self.time_left_s - _DEADLINE_MARGIN_S, self.time_left_s / 2)


async def insert(job: FrameworkJob, entry: pb.Entry, overwrite: bool) -> pb.Empty:
    await (await job.launch_agent()).ask(requests.insert(entry.key, entry.value, overwrite, ephemeral=True))
    return EMPTY


async def get(gets: OpenGets, key: str) -> pb.Found:
    return _found(key, await gets.get(key))


async def try_get(agent: InProcessAgent, key: str) -> pb.Found:
    value = await agent.ask(requests.try_get(key))
    if value is None:
        raise errors.NotFoundError(f"There is no key {key!r}.")
    return _found(key, value)


async def increment(job: FrameworkJob, key: str, by: int) -> pb.Found:
    agent = await job.launch_agent()
    with contextlib.suppress(errors.AlreadyExistsError):  # So that it goes with the launch.
        await agent.ask(requests.insert(key, b"0", overwrite=False, ephemeral=True))
    return _found(key, b"%d" % await agent.ask(requests.increment(key, by)))


async def list_keys(agent: InProcessAgent, key: str) -> pb.Directory:
    found = await agent.ask(requests.list_keys(key))
    return pb.Directory(key=key, entries=[pb.Entry(key=name, value=value) for name, value in found.items()])


async def delete(agent: InProcessAgent, key: str) -> pb.Empty:
    await agent.ask(requests.delete(key))
    return EMPTY


async def barrier(job: FrameworkJob, client: FrameworkClient, name: str, tasks: list[str], timeout_s: float) -> None:
    """Wait at a barrier of `tasks`, or of all declared tasks if the list is empty."""
    if not tasks and job.has_evaluator:  # A default barrier leaves evaluators out, but the stock protocols do not.
        tasks = job.tasks
    with client.watchdog.synchronizing(tasks):
        await client.agent.ask(requests.barrier(name, tasks or None, max(timeout_s, 0.001)))


async def cancel_barrier(client: FrameworkClient, name: str) -> pb.Empty:
    await client.agent.ask(requests.cancel_barrier(name))
    return EMPTY


async def heartbeat(job: FrameworkJob, client: FrameworkClient, call: CallInfo) -> pb.Greeting:
    client.record_heartbeat(job.settings.heartbeat_timeout_s, call.time_left_s)
    if job.waiting_successors:
        job.notify_change()
    await job.check(client)
    return pb.Greeting(service=job.incarnation)


async def report(client: FrameworkClient, code: int, message: str) -> pb.Empty:
    agent_request = requests.report_error("")
    agent_request.request.MergeFrom(Request(report_error=Error(code=code, message=message)))
    await client.agent.ask(agent_request)
    return EMPTY


async def alive_among(job: FrameworkJob, client: FrameworkClient, tasks: Iterable[str]) -> list[FrameworkClient]:
    among = set(tasks)
    with client.watchdog.synchronizing(among):
        alive = await client.agent.ask(requests.alive_tasks(None, () if among == set(job.tasks) else among))
    return list(map(job.find, alive))


def _found(key: str, value: bytes) -> pb.Found:
    return pb.Found(entry=pb.Entry(key=key, value=value))
