"""tensorflow.CoordinationService. Its key calls do not say who makes them."""

from eagerly_coordination.agent import requests
from eagerly_coordination.stock import shared
from eagerly_coordination.stock.job import Client, Job, State
from eagerly_core import errors
from eagerly_core.cluster.names import TaskName
from eagerly_protos import stock_pb2 as common
from eagerly_protos import stock_tensorflow_pb2 as pb


class TensorFlow:
    SERVICE = "tensorflow.CoordinationService"

    def __init__(self, job: Job) -> None:
        self._job = job

    async def RegisterTask(self, request: pb.Register, time_left_s: float | None) -> common.Greeting:
        await self._job.register(_name(request.task), request.incarnation, "TensorFlow", time_left_s)
        return common.Greeting(service=self._job.incarnation)

    async def Heartbeat(self, request: pb.Heartbeat) -> common.Greeting:
        return await shared.heartbeat(self._job, self._job.find(request.incarnation))

    async def PollForError(self, request: pb.Plain) -> None:
        await self._job.poll(self._client(request.task))

    async def WaitForAllTasks(self, request: pb.Register, time_left_s: float | None) -> common.Greeting:
        job, client = self._job, self._client(request.task)
        devices, is_returning = job.devices, len(job.devices) == len(job.tasks) and client.task in job.devices
        devices[client.task] = request.devices
        if not is_returning:
            await client.guest.ask(requests.barrier("WaitForAllTasks", None, time_left_s))
        return common.Greeting(service=job.incarnation, devices=b"".join(devices[task] for task in job.tasks))

    async def ShutdownTask(self, request: pb.Plain) -> common.Empty:
        self._job.leave(self._client(request.task))
        return shared.EMPTY

    async def ResetTask(self, request: pb.Plain) -> common.Empty:
        client = self._client(request.task)
        client.was_reset = True  # Unlike one that has shut down, it comes back to this launch.
        client.guest.leave()
        return shared.EMPTY

    async def ReportErrorToService(self, request: pb.Report) -> common.Empty:
        return await shared.report(self._client(request.task), request.code, request.message)

    async def ReportErrorToTask(self, _: common.Empty) -> None:
        raise errors.UnimplementedError("A coordinator is no task. Report the error with ReportErrorToService.")

    async def GetTaskState(self, request: pb.AskStates) -> pb.States:
        return pb.States(states=map(_state, await self._job.states(list(map(_name, request.tasks)))))

    async def WatchJobState(self, request: pb.Watch) -> pb.States:
        tasks = [task for task in self._job.tasks if TaskName.parse(task).job == request.job]
        return pb.States(states=map(_state, await self._job.states(tasks, request.version)), version=self._job.version)

    async def InsertKeyValue(self, request: pb.Insert) -> common.Empty:
        return await shared.insert(self._job, request.entry, request.overwrite)

    async def GetKeyValue(self, request: pb.Key) -> common.Found:
        return await shared.get(await self._job.host(), request.key)

    async def TryGetKeyValue(self, request: pb.Key) -> common.Found:
        return await shared.try_get(await self._job.host(), request.key)

    async def IncrementKeyValue(self, request: pb.Key) -> common.Found:
        return await shared.increment(self._job, request.key, request.by)

    async def GetKeyValueDir(self, request: pb.Key) -> common.Directory:
        return await shared.list_keys(await self._job.host(), request.key)

    async def DeleteKeyValue(self, request: pb.Key) -> common.Empty:
        return await shared.delete(await self._job.host(), request.key)

    async def Barrier(self, request: pb.Barrier) -> common.Passed:
        client, tasks = self._client(request.task), list(map(_name, request.tasks))
        return await shared.barrier(client, request.name, tasks, request.timeout_ms, request.counter)

    async def CancelBarrier(self, request: pb.CancelBarrier) -> common.Empty:
        return await shared.cancel_barrier(self._client(request.task), request.name)

    async def GetAliveTasks(self, request: pb.AskAlive) -> pb.Alive:
        alive = await shared.alive_among(self._job, self._client(request.task), map(_name, request.tasks))
        return pb.Alive(tasks=[_task(it.task) for it in alive], incarnations=[it.incarnation for it in alive])

    def _client(self, task: pb.Task) -> Client:
        return self._job.find(_name(task))


def _name(task: pb.Task) -> str:
    return str(TaskName(task.job, task.index))


def _task(name: str) -> pb.Task:
    job, index = TaskName.parse(name)
    return pb.Task(job=job, index=index)


def _state(state: State) -> pb.States.State:
    origin = pb.States.Origin(task=_task(state.task)) if state.code else None
    return pb.States.State(**{**state._asdict(), "task": _task(state.task)}, origin=origin)
