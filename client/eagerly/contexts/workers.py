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

FIRST_CONTACT_S = 5.0
"""How long a worker that nobody insists on has to answer."""

HAND_OVER_S = 5.0
"""How long the others have to receive what a leaving worker has sent. They may be waiting for something else."""

Listing = Mapping[TaskName, Address]

_log = logging.getLogger("eagerly")


class Workers:
    def __init__(self, topology: Topology, group: StreamGroup) -> None:
        self.group = group
        self.streams: dict[TaskName, RemoteStream] = {}
        self.retired: list[RemoteStream] = []  # Lost with failures that nobody has heard of.
        self.consult_registry: Callable[[], None] = lambda: None
        self._topology = topology
        self._changing = threading.RLock()
        topology.refresh = self.refresh

    def set(self, listing: Listing, required: Mapping[str, int] | None, deadline: Deadline) -> None:
        """Changes to these workers, or raises and changes nothing. None requires every one that is new."""
        with self._changing:
            new = {task: at for task, at in listing.items() if not self._has(task, at)}
            dialled = self._dial(new, required, deadline)
            try:
                self._finish_work_on(
                    [it for task, it in self.streams.items() if task in new or task not in listing], deadline
                )
            except BaseException:
                _give_up(dialled.values())
                raise
            removed = [self.streams.pop(task) for task in self.streams.keys() - listing.keys()]
            replaced = self._install(dialled)
        if leaving := [stream for stream in (*removed, *replaced) if stream.is_connected]:
            # What they have sent is safe only once every task has received it.
            busy = [*leaving, *(it for it in self.streams.values() if it.is_connected), local_stream()]
            with contextlib.suppress(errors.DeadlineExceededError):
                drain(busy, timeout=min(deadline.timeout, HAND_OVER_S))
        for streams, what in ((removed, "removed"), (replaced, "replaced")):
            for stream in streams:
                self._retire(
                    stream, errors.AbortedError(f"{stream.label} was {what} by an update, and its tensors are gone.")
                )

    def note_registered(self, task: TaskName, address: Address) -> None:
        with self._changing:
            if not self._topology.is_closed and not self._has(task, address):
                self._redial({task: address})

    def note_departed(self, task: TaskName, why: str, has_left: bool) -> None:
        """A worker that the coordinator takes for dead may be frozen or cut off, so it has its keep-alive."""
        stream = self.streams.get(task)
        if stream and not stream.is_connected and not stream.failure and (has_left or stream.is_refused):
            error = errors.UnavailableError(f"Lost {stream.label}, and the tensors on it: {why}.")
            close_streams([stream], lambda _: error)

    def refresh(self, request: DeviceName, insist: bool) -> None:
        """Before an op is placed by name. With `insist`, a task that is in doubt is waited for or dialled."""

        def named() -> dict[TaskName, RemoteStream]:
            task_only = request._replace(type=None, number=None)
            return {
                task: it
                for task, it in self.streams.copy().items()
                if task_only.matches(DeviceName(task.job, 0, task.number))
            }

        def is_settled() -> bool:
            return self._topology.is_closed or any(it.is_connected for it in named().values())

        if is_settled() or (named() and not insist):
            return
        self.consult_registry()
        if insist:
            self._wait(
                lambda: is_settled() or all(it.failure for it in named().values()), Deadline(None), named().values()
            )
            with self._changing:
                if not is_settled():
                    self._redial({task: it.address for task, it in named().items() if it.failure})

    def close(self) -> None:
        self._topology.is_closed = True
        close_streams(list(self.group.open.values()), _closed_error)
        failures.read_all([*self.streams.values(), *self.retired])

    def _finish_work_on(self, leaving: list[RemoteStream], deadline: Deadline) -> None:
        try:
            drain([it for it in leaving if it.is_connected], timeout=deadline.timeout)
        except errors.DeadlineExceededError as error:
            if all(it.is_connected for it in leaving if not it.failure):  # One that has gone silent will never finish.
                raise errors.DeadlineExceededError(f"{error} So the update changed nothing. Give it longer.") from None

    def _has(self, task: TaskName, address: Address) -> bool:
        stream = self.streams.get(task)
        if stream is None or stream.address != address:
            return False
        # If its call is broken, the next attempt tells a restart from an interruption.
        self._wait(lambda: stream.is_connected or stream.failure, Deadline(FIRST_CONTACT_S), [stream])
        return not stream.failure

    def _redial(self, listing: Listing) -> None:
        try:
            dialled = self._dial(listing, {}, Deadline(FIRST_CONTACT_S), is_strict=False)
        except errors.CancelledError:
            return
        for task, stream in list(dialled.items()):
            if stream.failure and task in self.streams and self.streams[task].address == stream.address:
                del dialled[task]  # Why it was lost says more than that it still is.
        for earlier in self._install(dialled):
            self._retire(earlier, earlier.restart_error())

    def _dial(
        self, listing: Listing, required: Mapping[str, int] | None, deadline: Deadline, is_strict: bool = True
    ) -> dict[TaskName, RemoteStream]:
        """Those that are not required and cannot be reached come back lost. If strict, any refusal raises."""
        streams = {task: RemoteStream(str(task), address, self.group) for task, address in listing.items()}
        wanted = Counter(task.job for task in listing) if required is None else Counter(required)

        def refusals() -> list[RemoteStream]:
            return [
                it for it in streams.values() if it.failure and it.welcome is None and is_strict and not _is_absent(it)
            ]

        def lacking() -> Counter[str]:
            return wanted - Counter(task.job for task, it in streams.items() if it.is_connected)

        def unreachable() -> list[RemoteStream]:
            """The streams that have given up, as after a TLS failure, in jobs that therefore cannot be complete."""
            failed = {task: it for task, it in streams.items() if it.welcome is None and _is_absent(it)}
            short = wanted - Counter(task.job for task in streams.keys() - failed.keys())
            return [it for task, it in failed.items() if task.job in short]

        def must_stop() -> bool:
            return bool(refusals() or unreachable() or self._topology.is_closed)

        def have_all_answered() -> bool:
            return all(it.welcome or it.failure or it.is_refused for it in streams.values())

        try:
            self._wait(lambda: not lacking() or must_stop(), deadline, streams.values())
            first_contact = Deadline(max(min(FIRST_CONTACT_S - deadline.elapsed, deadline.remaining), 0.001))
            self._wait(lambda: have_all_answered() or must_stop(), first_contact, streams.values())
            if self._topology.is_closed:
                raise errors.CancelledError("The context was closed.")
            for refusal in filter(None, [stream.failure for stream in refusals()]):
                raise failures.read(refusal)
            if missing := _missing(unreachable()):
                raise errors.UnavailableError(f"Cannot connect to {describe_missing(missing)}.", missing=missing)
            if lacking():
                missing = _missing([it for task, it in streams.items() if task.job in lacking()])
                raise errors.UnavailableError(
                    f"Cannot connect within {deadline.timeout:g} s to {describe_missing(missing)}. Check that each is "
                    "running, and its address.",
                    missing=missing,
                )
        except BaseException:
            _give_up(streams.values())
            raise
        unconnected = [it for it in streams.values() if it.welcome is None]
        if is_strict and (missing := _missing([it for it in unconnected if _is_absent(it)])):
            _log.warning("Continuing without %s.", describe_missing(missing))
        _give_up(unconnected)
        return streams

    def _install(self, dialled: Mapping[TaskName, RemoteStream]) -> list[RemoteStream]:
        """Returns the streams whose places they take."""
        replaced = [self.streams[task] for task in dialled if task in self.streams]
        for task, stream in dialled.items():
            earlier = self.streams.get(task)
            if earlier and earlier.welcome and stream.welcome and earlier.welcome.instance != stream.welcome.instance:
                earlier.restate_failure(earlier.restart_error())
        self.streams = dict(sorted({**self.streams, **dialled}.items()))
        kept = [device for device in self._topology.remote if device.stream in self.streams.values()]
        for task, stream in dialled.items():
            kept += devices_of(task, stream.welcome.devices if stream.welcome else ["CPU:0"], stream, self._topology)
        self._topology.remote = sorted(kept, key=lambda device: device.name)
        caches.clear_all()
        return replaced

    def _retire(self, stream: RemoteStream, error: errors.EagerlyError) -> None:
        close_streams([stream], lambda _: error)
        self.retired = [it for it in (*self.retired, stream) if it.has_unread_failures]

    def _wait(self, condition: Callable[[], object], deadline: Deadline, awaited: Collection[RemoteStream]) -> None:
        for pause in deadline.slices(lambda: describe_missing(_missing(awaited))):
            if self.group.changed.wait_for(condition, pause):
                return


def _missing(streams: Collection[RemoteStream]) -> dict[str, str]:
    return {it.task: f"at {it.address}: {it.outage or 'it does not answer'}" for it in streams if not it.is_connected}


def _is_absent(stream: RemoteStream) -> bool:
    return stream.failure is not None and stream.failure.error.code == errors.UnavailableError.code.value[0]


def _give_up(streams: Collection[RemoteStream]) -> None:
    close_streams(streams, _unreachable_error)


def _unreachable_error(stream: RemoteStream) -> errors.EagerlyError:
    return errors.UnavailableError(f"Cannot reach {stream.label}: {stream.outage or 'it does not answer'}.")


def _closed_error(stream: RemoteStream) -> errors.EagerlyError:
    return errors.FailedPreconditionError(
        f"The context that reached {stream.task} is closed, and its tensors there are gone. Read them, or copy them to "
        "'/job:localhost', before it closes."
    )
