"""The settings and state that all of a worker's contexts share.

A *context* is what the worker holds for one client.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from eagerly_core.files.urls import Roots
from eagerly_core.network.security import Credentials
from eagerly_core.ops.variables import NamedVariables
from eagerly_server.backends.base import Backend
from eagerly_server.engine.budgets import Budget


@dataclass(frozen=True)
class Worker:
    """The settings and shared state of one worker, from its start until it stops.

    Attributes:
        task: The name of the worker's task.
        devices: Its devices, such as "CPU:0".
        credentials: Its token and TLS settings.
        coordinator: The address of the coordinator whose keys ops read and write, if there is one.
        operation_timeout_s: The most seconds that an op waits for a key, or 0 for no limit.
        budget: Enforces the memory limit, if there is one.
        backend: Holds the arrays and supplies the kernels.
        allows_python: Whether clients may run pickled functions.
        data_roots: The locations that checkpoint ops may read and write.
        observe_batch_seconds: Records the duration of a batch. It is None unless the worker serves metrics.
        variables: The named variables, which outlive contexts.
        instance: A random nonzero number that changes at each start, by which callers detect a restart.
    """

    task: str
    devices: list[str]
    credentials: Credentials
    coordinator: str | None
    operation_timeout_s: float
    budget: Budget | None
    backend: Backend
    allows_python: bool
    data_roots: Roots
    observe_batch_seconds: Callable[[float], None] | None = None
    variables: NamedVariables = field(default_factory=NamedVariables)
    instance: int = field(default_factory=lambda: secrets.randbits(64) | 1)
