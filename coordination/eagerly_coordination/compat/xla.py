"""The `xla.coordination.CoordinationService` gRPC service, which JAX calls.

This protocol identifies a task by a number, which is the task's position among all tasks of the declared jobs.

A *launch* is one execution of the JAX program, and starts with no keys. The *run* is the coordinator's namespace in
which the tasks register. In a *strict* run, the death of one task fails all the others. An *agent* is a client of the
coordinator's state machine. Each process has one, and the *launch agent* belongs to no task.
"""

from collections.abc import Iterable

from eagerly_coordination.agent import requests
from eagerly_coordination.compat import shared
from eagerly_coordination.compat.gets import OpenGets
from eagerly_coordination.compat.job import FrameworkClient, FrameworkJob
from eagerly_coordination.compat.shared import CallInfo
from eagerly_coordination.serving.in_process import InProcessAgent
from eagerly_core import errors
from eagerly_core.waiting import Deadline
from eagerly_protos import stock_pb2 as common
from eagerly_protos import stock_xla_pb2 as pb

_PREEMPTION_KEY = "RECEIVED_PREEMPTION_NOTICE"


class XlaService:
    """Serves JAX's protocol. `listener.py` exposes each capitalized method as the RPC of that name."""

    SERVICE = "xla.coordination.CoordinationService"

    def __init__(self, job: FrameworkJob) -> None:
        self._job = job
        self._numbers = {task: number for number, task in enumerate(job.tasks)}

    async def RegisterTask(self, request: pb.Register, call: CallInfo) -> common.Greeting:
        """Register the process, and wait until all tasks have registered."""
        deadline = Deadline(call.timeout_s)
        client = await self._job.register(self._names([request.task])[0], request.incarnation, "JAX", call.timeout_s)
        client.open_polls += 1  # While this call is open, the process counts as alive without heartbeats.
        try:
            await client.agent.ask(requests.wait_for_all(max(deadline.remaining, 0.001)))
        except BaseException as error:
            client.die("it gave up waiting for the others to register")
            if client.was_replaced and isinstance(error, errors.EagerlyError):
                # XLA does not retry after ALREADY_EXISTS. If it retried, the two processes would replace each other
                # for ever.
                raise errors.AlreadyExistsError(
                    f"Another process has registered as process {request.task}. Give each process its own process_id."
                ) from None
            raise
        finally:
            client.open_polls -= 1
        return common.Greeting(service=self._job.incarnation)

    async def Heartbeat(self, request: pb.Plain, call: CallInfo) -> common.Greeting:
        """Record that the process is alive, and raise its failure if it has one."""
        return await shared.heartbeat(self._job, self._client(request.caller), call)

    async def PollForError(self, request: pb.Plain) -> None:
        """Wait until the task or its strict run fails, and raise that error."""
        await self._job.poll(self._client(request.caller))

    async def ReportErrorToService(self, request: pb.Report) -> common.Empty:
        """Mark the task as failed with the error that it reports."""
        return await shared.report(self._client(request.caller), request.code, request.message)

    async def ShutdownTask(self, request: pb.Plain) -> common.Empty:
        """Remove the task from the run as a normal departure."""
        self._job.leave(self._client(request.caller))
        return shared.EMPTY

    async def WatchTasks(self, request: pb.Watch) -> pb.States:
        """Wait until the membership is newer than `request.version`, and return the states of all tasks."""
        statuses = await self._job.states(self._job.tasks, request.version)
        states = [pb.States.State(**{**status._asdict(), "task": self._numbers[status.task]}) for status in statuses]
        return pb.States(states=states, version=self._job.version)

    async def InsertKeyValue(self, request: pb.Insert) -> common.Empty:
        """Write a key that is deleted when the launch ends."""
        return await shared.insert(self._job_of(request.caller), request.entry, request.overwrite)

    async def GetKeyValue(self, request: pb.Key) -> common.Found:
        """Wait until the key exists, and return its value."""
        # Every process waits for this key in the background. The launch agent does the waiting, so that this wait is
        # never reported as the reason why a task is late.
        if request.key == _PREEMPTION_KEY:
            return await shared.get(OpenGets(await self._job.launch_agent()), request.key)
        return await shared.get(self._client(request.caller).gets, request.key)

    async def TryGetKeyValue(self, request: pb.Key) -> common.Found:
        """Return the key's value, or raise NotFoundError."""
        return await shared.try_get(self._agent(request.caller), request.key)

    async def IncrementKeyValue(self, request: pb.Key) -> common.Found:
        """Add to an integer key, and return its new value."""
        return await shared.increment(self._job_of(request.caller), request.key, request.by)

    async def GetKeyValueDir(self, request: pb.Key) -> common.Directory:
        """Return the keys below a directory, with their values."""
        return await shared.list_keys(self._agent(request.caller), request.key)

    async def DeleteKeyValue(self, request: pb.Key) -> common.Empty:
        """Delete a key and all keys below it."""
        return await shared.delete(self._agent(request.caller), request.key)

    async def Barrier(self, request: pb.Barrier) -> common.Passed:
        """Wait until the listed tasks, or all tasks if none is listed, have reached the barrier."""
        client, tasks = self._client(request.caller), self._names(request.tasks)
        await shared.barrier(self._job, client, request.name, tasks, request.timeout_ms / 1000)
        return common.Passed(counter=request.counter)  # The state machine counts the rounds itself.

    async def CancelBarrier(self, request: pb.CancelBarrier) -> common.Empty:
        """Fail the barrier for all of its participants."""
        return await shared.cancel_barrier(self._client(request.caller), request.name)

    async def GetAliveTasks(self, request: pb.AskAlive) -> pb.Alive:
        """Wait until each listed task that is alive has made this call, and return those tasks."""
        alive = await shared.alive_among(self._job, self._client(request.caller), self._names(request.tasks))
        return pb.Alive(
            tasks=[self._numbers[client.task] for client in alive],
            incarnations=[client.incarnation for client in alive],
        )

    def _client(self, caller: pb.Caller) -> FrameworkClient:
        return self._job.find(caller.incarnation)

    def _job_of(self, caller: pb.Caller) -> FrameworkJob:
        """Return the job after checking that the caller is registered, so that an earlier launch cannot write."""
        self._client(caller)
        return self._job

    def _agent(self, caller: pb.Caller) -> InProcessAgent:
        return self._client(caller).agent

    def _names(self, numbers: Iterable[int]) -> list[str]:
        """Convert process numbers to task names."""
        tasks = self._job.tasks
        for number in numbers:
            if not 0 <= number < len(tasks):
                raise errors.InvalidArgumentError(
                    f"There is no process {number}: this coordinator expects {len(tasks)}. Check its --stock-job."
                )
        return [tasks[number] for number in numbers]
