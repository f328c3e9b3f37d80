"""The words that every part shares: clusters, errors, the network, the op table and programs."""

VERSION = "0.1.0"
