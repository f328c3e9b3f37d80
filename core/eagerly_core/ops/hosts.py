"""The former name of `kernel_context`."""

from eagerly_core.ops.kernel_context import KernelContext

Host = KernelContext
