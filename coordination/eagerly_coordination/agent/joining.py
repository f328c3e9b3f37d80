"""How an agent joins a run: the constructor that `Agent` and `AsyncAgent` share, and its defaults.

An agent is a client of the coordinator, and a run is one of the coordinator's namespaces of keys and barriers. An agent
that registers as a task is a *member* of its run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

from eagerly_coordination.agent import requests, sigterm
from eagerly_coordination.agent.connection import Connection
from eagerly_coordination.agent.preemption import StepTracker
from eagerly_coordination.checks import check_jobs, checked_name
from eagerly_core import environment
from eagerly_core.cluster import identity
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.names import canonical_task
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_core.network.security import TLS, Credentials
from eagerly_core.network.tokens import Token
from eagerly_protos.coordination_pb2 import Hello

UNREACHABLE_TIMEOUT_S = 60.0
DEFAULT_WAIT_S = 600.0


class _InferredJobs(dict[str, int]):
    """Job sizes that `from_env` read from the environment. Unlike a user's `jobs`, they let other tasks join too."""


def parse_addresses(address: str | Sequence[str] | None) -> list[Address]:
    """Parse one or more coordinator addresses. With none, use $EAGERLY_COORDINATOR or else the default address."""
    configured = address or environment.coordinator() or environment.DEFAULT_COORDINATOR
    texts = configured.split(",") if isinstance(configured, str) else configured
    if not isinstance(texts, Sequence):
        raise InvalidArgumentError(f"address is {address!r}. Give 'host:port', such as a Coordinator's `.address`.")
    return [Address.parse(text, "The coordinator's address") for text in texts]


def hello(run: str | None, task: str | None = None, **fields: Any) -> Hello:
    """Build the first message of a connection, which names the run and the task. `fields` sets its other fields."""
    run = checked_name(environment.run(run), "run's name")
    return Hello(run=run, task="" if task is None else canonical_task(task), **fields)


def wait_until_connected(connection: Connection, unreachable_timeout_s: float | None = None) -> Connection:
    """Block until the coordinator accepts the connection, and return it. On failure, close it and raise."""
    try:
        connection.ask(requests.welcome(), unreachable_timeout_s)
    except BaseException:
        connection.close()
        raise
    return connection


def connection_of(agent: AgentBase) -> Connection:
    """Return the agent's connection, which the library uses and the agent's public interface does not show."""
    return agent._connection


class AgentBase:
    """The constructor and properties that `Agent` and `AsyncAgent` share. `Agent` documents the arguments."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        run: str | None = None,
        task: str | None = None,
        jobs: Mapping[str, int] | None = None,
        recoverable: bool = True,
        token: Token | None = None,
        tls: TLS | None = None,
        timeout: float | None = UNREACHABLE_TIMEOUT_S,
        direct: bool | None = None,
    ) -> None:
        check_jobs({} if jobs is None else jobs)
        declaration = {"inferred_jobs" if isinstance(jobs, _InferredJobs) else "jobs": jobs}
        greeting = hello(run, task, strict=not recoverable, can_stop=True, **declaration)
        self._connection = Connection(
            parse_addresses(address), greeting, Credentials.resolve(token, tls, direct), timeout
        )
        self._steps = StepTracker(self._connection.session)
        self._on_start()

    @classmethod
    def from_env(cls, **options: Any) -> Self:
        """Join as the task that the environment names.

        The task comes from EAGERLY_TASK, or else from TF_CONFIG, or else from torchrun, mpirun, Slurm or a StatefulSet.
        Where that source also gives the sizes of the jobs, the agent declares them, so that a barrier waits for tasks
        that have not started yet. Unlike `jobs`, this declaration lets other tasks join the run too.

        The TLS files come from EAGERLY_TLS_CA, EAGERLY_TLS_CERT and EAGERLY_TLS_KEY, if those are set.

        Args:
            **options: Any argument of the constructor, which takes precedence over the environment. With `task`, or
                with `jobs=None`, the jobs in the environment are not declared.

        Returns:
            A new agent that is a member of the run.

        Raises:
            FailedPreconditionError: Nothing names a task, or another process could take the same task.
            InvalidArgumentError: A variable is malformed, or the run has other tasks or was joined by a launch of
                another size.
        """
        if "tls" not in options and any(tls_files := environment.tls_files()):
            options["tls"] = TLS(*tls_files)
        if "task" in options:
            return cls(**{**options, "run": identity.run_name(options.get("run"))})
        task_identity = identity.from_environment(options.get("run"))
        if task_identity is None:
            raise FailedPreconditionError(
                f"Neither {environment.TASK} nor TF_CONFIG names a task. Start this program with `eagerly run`, srun, "
                f"torchrun or mpirun, or set {environment.TASK} to a name like '/job:worker/task:0'."
            )
        return cls(
            **{
                "task": str(task_identity.task),
                "jobs": _InferredJobs(task_identity.jobs or {}),
                **options,
                "run": task_identity.run,
            }
        )

    @property
    def run(self) -> str:
        """The name of the run that this agent has joined."""
        return self._connection.hello.run

    @property
    def task(self) -> str | None:
        """This agent's task, such as "/job:worker/task:0", or None if the agent is not a member."""
        return self._connection.hello.task or None

    @property
    def incarnation(self) -> int | None:
        """The number of this registration of the task, starting at 1, or None if the agent is not a member."""
        return self._connection.session.incarnation or None

    def preempt_on_sigterm(self) -> None:
        """Make SIGTERM give a preemption notice, as `preempt` does, instead of ending this process.

        This replaces the signal's handler until the agent is closed. Any number of agents in a process can opt in. A
        forked child keeps the previous handler.

        Raises:
            FailedPreconditionError: This is not the main thread, or the agent is not a member.
        """
        sigterm.subscribe(self._connection.session, self._steps.give_notice_soon)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.task or 'observer'} in the run {self.run!r}>"

    def _on_start(self) -> None:
        """Do nothing. The constructor calls this last, and `Agent` overrides it to wait for the connection."""
