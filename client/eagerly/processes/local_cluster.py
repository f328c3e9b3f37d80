"""A cluster on one machine: a coordinator in this process, and a child process for each worker.

Each worker registers its address with the coordinator. A background thread watches those registrations, which is how
the cluster learns that a worker is ready and on which port it listens. A registered worker is called a member, and its
incarnation is a number that increases each time it registers.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from eagerly.processes.children import Child, describe_exit, python_command, python_environment
from eagerly.processes.launch import thread_limit_environment
from eagerly.processes.supervisor import Supervisor, check_process_count
from eagerly_coordination.agent.blocking import Agent
from eagerly_coordination.agent.results import Member
from eagerly_coordination.coordinator import Coordinator
from eagerly_core import environment, errors
from eagerly_core.cluster import server_def as server_defs
from eagerly_core.cluster.names import TaskName, canonical_task, check_job_name, check_job_sizes, fold_tasks, tasks_of
from eagerly_core.cluster.server_def import ServerDef
from eagerly_core.cluster.spec import ClusterSpec, addresses, cluster_of
from eagerly_core.files.urls import ANYWHERE_WITH_TOKEN
from eagerly_core.network import tokens
from eagerly_core.network.security import TLS

START_TIMEOUT_S = 120.0

_ANY_PORT = "127.0.0.1:0"


class LocalCluster:
    """A coordinator and worker processes on this machine, for development and tests.

    The constructor returns once every worker has registered. The workers run until the cluster is closed or this
    process ends, and their output is copied to standard error.

    ```python
    import eagerly as eg

    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster) as context:
        print(context.devices())
    ```

    Args:
        jobs: The number of workers in each job, such as `{"worker": 2}`. Alternatively, a `ServerDef`, in which case
            each task of its cluster is started at its listed address.
        **server_options: Arguments for each worker's `Server`. Unlike in `Server`, the defaults allow Python calls
            (`allow_python=True`) and access to all of this user's files (`data_roots=["*"]`), and `token` defaults to a
            random one. With `tensorflow=True`, TensorFlow's clients can use only the `data_roots` that you name.

    Raises:
        UnavailableError: A worker exited while it was starting. The message includes its output.
        DeadlineExceededError: A worker did not register within 120 seconds.
        ResourceExhaustedError: There are more than 1,024 workers.
    """

    def __init__(self, jobs: Mapping[str, int] | ServerDef, **server_options: Any) -> None:
        self._template = jobs if isinstance(jobs, ServerDef) else None  # Each worker copies its session config.
        self._bind_addresses = _bind_addresses_of(jobs)
        if "read_only_token" in server_options:
            raise errors.InvalidArgumentError("A LocalCluster has no read-only token. Use a Coordinator and Servers.")
        self._token = tokens.resolve(server_options.pop("token", None) or secrets.token_urlsafe(24))
        self._run = environment.run(server_options.pop("run", None))
        self._tls: TLS | None = server_options.get("tls")
        self._options = {"allow_python": True, "data_roots": [ANYWHERE_WITH_TOKEN], **server_options}
        self._members: dict[str, Member] = {}  # Written while holding the supervisor's `changed` condition.
        self._lock = threading.RLock()  # Serializes the starting of workers, and guards `_bind_addresses`.
        self._supervisor = Supervisor(self._spawn)
        self._coordinator = Coordinator(token=self._token, tls=self._tls, direct=server_options.get("direct")).start()
        self._agent = Agent(self.coordinator_address, run=self._run, token=self._token, tls=self._tls, direct=False)
        threading.Thread(target=self._watch_members, name="eagerly-cluster", daemon=True).start()
        try:
            self._start(list(self._bind_addresses))
        except BaseException:
            self.close()
            raise

    @property
    def spec(self) -> ClusterSpec:
        """The address at which each worker most recently listened."""
        return cluster_of(
            {
                TaskName.parse(task): str(self._members[task].address)
                for task in self._bind_addresses
                if task in self._members
            }
        )

    @property
    def coordinator_address(self) -> str:
        """The "host:port" of the cluster's coordinator."""
        return self._coordinator.address

    @property
    def token(self) -> str:
        """The token that the coordinator and the workers require. With a token file, it is the file's first token."""
        return tokens.reload(self._token)[0]

    @property
    def tls(self) -> TLS | None:
        """The cluster's TLS settings, or None if its connections are not encrypted."""
        return self._tls

    @property
    def run(self) -> str:
        """The name of the run, the coordinator's namespace, in which the workers are registered."""
        return self._run

    def pid(self, task: str) -> int:
        """Look up a worker's process id.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Returns:
            The id of the task's most recent process.

        Raises:
            InvalidArgumentError: The task has not been started.
        """
        return self._supervisor.child(task).pid

    def kill(self, task: str) -> None:
        """Send SIGKILL to a worker, and wait until its process has exited.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Raises:
            InvalidArgumentError: The task has not been started.
        """
        self._supervisor.kill(task)

    def restart(self, task: str) -> None:
        """Kill a worker if it is running, start a new process for it, and wait until that process has registered.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Raises:
            InvalidArgumentError: The task has not been started.
            UnavailableError: The new process exited while it was starting.
        """
        self.kill(task)
        self._start([canonical_task(task)])

    def pause(self, task: str) -> None:
        """Freeze a worker with SIGSTOP, and wait until its process has stopped.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Raises:
            InvalidArgumentError: The task has not been started.
        """
        self._supervisor.child(task).pause()

    def resume(self, task: str) -> None:
        """Continue a paused worker with SIGCONT.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Raises:
            InvalidArgumentError: The task has not been started.
        """
        self._supervisor.child(task).resume()

    def add(self, job: str) -> str:
        """Start one more worker, and wait until it has registered.

        Args:
            job: The name of the worker's job, which may be a new job.

        Returns:
            The new task's name. Its index follows the highest index in the job.

        Raises:
            UnavailableError: The worker exited while it was starting.
        """
        with self._lock:
            check_process_count(len(self._bind_addresses) + 1)
            indices = [index for name, index in map(TaskName.parse, self._bind_addresses) if name == job]
            task = str(TaskName(check_job_name(job), max(indices, default=-1) + 1))
            self._bind_addresses[task] = _ANY_PORT
            self._start([task])
            return task

    def close(self) -> None:
        """Kill the workers and stop the coordinator. Closing again has no effect."""
        self._supervisor.stop()
        self._agent.close()
        self._coordinator.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalCluster of {fold_tasks(self._bind_addresses)}, coordinator at {self.coordinator_address}>"

    def _watch_members(self) -> None:
        """Record each worker's latest registration, and wake `_start`. Runs on the cluster's background thread."""
        with contextlib.suppress(errors.EagerlyError):
            for member in self._agent.watch_members():
                with self._supervisor.changed:
                    if member.address:
                        self._members[member.task] = member
                    self._supervisor.changed.notify_all()

    def _start(self, tasks: list[str]) -> None:
        """Start the tasks concurrently, and wait until all have registered. Raise if one exits before it registers."""
        supervisor = self._supervisor

        def incarnation(task: str) -> int:
            return self._members[task].incarnation if task in self._members else 0

        def unregistered() -> set[str]:
            return {task for task in tasks if incarnation(task) == old_incarnations[task]}

        with self._lock:
            old_incarnations = {task: incarnation(task) for task in tasks}
            for task in tasks:
                supervisor.start(task)
            if not supervisor.wait(lambda: not unregistered() or unregistered() - supervisor.running, START_TIMEOUT_S):
                raise errors.DeadlineExceededError(
                    f"{fold_tasks(unregistered())} did not start within {START_TIMEOUT_S:g} s."
                )
        for task in sorted(unregistered() - supervisor.running):
            child = supervisor.children[task]
            raise errors.UnavailableError(f"{task} {describe_exit(child.exit_code)} as it started:\n{child.output}")

    def _spawn(self, task: str, on_exit: Callable[[Child], None]) -> Child:
        server_def = server_defs.single_task_def(self._template, TaskName.parse(task), self._bind_addresses[task])
        env = {
            **thread_limit_environment(len(self._bind_addresses)),
            **python_environment(),
            environment.COORDINATOR: self.coordinator_address,
            environment.RUN: self._run,
            **tokens.child_environment(self._token),
        }
        options = json.dumps(
            self._options, default=lambda value: vars(value) if isinstance(value, TLS) else os.fspath(value)
        )
        command = python_command("eagerly.processes.worker_main", server_def.to_text(), options)
        return Child(command, env, lambda line: sys.stderr.write(f"[{task}] {line}"), on_exit)


def tokens_of(cluster: LocalCluster) -> tokens.Tokens:
    """Return the cluster's token or, unlike its `token` property, its token file if it has one."""
    return cluster._token


def _bind_addresses_of(jobs: Mapping[str, int] | ServerDef) -> dict[str, str]:
    """Validate the jobs, and return the address that each task must listen on."""
    if isinstance(jobs, ServerDef):
        check_process_count(len(addresses(jobs.cluster)))
        return {str(task): str(address) for task, address in addresses(jobs.cluster).items()}
    check_job_sizes(jobs)
    check_process_count(sum(jobs.values()))
    return dict.fromkeys(tasks_of(jobs), _ANY_PORT)
