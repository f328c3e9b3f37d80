"""LocalCluster: a coordinator in this process, and a process for each worker."""

import atexit
import json
import os
import secrets
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from eagerly.contexts.discovery import cluster_of
from eagerly.processes.children import Child, describe_exit, python_command, python_environment
from eagerly_coordination.agent.blocking import Agent
from eagerly_coordination.agent.results import Member
from eagerly_coordination.serving.coordinator import Coordinator
from eagerly_core import environment, errors
from eagerly_core.cluster import server_def as server_defs
from eagerly_core.cluster.names import TaskName, check_job_name, fold_tasks, tasks_of
from eagerly_core.cluster.server_def import ServerDef
from eagerly_core.cluster.spec import ClusterSpec, addresses
from eagerly_core.network import forks

MAX_WORKERS = 1024
START_S = 120.0

_ANY_PORT = "127.0.0.1:0"


class LocalCluster:
    """Starts at once, and runs until it is closed or this process ends.

    `jobs` gives the number of workers in each job, or is a ServerDef whose every task is started at its address.
    Other arguments go to each worker's `Server`.
    """

    def __init__(self, jobs: Mapping[str, int] | ServerDef, **server_options: Any) -> None:
        self._template = jobs if isinstance(jobs, ServerDef) else None
        listed = (
            addresses(jobs.cluster)
            if isinstance(jobs, ServerDef)
            else dict.fromkeys(map(TaskName.parse, tasks_of(jobs)), _ANY_PORT)
        )
        if len(listed) > MAX_WORKERS:
            raise errors.ResourceExhaustedError(f"A LocalCluster has at most {MAX_WORKERS} workers, not {len(listed)}.")
        self._listed = {task: str(address) for task, address in listed.items()}
        self._token: str = server_options.pop("token", None) or secrets.token_urlsafe(24)
        self._run = environment.run(server_options.pop("run", None))
        self._options = server_options
        self._children: dict[TaskName, Child] = {}
        self._members: dict[TaskName, Member] = {}
        self._lock = threading.RLock()
        self._agent: Agent | None = None
        self._coordinator = Coordinator(token=self._token).start()
        atexit.register(self.close)
        try:
            self._agent = Agent(self.coordinator_address, run=self._run, token=self._token)
            self._start(list(listed))
        except BaseException:
            self.close()
            raise

    @property
    def spec(self) -> ClusterSpec:
        """Where each task last listened."""
        return cluster_of({task: str(member.address) for task, member in sorted(self._members.items())})

    @property
    def coordinator_address(self) -> str:
        return self._coordinator.address

    @property
    def token(self) -> str:
        return self._token

    @property
    def run(self) -> str:
        return self._run

    def pid(self, task: str) -> int:
        return self._child(task).pid

    def kill(self, task: str) -> None:
        """Sends SIGKILL, and returns once the process has gone."""
        self._child(task).kill()

    def restart(self, task: str) -> None:
        """Kills the task if it is running, and returns once its next incarnation has registered."""
        self.kill(task)
        self._start([TaskName.parse(task)])

    def pause(self, task: str) -> None:
        self._child(task).pause()

    def resume(self, task: str) -> None:
        self._child(task).resume()

    def add(self, job: str) -> str:
        """Starts one more worker in a job, which may be new, and returns its task's name."""
        with self._lock:
            last = max((task.number for task in self._listed if task.job == job), default=-1)
            task = TaskName(check_job_name(job), last + 1)
            self._listed[task] = _ANY_PORT
            self._start([task])
            return str(task)

    def close(self) -> None:
        if forks.is_forked():
            return
        atexit.unregister(self.close)
        for child in list(self._children.values()):
            child.kill()
        if self._agent is not None:
            self._agent.close()
        self._coordinator.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalCluster of {fold_tasks(map(str, self._listed))}, coordinator at {self.coordinator_address}>"

    def _child(self, task: str) -> Child:
        child = self._children.get(TaskName.parse(task))
        if child is None:
            raise errors.InvalidArgumentError(f"{task} is not in this cluster of {fold_tasks(map(str, self._listed))}.")
        return child

    def _start(self, tasks: list[TaskName]) -> None:
        """Starts the tasks side by side, and waits until each has registered or one has ended."""
        assert self._agent is not None
        with self._lock, self._agent.watch_members(timeout=START_S) as changes:
            awaited = {task: self._members[task].incarnation if task in self._members else 0 for task in tasks}
            for task in tasks:
                self._children[task] = self._spawn(task, lambda _: changes.close() if awaited else None)
            try:
                while awaited and (member := next(changes, None)):
                    task = TaskName.parse(member.task)
                    if member.state == "alive" and member.incarnation > awaited.get(task, member.incarnation):
                        self._members[task] = member
                        del awaited[task]
            except errors.DeadlineExceededError:
                names = fold_tasks(map(str, awaited))
                raise errors.DeadlineExceededError(f"{names} did not start within {START_S:g} s.") from None
        for task in tasks:
            if (code := self._children[task].exit_code) is not None:
                raise errors.UnavailableError(
                    f"{task} {describe_exit(code)} as it started:\n{self._children[task].output}"
                )

    def _spawn(self, task: TaskName, on_exit: Callable[[Child], object]) -> Child:
        server_def = server_defs.for_task(self._template, task, self._listed[task])
        cores = max((os.cpu_count() or 1) // len(self._listed), 1)
        env = {
            "OMP_NUM_THREADS": str(cores),  # Or every worker would start a thread for each core.
            **python_environment(),
            environment.COORDINATOR: self.coordinator_address,
            environment.RUN: self._run,
            environment.TOKEN: self._token,
        }
        command = python_command(
            "eagerly.processes.worker_main",
            server_def.to_text(),
            json.dumps(self._options, default=os.fspath),
        )
        return Child(command, env, lambda line: sys.stderr.write(f"[{task}] {line}"), on_exit)
