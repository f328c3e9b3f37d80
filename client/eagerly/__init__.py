"""A small, fast distributed runtime: a coordinator, workers that run array ops, and a client that places them.

Each name is imported at its first use, so a program that only reads keys never loads NumPy.
"""

import importlib
from typing import TYPE_CHECKING, Any

from eagerly_core import VERSION

if TYPE_CHECKING:
    from eagerly import errors, keys, nn, random, testing, xp
    from eagerly.contexts.connecting import connect
    from eagerly.contexts.context import Context
    from eagerly.extending.custom_ops import op
    from eagerly.extending.python_calls import call
    from eagerly.functions.function import function
    from eagerly.processes.local_cluster import LocalCluster
    from eagerly.runtime.scopes import device
    from eagerly.tensors.tensor import Tensor
    from eagerly.tensors.variable import Variable
    from eagerly_coordination.agent.asynchronous import AsyncAgent
    from eagerly_coordination.agent.blocking import Agent
    from eagerly_coordination.serving.coordinator import Coordinator
    from eagerly_core.cluster.server_def import ServerDef
    from eagerly_core.cluster.spec import ClusterSpec
    from eagerly_core.network.security import TLS
    from eagerly_server.serving.server import Server

__version__ = VERSION

__all__ = [
    "TLS",
    "Agent",
    "AsyncAgent",
    "ClusterSpec",
    "Context",
    "Coordinator",
    "LocalCluster",
    "Server",
    "ServerDef",
    "Tensor",
    "Variable",
    "call",
    "connect",
    "device",
    "errors",
    "function",
    "keys",
    "nn",
    "op",
    "random",
    "testing",
    "xp",
]

_HOMES = {
    "Agent": "eagerly_coordination.agent.blocking",
    "AsyncAgent": "eagerly_coordination.agent.asynchronous",
    "ClusterSpec": "eagerly_core.cluster.spec",
    "Context": "eagerly.contexts.context",
    "Coordinator": "eagerly_coordination.serving.coordinator",
    "LocalCluster": "eagerly.processes.local_cluster",
    "Server": "eagerly_server.serving.server",
    "ServerDef": "eagerly_core.cluster.server_def",
    "TLS": "eagerly_core.network.security",
    "Tensor": "eagerly.tensors.tensor",
    "Variable": "eagerly.tensors.variable",
    "call": "eagerly.extending.python_calls",
    "connect": "eagerly.contexts.connecting",
    "device": "eagerly.runtime.scopes",
    "function": "eagerly.functions.function",
    "op": "eagerly.extending.custom_ops",
}


def _load(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'eagerly' has no attribute {name!r}")
    module = importlib.import_module(_HOMES.get(name, f"eagerly.{name}"))
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


if not TYPE_CHECKING:  # Type checkers would take it that every name exists.
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
