"""The code that clients, workers and the coordinator share: clusters, errors, networking, ops and programs."""

VERSION = "0.1.0"
