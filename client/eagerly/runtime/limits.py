"""Checks that keep the client from sending what a task could not decode or accept.

A task disconnects a client that sends it a malformed or oversized program, and the client's tensors there are lost. So
the client checks each op and function first, and raises at the user's line before anything has been queued. The local
task has the same limits, so that a program which runs locally also runs on workers.

A partition is the part of a traced function that runs on one task.
"""

from collections.abc import Collection
from typing import Any

from eagerly_core.errors import InvalidArgumentError, ResourceExhaustedError
from eagerly_core.network.options import MAX_MESSAGE_BYTES
from eagerly_core.ops.op import MAX_OPERANDS, Attributes
from eagerly_core.ops.variables import MAX_NAME_CHARACTERS
from eagerly_server.engine.limits import MAX_PART_BYTES

MAX_DEFINITION_BYTES = MAX_MESSAGE_BYTES // 2
"""The largest op definition or function partition. It travels in one message, together with other instructions."""

MAX_DEPTH = 96
"""How deeply branches and loops may nest. protobuf decodes 100 nested messages, and 4 enclose the function."""

MAX_OP_NAME_CHARACTERS = 1000
"""The longest name of a custom op, with its module and fingerprint. A task reads only this many characters of it."""

MAX_ATTRIBUTE_DEPTH = 100
"""How deeply an op's attributes may nest. A task decodes them recursively."""


def check_operation(op_name: str, attributes: Attributes, packed: str) -> None:
    """Refuse an op whose name or attributes a task could not decode, or that gives a variable an invalid name.

    Args:
        op_name: The name of the op.
        attributes: The attributes as Python values.
        packed: The same attributes as ASCII JSON.
    """
    _check_name("An op's", op_name, MAX_OP_NAME_CHARACTERS)
    if len(packed) > MAX_DEFINITION_BYTES:
        raise ResourceExhaustedError(
            f"The attributes of {op_name} take {len(packed):,} bytes, and the limit is {MAX_DEFINITION_BYTES >> 20} "
            "MiB. Use shorter names, and pass large data as tensors."
        )
    if packed.count("[") + packed.count("{") > MAX_ATTRIBUTE_DEPTH and _is_too_deep(attributes):
        raise InvalidArgumentError(
            f"The attributes of {op_name} are nested more than {MAX_ATTRIBUTE_DEPTH} levels deep. Flatten them."
        )
    if op_name in ("variable", "open") and isinstance(name := attributes.get("name"), str):
        _check_name("A variable's", name, MAX_NAME_CHARACTERS)


def check_operand_count(op_name: str, count: int) -> None:
    """Refuse an op that has more operands than a task accepts."""
    if count >= MAX_OPERANDS:
        raise InvalidArgumentError(
            f"{op_name} got {count:,} operands, and the limit is {MAX_OPERANDS - 1:,}. Apply it to smaller groups."
        )


def check_depth(depth: int) -> None:
    """Refuse too deeply nested branches and loops. Tracing checks this first, but a graph pass can add levels."""
    if depth > MAX_DEPTH:
        raise ResourceExhaustedError(
            f"This function's branches and loops are nested too deeply: the limit is {MAX_DEPTH}. Flatten them."
        )


def check_partition_size(function_name: str, task: str, size_bytes: int, registered_bytes: int) -> None:
    """Refuse a function's partition that is too large for a message, or for the space left on its task."""
    if size_bytes > MAX_DEFINITION_BYTES:
        raise ResourceExhaustedError(
            f"The program of {function_name} for {task} takes {size_bytes:,} bytes, and the limit is "
            f"{MAX_DEFINITION_BYTES >> 20} MiB. Use eg.while_loop, or split the function."
        )
    if size_bytes + registered_bytes > MAX_PART_BYTES:
        raise ResourceExhaustedError(
            f"With {function_name}, the functions registered on {task} would pass the limit of "
            f"{MAX_PART_BYTES >> 20:,} MiB. Delete functions that are no longer used, or call ctx.clear_caches()."
        )


def _is_too_deep(attributes: Attributes) -> bool:
    containers: Collection[Any] = [dict(attributes)]
    for _ in range(MAX_ATTRIBUTE_DEPTH + 1):
        values = [value for parent in containers for value in (parent.values() if isinstance(parent, dict) else parent)]
        containers = [value for value in values if isinstance(value, dict | list | tuple)]
    return bool(containers)


def _check_name(owner: str, name: str, limit: int) -> None:
    if not 0 < len(name) <= limit:
        raise InvalidArgumentError(f"{owner} name is a str of 1 to {limit:,} characters, and this has {len(name):,}.")
    if not name.isascii() and any("\ud800" <= character <= "\udfff" for character in name):
        raise InvalidArgumentError(f"{owner} name, {name!r}, is not valid Unicode. Remove its surrogates.")
