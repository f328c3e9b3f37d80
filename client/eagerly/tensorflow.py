"""Lets a TensorFlow job use an eagerly coordinator in place of TensorFlow's own coordination service."""

import functools
from typing import Any

from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError

__all__ = ["use_coordinator"]

_JOB = "eagerly_coordinator"


def use_coordinator(address: str) -> None:
    """Make the `tf.distribute.MultiWorkerMirroredStrategy` that is created next coordinate through eagerly.

    Call this in every task, before the strategy is created and before TensorFlow runs any op. The cluster, in
    TF_CONFIG or any other resolver, needs no change. A task that TensorFlow does not coordinate, such as an evaluator,
    is not affected.

    Args:
        address: The 'host:port' that the coordinator was given as `--stock-listen`, or its `.stock_address`. Its
            `--stock-job` flags must list the cluster's `chief` and `worker` jobs.

    Raises:
        InvalidArgumentError: The address is not a host and a port.
        FailedPreconditionError: TensorFlow has already started.
    """
    if not isinstance(address, str):
        raise InvalidArgumentError(f"address is {address!r}. Give 'host:port', such as a Coordinator's .stock_address.")
    target = str(Address.parse(address, "The coordinator's stock address"))

    from tensorflow.python.eager.context import context as current_context

    context = current_context()
    if context._context_handle is not None:
        raise FailedPreconditionError(
            "TensorFlow has already started, so its coordinator can no longer be changed. Call use_coordinator before "
            "creating the strategy or any tensor."
        )
    # The method is taken from the class, so that a second call replaces the wrapper below instead of wrapping it.
    enable_collective_ops = functools.partial(type(context).enable_collective_ops, context)

    # TensorFlow finds its coordinator only by a task's name in the cluster, and the strategy refuses a cluster with a
    # job that it does not know. So a job for the coordinator is added after that check, to the ServerDef that the
    # strategy hands to TensorFlow's eager context.
    def enable_with_coordinator(server_def: Any) -> None:
        redirected = type(server_def)()
        redirected.CopyFrom(server_def)
        coordination = redirected.default_session_config.experimental.coordination_config
        if coordination.service_type:  # It is empty in a task that TensorFlow does not coordinate.
            redirected.cluster.job.add(name=_JOB).tasks[0] = target
            coordination.service_leader = f"/job:{_JOB}/replica:0/task:0"
        enable_collective_ops(redirected)

    context.enable_collective_ops = enable_with_coordinator
