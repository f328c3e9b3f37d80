"""Decodes the attributes of TensorFlow's ops, and binds them to a kernel."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from eagerly_core.bundles.dtypes import DATA_TYPES
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.op import Kernel
from eagerly_protos.tensorflow_graph_pb2 import AttrValue
from eagerly_server.tensorflow import refusals
from eagerly_server.tensorflow.kernels.table import TENSORFLOW_OPS, KernelEnvironment, TensorFlowOp
from eagerly_server.tensorflow.tensors import decode_dtype, decode_shape, decode_tensor

SerialisedAttributes = Mapping[str, bytes]

_DECODERS: dict[str, Any] = {
    "s": lambda text: text.decode(errors="surrogateescape"),
    "i": int,
    "f": float,
    "b": bool,
    "type": decode_dtype,
    "shape": decode_shape,
    "tensor": decode_tensor,
    "func": lambda function: function.name,
}
_REQUIRED: Any = object()


class BoundKernel(NamedTuple):
    """An op, and its kernel as a function of the inputs alone."""

    op: TensorFlowOp
    function: Kernel


def attribute(attributes: SerialisedAttributes, name: str, default: Any = _REQUIRED) -> Any:
    """Return the value of an attribute, or the default if it was left out. A function is given by its name."""
    if name not in attributes:
        if default is _REQUIRED:
            raise InvalidArgumentError(f"the attribute {name} is missing")
        return default
    message = AttrValue.FromString(attributes[name])
    if (kind := message.WhichOneof("value")) in (None, "list"):
        return [_DECODERS[field.name](item) for field, items in message.list.ListFields() for item in items]
    if name == "element_dtype" and DATA_TYPES.get(message.type) == "variant":
        return None  # The items of this tensor list are variant values, such as other lists.
    return _DECODERS[kind](getattr(message, kind))


def bind(name: str, attributes: SerialisedAttributes, environment: KernelEnvironment) -> BoundKernel:
    """Look up an op, and give its kernel the attributes that it declares.

    Raises:
        UnimplementedError: The table has no such op, or an attribute has a type that eagerly lacks.
    """
    op = TENSORFLOW_OPS.get(name)
    if op is None:
        raise refusals.unknown_op(name)
    non_attributes = {"environment": environment, "state": {}}
    options = {
        key: non_attributes[key] if key in non_attributes else attribute(attributes, key)
        for key, parameter in op.keywords.items()
        if key in non_attributes or key in attributes or parameter.default is parameter.empty
    }
    return BoundKernel(op, functools.partial(op.kernel, **options) if options else op.kernel)
