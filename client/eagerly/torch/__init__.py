"""For PyTorch jobs: a Store on the coordinator. torchrun finds the rendezvous back end `eagerly` by itself."""

from eagerly.torch.store import Store

__all__ = ["Store"]
