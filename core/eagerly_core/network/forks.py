"""Detects the use of eagerly in a forked child process.

gRPC's threads and sockets do not survive a fork, so a child that used them would hang. It gets an error instead.
"""

import os

from eagerly_core.errors import FailedPreconditionError

_grpc_process: int | None = None
"""The id of the process that first used gRPC. A forked child inherits its parent's value."""


def claim_grpc() -> None:
    """Record that this process uses gRPC. Call this before using gRPC, or waiting for a thread that does.

    Raises:
        FailedPreconditionError: This process was forked from one that had already called this function.
    """
    global _grpc_process
    if _grpc_process is None:
        # gRPC's own fork handlers restart its threads in the child, and sometimes abort the child.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Otherwise gRPC logs every broken connection.
        _grpc_process = os.getpid()
    elif is_forked():
        raise forked_error()


def is_forked() -> bool:
    """Return whether this process was forked from one that was already using gRPC."""
    return _grpc_process not in (None, os.getpid())


def forked_error() -> FailedPreconditionError:
    """Return the error that explains why a forked child cannot use eagerly."""
    return FailedPreconditionError(
        "This process was forked from one that was already using eagerly, and neither connections nor tensors "
        "survive a fork. Start child processes with multiprocessing's 'spawn' method, or fork first."
    )
