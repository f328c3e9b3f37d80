"""The inputs of an engine, the state machine that runs one client's instructions.

An event is plain data, so any thread may create one.
"""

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
    """Reports on an op that ran on its own thread. `outcome` is its result or exception, and `ended` is a time."""

    number: int
    outcome: Any
    ended: float


class Stop:
    """Ends the engine after the kernel that is running. Ops that are queued or waiting for operands are dropped."""


EngineEvent = RunBatch | Arrival | BlockingOpFinished | Abandon | Cancel | Stop
"""`Abandon` says that some transfers will never arrive, and `Cancel` that a cancellation token was cancelled."""
