"""The `tensorflow.CoordinationService` gRPC service. Its key requests do not identify the calling task.

A *launch* is one execution of the TensorFlow program, and starts with no keys. The *run* is the coordinator's namespace
in which the tasks register. In a *strict* run, the death of one task fails all the others.
"""

from eagerly_coordination.compat import shared
from eagerly_coordination.compat.job import FrameworkClient, FrameworkJob, TaskStatus
from eagerly_coordination.compat.shared import CallInfo
from eagerly_core import errors
from eagerly_core.cluster.names import TaskName
from eagerly_protos import stock_pb2 as common
from eagerly_protos import stock_tensorflow_pb2 as pb

REGISTRATION_TIMEOUT_S = 3600.0
"""The timeout of WaitForAllTasks, which arrives with no deadline. TensorFlow's own service uses the same value."""


class TensorFlowService:
    """Serves TensorFlow's protocol. `listener.py` exposes each capitalized method as the RPC of that name."""

    SERVICE = "tensorflow.CoordinationService"

    def __init__(self, job: FrameworkJob) -> None:
        self._job = job
        self._leader = str(TaskName("chief" if job.settings.jobs.get("chief") else "worker", 0))

    async def RegisterTask(self, request: pb.Register, call: CallInfo) -> common.Greeting:
        """Register the process, without waiting for the other tasks to register."""
        await self._job.register(_name(request.task), request.incarnation, "TensorFlow", call.timeout_s)
        return common.Greeting(service=self._job.incarnation)

    async def Heartbeat(self, request: pb.Heartbeat, call: CallInfo) -> common.Greeting:
        """Record that the process is alive, and raise its failure if it has one."""
        return await shared.heartbeat(self._job, self._job.find(request.incarnation), call)

    async def PollForError(self, request: pb.Plain) -> None:
        """Wait until the task or its strict run fails, and raise that error."""
        await self._job.poll(self._client(request.task))

    async def WaitForAllTasks(self, request: pb.Register, call: CallInfo) -> common.Greeting:
        """Wait for all tasks and return their devices. A task that restarts after they all arrived does not wait."""
        job, client = self._job, self._client(request.task)
        devices, is_returning = job.devices, len(job.devices) == len(job.tasks) and client.task in job.devices
        devices[client.task] = request.devices
        if not is_returning:
            await shared.barrier(
                job, client, "WaitForAllTasks", tasks=[], timeout_s=call.timeout_s or REGISTRATION_TIMEOUT_S
            )
        # Concatenated protobuf messages parse as one merged message, which here lists every task's devices.
        return common.Greeting(service=job.incarnation, devices=b"".join(devices[task] for task in job.tasks))

    async def ShutdownTask(self, request: pb.Plain) -> common.Empty:
        """Remove the task from the run as a normal departure."""
        client = self._client(request.task)
        self._job.leave(client)
        # TensorFlow makes this call even after an uncaught exception, so the others may be left in a collective. Its
        # own service runs inside the leader task (the chief, or else worker 0) and exits with it, which aborts those
        # collectives. To match that, the leader's departure starts the grace period after which stuck tasks are ended.
        if client.task == self._leader:
            self._job.warn_survivors(client.task, "left")
        return shared.EMPTY

    async def ResetTask(self, request: pb.Plain) -> common.Empty:
        """Remove the task from the run, and allow it to register again in the same launch."""
        client = self._client(request.task)
        client.was_reset = True  # Unlike a task that has shut down, this task rejoins the current launch.
        client.agent.leave()
        return shared.EMPTY

    async def ReportErrorToService(self, request: pb.Report) -> common.Empty:
        """Mark the task as failed with the error that it reports."""
        return await shared.report(self._client(request.task), request.code, request.message)

    async def ReportErrorToTask(self, _: common.Empty) -> None:
        """Refuse the call, which only tasks serve."""
        raise errors.UnimplementedError("The coordinator is not a task. Report the error with ReportErrorToService.")

    async def GetTaskState(self, request: pb.AskStates) -> pb.States:
        """Return the current state of each requested task."""
        return pb.States(states=map(_state, await self._job.states(list(map(_name, request.tasks)))))

    async def WatchJobState(self, request: pb.Watch) -> pb.States:
        """Wait until the membership is newer than `request.version`, and return the states of one job's tasks."""
        tasks = [task for task in self._job.tasks if TaskName.parse(task).job == request.job]
        return pb.States(states=map(_state, await self._job.states(tasks, request.version)), version=self._job.version)

    async def InsertKeyValue(self, request: pb.Insert) -> common.Empty:
        """Write a key that is deleted when the launch ends."""
        return await shared.insert(self._job, request.entry, request.overwrite)

    async def GetKeyValue(self, request: pb.Key, call: CallInfo) -> common.Found:
        """Wait until the key exists, and return its value."""
        return await shared.get(await self._job.gets_of(call.peer), request.key)

    async def TryGetKeyValue(self, request: pb.Key) -> common.Found:
        """Return the key's value, or raise NotFoundError."""
        return await shared.try_get(await self._job.launch_agent(), request.key)

    async def IncrementKeyValue(self, request: pb.Key) -> common.Found:
        """Add to an integer key, and return its new value."""
        return await shared.increment(self._job, request.key, request.by)

    async def GetKeyValueDir(self, request: pb.Key) -> common.Directory:
        """Return the keys below a directory, with their values."""
        return await shared.list_keys(await self._job.launch_agent(), request.key)

    async def DeleteKeyValue(self, request: pb.Key) -> common.Empty:
        """Delete a key and all keys below it."""
        return await shared.delete(await self._job.launch_agent(), request.key)

    async def Barrier(self, request: pb.Barrier) -> common.Passed:
        """Wait until the listed tasks, or all tasks if none is listed, have reached the barrier."""
        client, tasks = self._client(request.task), list(map(_name, request.tasks))
        await shared.barrier(self._job, client, request.name, tasks, request.timeout_ms / 1000)
        return common.Passed(counter=request.counter)  # The state machine counts the rounds itself.

    async def CancelBarrier(self, request: pb.CancelBarrier) -> common.Empty:
        """Fail the barrier for all of its participants."""
        return await shared.cancel_barrier(self._client(request.task), request.name)

    async def GetAliveTasks(self, request: pb.AskAlive) -> pb.Alive:
        """Wait until each listed task that is alive has made this call, and return those tasks."""
        alive = await shared.alive_among(self._job, self._client(request.task), map(_name, request.tasks))
        return pb.Alive(
            tasks=[_task(client.task) for client in alive], incarnations=[client.incarnation for client in alive]
        )

    def _client(self, task: pb.Task) -> FrameworkClient:
        return self._job.find(_name(task))


def _name(task: pb.Task) -> str:
    return str(TaskName(task.job, task.index))


def _task(name: str) -> pb.Task:
    job, index = TaskName.parse(name)
    return pb.Task(job=job, index=index)


def _state(state: TaskStatus) -> pb.States.State:
    origin = pb.States.Origin(task=_task(state.task)) if state.code else None
    return pb.States.State(**{**state._asdict(), "task": _task(state.task)}, origin=origin)
