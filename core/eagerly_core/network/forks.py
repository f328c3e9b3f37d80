"""gRPC's threads and sockets do not survive a fork, so a forked child gets an error in place of a hang."""

import os

from eagerly_core.errors import FailedPreconditionError

_grpc_process: int | None = None


def claim_grpc() -> None:
    """Call before anything that uses gRPC, or waits for a thread that does."""
    global _grpc_process
    if _grpc_process is None:
        # gRPC's own handlers for a fork restart its threads in the child, and at times abort it.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or it prints a line for a connection that is cut.
        _grpc_process = os.getpid()
    elif is_forked():
        raise forked_error()


def is_forked() -> bool:
    return _grpc_process not in (None, os.getpid())


def forked_error() -> FailedPreconditionError:
    return FailedPreconditionError(
        "This process was forked from one that was already using eagerly, and neither connections nor tensors "
        "survive a fork. Start child processes with multiprocessing's 'spawn' method, or fork first."
    )
