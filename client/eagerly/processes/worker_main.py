"""What a LocalCluster's worker runs. Its arguments are a ServerDef, and Server's options as JSON."""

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
    run_until_signalled(lambda: server, lambda _: None)
