"""`Context`, the public object for a client's connection to a cluster. `workers.py` manages the streams behind it.

A stream is the ordered queue of instructions to one task. The coordinator is eagerly's server for keys and membership,
and an agent is a client of it. Its registry lists the members of a run, which is the namespace of one launch of a
program.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Self

from eagerly.contexts import profiles
from eagerly.contexts.executor import JobExecutor
from eagerly.contexts.membership import MembershipWatcher
from eagerly.contexts.stats import CacheStats, StatsByTask, TaskStats
from eagerly.contexts.targets import Cluster, ClusterView
from eagerly.contexts.workers import Workers
from eagerly.functions.function import count_registered_partitions
from eagerly.processes.local_cluster import LocalCluster
from eagerly.runtime import caches, scopes, topology
from eagerly.runtime.dispatch import count_plans, drain, sync_streams
from eagerly.runtime.scopes import Device
from eagerly.runtime.state import CURRENT
from eagerly.runtime.topology import LOCALHOST, Topology
from eagerly.streams import failures
from eagerly.streams.local import ContextBinding, local_stream
from eagerly.streams.remote import StreamGroup
from eagerly.streams.stream import Stream
from eagerly.tensors.variable import Variable, variables_on
from eagerly_coordination.agent.blocking import Agent
from eagerly_coordination.agent.joining import connection_of
from eagerly_coordination.agent.results import Member
from eagerly_core import errors
from eagerly_core.cluster.names import DeviceName, TaskName, fold_tasks
from eagerly_core.execution import programs
from eagerly_core.network import forks
from eagerly_core.network.security import Credentials
from eagerly_core.transport.describe import describe
from eagerly_core.waiting import Deadline
from eagerly_protos.worker_pb2 import Settings

UPDATE_TIMEOUT_S = 10.0
MAX_PENDING_STEPS = 1024
WORKER_TIMEOUT_S = 600.0


class Context:
    """A client's connection to workers. When it is closed, its tensors on those workers are freed.

    Get a context from `eagerly.connect`, which supplies the constructor's arguments. Any thread may use it.

    An op uses the current context of its thread or asyncio task. That is the last context which the thread has made
    with `connect` or entered in a `with` statement, among those that are still open. A thread that has none uses the
    latest open context of the process. Leaving the `with` block closes the context, for all threads.

    Args:
        view: The client's own task and the workers that it may use.
        credentials: The token and TLS settings.
        settings: The run, the timeouts and the other settings that are sent to each worker.
        make_agent: Connects a new agent to the coordinator.
        is_sync: Whether each op waits for its result.
        is_explicit: Whether an op refuses inputs from another task.
    """

    def __init__(
        self,
        view: ClusterView,
        credentials: Credentials,
        settings: Settings,
        make_agent: Callable[[], Agent],
        is_sync: bool,
        is_explicit: bool,
    ) -> None:
        self._view = view
        self._make_agent = make_agent
        self._agent: Agent | None = None
        self._watcher: MembershipWatcher | None = None
        self._lock = threading.Lock()  # Guards `_agent`, `_executors` and `_is_closed`.
        self._executors = weakref.WeakSet[JobExecutor]()  # An executor's threads keep it alive until it has ended.
        self._is_closed = False
        self._local = local_stream()
        # The local task serves every context. This tells it which run, timeout and agent this context's ops use.
        self._binding = ContextBinding(settings.run, settings.operation_timeout, lambda: self.agent)
        config = view.config
        self._topology = Topology(
            view.local,
            is_sync=is_sync,
            is_explicit=is_explicit,
            is_soft=config.allow_soft_placement,
            logs_placement=config.log_device_placement,
        )
        self._workers = Workers(
            self._topology, StreamGroup(credentials, settings, view.may_communicate, caches.clear_all)
        )

    @property
    def agent(self) -> Agent:
        """An agent for calls to the context's coordinator, such as reading and writing keys.

        The agent connects at first use, and is replaced if the coordinator has ended its session. It is not a member of
        the run, and its calls are not ordered with queued ops.

        Raises:
            FailedPreconditionError: The context is closed, or has no coordinator.
        """
        with self._lock:
            self._check_open()
            if self._agent is None or connection_of(self._agent).has_ended:
                self._agent = self._make_agent()
            return self._agent

    def devices(self) -> list[Device]:
        """Return the devices of all tasks that are not lost, with the local devices first."""
        self._workers.poll_registry()
        return [
            scopes.device_at(device)
            for device in self._topology.local + self._topology.remote
            if not device.stream.failure
        ]

    def device(self, name: str) -> Device:
        """Return this context's first device that matches a name.

        Args:
            name: A full or partial device name, such as "/job:worker/task:1".

        Returns:
            The device. Its `with` block runs ops through this context, even if another context is current.

        Raises:
            InvalidArgumentError: No device matches.
            FailedPreconditionError: The context is closed.
        """
        self._check_open()
        return scopes.device_at(self._topology.candidates(DeviceName.parse(name))[0])

    def update(self, cluster: LocalCluster | Cluster, timeout: float | None = UPDATE_TIMEOUT_S) -> None:
        """Change the context's workers to those of another cluster, by adding, removing and replacing tasks.

        Tasks that are removed or replaced finish their work first, and then their tensors are lost. If the update
        raises, it changes nothing. After an update, the context no longer follows the coordinator's registry.

        Args:
            cluster: The complete new cluster.
            timeout: Seconds to wait for the new workers and for the unfinished work, or None for no limit.

        Raises:
            UnavailableError: A new worker did not answer in time.
            DeadlineExceededError: A worker that is being removed or replaced did not finish its work in time.
            FailedPreconditionError: The context is closed.
        """
        self._check_open()
        view = ClusterView(cluster.spec if isinstance(cluster, LocalCluster) else cluster, self._view)
        with self._watcher.paused() if self._watcher else contextlib.nullcontext():
            self._workers.set(view.workers, required=None, deadline=Deadline(timeout))
            self._stop_watching()
        self._view, self._topology.local = view, view.local
        caches.clear_all()

    def executor(
        self, job: str, *, max_pending: int = MAX_PENDING_STEPS, worker_timeout: float | None = WORKER_TIMEOUT_S
    ) -> JobExecutor:
        """Return a `concurrent.futures.Executor` that runs traced functions on whichever task of a job is free.

        A slow task delays only the call that it is running. The call of a lost task runs again on another, so each call
        runs at least once. Tasks that return or join are used.

        Args:
            job: The job's name, such as "worker".
            max_pending: The number of calls that may be queued or running. Beyond that, `submit` waits.
            worker_timeout: Seconds for which queued calls wait while no task of the job is connected, or None for no
                limit. Their futures then fail with UnavailableError.

        Returns:
            The executor. Leaving its `with` block, or closing this context, waits for the submitted calls.

        Raises:
            InvalidArgumentError: The context has no workers in this job, or a limit is not positive.
            FailedPreconditionError: The context is closed.

        Example:
            ```python
            with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster) as ctx:
                with ctx.executor("worker") as executor:
                    future = executor.submit(eg.function(lambda x: xp.sum(x * x)), xp.ones(3))
                assert float(future.result()) == 3
            ```
        """
        self._check_open()
        if not isinstance(max_pending, int) or max_pending < 1:
            raise errors.InvalidArgumentError(f"max_pending is {max_pending!r}. Give a whole number above 0.")
        Deadline(worker_timeout)  # This raises if the timeout is invalid.
        self._workers.poll_registry()
        jobs = sorted({task.job for task in self._workers.streams.copy()})
        if job not in jobs:
            raise errors.InvalidArgumentError(
                f"This context has no workers in a job named {job!r}. Its jobs are {', '.join(jobs) or 'none'}."
            )
        with self._lock:
            self._executors.add(
                executor := JobExecutor(job, self._workers, self._topology, max_pending, worker_timeout)
            )
        return executor

    def is_alive(self, task: str) -> bool:
        """Check whether a task answers a request now. The request takes at most 2 seconds.

        Args:
            task: The task's name, such as "/job:worker/task:1".

        Returns:
            Whether that task answered at its address. The client's own task is always alive.

        Raises:
            InvalidArgumentError: The task is not in this cluster.
            FailedPreconditionError: The context is closed.
        """
        self._check_open()
        name = LOCALHOST if DeviceName.parse(task).job == LOCALHOST.job else TaskName.parse(task)
        if name in (LOCALHOST, self._view.own_task):
            return True
        self._workers.poll_registry()
        stream = self._workers.streams.get(name)
        if stream is None:
            tasks = fold_tasks(map(str, self._workers.streams)) or "none"
            raise errors.InvalidArgumentError(f"{name} is not in this cluster, whose workers are {tasks}.")
        try:
            return describe(stream.address, self._workers.group.credentials).task == stream.task
        except errors.EagerlyError:
            return False

    def variables(self) -> dict[str, Variable]:
        """List all named variables in the run, including those created by other clients.

        Returns:
            The variables by name. If several tasks use one name, the later ones have the key "NAME on DEVICE".

        Raises:
            FailedPreconditionError: The context is closed.
        """
        self._check_open()
        variables: dict[str, Variable] = {}
        with scopes.set_temporarily(CURRENT, CURRENT.get().with_contexts((self._topology.key,))):
            for device in self.devices():
                if DeviceName.parse(device).number == 0:  # Variables are listed per task, so skip its further devices.
                    for name, variable in variables_on(device).items():
                        variables[f"{name} on {device}" if name in variables else name] = variable
        return variables

    def sync(self, timeout: float | None = None) -> None:
        """Wait until every op issued so far has finished, and raise the first error that has not been raised yet.

        Each error is raised only once, either here or when the op's result is read. If several ops failed, a note on
        the exception lists the others.

        Args:
            timeout: Seconds to wait, or None for no limit.

        Raises:
            EagerlyError: An op failed, or a task was lost with unfinished ops. The subclass depends on the cause.
            DeadlineExceededError: The time ran out. The ops keep running.
            FailedPreconditionError: The context is closed.
        """
        self._check_open()
        sync_streams(self._streams(), timeout=timeout)

    def stats(self) -> dict[str, TaskStats]:
        """Wait until every op issued so far has finished, and report each task's memory use, op count and traffic.

        Returns:
            The statistics by task name, for the local task and each worker that is not lost. A look-up also accepts any
                other spelling of a task's name, or the name of one of its devices.

        Raises:
            FailedPreconditionError: The context is closed.
        """
        self._check_open()
        group, streams = self._workers.group, list(self._workers.streams.values())
        replies = drain([*streams, self._local], programs.SIZES)
        local_task, local = str(self._view.own_task or LOCALHOST), replies[self._local]
        # The local task serves every context, so this context's local traffic is taken from its own streams.
        ops = local.ops - self._local_ops_before
        by_task = {local_task: TaskStats(local.tensors, local.bytes, ops, group.bytes_sent, group.bytes_received)}
        for stream in streams:
            if reply := replies.get(stream):
                by_task[stream.task] = TaskStats(
                    reply.tensors, reply.bytes, reply.ops, reply.bytes_sent, reply.bytes_received
                )
        return StatsByTask(by_task, local_task)

    def profile(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that records the ops and transfers of its `with` block on every task.

        Args:
            path: The file to write when the block ends. It is JSON in the Trace Event format, which Perfetto opens.

        Returns:
            A context manager for one `with` block. It can also decorate a function.

        Raises:
            FailedPreconditionError: The context is closed. Entering the block raises this error too if another profile
                is being recorded in this process.
        """
        self._check_open()
        return profiles.Profile([self._local, *self._workers.streams.values()], path)

    def function_names(self) -> list[str]:
        """Return the names of this process's traced functions that have not been garbage-collected."""
        return list(count_registered_partitions())

    def cache_stats(self) -> CacheStats:
        """Return the current sizes of the client's caches, without waiting for any task."""
        kernels = sum(stream.definition_count for stream in self._streams())
        return CacheStats(kernels, count_plans(), count_registered_partitions(), self._local.engine.open_transfers)

    def clear_caches(self) -> None:
        """Drop all cached op definitions, placements and registered function partitions, in every context.

        Functions keep their traces and stay callable. They are registered again at their next call.
        """
        caches.clear_all()

    def close(self) -> None:
        """Wait for every op issued so far, disconnect, and raise the first error that has not been raised yet.

        It first waits for the calls that were submitted to the context's executors. The context is closed even if this
        method raises, and closing it again is harmless. Unlike `sync`, this method does not raise for a lost task
        unless another op failed because of the loss.

        Raises:
            EagerlyError: An op failed. The subclass depends on the cause.
        """
        try:
            if not (self._is_closed or forks.is_forked()):
                with self._lock:
                    executors = list(self._executors)
                for executor in executors:
                    executor.shutdown()
                drain(self._streams())
                if error := failures.read_all(self._streams()):
                    raise error
        finally:
            self._disconnect()

    def __enter__(self) -> Self:
        topology.make_current(self._topology)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.close()
        else:
            self._disconnect()

    def __repr__(self) -> str:
        return f"<Context of {len(self._workers.streams)} workers{', closed' if self._is_closed else ''}>"

    def _open(self, wait_for: Mapping[str, int] | None, deadline: Deadline) -> None:
        """Connect to the workers, and then make this context current."""
        self._workers.set(self._view.workers, wait_for, deadline)
        if not topology.is_connected():
            drain([self._local])
            failures.read_all([self._local])  # Discard earlier local failures, which this context must not raise.
        self._local_ops_before = self._local.engine.ops
        self._local.bindings[self._topology.key] = self._binding
        topology.push(self._topology)
        atexit.register(self._disconnect)

    def _stop_watching(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.stop()

    def _streams(self) -> list[Stream]:
        """Return every stream that may still have work or unread failures for this context."""
        return [*self._workers.retired, *self._workers.streams.values(), self._local]

    def _check_open(self) -> None:
        if forks.is_forked():
            raise forks.forked_error()
        if self._is_closed:
            raise errors.FailedPreconditionError("This context is closed. Call eagerly.connect() again.")

    def _disconnect(self) -> None:
        """Close the context without waiting for queued ops and without raising their errors."""
        if forks.is_forked():
            return
        topology.remove(self._topology)  # This comes first, so that an interrupt cannot leave a closed context current.
        with self._lock:
            self._is_closed = True
        self._local.bindings.pop(self._topology.key, None)
        # Every step can be repeated, so a second call completes one that was interrupted.
        self._workers.close()
        self._stop_watching()
        if self._agent is not None:
            self._agent.close()
        atexit.unregister(self._disconnect)


def open_context(
    context: Context,
    wait_for: Mapping[str, int] | None,
    deadline: Deadline,
    make_registry_agent: Callable[[], Agent] | None,
    members: Iterable[Member],
) -> None:
    """Connect a new context to its workers and make it current. If this raises, the context is left closed.

    Args:
        context: A context that has not been opened.
        wait_for: How many workers of each job must answer, or None for all of them.
        deadline: When to stop waiting for the workers.
        make_registry_agent: Makes the agent through which the context follows the registry. None for a fixed cluster.
        members: The members that the registry listed at the time when the context's workers were read from it.
    """
    try:
        context._open(wait_for, deadline)
        if make_registry_agent is not None:
            context._watcher = MembershipWatcher(context._workers, make_registry_agent, members)
    except BaseException:  # The caller will have no context to close, so it must not stay current.
        context._disconnect()
        raise
