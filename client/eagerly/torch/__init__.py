"""PyTorch integration: a `torch.distributed.Store` that keeps its keys on an eagerly coordinator.

Installing eagerly also gives torchrun the option `--rdzv-backend eagerly`, which needs no import.
"""

from eagerly.torch.store import Store

__all__ = ["Store"]
