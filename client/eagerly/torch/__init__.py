"""PyTorch integration: `convert` runs a module on workers, and `Store` keeps torch's keys on a coordinator.

Installing eagerly also gives torchrun the option `--rdzv-backend eagerly`, which needs no import.
"""

from eagerly.torch.converting import convert
from eagerly.torch.model import ConvertedModel
from eagerly.torch.store import Store

__all__ = ["ConvertedModel", "Store", "convert"]
