"""The errors for what a worker does not do for TensorFlow's clients. Each says why, and what to do instead."""

import re

from eagerly_core.errors import UnimplementedError

_WORKER_ROLE = "Under ParameterServerStrategy, eagerly can be a ps, but each worker must be TensorFlow's own server."


def unknown_op(name: str) -> UnimplementedError:
    """Return the error for an op that is not in the table."""
    if re.search("Dataset|Iterator|^Dummy(MemoryCache|SeedGenerator)|SeedGenerator$", name):
        return UnimplementedError(
            f"eagerly does not run tf.data, to which the op {name} belongs. Create datasets on the client. "
            f"{_WORKER_ROLE}"
        )
    if "Xla" in name:
        return xla()
    return UnimplementedError(
        f"eagerly has no kernel for TensorFlow's op {name[:100]}. Place that op on the client or on a TensorFlow task."
    )


def xla() -> UnimplementedError:
    """Return the error for a function that must be compiled."""
    return UnimplementedError("eagerly has no XLA compiler. Remove jit_compile=True from the function.")


def splitting(function: str, reason: str) -> UnimplementedError:
    """Return the error for a function that is called on this task, and also needs another."""
    return UnimplementedError(
        f"eagerly cannot split a function across tasks, and {function} {reason}. Call the function outside the "
        f"tf.device block of this task, so that the client splits it. {_WORKER_ROLE}"
    )


def unknown_method(method: str) -> UnimplementedError:
    """Return the error for an RPC of TensorFlow's that a worker does not serve."""
    if re.search("MasterService|Session|Graph", method):
        return UnimplementedError(
            "eagerly does not run TensorFlow 1 sessions. Use tf.config.experimental_connect_to_cluster and tf.function."
        )
    return UnimplementedError(f"eagerly serves TensorFlow's eager clients, but not the method {method[:200]}.")
