"""Kernels of the ops that every graph has: constants, identities, and creating, reading and assigning variables.

`reserve` allocates nothing. It checks that an array would fit in the worker's memory limit.
"""

from typing import Any

import numpy as np

from eagerly_core.errors import NotFoundError, ResourceExhaustedError
from eagerly_core.ops.specs import DTYPES, Array, DType
from eagerly_server.tensorflow.kernels.table import KernelEnvironment, implements
from eagerly_server.tensorflow.memory import reserve
from eagerly_server.tensorflow.variables import ResourceVariable

MAX_SHARED_VARIABLES = 100_000
"""The most variables with a `shared_name` that a context may have. Each lasts as long as the context."""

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
    variables = environment.shared_variables
    key = (container, shared_name)
    if key not in variables and len(variables) >= MAX_SHARED_VARIABLES:
        raise ResourceExhaustedError(f"the context is at its limit of {MAX_SHARED_VARIABLES:,} named variables")
    return variables.setdefault(key, ResourceVariable(shared_name))


@implements("_VarHandlesOp", is_cheap=True)
def _variables(
    *, environment: KernelEnvironment, containers: list[str], shared_names: list[str]
) -> list[ResourceVariable]:
    return [
        _variable(environment=environment, container=container, shared_name=name)
        for container, name in zip(containers, shared_names, strict=True)
    ]


@implements("ReadVariableOp", is_cheap=True)
def _read(variable: ResourceVariable) -> Array:
    return variable.read()


@implements("_ReadVariablesOp", is_cheap=True)
def _read_several(*variables: ResourceVariable) -> list[Array]:
    return [variable.read() for variable in variables]


@implements("AssignVariableOp", is_cheap=True)
def _assign(variable: ResourceVariable, value: Array, *, validate_shape: bool = False) -> None:
    if variable.array is not None:
        if validate_shape:
            variable.check_matches(value)
        else:
            variable.check_dtype(value)
    if not (value.flags.c_contiguous and value.flags.aligned):  # NumPy would copy all of it for each sparse read.
        reserve(value.shape, value.dtype)
        value = value.copy()
    variable.array = value


@implements("VarIsInitializedOp", is_cheap=True)
def _is_initialised(variable: ResourceVariable) -> Array:
    return np.array(variable.array is not None)


@implements("VariableShape", is_cheap=True)
def _variable_shape(variable: ResourceVariable, *, out_type: DType = DTYPES["int32"]) -> Array:
    return np.array(variable.read().shape, out_type)


@implements("DestroyResourceOp", is_cheap=True)
def _destroy(variable: ResourceVariable, *, ignore_lookup_error: bool = True) -> None:
    if variable.array is None and not ignore_lookup_error:
        raise NotFoundError(f"the variable {variable.name} was never assigned, or was deleted")
    variable.array = None
