"""The code that clients, workers and the coordinator share: clusters, errors, networking, ops and programs."""

from eagerly_core import compiled

VERSION = "0.1.0"

compiled.install_finder()
