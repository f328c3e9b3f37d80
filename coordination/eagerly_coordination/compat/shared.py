"""What the two protocols do alike."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from eagerly_coordination.agent import requests
from eagerly_coordination.compat.gets import OpenGets
from eagerly_coordination.compat.job import Client, Job
from eagerly_coordination.serving.in_process import InProcessAgent
from eagerly_core import errors
from eagerly_protos import stock_pb2 as pb
from eagerly_protos.coordination_pb2 import Request
from eagerly_protos.errors_pb2 import Error

EMPTY = pb.Empty()

_HEAD_START_S = 1.0


class CallInfo(NamedTuple):
    """What gRPC knows about a call: the caller's address, and the seconds to its deadline if it has one."""

    peer: str
    time_left_s: float | None

    @property
    def timeout_s(self) -> float | None:
        """How long to wait. It ends before the deadline, because only the coordinator's error says who is missing."""
        return self.time_left_s and max(self.time_left_s - _HEAD_START_S, self.time_left_s / 2)


async def insert(job: Job, entry: pb.Entry, overwrite: bool) -> pb.Empty:
    await (await job.host()).ask(requests.insert(entry.key, entry.value, overwrite, ephemeral=True))
    return EMPTY


async def get(gets: OpenGets, key: str) -> pb.Found:
    return _found(key, await gets.get(key))


async def try_get(guest: InProcessAgent, key: str) -> pb.Found:
    value = await guest.ask(requests.try_get(key))
    if value is None:
        raise errors.NotFoundError(f"There is no key {key!r}.")
    return _found(key, value)


async def increment(job: Job, key: str, by: int) -> pb.Found:
    host = await job.host()
    with contextlib.suppress(errors.AlreadyExistsError):  # So that it goes with the launch.
        await host.ask(requests.insert(key, b"0", overwrite=False, ephemeral=True))
    return _found(key, b"%d" % await host.ask(requests.increment(key, by)))


async def list_keys(guest: InProcessAgent, key: str) -> pb.Directory:
    found = await guest.ask(requests.list_keys(key))
    return pb.Directory(key=key, entries=[pb.Entry(key=name, value=value) for name, value in found.items()])


async def delete(guest: InProcessAgent, key: str) -> pb.Empty:
    await guest.ask(requests.delete(key))
    return EMPTY


async def barrier(job: Job, client: Client, name: str, tasks: list[str], timeout_s: float) -> None:
    """Wait at a barrier of `tasks`, or of all declared tasks if the list is empty."""
    if not tasks and job.has_evaluator:  # A default barrier leaves evaluators out, but the stock protocols do not.
        tasks = job.tasks
    with client.watchdog.synchronizing(tasks):
        await client.guest.ask(requests.barrier(name, tasks or None, max(timeout_s, 0.001)))


async def cancel_barrier(client: Client, name: str) -> pb.Empty:
    await client.guest.ask(requests.cancel_barrier(name))
    return EMPTY


async def heartbeat(job: Job, client: Client, call: CallInfo) -> pb.Greeting:
    client.beat(job.settings.heartbeat_timeout_s, call.time_left_s)
    if job.successors:
        job.announce()
    await job.check(client)
    return pb.Greeting(service=job.incarnation)


async def report(client: Client, code: int, message: str) -> pb.Empty:
    question = requests.report_error("")
    question.request.MergeFrom(Request(report_error=Error(code=code, message=message)))
    await client.guest.ask(question)
    return EMPTY


async def alive_among(job: Job, client: Client, tasks: Iterable[str]) -> list[Client]:
    among = set(tasks)
    with client.watchdog.synchronizing(among):
        alive = await client.guest.ask(requests.alive_tasks(None, () if among == set(job.tasks) else among))
    return list(map(job.find, alive))


def _found(key: str, value: bytes) -> pb.Found:
    return pb.Found(entry=pb.Entry(key=key, value=value))
