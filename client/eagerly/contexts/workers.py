"""A context's workers: which there should be, and a stream to each that can be reached.

A lost stream is never used again. The next op that names its task dials anew, and its old tensors stay lost.
"""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from eagerly.runtime import caches
from eagerly.runtime.dispatch import drain
from eagerly.runtime.topology import Topology, devices_of
from eagerly.streams import failures
from eagerly.streams.local import local_stream
from eagerly.streams.remote import RemoteStream, StreamGroup, close_streams
from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.names import DeviceName, TaskName, describe_missing
from eagerly_core.waiting import Deadline

OPTIONAL_WORKER_TIMEOUT_S = 5.0
"""How long a worker that nobody insists on has to answer."""

TRANSFER_DRAIN_TIMEOUT_S = 5.0
"""How long the others have to receive what a leaving worker has sent. They may be waiting for something else."""

WorkerAddresses = Mapping[TaskName, Address]

_log = logging.getLogger("eagerly")


class Workers:
    def __init__(self, topology: Topology, group: StreamGroup) -> None:
        self.group = group
        self.streams: dict[TaskName, RemoteStream] = {}
        self.retired: list[RemoteStream] = []  # Lost with failures that nobody has heard of.
        self.poll_registry: Callable[[], None] = lambda: None
        self._topology = topology
        self._change_lock = threading.RLock()
        topology.refresh = self.refresh

    def set(self, addresses: WorkerAddresses, required: Mapping[str, int] | None, deadline: Deadline) -> None:
        """Changes to these workers, or raises and changes nothing. None requires every one that is new."""
        with self._change_lock:
            new = {task: address for task, address in addresses.items() if not self._has_live_stream(task, address)}
            new_streams = self._connect(new, required, deadline)
            try:
                self._finish_work_on(
                    [stream for task, stream in self.streams.items() if task in new or task not in addresses], deadline
                )
            except BaseException:
                _close_as_unreachable(new_streams.values())
                raise
            removed = [self.streams.pop(task) for task in self.streams.keys() - addresses.keys()]
            replaced = self._install(new_streams)
        if leaving := [stream for stream in (*removed, *replaced) if stream.is_connected]:
            # What they have sent is safe only once every task has received it.
            busy = [*leaving, *(stream for stream in self.streams.values() if stream.is_connected), local_stream()]
            with contextlib.suppress(errors.DeadlineExceededError):
                drain(busy, timeout=min(deadline.timeout, TRANSFER_DRAIN_TIMEOUT_S))
        for streams, verb in ((removed, "removed"), (replaced, "replaced")):
            for stream in streams:
                self._retire(
                    stream, errors.AbortedError(f"{stream.label} was {verb} by an update, and its tensors are gone.")
                )

    def note_registered(self, task: TaskName, address: Address) -> None:
        with self._change_lock:
            if not self._topology.is_closed and not self._has_live_stream(task, address):
                self._reconnect({task: address})

    def note_departed(self, task: TaskName, reason: str, has_left: bool) -> None:
        """A worker that the coordinator takes for dead may be frozen or cut off, so it has its keep-alive."""
        stream = self.streams.get(task)
        if stream and not stream.is_connected and not stream.failure and (has_left or stream.is_refused):
            error = errors.UnavailableError(f"Lost {stream.label}, and the tensors on it: {reason}.")
            close_streams([stream], lambda _: error)

    def refresh(self, request: DeviceName, for_use: bool) -> None:
        """Before an op is placed by name. With `insist`, a task that is in doubt is waited for or new_streams."""

        def matching() -> dict[TaskName, RemoteStream]:
            task_only = request._replace(type=None, number=None)
            return {
                task: stream
                for task, stream in self.streams.copy().items()
                if task_only.matches(DeviceName(task.job, 0, task.number))
            }

        def is_settled() -> bool:
            return self._topology.is_closed or any(stream.is_connected for stream in matching().values())

        if is_settled() or (matching() and not for_use):
            return
        self.poll_registry()
        if for_use:
            self._wait(
                lambda: is_settled() or all(stream.failure for stream in matching().values()),
                Deadline(None),
                matching().values(),
            )
            with self._change_lock:
                if not is_settled():
                    self._reconnect({task: stream.address for task, stream in matching().items() if stream.failure})

    def close(self) -> None:
        self._topology.is_closed = True
        close_streams(list(self.group.open.values()), _closed_error)
        failures.read_all([*self.streams.values(), *self.retired])

    def _finish_work_on(self, leaving: list[RemoteStream], deadline: Deadline) -> None:
        try:
            drain([stream for stream in leaving if stream.is_connected], timeout=deadline.timeout)
        except errors.DeadlineExceededError as error:
            if all(
                stream.is_connected for stream in leaving if not stream.failure
            ):  # One that has gone silent will never finish.
                raise errors.DeadlineExceededError(f"{error} So the update changed nothing. Give it longer.") from None

    def _has_live_stream(self, task: TaskName, address: Address) -> bool:
        stream = self.streams.get(task)
        if stream is None or stream.address != address:
            return False
        # If its call is broken, the next attempt tells a restart from an interruption.
        self._wait(lambda: stream.is_connected or stream.failure, Deadline(OPTIONAL_WORKER_TIMEOUT_S), [stream])
        return not stream.failure

    def _reconnect(self, addresses: WorkerAddresses) -> None:
        try:
            new_streams = self._connect(addresses, {}, Deadline(OPTIONAL_WORKER_TIMEOUT_S), is_strict=False)
        except errors.CancelledError:
            return
        for task, stream in list(new_streams.items()):
            if stream.failure and task in self.streams and self.streams[task].address == stream.address:
                del new_streams[task]  # Why it was lost says more than that it still is.
        for previous in self._install(new_streams):
            self._retire(previous, previous.restart_error())

    def _connect(
        self, addresses: WorkerAddresses, required: Mapping[str, int] | None, deadline: Deadline, is_strict: bool = True
    ) -> dict[TaskName, RemoteStream]:
        """Those that are not required and cannot be reached come back lost. If strict, any refusal raises."""
        streams = {task: RemoteStream(str(task), address, self.group) for task, address in addresses.items()}
        wanted = Counter(task.job for task in addresses) if required is None else Counter(required)

        def rejected() -> list[RemoteStream]:
            return [
                stream
                for stream in streams.values()
                if stream.failure and stream.welcome is None and is_strict and not _is_unavailable(stream)
            ]

        def shortfall() -> Counter[str]:
            return wanted - Counter(task.job for task, stream in streams.items() if stream.is_connected)

        def unreachable() -> list[RemoteStream]:
            """The streams that have given up, as after a TLS failure, in jobs that therefore cannot be complete."""
            failed = {
                task: stream for task, stream in streams.items() if stream.welcome is None and _is_unavailable(stream)
            }
            short_jobs = wanted - Counter(task.job for task in streams.keys() - failed.keys())
            return [stream for task, stream in failed.items() if task.job in short_jobs]

        def must_stop() -> bool:
            return bool(rejected() or unreachable() or self._topology.is_closed)

        def have_all_answered() -> bool:
            return all(stream.welcome or stream.failure or stream.is_refused for stream in streams.values())

        try:
            self._wait(lambda: not shortfall() or must_stop(), deadline, streams.values())
            optional_deadline = Deadline(
                max(min(OPTIONAL_WORKER_TIMEOUT_S - deadline.elapsed, deadline.remaining), 0.001)
            )
            self._wait(lambda: have_all_answered() or must_stop(), optional_deadline, streams.values())
            if self._topology.is_closed:
                raise errors.CancelledError("The context was closed.")
            for rejection in filter(None, [stream.failure for stream in rejected()]):
                raise failures.read(rejection)
            if missing := _missing(unreachable()):
                raise errors.UnavailableError(f"Cannot connect to {describe_missing(missing)}.", missing=missing)
            if shortfall():
                missing = _missing([stream for task, stream in streams.items() if task.job in shortfall()])
                raise errors.UnavailableError(
                    f"Cannot connect within {deadline.timeout:g} s to {describe_missing(missing)}. Check that each is "
                    "running, and its address.",
                    missing=missing,
                )
        except BaseException:
            _close_as_unreachable(streams.values())
            raise
        unconnected = [stream for stream in streams.values() if stream.welcome is None]
        if is_strict and (missing := _missing([stream for stream in unconnected if _is_unavailable(stream)])):
            _log.warning("Continuing without %s.", describe_missing(missing))
        _close_as_unreachable(unconnected)
        return streams

    def _install(self, new_streams: Mapping[TaskName, RemoteStream]) -> list[RemoteStream]:
        """Returns the streams whose places they take."""
        replaced = [self.streams[task] for task in new_streams if task in self.streams]
        for task, stream in new_streams.items():
            previous = self.streams.get(task)
            if (
                previous
                and previous.welcome
                and stream.welcome
                and previous.welcome.instance != stream.welcome.instance
            ):
                previous.restate_failure(previous.restart_error())
        self.streams = dict(sorted({**self.streams, **new_streams}.items()))
        devices = [device for device in self._topology.remote if device.stream in self.streams.values()]
        for task, stream in new_streams.items():
            devices += devices_of(task, stream.welcome.devices if stream.welcome else ["CPU:0"], stream, self._topology)
        self._topology.remote = sorted(devices, key=lambda device: device.name)
        caches.clear_all()
        return replaced

    def _retire(self, stream: RemoteStream, error: errors.EagerlyError) -> None:
        close_streams([stream], lambda _: error)
        self.retired = [retired for retired in (*self.retired, stream) if retired.has_unread_failures]

    def _wait(self, condition: Callable[[], object], deadline: Deadline, awaited: Collection[RemoteStream]) -> None:
        for interval_s in deadline.slices(lambda: describe_missing(_missing(awaited))):
            if self.group.changed.wait_for(condition, interval_s):
                return


def _missing(streams: Collection[RemoteStream]) -> dict[str, str]:
    return {
        stream.task: f"at {stream.address}: {stream.outage or 'it does not answer'}"
        for stream in streams
        if not stream.is_connected
    }


def _is_unavailable(stream: RemoteStream) -> bool:
    return stream.failure is not None and stream.failure.error.code == errors.UnavailableError.code.value[0]


def _close_as_unreachable(streams: Collection[RemoteStream]) -> None:
    close_streams(streams, _unreachable_error)


def _unreachable_error(stream: RemoteStream) -> errors.EagerlyError:
    return errors.UnavailableError(f"Cannot reach {stream.label}: {stream.outage or 'it does not answer'}.")


def _closed_error(stream: RemoteStream) -> errors.EagerlyError:
    return errors.FailedPreconditionError(
        f"The context that reached {stream.task} is closed, and its tensors there are gone. Read them, or copy them to "
        "'/job:localhost', before it closes."
    )
