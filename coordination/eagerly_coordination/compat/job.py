"""Tracks the processes of a JAX or TensorFlow job, and gives each launch of the job a clean set of keys.

The job lives in one *run*, which is a namespace of keys and barriers in the coordinator's state machine. Each process
that registers is represented there by an *agent* (a client of the machine), which is a *member* of the run: the machine
tracks whether it is alive. In a *strict* run, the death of one member fails all the others.

A *launch* is one execution of the job, from its first registration until all of its processes have ended. The
frameworks' own services start empty with each launch, and the frameworks rely on that. So one *launch agent* inserts
all of a launch's keys as ephemeral keys, which are deleted with their agent. A new launch removes that agent and all
others of the previous launch.

In this package, an *incarnation* is the random number with which a framework's process or service identifies itself. It
is not the state machine's count of a task's restarts.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping
from typing import NamedTuple

from eagerly_coordination.agent import requests
from eagerly_coordination.compat.gets import OpenGets
from eagerly_coordination.compat.survivors import SurvivorWatchdog
from eagerly_coordination.serving.in_process import ID_PREFIX, InProcessAgent
from eagerly_coordination.serving.service import CoordinatorService
from eagerly_core import errors
from eagerly_core.cluster.names import fold_tasks, is_evaluator, tasks_of
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import stock_pb2

FIRST_HEARTBEATS_S = 60.0
"""How long a task may be silent before its heartbeat interval is known."""

GRACE_IN_HEARTBEAT_TIMEOUTS = 3
"""The default grace period after a peer's death, as a multiple of the heartbeat timeout. See `survivors.py`."""

_STATES = {pb.Member.ALIVE: stock_pb2.CONNECTED, pb.Member.DEAD: stock_pb2.ERROR, pb.Member.FAILED: stock_pb2.ERROR}


class JobSettings(NamedTuple):
    """The coordinator's `stock_run`, `stock_jobs`, `stock_strict`, `heartbeat_timeout` and `stock_grace` options."""

    run: str
    jobs: Mapping[str, int]
    is_strict: bool
    heartbeat_timeout_s: float
    grace_s: float | None = None


class TaskStatus(NamedTuple):
    """A task's state and any error, with the field names that both frameworks' protocols use."""

    task: str
    state: stock_pb2.TaskState.ValueType
    code: int
    message: str
    incarnation: int


class FrameworkClient:
    """One registered JAX or TensorFlow process.

    Attributes:
        agent: The member that represents the process in the state machine.
        has_left: Whether the process has shut down normally.
        was_reset: Whether the process has called ResetTask, after which it may register again in the same launch.
        was_replaced: Whether another process has registered as the same task.
        was_stuck: Whether the watchdog has ended the process.
        open_polls: The number of open PollForError or RegisterTask calls. gRPC cancels such a call if the process dies,
            so missing heartbeats are ignored while one is open.
        last_heartbeat: The monotonic time of the latest heartbeat, or None before the first.
    """

    def __init__(self, task: str, incarnation: int, agent: InProcessAgent, settings: JobSettings) -> None:
        self.task = task
        self.incarnation = incarnation
        self.agent = agent
        self.gets = OpenGets(agent)
        timeout_s = settings.heartbeat_timeout_s
        grace_s = GRACE_IN_HEARTBEAT_TIMEOUTS * timeout_s if settings.grace_s is None else settings.grace_s
        self.watchdog = SurvivorWatchdog(grace_s, timeout_s, self._end_as_stuck)
        self.has_left = self.was_reset = self.was_replaced = self.was_stuck = False
        self.open_polls = 0
        self.last_heartbeat: float | None = None
        self._heartbeat_timer = asyncio.get_running_loop().call_later(
            FIRST_HEARTBEATS_S, self._expire, FIRST_HEARTBEATS_S
        )

    def record_heartbeat(self, timeout_s: float, time_left_s: float | None) -> None:
        """Record a heartbeat. The next is due within two heartbeat intervals, or within `timeout_s` if that is longer.

        Clients choose their own interval. Both frameworks also use it as the heartbeat call's timeout, so at the first
        heartbeat, `time_left_s` (the time to that call's deadline) estimates the interval.
        """
        now = time.monotonic()
        interval_s = time_left_s if self.last_heartbeat is None else now - self.last_heartbeat
        allowed_s = max(timeout_s, FIRST_HEARTBEATS_S if interval_s is None else 2 * interval_s)
        self._heartbeat_timer.cancel()
        self.last_heartbeat = now
        self._heartbeat_timer = asyncio.get_running_loop().call_later(allowed_s, self._expire, allowed_s)

    def die(self, reason: str) -> None:
        """Declare the process dead, unless it has shut down normally."""
        if not self.has_left:
            self.agent.die(errors.UnavailableError(reason))

    def _end_as_stuck(self, reason: str) -> None:
        """Fail the open PollForError, which ends JAX, and the next heartbeat, which aborts TensorFlow's collectives."""
        self.was_stuck = True
        self.die(reason)

    def _expire(self, allowed_s: float) -> None:
        if not self.open_polls:  # An open call shows that the process is alive, even without heartbeats.
            self.die(f"it sent no heartbeat for {allowed_s:.0f} s")


