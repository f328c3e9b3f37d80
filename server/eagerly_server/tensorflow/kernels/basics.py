"""Kernels of the ops that every graph has: constants, identities, and creating, reading and assigning variables."""

from typing import Any

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import Array
from eagerly_server.tensorflow.kernels.table import KernelEnvironment, implements
from eagerly_server.tensorflow.variables import ResourceVariable

_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""The `shared_name` with which TensorFlow asks for a new variable each time."""


@implements("Const", "HostConst", is_cheap=True)
def _constant(*, value: Array) -> Array:
    return value


@implements("Identity", "_EagerConst", "Snapshot", "StopGradient", "PreventGradient", "LoopCond", is_cheap=True)
def _identity(value: Any) -> Any:
    return value


@implements("IdentityN", is_cheap=True)
def _identities(*values: Any) -> tuple[Any, ...]:
    return values


@implements("NoOp", "DisableCopyOnRead", "SyncDevice", is_cheap=True)
def _no_op(*_inputs: Any) -> None:
    return None


@implements("VarHandleOp", is_cheap=True)
def _variable(
    *, environment: KernelEnvironment, container: str = "", shared_name: str = "", debug_name: str = ""
) -> ResourceVariable:
    if shared_name == _ANONYMOUS:
        return ResourceVariable(debug_name)
    return environment.shared_variables.setdefault((container, shared_name), ResourceVariable(shared_name))


@implements("ReadVariableOp", is_cheap=True)
def _read(variable: ResourceVariable) -> Array:
    return variable.read()


@implements("AssignVariableOp", is_cheap=True)
def _assign(variable: ResourceVariable, value: Array, *, validate_shape: bool = False) -> None:
    current = variable.array
    if current is not None and (current.dtype != value.dtype or (validate_shape and current.shape != value.shape)):
        raise InvalidArgumentError(
            f"cannot assign {value.dtype}{list(value.shape)} to a variable of {current.dtype}{list(current.shape)}"
        )
    variable.array = value
