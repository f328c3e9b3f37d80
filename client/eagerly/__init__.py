"""A distributed runtime: a coordinator for keys and barriers, workers that run array ops, and a client.

```python
import eagerly as eg
from eagerly import xp

with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster) as context:
    context.agent.insert("config/rate", "0.5")  # Store a key on the coordinator.
    rate = float(context.agent.get("config/rate"))

    with eg.device("/job:worker/task:0"):
        y = xp.asarray([2.0, 4.0]) * rate  # Queue ops on a worker.
    assert y.numpy().tolist() == [1.0, 2.0]  # Wait for the result.
```

Where to start:

- `LocalCluster`, `Coordinator` and `Server` start a cluster, and `connect` returns a `Context`, a connection to it.
- `Agent` and `AsyncAgent` are clients of the coordinator, which holds keys, barriers and a list of the live tasks.
- `xp`, `nn` and `random` compute with tensors, and `device` chooses where their ops run.
- `Variable`, `function` and `GradientTape` hold state, trace functions and compute gradients.
- `optimizers` updates variables from their gradients.
- `save`, `load` and `restore` write and read checkpoints.
- `testing` runs a test in several processes, and `errors` holds the exceptions.

Each name is imported at its first use, so a program that only reads keys never loads NumPy.
"""

import importlib
from typing import TYPE_CHECKING, Any

from eagerly_core import VERSION

if TYPE_CHECKING:
    from eagerly import errors, keys, nn, optimizers, random, testing, xp
    from eagerly.checkpoints.loading import CheckpointReader, load
    from eagerly.checkpoints.restoring import restore
    from eagerly.checkpoints.saving import save
    from eagerly.contexts.connecting import connect
    from eagerly.contexts.context import Context
    from eagerly.devices.collectives import all_gather, all_reduce, broadcast
    from eagerly.devices.custom import CustomDevice
    from eagerly.devices.parallel import ParallelDevice
    from eagerly.devices.sharded import ShardedVariable
    from eagerly.extending.custom_ops import op
    from eagerly.extending.python_calls import call
    from eagerly.functions.control import cond, while_loop
    from eagerly.functions.function import Function, function
    from eagerly.functions.passes import register_pass
    from eagerly.functions.signatures import TensorSpec
    from eagerly.gradients.checking import check_gradients
    from eagerly.gradients.registry import register_gradient
    from eagerly.gradients.tape import GradientTape, stop_gradient
    from eagerly.processes.local_cluster import LocalCluster
    from eagerly.runtime.cancellation import CancellationToken
    from eagerly.runtime.scopes import device
    from eagerly.tensors.tensor import Tensor
    from eagerly.tensors.variable import Variable
    from eagerly_coordination.agent.asynchronous import AsyncAgent
    from eagerly_coordination.agent.blocking import Agent
    from eagerly_coordination.coordinator import Coordinator
    from eagerly_core.cluster.server_def import ServerDef
    from eagerly_core.cluster.spec import ClusterSpec
    from eagerly_core.network.security import TLS
    from eagerly_server.serving.server import Server

__version__ = VERSION

__all__ = [
    "TLS",
    "Agent",
    "AsyncAgent",
    "CancellationToken",
    "CheckpointReader",
    "ClusterSpec",
    "Context",
    "Coordinator",
    "CustomDevice",
    "Function",
    "GradientTape",
    "LocalCluster",
    "ParallelDevice",
    "Server",
    "ServerDef",
    "ShardedVariable",
    "Tensor",
    "TensorSpec",
    "Variable",
    "all_gather",
    "all_reduce",
    "broadcast",
    "call",
    "check_gradients",
    "cond",
    "connect",
    "device",
    "errors",
    "function",
    "keys",
    "load",
    "nn",
    "op",
    "optimizers",
    "random",
    "register_gradient",
    "register_pass",
    "restore",
    "save",
    "stop_gradient",
    "testing",
    "while_loop",
    "xp",
]

# The module that defines each public class and function. The other public names are submodules.
_DEFINING_MODULES = {
    "Agent": "eagerly_coordination.agent.blocking",
    "AsyncAgent": "eagerly_coordination.agent.asynchronous",
    "CancellationToken": "eagerly.runtime.cancellation",
    "CheckpointReader": "eagerly.checkpoints.loading",
    "ClusterSpec": "eagerly_core.cluster.spec",
    "Context": "eagerly.contexts.context",
    "Coordinator": "eagerly_coordination.coordinator",
    "CustomDevice": "eagerly.devices.custom",
    "Function": "eagerly.functions.function",
    "GradientTape": "eagerly.gradients.tape",
    "LocalCluster": "eagerly.processes.local_cluster",
    "ParallelDevice": "eagerly.devices.parallel",
    "Server": "eagerly_server.serving.server",
    "ServerDef": "eagerly_core.cluster.server_def",
    "ShardedVariable": "eagerly.devices.sharded",
    "TLS": "eagerly_core.network.security",
    "Tensor": "eagerly.tensors.tensor",
    "TensorSpec": "eagerly.functions.signatures",
    "Variable": "eagerly.tensors.variable",
    "all_gather": "eagerly.devices.collectives",
    "all_reduce": "eagerly.devices.collectives",
    "broadcast": "eagerly.devices.collectives",
    "call": "eagerly.extending.python_calls",
    "check_gradients": "eagerly.gradients.checking",
    "cond": "eagerly.functions.control",
    "connect": "eagerly.contexts.connecting",
    "device": "eagerly.runtime.scopes",
    "function": "eagerly.functions.function",
    "load": "eagerly.checkpoints.loading",
    "op": "eagerly.extending.custom_ops",
    "register_gradient": "eagerly.gradients.registry",
    "register_pass": "eagerly.functions.passes",
    "restore": "eagerly.checkpoints.restoring",
    "save": "eagerly.checkpoints.saving",
    "stop_gradient": "eagerly.gradients.tape",
    "while_loop": "eagerly.functions.control",
}


def _import_on_first_use(name: str) -> Any:
    """Implement the module's `__getattr__`: import a public name, and cache it in the module's globals."""
    # These two submodules are not in `__all__`, so that `import *` works without TensorFlow and torch installed.
    if name not in __all__ and name not in ("tensorflow", "torch"):
        raise AttributeError(f"module 'eagerly' has no attribute {name!r}")
    module = importlib.import_module(_DEFINING_MODULES.get(name, f"eagerly.{name}"))
    globals()[name] = getattr(module, name) if name in _DEFINING_MODULES else module
    return globals()[name]


if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept every misspelt name.
    __getattr__ = _import_on_first_use


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
