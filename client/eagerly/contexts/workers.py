"""A context's set of workers, with one stream to each.

A context is a client's connection to a cluster, and its topology lists its devices. A stream is the ordered queue of
instructions to one worker. Its `welcome` is the worker's reply to the first connection, or None until that arrives.

The set changes when the user calls `connect` or `Context.update` (`Workers.set`), when a worker joins or leaves the
coordinator (`note_registered` and `note_departed`), and when an op names a worker that is not connected (`refresh`). A
change first connects the new streams, then installs them in the topology, and last closes the streams they replace.

A stream repairs a broken connection by itself, until its keep-alive runs out. After that the stream is *lost*, and is
never used again. It stays in the set, so that its task is still known. The next op that names the task opens a new
stream, but the tensors of the old one stay lost.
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
"""How long to wait for an answer from a worker that the caller does not require."""

TRANSFER_DRAIN_TIMEOUT_S = 5.0
"""How long to wait for tasks to receive a removed worker's tensors. The receivers may be blocked on something else."""

WorkerAddresses = Mapping[TaskName, Address]

_log = logging.getLogger("eagerly")


class Workers:
    """The streams to one context's workers. This class keeps the topology's list of remote devices up to date.

    Users' threads and the membership watcher's thread call its methods. `_change_lock` allows one change to `streams`
    at a time. Readers do not take the lock.

    Attributes:
        group: The state that the streams share.
        streams: The latest stream of each worker, which may be lost.
        retired: Streams that were removed or replaced, and that have failures which `sync` has yet to raise.
        poll_registry: Applies the latest state of the coordinator's registry. It does nothing for a fixed cluster.
    """

    def __init__(self, topology: Topology, group: StreamGroup) -> None:
        self.group = group
        self.streams: dict[TaskName, RemoteStream] = {}
        self.retired: list[RemoteStream] = []
        self.poll_registry: Callable[[], None] = lambda: None
        self._topology = topology
        self._change_lock = threading.RLock()
        topology.refresh = self.refresh

    def set(self, addresses: WorkerAddresses, required: Mapping[str, int] | None, deadline: Deadline) -> None:
        """Replace the set of workers. If this method raises, it changes nothing.

        Args:
            addresses: The address of every worker in the new set.
            required: How many of the new workers must answer in each job, or None for all of them.
            deadline: When to stop waiting for new workers, and for the work on those that are removed or replaced.
        """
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
            # Closing a stream fails all pending receives from its worker, so let the other tasks receive first.
            busy = [*leaving, *(stream for stream in self.streams.values() if stream.is_connected), local_stream()]
            with contextlib.suppress(errors.DeadlineExceededError):
                drain(busy, timeout=min(deadline.timeout, TRANSFER_DRAIN_TIMEOUT_S))
        for streams, verb in ((removed, "removed"), (replaced, "replaced")):
            for stream in streams:
                self._retire(
                    stream, errors.AbortedError(f"{stream.label} was {verb} by an update, and its tensors are gone.")
                )

    def note_registered(self, task: TaskName, address: Address) -> None:
        """Connect to a worker that has registered, unless a live stream to that address exists."""
        with self._change_lock:
            if not self._topology.is_closed and not self._has_live_stream(task, address):
                self._reconnect({task: address})

    def note_departed(self, task: TaskName, reason: str, has_left: bool) -> None:
        """Mark the stream of a disconnected worker as lost at once, if the worker has certainly gone.

        A worker that the coordinator considers dead may only be frozen or cut off. So its stream gets the whole
        keep-alive to reconnect, unless the worker left on purpose or nothing listens at its address.

        Args:
            task: The worker that the coordinator no longer considers alive.
            reason: The cause, for the error message.
            has_left: Whether the worker left the run on purpose.
        """
        stream = self.streams.get(task)
        if stream and not stream.is_connected and not stream.failure and (has_left or stream.is_refused):
            error = errors.UnavailableError(f"Lost {stream.label}, and the tensors on it: {reason}.")
            close_streams([stream], lambda _: error)

    def refresh(self, request: DeviceName, for_use: bool) -> None:
        """Bring the workers that match a device name up to date, unless one of them is connected.

        Args:
            request: The name that is about to be looked up. If no known worker matches it, the registry is polled.
            for_use: Whether an op is about to run there. If so, wait for streams that are reconnecting, and open new
                streams if all of them are lost.
        """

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
        """Close every stream, and discard the failures that have not been raised."""
        self._topology.is_closed = True
        close_streams(list(self.group.open.values()), _closed_error)
        failures.read_all([*self.streams.values(), *self.retired])

    def _finish_work_on(self, leaving: list[RemoteStream], deadline: Deadline) -> None:
        """Wait until workers that are about to be removed or replaced have finished their queued ops."""
        try:
            drain([stream for stream in leaving if stream.is_connected], timeout=deadline.timeout)
        except errors.DeadlineExceededError as error:
            # A disconnected worker will never finish its work, so it must not block the update.
            if all(stream.is_connected for stream in leaving if not stream.failure):
                raise errors.DeadlineExceededError(
                    f"{error} The update changed nothing. Use a longer timeout."
                ) from None

    def _has_live_stream(self, task: TaskName, address: Address) -> bool:
        """Return whether the task has a stream to this address that is not lost."""
        stream = self.streams.get(task)
        if stream is None or stream.address != address:
            return False
        # If the connection is broken, the next attempt shows whether the worker restarted or was only unreachable.
        self._wait(lambda: stream.is_connected or stream.failure, Deadline(OPTIONAL_WORKER_TIMEOUT_S), [stream])
        return not stream.failure

    def _reconnect(self, addresses: WorkerAddresses) -> None:
        """Open and install new streams to these workers. A worker that does not answer is not an error."""
        try:
            new_streams = self._connect(
                addresses, required={}, deadline=Deadline(OPTIONAL_WORKER_TIMEOUT_S), is_strict=False
            )
        except errors.CancelledError:
            return
        for task, stream in list(new_streams.items()):
            if stream.failure and task in self.streams and self.streams[task].address == stream.address:
                del new_streams[task]  # Keep the old stream, because its error gives the original cause.
        for previous in self._install(new_streams):
            self._retire(previous, previous.restart_error())

    def _connect(
        self, addresses: WorkerAddresses, required: Mapping[str, int] | None, deadline: Deadline, is_strict: bool = True
    ) -> dict[TaskName, RemoteStream]:
        """Open a stream to each worker, and wait for the workers to answer.

        Args:
            addresses: The workers to connect to.
            required: How many workers of each job must answer, or None for all of them.
            deadline: When to stop waiting for the required workers.
            is_strict: Whether to raise if any worker rejects the client, and to log the workers that are left out.

        Returns:
            A stream for each worker. The streams of optional workers that did not answer are already lost.

        Raises:
            UnavailableError: Too few of the required workers answered.
            CancelledError: The context was closed meanwhile.
        """
        streams = {task: RemoteStream(str(task), address, self.group) for task, address in addresses.items()}
        wanted = Counter(task.job for task in addresses) if required is None else Counter(required)

        def rejected() -> list[RemoteStream]:
            """Return the streams whose server answered with an error, such as for a wrong token."""
            return [
                stream
                for stream in streams.values()
                if stream.failure and stream.welcome is None and is_strict and not _is_unavailable(stream)
            ]

        def shortfall() -> Counter[str]:
            """Return how many more workers each job needs."""
            return wanted - Counter(task.job for task, stream in streams.items() if stream.is_connected)

        def unreachable() -> list[RemoteStream]:
            """Return the streams that have given up, as after a TLS failure, and so leave a job incomplete."""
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
        """Put new streams and their devices into use, and return the streams that they replace."""
        replaced = [self.streams[task] for task in new_streams if task in self.streams]
        for task, stream in new_streams.items():
            previous = self.streams.get(task)
            if (
                previous
                and previous.welcome
                and stream.welcome
                and previous.welcome.instance != stream.welcome.instance
            ):  # Another process answers now, so the old stream's error can say that the worker restarted.
                previous.restate_failure(previous.restart_error())
        self.streams = dict(sorted({**self.streams, **new_streams}.items()))
        devices = [device for device in self._topology.remote if device.stream in self.streams.values()]
        # A worker that never answered is listed with one CPU, so that an op that names it can try to reconnect.
        for task, stream in new_streams.items():
            devices += devices_of(task, stream.welcome.devices if stream.welcome else ["CPU:0"], stream, self._topology)
        self._topology.remote = sorted(devices, key=lambda device: device.name)
        caches.clear_all()
        self.group.changed.notify_all()  # Executors wait for new streams to be in use.
        return replaced

    def _retire(self, stream: RemoteStream, error: errors.EagerlyError) -> None:
        """Close a stream that has left the set, and keep it in `retired` for as long as it has unraised failures."""
        close_streams([stream], lambda _: error)
        self.retired = [retired for retired in (*self.retired, stream) if retired.has_unread_failures]

    def _wait(self, condition: Callable[[], object], deadline: Deadline, awaited: Collection[RemoteStream]) -> None:
        """Wait until the condition holds or the deadline passes. The log of a long wait names the `awaited` streams."""
        for interval_s in deadline.wait_intervals(lambda: describe_missing(_missing(awaited))):
            if self.group.changed.wait_for(condition, interval_s):
                return


def _missing(streams: Collection[RemoteStream]) -> dict[str, str]:
    """Map the task of each stream that is not connected to the reason."""
    return {
        stream.task: f"at {stream.address}: {stream.outage or 'it does not answer'}"
        for stream in streams
        if not stream.is_connected
    }


def _is_unavailable(stream: RemoteStream) -> bool:
    """Return whether the stream was lost because its worker could not be reached, rather than by a rejection."""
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
