"""The lowerings of ATen operators to eagerly's ops. Importing this package fills the table in `table.py`."""

from eagerly.torch.operators import creation, fused, indexing, runtime, views

__all__ = ["creation", "fused", "indexing", "runtime", "views"]
