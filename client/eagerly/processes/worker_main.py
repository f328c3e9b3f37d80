"""The entry point of a LocalCluster's worker process.

Its two command-line arguments are a ServerDef in text format, and the keyword arguments for `Server` as JSON.
"""

import json
import sys

from eagerly.processes.foreground import run_until_signalled
from eagerly_core.cluster.server_def import ServerDef
from eagerly_core.network.security import TLS
from eagerly_server.serving.server import Server

if __name__ == "__main__":
    options = json.loads(sys.argv[2])
    tls = TLS(**files) if (files := options.pop("tls", None)) else None
    server = Server(ServerDef.from_bytes(sys.argv[1].encode()), tls=tls, **options)
    run_until_signalled(lambda: server, on_start=lambda _: None)
