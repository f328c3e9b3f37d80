"""The `eagerly` rendezvous back end for torchrun, which is torch's c10d back end on top of eagerly's `Store`.

torchrun loads this module through an entry point whichever back end it uses, so the heavy imports are deferred.

A launcher is one torchrun process. Its agent is an eagerly `Agent`, a client of the coordinator, and not torchrun's
elastic agent. torchrun's `run_id` names a directory of keys, whereas the option `run` selects eagerly's namespace.
"""

import os
import secrets
import socket
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import eagerly


def find_handler() -> Callable[[Any], Any]:
    """Return the factory of rendezvous handlers. This is the entry point that torch calls."""
    return _create_handler


def _create_handler(parameters: Any) -> Any:
    """Connect to the coordinator, and build a rendezvous handler from torch's `RendezvousParameters`.

    Each launcher inserts an ephemeral key, which the coordinator deletes when that launcher ends. If there is no such
    key, any state under the rendezvous id was left by a job that has ended, and it is deleted so that the id can be
    reused.
    """
    from torch.distributed.elastic.rendezvous import (
        RendezvousConnectionError,
        c10d_rendezvous_backend,
        dynamic_rendezvous,
    )

    from eagerly.torch.store import Store
    from eagerly_coordination.monitoring.torchrun import record_launcher

    class StoreBackend(c10d_rendezvous_backend.C10dRendezvousBackend):  # type: ignore[misc]
        name = "eagerly"

    files = {name: parameters.get(f"tls_{name}") for name in ("ca", "cert", "key")}
    tls = eagerly.TLS(**files) if any(files.values()) else None
    directory = f"torchrun/{quote(parameters.run_id, safe='')}"
    try:
        agent = eagerly.Agent(parameters.endpoint or None, run=parameters.get("run"), tls=tls)
        with agent.lock(directory):
            if not agent.list(f"{directory}/launchers"):
                agent.delete(directory)
            agent.insert(f"{directory}/launchers/{secrets.token_hex(8)}", "", ephemeral=True)
            host = parameters.local_addr or socket.gethostname()
            record_launcher(agent, parameters.run_id, parameters.min_nodes, host, os.getpid())
    except eagerly.errors.EagerlyError as error:
        raise RendezvousConnectionError(str(error)) from error
    store = Store(agent, f"{directory}/store")
    return dynamic_rendezvous.create_handler(store, StoreBackend(store, parameters.run_id), parameters)
