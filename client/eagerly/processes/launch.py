"""What the tasks of a local launch share: a coordinator, a new run, free ports, and environment variables.

`eagerly run`, `MultiProcessRunner` and `Pool` all use this, so their tasks see the same environment.

A run is a namespace in the coordinator. An agent is a client of the coordinator, and a member is an agent that has
registered as a task of a run.
"""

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
from eagerly_core.network import tokens

CHIEF = "/job:chief/task:0"
MAX_SOCKET_PARENT_BYTES = 80
"""A Unix socket's path has at most 103 bytes on macOS and 107 on Linux, and "/eagerly-XXXXXXXX/jax" takes 21."""


def tasks_by_rank(jobs: Mapping[str, int]) -> list[str]:
    """Validate the job sizes, and return the task names by rank: the chief first, and then the jobs as given."""
    check_job_sizes(jobs)
    check_process_count(sum(jobs.values()))
    if not any(jobs.values()):
        raise InvalidArgumentError(f"jobs is {dict(jobs)}, which has no task. Give at least one, as in worker=2.")
    if jobs.get("chief", 0) > 1:
        raise InvalidArgumentError(f"There can be only one chief, not {jobs['chief']}.")
    return sorted(tasks_of(jobs), key=lambda task: task != CHIEF)


class LaunchResources:
    """Owns the coordinator, run and ports of one group of local tasks. It starts no processes itself.

    Args:
        jobs: The number of tasks in each job.
        coordinator: The address of an existing coordinator. A coordinator is started in this process in any case, but
            if this is given, it serves only JAX's tasks.
        token: The coordinator's token. Without `coordinator`, the default is a random token.

    Attributes:
        tasks: The task names in order of rank.
        cluster: A free loopback port for each task.
        token: The token that tasks use.
        address: The address of the coordinator that tasks use.
        agent: The launcher's own agent, which tells the coordinator the job sizes and is not a member.
    """

    def __init__(self, jobs: Mapping[str, int], coordinator: str | None = None, token: tokens.Tokens = None) -> None:
        self.tasks = tasks_by_rank(jobs)
        self._jobs = dict(jobs)
        self.cluster = ClusterSpec.local(jobs)
        self._master_port = PortReservation()  # For torch.distributed's MASTER_PORT.
        self.token = token if coordinator else token or secrets.token_urlsafe(24)
        self._socket_directory = _create_socket_directory()
        # JAX cannot send a token, so it connects to a Unix socket in a directory that only this user can open.
        # The path is quoted because gRPC parses the address as a URL.
        self._jax_address = f"unix:{urllib.parse.quote(os.fsencode(self._socket_directory.name))}/jax"
        # The "stock" options serve JAX's own protocol. JAX's tasks join a separate run, because each process may also
        # register through an Agent, and would then be two members of one run.
        jax_options: dict[str, Any] = {
            "stock_listen": self._jax_address,
            "stock_jobs": {"jax": len(self.tasks)},
            "stock_run": "jax",
        }
        # With run_ttl=0, a run is removed as soon as its last agent, which is `self.agent`, closes.
        self._coordinator = Coordinator(token=self.token, run_ttl=0, **jax_options).start()
        self.address = coordinator or self._coordinator.address
        self.agent = self._declare_run()

    def start_new_run(self) -> None:
        """Replace the current run with a new one that has no keys and no members."""
        self.agent.close()
        self.agent = self._declare_run()

    def environment(self, task: str, cluster: ClusterSpec | None = None) -> dict[str, str]:
        """Return the variables that tell eagerly, TensorFlow, torch and JAX which task a process is.

        If `cluster` is given, it replaces the launch's own cluster in TF_CONFIG.
        """
        job, index = TaskName.parse(task)
        rank, size = str(self.tasks.index(task)), str(len(self.tasks))
        tf_config = {"cluster": (cluster or self.cluster).as_dict(), "task": {"type": job, "index": index}}
        return {
            environment.COORDINATOR: self.address,
            environment.RUN: self.agent.run,
            environment.TASK: task,
            **tokens.child_environment(self.token),
            "TF_CONFIG": json.dumps({**tf_config, "rpc_layer": "grpc"}),
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self._master_port.port),
            "JAX_COORDINATOR_ADDRESS": self._jax_address,
            # JAX's process 0 always starts JAX's own coordination service. Nothing calls it, so any port will do.
            "JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:0",
        }

    def unlink_jax_socket(self) -> int:
        """Delete the Unix socket that serves JAX, and return a file descriptor that still leads to it, on Linux only.

        A connection to `/proc/PID/fd/DESCRIPTOR` reaches the socket, and no file remains if this process is killed.
        """
        descriptor = os.open(os.path.join(self._socket_directory.name, "jax"), os.O_PATH)
        self._socket_directory.cleanup()
        return descriptor

    def close(self) -> None:
        """Close the launcher's agent, stop its coordinator and delete the socket directory."""
        self.agent.close()
        self._coordinator.stop()
        self._socket_directory.cleanup()

    def _declare_run(self) -> Agent:
        """Create a uniquely named run with the launch's jobs, and return the agent that keeps it in existence."""
        run = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        return Agent(self.address, run=run, jobs=self._jobs, token=self.token)


def _create_socket_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a private folder for a Unix socket: under TMPDIR, or under /tmp if the socket's path would be too long."""
    fits = len(os.fsencode(tempfile.gettempdir())) <= MAX_SOCKET_PARENT_BYTES
    return tempfile.TemporaryDirectory(prefix="eagerly-", dir=None if fits else "/tmp")


def thread_limit_environment(processes: int) -> dict[str, str]:
    """Return an OMP_NUM_THREADS setting that divides the cores among the processes, to avoid oversubscription."""
    return {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // processes, 1))}
