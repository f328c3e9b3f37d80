"""The inputs of an engine. Creating an event has no effect, so any thread may create one."""

from dataclasses import dataclass
from typing import Any

from eagerly_core.execution.transfers import Delivery, TransferKey
from eagerly_protos.worker_pb2 import Abandon, Batch, Cancel


@dataclass(slots=True)
class RunBatch:
    """Queues a batch of instructions behind the earlier ones. `size_bytes` counts toward the limit on the queue."""

    batch: Batch
    size_bytes: int = 0


@dataclass(slots=True)
class Arrival:
    """Delivers a tensor or a failure from the peer with the number `source`, before or after its receive is issued."""

    source: int
    key: TransferKey
    value: Delivery


@dataclass(slots=True)
class BlockingOpFinished:
    """Returns the outcome of the blocking op with this number: its result, or the exception that it raised."""

    number: int
    outcome: Any
    ended: float


class Stop:
    """Ends the engine after the kernel that is running. Queued and parked work is dropped."""


EngineEvent = RunBatch | Arrival | BlockingOpFinished | Abandon | Cancel | Stop
"""`Abandon` and `Cancel` are the protocol's own messages."""
