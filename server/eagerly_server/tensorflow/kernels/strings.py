"""Kernels of the string ops with which TensorFlow builds the names of a checkpoint's files."""

import re

import numpy as np

from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.ops.specs import Array
from eagerly_server.tensorflow.kernels.table import implements
from eagerly_server.tensorflow.memory import reserve_bytes
from eagerly_server.tensorflow.tensors import STRING, STRING_OVERHEAD_BYTES

MAX_PATTERN_LENGTH = 1024

_LITERAL = r"((?:[^\\.^$*+?()\[\]{}|]|\\[!-/:-@\[-`{-~])*)"  # Ordinary characters and escaped punctuation.
_SIMPLE_PATTERN = re.compile(rf"\^?{_LITERAL}(?:(\.\*){_LITERAL})?\$?")
_UNMATCHED_BY_DOT = re.compile("[\n\udc80-\udcff]")  # A newline, or a byte that is not valid UTF-8.


@implements("ShardedFilename")
def _sharded_filename(basename: Array, shard: Array, shard_count: Array) -> Array:
    if basename.ndim or shard.ndim or shard_count.ndim:
        raise InvalidArgumentError("the name, the shard and the number of shards must be scalars")
    _reserve_text(basename)
    return np.array(b"%s-%05d-of-%05d" % (basename.item(), shard.item(), shard_count.item()), STRING)


@implements("StringJoin")
def _join(*parts: Array, separator: str = "") -> Array:
    shapes = {part.shape for part in parts if part.ndim}
    if len(shapes) > 1:
        raise InvalidArgumentError(f"the inputs must be scalars or have one shape, but they have {sorted(shapes)}")
    columns, between = np.broadcast_arrays(*parts), separator.encode(errors="surrogateescape")
    reserve_bytes(columns[0].size * len(columns) * STRING.itemsize)  # This keeps a long count off the I/O thread.
    _reserve_text(*columns, np.broadcast_to(np.array(between, STRING), (len(columns) - 1, columns[0].size)))
    joined = [between.join(row) for row in zip(*(column.flat for column in columns), strict=True)]
    return np.array(joined, STRING).reshape(columns[0].shape)


@implements("StaticRegexFullMatch")
def _full_match(texts: Array, *, pattern: str) -> Array:
    """Match a pattern that is literal text with at most one `.*`, such as the `^s3://.*` of a save, in linear time.

    Other patterns are refused, because Python's matcher can take exponential time, and would stop the whole worker.
    """
    parsed = _SIMPLE_PATTERN.fullmatch(pattern) if len(pattern) <= MAX_PATTERN_LENGTH else None
    if parsed is None:
        raise UnimplementedError(
            f"eagerly matches only literal text with at most one '.*', in up to {MAX_PATTERN_LENGTH} characters, "
            f"and not {pattern[:100]!r}. Run this op on the client"
        )
    head, wildcard, tail = (re.sub(r"\\(.)", r"\1", group) for group in parsed.groups(""))

    def matches(text: str) -> bool:
        if not wildcard:
            return text == head
        return (
            len(text) >= len(head) + len(tail)
            and text.startswith(head)
            and text.endswith(tail)
            and not _UNMATCHED_BY_DOT.search(text, len(head), len(text) - len(tail))
        )

    _reserve_text(texts)
    return np.array([matches(text.decode(errors="surrogateescape")) for text in texts.flat], bool).reshape(texts.shape)


def _reserve_text(*arrays: Array) -> None:
    """Reserve memory for a copy of these strings. An array's own size counts only the pointers to its strings."""
    reserve_bytes(sum(sum(map(len, array.flat)) for array in arrays) + arrays[0].size * STRING_OVERHEAD_BYTES)
