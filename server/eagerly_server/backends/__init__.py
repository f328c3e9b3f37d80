"""Backends, which hold a task's arrays and supply the kernels that compute on them."""

from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_server.backends.base import Backend


def open_backend(name: str) -> Backend:
    """Return a new backend for the name "numpy" or "torch". torch is imported only if it is chosen."""
    if name == "numpy":
        return Backend()
    if name != "torch":
        raise InvalidArgumentError(f"backend is {name!r}. Use 'numpy' or 'torch'.")
    try:
        from eagerly_server.backends.torch_backend import TorchBackend
    except ImportError as error:
        raise FailedPreconditionError(f"The torch backend needs eagerly's `torch` extra installed: {error}.") from None
    return TorchBackend()
