"""LocalCluster: a coordinator in this process, and a process for each worker."""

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
from eagerly_core.network.security import TLS

START_TIMEOUT_S = 120.0

_ANY_PORT = "127.0.0.1:0"


class LocalCluster:
    """Starts at once, and runs until it is closed or this process ends.

    `jobs` gives the number of workers in each job, or is a ServerDef whose every task is started at its address.
    Other arguments go to each worker's `Server`, which by default has `allow_python` and all of this user's files.
    """

    def __init__(self, jobs: Mapping[str, int] | ServerDef, **server_options: Any) -> None:
        self._template = jobs if isinstance(jobs, ServerDef) else None
        self._bind_addresses = _bind_addresses_of(jobs)
        self._token: str = server_options.pop("token", None) or secrets.token_urlsafe(24)
        self._run = environment.run(server_options.pop("run", None))
        self._tls: TLS | None = server_options.get("tls")
        self._options = {"allow_python": True, "data_roots": ["*"], **server_options}
        self._members: dict[str, Member] = {}
        self._lock = threading.RLock()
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
        """Where each task last listened."""
        return cluster_of(
            {
                TaskName.parse(task): str(self._members[task].address)
                for task in self._bind_addresses
                if task in self._members
            }
        )

    @property
    def coordinator_address(self) -> str:
        return self._coordinator.address

    @property
    def token(self) -> str:
        return self._token

    @property
    def tls(self) -> TLS | None:
        return self._tls

    @property
    def run(self) -> str:
        return self._run

    def pid(self, task: str) -> int:
        return self._supervisor.child(task).pid

    def kill(self, task: str) -> None:
        """Sends SIGKILL, and returns once the process has gone."""
        self._supervisor.kill(task)

    def restart(self, task: str) -> None:
        """Kills the task if it is running, and returns once its next incarnation has registered."""
        self.kill(task)
        self._start([canonical_task(task)])

    def pause(self, task: str) -> None:
        self._supervisor.child(task).pause()

    def resume(self, task: str) -> None:
        self._supervisor.child(task).resume()

    def add(self, job: str) -> str:
        """Starts one more worker in a job, which may be new, and returns its task's name."""
        with self._lock:
            check_process_count(len(self._bind_addresses) + 1)
            indices = [index for name, index in map(TaskName.parse, self._bind_addresses) if name == job]
            task = str(TaskName(check_job_name(job), max(indices, default=-1) + 1))
            self._bind_addresses[task] = _ANY_PORT
            self._start([task])
            return task

    def close(self) -> None:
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
        with contextlib.suppress(errors.EagerlyError):
            for member in self._agent.watch_members():
                with self._supervisor.changed:
                    if member.address:
                        self._members[member.task] = member
                    self._supervisor.changed.notify_all()

    def _start(self, tasks: list[str]) -> None:
        """Starts the tasks side by side, and waits until each has registered or one has ended."""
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
        server_def = server_defs.for_task(self._template, TaskName.parse(task), self._bind_addresses[task])
        env = {
            **thread_limit_environment(len(self._bind_addresses)),
            **python_environment(),
            environment.COORDINATOR: self.coordinator_address,
            environment.RUN: self._run,
            environment.TOKEN: self._token,
        }
        options = json.dumps(
            self._options, default=lambda value: vars(value) if isinstance(value, TLS) else os.fspath(value)
        )
        command = python_command("eagerly.processes.worker_main", server_def.to_text(), options)
        return Child(command, env, lambda line: sys.stderr.write(f"[{task}] {line}"), on_exit)


def _bind_addresses_of(jobs: Mapping[str, int] | ServerDef) -> dict[str, str]:
    """The address that each task is to bind."""
    if isinstance(jobs, ServerDef):
        check_process_count(len(addresses(jobs.cluster)))
        return {str(task): str(address) for task, address in addresses(jobs.cluster).items()}
    check_job_sizes(jobs)
    check_process_count(sum(jobs.values()))
    return dict.fromkeys(tasks_of(jobs), _ANY_PORT)
