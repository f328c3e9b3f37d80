"""The lowerings of ATen operators to eagerly's ops. Importing this package fills the table in `table.py`."""

from eagerly.torch.operators import fused, runtime

__all__ = ["fused", "runtime"]
