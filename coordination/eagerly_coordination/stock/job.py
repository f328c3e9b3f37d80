"""The stock clients of one run: a guest for each task, and a fresh start for each launch."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping
from typing import NamedTuple

from eagerly_coordination.agent import requests
from eagerly_coordination.serving.guests import ID_PREFIX, Guest
from eagerly_coordination.serving.service import Service
from eagerly_core import errors
from eagerly_core.cluster.names import fold_tasks, tasks_of
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import stock_pb2

FIRST_HEARTBEATS_S = 60.0
"""How long a task may be silent until its heartbeats have shown their pace."""

_STATES = {pb.Member.ALIVE: stock_pb2.CONNECTED, pb.Member.DEAD: stock_pb2.ERROR, pb.Member.FAILED: stock_pb2.ERROR}


class Settings(NamedTuple):
    run: str
    jobs: Mapping[str, int]
    is_strict: bool
    heartbeat_timeout_s: float


class State(NamedTuple):
    task: str
    state: stock_pb2.TaskState.ValueType
    code: int
    message: str
    incarnation: int


class Client:
    """One process of the job."""

    def __init__(self, task: str, incarnation: int, guest: Guest) -> None:
        self.task = task
        self.incarnation = incarnation
        self.guest = guest
        self.has_left = self.was_reset = False
        self.open_polls = 0
        self.last_beat: float | None = None
        self._silence = asyncio.get_running_loop().call_later(FIRST_HEARTBEATS_S, self._expire, FIRST_HEARTBEATS_S)

    def beat(self, timeout_s: float) -> None:
        """Clients choose their own pace, and do not say what it is."""
        now = time.monotonic()
        allowed_s = max(timeout_s, FIRST_HEARTBEATS_S if self.last_beat is None else 2 * (now - self.last_beat))
        self._silence.cancel()
        self.last_beat, self._silence = now, asyncio.get_running_loop().call_later(allowed_s, self._expire, allowed_s)

    def die(self, why: str) -> None:
        if not self.has_left:
            self.guest.die(errors.UnavailableError(why))

    def _expire(self, allowed_s: float) -> None:
        if not self.open_polls:  # Which would say more than any heartbeat.
            self.die(f"it sent no heartbeat for {allowed_s:.0f} s")


class Job:
    def __init__(self, service: Service, settings: Settings) -> None:
        self.settings = settings
        self.tasks = list(tasks_of(settings.jobs))
        self.incarnation = secrets.randbits(64)
        self.version = 1
        self.successors = 0  # Registrations that wait for this launch to end.
        self.devices: dict[str, bytes] = {}
        self._service = service
        self._clients: dict[str, Client] = {}
        self._by_incarnation: dict[int, Client] = {}
        self._members: dict[str, pb.Member] = {}
        self._host: Guest | None = None
        self._opening = asyncio.Lock()
        self._changed = asyncio.Event()
        self._chores: set[asyncio.Task[None]] = set()

    async def host(self) -> Guest:
        """The guest that declares the run, and owns the launch's keys. A new one ends all that the last one saw."""
        async with self._opening:
            if self._host is None or self._host.ending or self._is_over():
                self._clients, self._by_incarnation, self._members, self.devices = {}, {}, {}, {}
                self._host = Guest(self._service, self._hello())
                await self._host.ask(requests.forget(ID_PREFIX))
                self._host.submit(requests.watch_members(), self._note_members)
                self.announce()
            return self._host

    async def register(self, task: str, incarnation: int, framework: str, time_left_s: float | None) -> Client:
        await self.host()
        earlier = self._clients.get(task)
        if earlier and earlier.incarnation == incarnation and not earlier.guest.ending:
            return earlier
        if earlier and not earlier.was_reset:
            earlier.die("another process registered as this task")
            await self._await_turn(
                earlier, may_rejoin=framework == "TensorFlow" and not earlier.has_left, time_left_s=time_left_s
            )
            await self.host()
        guest = Guest(self._service, self._hello(task=task, version=framework), self._reconsider)
        client = Client(task, incarnation, guest)
        self._clients.setdefault(task, client)
        try:
            await guest.ask(requests.welcome())
        except BaseException:
            client.die("it gave up registering")
            if self._clients.get(task) is client:
                del self._clients[task]
            raise
        self._by_incarnation.pop(earlier.incarnation if earlier else 0, None)
        self._clients[task] = self._by_incarnation[incarnation] = client
        return client

    def find(self, who: str | int) -> Client:
        """By its task, or by the incarnation that it chose."""
        client = self._clients.get(who) if isinstance(who, str) else self._by_incarnation.get(who)
        if client is None:
            raise errors.AbortedError(
                "The coordinator does not know this process. It was replaced, or the coordinator has restarted."
            )
        return client

    async def check(self, client: Client) -> None:
        """Raises its own failure, or that of a strict run."""
        if not client.has_left:
            await client.guest.ask(requests.try_get("health"))

    async def poll(self, client: Client) -> None:
        """Never returns. A client keeps this call open for life, so its end is the client's."""
        client.open_polls += 1
        try:
            while True:
                changed = self._changed
                await self.check(client)
                await changed.wait()
        finally:
            client.open_polls -= 1
            client.die("its connection closed or went silent")

    def leave(self, client: Client) -> None:
        client.has_left = True
        client.guest.leave()

    async def states(self, tasks: list[str], after_version: int = 0) -> list[State]:
        await self.host()
        while self.version <= after_version:
            await self._changed.wait()
        found = []
        for task in tasks:
            member, client = self._members.get(task, pb.Member()), self._clients.get(task)
            state = _STATES.get(member.state, stock_pb2.DISCONNECTED)
            error = (member.error_code, member.error) if state == stock_pb2.ERROR else (0, "")
            found.append(State(task, state, *error, client.incarnation if client else 0))
        return found

    def _hello(self, task: str = "", version: str = "") -> pb.Hello:
        run, jobs, is_strict, _ = self.settings
        return pb.Hello(run=run, jobs=jobs, strict=is_strict, task=task, version=version)

    def _note_members(self, reply: pb.Reply) -> None:
        if reply.events:
            self._members.update({event.member.task: event.member for event in reply.events})
            self.version += 1
            self.announce()

    def announce(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    def _is_over(self) -> bool:
        return bool(self._clients) and all(client.guest.ending for client in self._clients.values())

    async def _await_turn(self, earlier: Client, may_rejoin: bool, time_left_s: float | None) -> None:
        """A successor belongs to the next launch, which must not meet this one's keys, unless this one proves alive."""
        came_at = time.monotonic()
        self.successors += 1
        try:
            async with asyncio.timeout(time_left_s):
                while self._clients.get(earlier.task) is earlier:
                    if may_rejoin and any(
                        (it.last_beat or 0) > came_at and not it.guest.ending for it in self._clients.values()
                    ):
                        return
                    await self._changed.wait()
        except TimeoutError:
            running = fold_tasks([task for task, it in self._clients.items() if not it.guest.ending])
            raise errors.DeadlineExceededError(
                f"The earlier launch of this job is still running, in {running}. Stop it."
            ) from None
        finally:
            self.successors -= 1

    def _reconsider(self) -> None:
        self.announce()
        if self._is_over():
            chore = asyncio.create_task(self._start_afresh())
            self._chores.add(chore)
            chore.add_done_callback(self._chores.discard)

    async def _start_afresh(self) -> None:
        with contextlib.suppress(errors.EagerlyError):  # The coordinator is stopping.
            await self.host()