class FrameworkJob:
    """The state that the JAX and TensorFlow services share. Only the coordinator's event loop may use it.

    Attributes:
        tasks: The names of all declared tasks, in order.
        incarnation: The random number by which clients detect that the service has restarted.
        version: A number that rises with every change of membership, for the frameworks' watches.
        devices: The serialized device list that each TensorFlow task has reported in this launch.
    """

    def __init__(self, service: CoordinatorService, settings: JobSettings) -> None:
        self.settings = settings
        self.tasks = list(tasks_of(settings.jobs))
        self.has_evaluator = any(map(is_evaluator, self.tasks))
        self.incarnation = secrets.randbits(64)
        self.version = 1
        self.waiting_successors = 0  # The number of registrations that wait for this launch to end.
        self.devices: dict[str, bytes] = {}
        self._service = service
        self._clients: dict[str, FrameworkClient] = {}
        self._by_incarnation: dict[int, FrameworkClient] = {}
        # The previous launch's clients, by incarnation. They may not know yet that their launch has ended.
        self._previous_launch: dict[int, FrameworkClient] = {}
        self._gets_by_peer: dict[str, OpenGets] = {}
        self._members: dict[str, pb.Member] = {}
        self._launch_agent: InProcessAgent | None = None
        self._launch_lock = asyncio.Lock()  # Lets one coroutine at a time start a launch.
        self._changed = asyncio.Event()
        self._background_tasks: set[asyncio.Task[None]] = set()

    async def launch_agent(self, *, to_register: bool = False) -> InProcessAgent:
        """Return the agent that declares the run and owns the launch's keys. Start a new launch if the last is over.

        A TensorFlow process that the watchdog ended keeps running, and its writes would land in the next launch.
        So after a launch with such a process, the first registration starts yet another launch, which discards those
        keys. A registration passes `to_register`.
        """
        async with self._launch_lock:
            follows_stuck_tasks = to_register and any(client.was_stuck for client in self._previous_launch.values())
            if (
                self._launch_agent is None
                or self._launch_agent.end_reason
                or self._launch_is_over()
                or (follows_stuck_tasks and not self._clients)
            ):
                self._previous_launch, self._gets_by_peer = self._by_incarnation, {}
                self._clients, self._by_incarnation, self._members, self.devices = {}, {}, {}, {}
                self._launch_agent = InProcessAgent(self._service, self._hello())
                await self._launch_agent.ask(requests.forget(ID_PREFIX))
                self._launch_agent.submit(requests.watch_members(), self._note_members)
                self.notify_change()
            return self._launch_agent

    async def register(self, task: str, incarnation: int, framework: str, time_left_s: float | None) -> FrameworkClient:
        """Register a process as a task, and return its client. A repeated registration returns the same client.

        If another process has registered as the task, that process is declared dead, and this call waits for up to
        `time_left_s` as `_wait_to_succeed` describes.
        """
        await self.launch_agent(to_register=True)
        predecessor = self._clients.get(task)
        if predecessor and predecessor.incarnation == incarnation and not predecessor.agent.end_reason:
            return predecessor
        if predecessor and not predecessor.was_reset:
            predecessor.was_replaced = predecessor.incarnation != incarnation
            predecessor.die("another process registered as this task")
            await self._wait_to_succeed(
                predecessor, may_rejoin=framework == "TensorFlow" and not predecessor.has_left, time_left_s=time_left_s
            )
            await self.launch_agent(to_register=True)
        agent = InProcessAgent(self._service, self._hello(task=task, version=framework), self._on_client_end)
        client = FrameworkClient(task, incarnation, agent, self.settings)
        self._clients.setdefault(task, client)
        try:
            await agent.ask(requests.welcome())
        except BaseException:
            client.die("it gave up registering")
            if self._clients.get(task) is client:
                del self._clients[task]
            raise
        self._by_incarnation.pop(predecessor.incarnation if predecessor else 0, None)
        self._clients[task] = self._by_incarnation[incarnation] = client
        return client

    def find(self, task_or_incarnation: str | int) -> FrameworkClient:
        """Return the client with this task name or incarnation, or raise an error that says why there is none."""
        client = (
            self._clients.get(task_or_incarnation)
            if isinstance(task_or_incarnation, str)
            else self._by_incarnation.get(task_or_incarnation)
        )
        if client is None:
            ended = self._previous_launch.get(task_or_incarnation) if isinstance(task_or_incarnation, int) else None
            if ended and ended.was_stuck and ended.agent.end_reason:
                raise errors.copy(ended.agent.end_reason)
            raise errors.AbortedError(
                "The coordinator does not know this process. It was replaced, or the coordinator has restarted."
            )
        return client

    async def gets_of(self, peer: str) -> OpenGets:
        """Return the open gets of the connection from the address `peer`, for calls that do not name their task."""
        await self.launch_agent()
        if peer not in self._gets_by_peer:
            self._gets_by_peer[peer] = OpenGets(InProcessAgent(self._service, self._hello()))
        return self._gets_by_peer[peer]

    def warn_survivors(self, task: str, reason: str) -> None:
        """Start the grace period of every other task, because any of them may be in a collective with this task."""
        for client in self._clients.values():
            if client.task != task and not client.agent.end_reason:
                client.watchdog.note_death(task, reason)

    async def check(self, client: FrameworkClient) -> None:
        """Raise the client's own failure or that of its strict run, by making a request that has no other effect."""
        if not client.has_left:
            await client.agent.ask(requests.try_get("health"))

    async def poll(self, client: FrameworkClient) -> None:
        """Serve PollForError: wait until the client or its strict run fails, and raise that error.

        A client keeps this call open for its whole life, so the client is declared dead when the call ends.
        """
        client.open_polls += 1
        try:
            while True:
                changed = self._changed
                await self.check(client)
                await changed.wait()
        finally:
            client.open_polls -= 1
            client.die("its connection closed or went silent")

    def leave(self, client: FrameworkClient) -> None:
        """Record that the process has shut down normally."""
        client.has_left = True
        client.agent.leave()

    async def states(self, tasks: list[str], after_version: int = 0) -> list[TaskStatus]:
        """Wait until `version` exceeds `after_version`, and return the status of each of these tasks."""
        await self.launch_agent()
        while self.version <= after_version:
            await self._changed.wait()
        statuses = []
        for task in tasks:
            member, client = self._members.get(task, pb.Member()), self._clients.get(task)
            state = _STATES.get(member.state, stock_pb2.DISCONNECTED)
            code, message = (member.error_code, member.error) if state == stock_pb2.ERROR else (0, "")
            statuses.append(TaskStatus(task, state, code, message, client.incarnation if client else 0))
        return statuses

    def _hello(self, task: str = "", version: str = "") -> pb.Hello:
        """Build an agent's first message. Without a `task`, the agent is not a member. `version` is for display."""
        settings = self.settings
        return pb.Hello(run=settings.run, jobs=settings.jobs, strict=settings.is_strict, task=task, version=version)

    def _note_members(self, reply: pb.Reply) -> None:
        """Apply a reply from the launch agent's watch on members, and start grace periods for any deaths."""
        if reply.events:
            self._members.update({event.member.task: event.member for event in reply.events})
            for member in (event.member for event in reply.events):
                client = self._clients.get(member.task)
                # The watchdog ends a task only because of an earlier death, of which the others were already warned.
                if _STATES.get(member.state) == stock_pb2.ERROR and not (client and client.was_stuck):
                    self.warn_survivors(member.task, member.error)
            self.version += 1
            self.notify_change()

    def notify_change(self) -> None:
        """Wake every coroutine that is waiting for a change in the job, so that it checks its condition again."""
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    def _launch_is_over(self) -> bool:
        return bool(self._clients) and all(client.agent.end_reason for client in self._clients.values())

    async def _wait_to_succeed(self, predecessor: FrameworkClient, may_rejoin: bool, time_left_s: float | None) -> None:
        """Wait until a process that replaces `predecessor` may register.

        Normally the process belongs to the next launch and must not see this launch's keys, so it waits for this launch
        to end. With `may_rejoin`, it joins this launch as soon as another task's heartbeat shows that the launch is
        still running.
        """
        arrived_at = time.monotonic()
        self.waiting_successors += 1
        try:
            async with asyncio.timeout(time_left_s):
                while self._clients.get(predecessor.task) is predecessor:
                    if may_rejoin and any(
                        (client.last_heartbeat or 0) > arrived_at and not client.agent.end_reason
                        for client in self._clients.values()
                    ):
                        return
                    await self._changed.wait()
        except TimeoutError:
            running = fold_tasks([task for task, client in self._clients.items() if not client.agent.end_reason])
            raise errors.DeadlineExceededError(
                f"The earlier launch of this job is still running, in {running}. Stop it."
            ) from None
        finally:
            self.waiting_successors -= 1

    def _on_client_end(self) -> None:
        self.notify_change()
        if self._launch_is_over():
            background_task = asyncio.create_task(self._start_next_launch())
            self._background_tasks.add(background_task)
            background_task.add_done_callback(self._background_tasks.discard)

    async def _start_next_launch(self) -> None:
        with contextlib.suppress(errors.EagerlyError):  # The coordinator is stopping.
            await self.launch_agent()
