"""The state of the loops in one run of a function that TensorFlow has lowered to `Enter`, `NextIteration` and `Exit`.

A *frame* is one run of one loop, and has several iterations in progress at once. The function itself is a frame with
one iteration. An iteration is finished when nothing in it is running and nothing more can arrive, which needs every
earlier iteration to have finished. The ids of a frame and an iteration are part of each rendezvous key in the loop, so
they must be computed exactly as TensorFlow computes them.
"""

from __future__ import annotations

import functools
from typing import Any

from eagerly_server.tensorflow.graphs import GraphNode

_MASK = 2**64 - 1
_MURMUR_FACTOR, _MURMUR_SHIFT, _MURMUR_SEED = 0xC6A4A7935BD1E995, 47, 0xDECAFCAFFE


class Arrivals:
    """The inputs that have reached one node in one iteration.

    Attributes:
        values: The value for each input that carries one, or None while it is missing.
        missing: The number of edges, including control edges, on which nothing has arrived.
        is_dead: Whether something dead has arrived. For a `Merge`, it is instead whether the node has run.
    """

    __slots__ = ("is_dead", "missing", "values")

    def __init__(self, node: GraphNode) -> None:
        self.values: list[Any] = [None] * node.value_count
        self.missing = node.edge_count
        self.is_dead = False


class Iteration:
    """One iteration of a frame.

    Attributes:
        frame: Its frame.
        number: Its position in the frame, from 0.
        key_suffix: The last part of its rendezvous keys.
        arrivals: The inputs of the nodes that have received some of theirs.
        children: The unfinished frames that began in this iteration, by name.
        outstanding: The number of its nodes that are ready or running, and of its unfinished child frames.
    """

    __slots__ = ("arrivals", "children", "frame", "key_suffix", "number", "outstanding")

    def __init__(self, frame: LoopFrame, number: int) -> None:
        self.frame, self.number, self.key_suffix = frame, number, f"{frame.id}:{number}"
        self.arrivals: dict[GraphNode, Arrivals] = {}
        self.children: dict[str, LoopFrame] = {}
        self.outstanding = 0


class LoopFrame:
    """One run of a loop.

    Attributes:
        name: The loop's frame name.
        parent: The iteration in which the loop began, or None for the function's own frame.
        id: The number that stands for the frame in rendezvous keys.
        missing_entries: The number of the loop's `Enter` nodes that have not run.
        parallel_iterations: The most iterations that may be in progress at once.
        iterations: The unfinished iterations, by number, with the oldest first.
        constants: The `Enter` nodes whose values every iteration gets, each with its value.
        deferred: The `NextIteration` nodes and values that wait for the oldest iteration to finish.
        exits: For each `Exit` node that has run, whether it has passed on a live value.
    """

    def __init__(self, name: str, parent: Iteration | None, entry_count: int, parallel_iterations: int) -> None:
        self.name, self.parent = name, parent
        self.id: int = 0 if parent is None else _combine(parent.frame.id, _combine(parent.number, _hash(name)))
        self.missing_entries, self.parallel_iterations = entry_count, max(parallel_iterations, 1)
        self.iterations = {0: Iteration(self, 0)}
        self.constants: list[tuple[GraphNode, Any]] = []
        self.deferred: list[tuple[GraphNode, Any]] = []
        self.exits: dict[GraphNode, bool] = {}


def _combine(first: int, second: int) -> int:
    """Combine two 64-bit hashes, as TensorFlow's `Hash64Combine` does."""
    return first ^ (second + 0x9E3779B97F4A7800 + (first << 10) + (first >> 4)) & _MASK


@functools.lru_cache(1024)
def _hash(text: str) -> int:
    """Return the MurmurHash64A of a string, with TensorFlow's seed."""
    data = text.encode(errors="surrogateescape")
    whole_bytes = len(data) // 8 * 8
    state = _MURMUR_SEED ^ len(data) * _MURMUR_FACTOR & _MASK
    for start in range(0, whole_bytes, 8):
        word = int.from_bytes(data[start : start + 8], "little") * _MURMUR_FACTOR & _MASK
        state = (state ^ (word ^ word >> _MURMUR_SHIFT) * _MURMUR_FACTOR) * _MURMUR_FACTOR & _MASK
    if tail := data[whole_bytes:]:
        state = (state ^ int.from_bytes(tail, "little")) * _MURMUR_FACTOR & _MASK
    state = (state ^ state >> _MURMUR_SHIFT) * _MURMUR_FACTOR & _MASK
    return state ^ state >> _MURMUR_SHIFT
