"""What an engine needs from the worker or the client process that it runs in.

An *engine* is the state machine that runs one client's instructions on one task.
"""

from typing import Protocol

from eagerly_core.execution.transfers import Delivery, TransferKey
from eagerly_core.ops.kernel_context import KernelContext
from eagerly_protos.worker_pb2 import Failure
from eagerly_server.backends.base import Backend


class EngineHost(Protocol):
    """The owner of an engine. Whichever thread steps the engine calls these methods, so none of them may block."""

    @property
    def backend(self) -> Backend:
        """The backend that holds the arrays and supplies the kernels."""

    @property
    def allows_python(self) -> bool:
        """Whether the engine may import the module of a custom op."""

    def kernel_context(self, number: int, /) -> KernelContext:
        """Return the variables, keys and settings that stateful kernels use.

        `number` is the op's `Definition.context`. The engine asks once, when it defines the op.
        """

    def send(self, peer: int, key: TransferKey, value: Delivery) -> None:
        """Start delivering a value to the task with the number `peer`, or to the client."""

    def report_failure(self, failure: Failure) -> None:
        """Tell the client that an op failed, whether or not its result is ever read."""

    def report_finished(self, cost: int) -> None:
        """Tell the client how much work is done, so that it may issue more. `cost` is a running total, in words."""
