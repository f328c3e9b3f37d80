"""What all of a worker's contexts share."""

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
    task: str
    devices: list[str]
    credentials: Credentials
    coordinator: str | None
    operation_timeout_s: float  # 0 for none.
    budget: Budget | None
    backend: Backend
    allows_python: bool
    data_roots: Roots
    observe_batch_seconds: Callable[[float], None] | None = None  # None unless the worker serves metrics.
    variables: NamedVariables = field(default_factory=NamedVariables)
    instance: int = field(default_factory=lambda: secrets.randbits(64) | 1)
