"""Context: what `connect` returns."""

import atexit
import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Self

from eagerly.runtime import scopes, topology
from eagerly.runtime.dispatch import drain, finish
from eagerly.runtime.scopes import Device
from eagerly.runtime.topology import Topology
from eagerly.streams import failures
from eagerly.streams.local import local_stream
from eagerly.streams.remote import RemoteStream
from eagerly_coordination.agent.blocking import Agent
from eagerly_core.cluster.names import DeviceName, canonical_task
from eagerly_core.errors import FailedPreconditionError, NotFoundError
from eagerly_core.network import forks
from eagerly_protos.worker_pb2 import Stats


@dataclasses.dataclass(frozen=True)
class TaskStats:
    """What a task holds for this context, how many kernels it has run, and the tensor bytes that it has moved."""

    tensors: int
    bytes: int
    ops: int
    bytes_sent: int
    bytes_received: int


class StatsByTask(dict[str, TaskStats]):
    """A dict by task name, which also takes any other spelling of a task, or a device."""

    def __init__(self, found: Mapping[str, TaskStats], local_task: str) -> None:
        super().__init__(found)
        self._local_task = local_task

    def __missing__(self, name: str) -> TaskStats:
        is_local = DeviceName.parse(name)._replace(type=None, number=None).matches(DeviceName("localhost", 0, 0))
        task = self._local_task if is_local else canonical_task(name)
        if task not in self:
            raise NotFoundError(f"There are no figures for {name!r}, only for {', '.join(self)}.")
        return self[task]


class Context:
    """A connection to workers. It is current from `connect` until it is closed, and then its remote tensors go."""

    def __init__(self, devices: Topology, streams: list[RemoteStream], make_agent: Callable[[], Agent]) -> None:
        self._topology = devices
        self._streams = streams
        self._make_agent = make_agent
        self._agent: Agent | None = None
        self._lock = threading.Lock()
        self._is_closed = False
        self._local = local_stream()
        self._local_ops_before = drain([self._local]).get(self._local, Stats()).ops
        if not topology.is_connected():
            failures.read_all([self._local])  # They are from before this context, so not for its `sync` to raise.
        topology.push(devices)
        atexit.register(self._disconnect)

    @property
    def agent(self) -> Agent:
        """An agent of the coordinator, which is no member. Its calls are not ordered with queued ops."""
        with self._lock:
            self._check_open()
            self._agent = self._agent or self._make_agent()
            return self._agent

    def devices(self) -> list[Device]:
        """Every device, the local ones first."""
        return list(map(scopes.device_at, self._topology.local + self._topology.remote))

    def device(self, name: str) -> Device:
        """This context's first device that matches the name. Like any device, it can open a `with` block."""
        self._check_open()
        return scopes.device_at(self._topology.candidates(DeviceName.parse(name))[0])

    def sync(self) -> None:
        """Waits for all that was issued, and raises the first error that nobody has read. Each is raised once."""
        self._check_open()
        finish([*self._streams, self._local])

    def stats(self) -> dict[str, TaskStats]:
        """Waits for all that was issued, and gives the figures of each task that is not lost."""
        self._check_open()
        answers = drain([*self._streams, self._local], counting=True)
        name, local = self._topology.local[0].name, answers[self._local]
        local_task = f"/job:{name.job}/task:{name.task}"
        # The local engine serves every context, so this one's traffic is counted on its links.
        sent = sum(stream.bytes_sent for stream in self._streams)
        received = sum(stream.bytes_received for stream in self._streams)
        found = {local_task: TaskStats(local.tensors, local.bytes, local.ops - self._local_ops_before, sent, received)}
        for stream in self._streams:
            if stats := answers.get(stream):
                found[stream.task] = TaskStats(
                    stats.tensors, stats.bytes, stats.ops, stats.bytes_sent, stats.bytes_received
                )
        return StatsByTask(found, local_task)

    def close(self) -> None:
        """Waits for all that was issued, disconnects, and raises the first error that nobody has read.

        Unlike `sync`, it does not mind a lost task on which nothing depended.
        """
        try:
            if not (self._is_closed or forks.is_forked()):
                streams = [*self._streams, self._local]
                drain(streams)
                if error := failures.read_all(streams):
                    raise error
        finally:
            self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.close()
        else:
            self._disconnect()

    def __repr__(self) -> str:
        return f"<Context of {len(self._streams)} workers{', closed' if self._is_closed else ''}>"

    def _check_open(self) -> None:
        if forks.is_forked():
            raise forks.forked_error()
        if self._is_closed:
            raise FailedPreconditionError("This context is closed. Call eagerly.connect() again.")

    def _disconnect(self) -> None:
        if forks.is_forked():
            return
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            return
        atexit.unregister(self._disconnect)
        topology.remove(self._topology)
        disconnect(self._streams)
        if self._agent is not None:
            self._agent.close()


def disconnect(streams: list[RemoteStream]) -> None:
    for stream in streams:
        stream.close(
            FailedPreconditionError(
                f"The context that reached {stream.task} is closed, and its tensors there are gone. Read them, or "
                "copy them to '/job:localhost', before it closes."
            )
        )
    for stream in streams:
        stream.join()
    failures.read_all(streams)
