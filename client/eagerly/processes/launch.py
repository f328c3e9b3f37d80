"""What a launcher gives its tasks: a coordinator, a fresh run, ports, and the environment that names them."""

import json
import os
import secrets
import tempfile
import time
import urllib.parse
from collections.abc import Mapping
from typing import Any

from eagerly.processes.supervisor import check_process_count
from eagerly_coordination.agent.blocking import Agent
from eagerly_coordination.coordinator import Coordinator
from eagerly_core import environment
from eagerly_core.cluster.names import TaskName, check_job_sizes, tasks_of
from eagerly_core.cluster.ports import PortReservation
from eagerly_core.cluster.spec import ClusterSpec
from eagerly_core.errors import InvalidArgumentError

CHIEF = "/job:chief/task:0"
MAX_SOCKET_PARENT_BYTES = 80
"""A Unix socket's path has at most 103 bytes on macOS and 107 on Linux, and our folder and file names add 21."""


def tasks_by_rank(jobs: Mapping[str, int]) -> list[str]:
    """The tasks in order of rank: the chief first, and then as the jobs are given."""
    check_job_sizes(jobs)
    check_process_count(sum(jobs.values()))
    if not any(jobs.values()):
        raise InvalidArgumentError(f"jobs is {dict(jobs)}, which has no task. Give at least one, as in worker=2.")
    if jobs.get("chief", 0) > 1:
        raise InvalidArgumentError(f"There can be only one chief, not {jobs['chief']}.")
    return sorted(tasks_of(jobs), key=lambda task: task != CHIEF)


class LaunchResources:
    """It starts a coordinator in this process. If it is given another, its own serves only JAX."""

    def __init__(self, jobs: Mapping[str, int], coordinator: str | None = None, token: str | None = None) -> None:
        self.tasks = tasks_by_rank(jobs)
        self._jobs = dict(jobs)
        self.cluster = ClusterSpec.local(jobs)
        self._master_port = PortReservation()
        self.token = token if coordinator else token or secrets.token_urlsafe(24)
        self._socket_directory = _create_socket_directory()
        # JAX has no token, and only this user can open the folder. gRPC reads the address as a URL.
        self._jax_address = f"unix:{urllib.parse.quote(os.fsencode(self._socket_directory.name))}/jax"
        # JAX's tasks are in a run of their own, since each may have an Agent too.
        jax_options: dict[str, Any] = {
            "stock_listen": self._jax_address,
            "stock_jobs": {"jax": len(self.tasks)},
            "stock_run": "jax",
        }
        # A run goes with its last agent, which is ours.
        self._coordinator = Coordinator(token=self.token, run_ttl=0, **jax_options).start()
        self.address = coordinator or self._coordinator.address
        self.agent = self._declare_run()

    def start_new_run(self) -> None:
        """Moves on to a new run, with no keys and no members."""
        self.agent.close()
        self.agent = self._declare_run()

    def environment(self, task: str, cluster: ClusterSpec | None = None) -> dict[str, str]:
        job, index = TaskName.parse(task)
        rank, size = str(self.tasks.index(task)), str(len(self.tasks))
        tf_config = {"cluster": (cluster or self.cluster).as_dict(), "task": {"type": job, "index": index}}
        return {
            environment.COORDINATOR: self.address,
            environment.RUN: self.agent.run,
            environment.TASK: task,
            environment.TOKEN: self.token or "",
            "TF_CONFIG": json.dumps({**tf_config, "rpc_layer": "grpc"}),
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self._master_port.port),
            "JAX_COORDINATOR_ADDRESS": self._jax_address,
            "JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:0",  # For JAX's own service, which nobody then calls.
        }

    def close(self) -> None:
        self.agent.close()
        self._coordinator.stop()
        self._socket_directory.cleanup()

    def _declare_run(self) -> Agent:
        run = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        return Agent(self.address, run=run, jobs=self._jobs, token=self.token)


def _create_socket_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a private folder for a Unix socket: under TMPDIR, or under /tmp if the socket's path would be too long."""
    fits = len(os.fsencode(tempfile.gettempdir())) <= MAX_SOCKET_PARENT_BYTES
    return tempfile.TemporaryDirectory(prefix="eagerly-", dir=None if fits else "/tmp")


def thread_limit_environment(processes: int) -> dict[str, str]:
    """A default for the environment, without which every process would start a thread for each core."""
    return {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // processes, 1))}
