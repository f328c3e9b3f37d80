"""The methods that a tensor has in common with a NumPy array, such as `x.sum()` and `x.reshape(2, 3)`.

Each method takes NumPy's arguments and calls functions of `eagerly.xp`, so it needs no op or gradient rule of its own.
`eagerly.xp` is in a higher layer than this module. The methods reach it as any array library would, through
`__array_namespace__`.

NumPy's own functions call a method of the same name if their argument has one. Add the name of such a function to
`numpy_functions.py` when you add a method here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from eagerly.tensors.numpy_functions import hide_from_masked_arrays
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.specs import UNKNOWN, category

T = TypeVar("T")
Axes = int | tuple[int, ...] | None


class ArrayMethods(Generic[T]):
    """A base class of `Tensor`, which holds no state. `T` is `Tensor`, which this module cannot import."""

    __slots__ = ()

    @property
    def real(self: Any) -> T:
        """The real part of each element, as a new tensor."""
        return cast(T, _xp(self).real(self))

    @property
    def imag(self: Any) -> T:
        """The imaginary part of each element, as a new tensor."""
        return cast(T, _xp(self).imag(self))

    @property
    def itemsize(self: Any) -> int:
        """The size of one element in bytes."""
        return int(self.dtype.itemsize)

    @property
    def nbytes(self: Any) -> int:
        """The size of all the elements in bytes, or None if any length in `shape` is None."""
        return cast(int, UNKNOWN if self.size is UNKNOWN else self.size * self.itemsize)

    def item(self: Any, *index: Any) -> Any:
        """Wait for one element, and return it as a Python number.

        Args:
            *index: The element's position in the flattened tensor, or its position on each axis. It may be omitted if
                the tensor has only one element.

        Returns:
            A bool, an int, a float or a complex number.

        Raises:
            InvalidArgumentError: The tensor, or the part that `index` selects, does not have exactly one element.
        """
        if index:
            position = _one_sequence(index)
            return (self.ravel()[position[0]] if len(position) == 1 else self[tuple(position)]).item()
        # `float` and `complex` tell an open gradient tape that the value has left it.
        return {"b": bool, "f": float, "c": complex}.get(category(self.dtype), int)(self)

    def tolist(self: Any) -> Any:
        """Wait for the value, and return it as nested lists of Python numbers.

        Returns:
            One level of lists for each axis, or a number if the tensor has no axes.
        """
        return self.numpy().tolist()

    def astype(self: Any, dtype: Any, *, copy: bool = True) -> T:
        """Cast the elements to another dtype, as `xp.astype` does.

        Args:
            dtype: The dtype of the result, or anything that NumPy accepts as one, such as `"float32"` or `int`.
            copy: If False, return this tensor itself when it already has that dtype.

        Returns:
            A tensor of the same shape.
        """
        return cast(T, _xp(self).astype(self, dtype, copy=copy))

    def copy(self: Any) -> T:
        """Copy the tensor on its device. The copy of a variable is an ordinary tensor.

        Returns:
            A tensor that later writes to this one do not change.
        """
        return cast(T, self._alias())

    def sum(self: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> T:
        """Sum the elements, as `xp.sum` does.

        Args:
            axis: The axis or axes to reduce. By default, all axes are reduced.
            dtype: The dtype in which to compute. By default, booleans and integers are widened to 64 bits.
            keepdims: Keep each reduced axis in the result, with length 1.

        Returns:
            The sums.
        """
        return cast(T, _xp(self).sum(self, axis=axis, dtype=dtype, keepdims=keepdims))

    def prod(self: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> T:
        """Multiply the elements together, as `xp.prod` does.

        Args:
            axis: The axis or axes to reduce. By default, all axes are reduced.
            dtype: The dtype in which to compute. By default, booleans and integers are widened to 64 bits.
            keepdims: Keep each reduced axis in the result, with length 1.

        Returns:
            The products.
        """
        return cast(T, _xp(self).prod(self, axis=axis, dtype=dtype, keepdims=keepdims))

    def mean(self: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> T:
        """Compute the arithmetic mean, as `xp.mean` does.

        Args:
            axis: The axis or axes to reduce. By default, all axes are reduced.
            dtype: The dtype in which to compute. By default, booleans and integers give `float64`.
            keepdims: Keep each reduced axis in the result, with length 1.

        Returns:
            The means.
        """
        return cast(T, _in_dtype(self, dtype, _xp(self).mean, axis=axis, keepdims=keepdims))

    def var(self: Any, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> T:
        """Compute the variance, as `xp.var` does.

        Args:
            axis: The axis or axes to reduce. By default, all axes are reduced.
            dtype: The dtype in which to compute. By default, booleans and integers give `float64`.
            ddof: The divisor is the number of elements minus `ddof`. Use 1 for a sample.
            keepdims: Keep each reduced axis in the result, with length 1.

        Returns:
            The variances.
        """
        return cast(T, _in_dtype(self, dtype, _xp(self).var, axis=axis, correction=ddof, keepdims=keepdims))

    def std(self: Any, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> T:
        """Compute the standard deviation, as `xp.std` does.

        Args:
            axis: The axis or axes to reduce. By default, all axes are reduced.
            dtype: The dtype in which to compute. By default, booleans and integers give `float64`.
            ddof: The divisor is the number of elements minus `ddof`. Use 1 for a sample.
            keepdims: Keep each reduced axis in the result, with length 1.

        Returns:
            The standard deviations.
        """
        return cast(T, _in_dtype(self, dtype, _xp(self).std, axis=axis, correction=ddof, keepdims=keepdims))

    def max(self: Any, axis: Axes = None, *, keepdims: bool = False) -> T:
        """Find the largest element, as `xp.max` does.

        Args:
            axis: The axis or axes to reduce. By default, all axes are reduced.
            keepdims: Keep each reduced axis in the result, with length 1.

        Returns:
            The maximum values.
        """
        return cast(T, _xp(self).max(self, axis=axis, keepdims=keepdims))

    def min(self: Any, axis: Axes = None, *, keepdims: bool = False) -> T:
        """Find the smallest element, as `xp.min` does.

        Args:
            axis: The axis or axes to reduce. By default, all axes are reduced.
            keepdims: Keep each reduced axis in the result, with length 1.

        Returns:
            The minimum values.
        """
        return cast(T, _xp(self).min(self, axis=axis, keepdims=keepdims))

    def all(self: Any, axis: Axes = None, *, keepdims: bool = False) -> T:
        """Test whether all elements are true or non-zero, as `xp.all` does.

        Args:
            axis: The axis or axes to reduce. By default, all axes are reduced.
            keepdims: Keep each reduced axis in the result, with length 1.

        Returns:
            A boolean tensor.
        """
        return cast(T, _xp(self).all(self, axis=axis, keepdims=keepdims))

    def any(self: Any, axis: Axes = None, *, keepdims: bool = False) -> T:
        """Test whether any element is true or non-zero, as `xp.any` does.

        Args:
            axis: The axis or axes to reduce. By default, all axes are reduced.
            keepdims: Keep each reduced axis in the result, with length 1.

        Returns:
            A boolean tensor.
        """
        return cast(T, _xp(self).any(self, axis=axis, keepdims=keepdims))

    def argmax(self: Any, axis: int | None = None, *, keepdims: bool = False) -> T:
        """Find the index of the first largest element, as `xp.argmax` does.

        Args:
            axis: The axis to search along. By default, the flattened tensor is searched.
            keepdims: Keep each reduced axis in the result, with length 1.

        Returns:
            The indices.
        """
        return cast(T, _xp(self).argmax(self, axis=axis, keepdims=keepdims))

    def argmin(self: Any, axis: int | None = None, *, keepdims: bool = False) -> T:
        """Find the index of the first smallest element, as `xp.argmin` does.

        Args:
            axis: The axis to search along. By default, the flattened tensor is searched.
            keepdims: Keep each reduced axis in the result, with length 1.

        Returns:
            The indices.
        """
        return cast(T, _xp(self).argmin(self, axis=axis, keepdims=keepdims))

    def cumsum(self: Any, axis: int | None = None, dtype: Any = None) -> T:
        """Compute the running sum, as `xp.cumulative_sum` does.

        Args:
            axis: The axis to accumulate along. By default, the tensor is flattened first.
            dtype: The dtype in which to compute. By default, booleans and integers are widened to 64 bits.

        Returns:
            The sum of the elements up to each position.
        """
        return cast(T, _xp(self).cumulative_sum(self.ravel() if axis is None else self, axis=axis, dtype=dtype))

    def cumprod(self: Any, axis: int | None = None, dtype: Any = None) -> T:
        """Compute the running product, as `xp.cumulative_prod` does.

        Args:
            axis: The axis to accumulate along. By default, the tensor is flattened first.
            dtype: The dtype in which to compute. By default, booleans and integers are widened to 64 bits.

        Returns:
            The product of the elements up to each position.
        """
        return cast(T, _xp(self).cumulative_prod(self.ravel() if axis is None else self, axis=axis, dtype=dtype))

    def reshape(self: Any, *shape: Any, order: str = "C") -> T:
        """Give the elements a new shape. Unlike NumPy's, the result is never a view.

        Args:
            *shape: The new lengths, separately or as one sequence. One of them may be -1, and is then inferred.
            order: `"C"` for row-major order, in which the last axis varies fastest, or `"F"` for column-major order.

        Returns:
            A new tensor of that shape.
        """
        hide_from_masked_arrays()
        if order not in ("C", "F"):
            raise InvalidArgumentError(f"order is {order!r}. Use 'C' or 'F'.")
        if not shape:
            raise InvalidTypeError("reshape needs a shape. For a tensor with no axes, give ().")
        lengths = _one_sequence(shape)
        if order == "F":
            return cast(T, self.transpose().reshape(list(lengths)[::-1]).transpose())
        return cast(T, _xp(self).reshape(self, lengths))

    def ravel(self: Any, order: str = "C") -> T:
        """Arrange the elements as a vector. Unlike NumPy's, the result is never a view.

        Args:
            order: `"C"` for row-major order, in which the last axis varies fastest, or `"F"` for column-major order.

        Returns:
            A new tensor with one axis.
        """
        return cast(T, self.reshape(-1, order=order))

    def flatten(self: Any, order: str = "C") -> T:
        """Arrange the elements as a vector. This is the same as `ravel`.

        Args:
            order: `"C"` for row-major order, in which the last axis varies fastest, or `"F"` for column-major order.

        Returns:
            A new tensor with one axis.
        """
        return cast(T, self.ravel(order))

    def transpose(self: Any, *axes: Any) -> T:
        """Reorder the axes, as `xp.permute_dims` does. Unlike NumPy's, the result is never a view.

        Args:
            *axes: A permutation of the axes, separately or as one sequence. By default, their order is reversed.

        Returns:
            A new tensor whose axis `i` is axis `axes[i]` of this one.
        """
        hide_from_masked_arrays()
        order = _one_sequence(axes) if axes and axes[0] is not None else list(reversed(range(self.ndim)))
        return cast(T, _xp(self).permute_dims(self, order))

    def swapaxes(self: Any, axis1: int, axis2: int) -> T:
        """Exchange two axes. Unlike NumPy's, the result is never a view.

        Args:
            axis1: One axis.
            axis2: The other axis.

        Returns:
            A new tensor.
        """
        is_same_axis = axis1 - axis2 in (0, self.ndim, -self.ndim)
        source, destination = (axis1, axis2) if is_same_axis else ((axis1, axis2), (axis2, axis1))
        return cast(T, _xp(self).moveaxis(self, source, destination))

    def squeeze(self: Any, axis: Axes = None) -> T:
        """Remove axes of length 1. Unlike NumPy's, the result is never a view.

        Args:
            axis: The axis or axes to remove. By default, all axes of length 1 are removed.

        Returns:
            A new tensor without those axes.

        Raises:
            InvalidArgumentError: A given axis does not have length 1, or no axis is given and a length is None.
        """
        if axis is None:
            if UNKNOWN in self.shape:
                raise InvalidArgumentError(f"squeeze needs an axis, since a length in {self.shape} is unknown.")
            axis = tuple([position for position, length in enumerate(self.shape) if length == 1])
        return cast(T, _xp(self).squeeze(self, axis))

    def repeat(self: Any, repeats: Any, axis: int | None = None) -> T:
        """Repeat each element, as `xp.repeat` does.

        Args:
            repeats: One count for all elements, or one for each position along the axis.
            axis: The axis to repeat along. By default, the tensor is flattened first.

        Returns:
            A tensor whose length along the axis is the total of the counts.
        """
        return cast(T, _xp(self).repeat(self, repeats, axis=axis))

    def take(self: Any, indices: Any, axis: int | None = None) -> T:
        """Select slices by their indices, as `xp.take` does.

        Args:
            indices: The integer positions to select.
            axis: The axis to select along. By default, the tensor is flattened first.

        Returns:
            A tensor in which the axis is replaced by the shape of `indices`.
        """
        return cast(T, _xp(self).take(self.ravel() if axis is None else self, indices, axis=axis))

    def argsort(self: Any, axis: int | None = -1) -> T:
        """Find the indices that sort the tensor, as `xp.argsort` does. Equal elements keep their order.

        Args:
            axis: The axis to sort along. With None, the tensor is flattened first.

        Returns:
            Integer positions along the axis.
        """
        return cast(T, self.ravel().argsort() if axis is None else _xp(self).argsort(self, axis=axis))

    def nonzero(self: Any) -> tuple[T, ...]:
        """Find the elements that are not zero, as `xp.nonzero` does.

        Returns:
            One vector of indices for each axis.
        """
        return tuple(_xp(self).nonzero(self))

    def clip(self: Any, min: Any = None, max: Any = None) -> T:
        """Limit each element to a range. The bounds take part in type promotion, as in NumPy but not `xp.clip`.

        Args:
            min: The lower bound, or None for no lower bound.
            max: The upper bound, or None for no upper bound.

        Returns:
            The limited elements.
        """
        xp = _xp(self)
        bounds = [xp.asarray(bound) if isinstance(bound, list | tuple) else bound for bound in (min, max)]
        # A Python int leaves an integer dtype unchanged, and `xp.clip` accepts one that is outside that dtype's range.
        is_integral = self.dtype.kind in "iu"
        promoting = [bound for bound in bounds if bound is not None and not (is_integral and type(bound) is int)]
        return cast(T, xp.clip(self.astype(xp.result_type(self, *promoting), copy=False), *bounds))

    def round(self: Any, decimals: int = 0) -> T:
        """Round each element. A value that is halfway goes to the even neighbour.

        Args:
            decimals: The number of decimal places. A negative number rounds to tens, hundreds and so on.

        Returns:
            A tensor of the same dtype and shape.
        """
        xp, scale = _xp(self), 10.0 ** abs(decimals)
        if decimals < 0:
            return cast(T, (xp.round(self / scale) * scale).astype(self.dtype, copy=False))
        return cast(T, xp.round(self * scale) / scale if decimals and category(self.dtype) in "fc" else xp.round(self))

    def conj(self: Any) -> T:
        """Negate the imaginary part of each element, as `xp.conj` does.

        Returns:
            The complex conjugates.
        """
        return cast(T, _xp(self).conj(self))

    def dot(self: Any, other: Any, /) -> T:
        """Compute NumPy's dot product, which is `self @ other` for vectors and matrices.

        Args:
            other: A scalar to multiply by, or an array. The last axis of this tensor is paired with the only axis of
                that array, or with its last axis but one.

        Returns:
            The sums of products, with the remaining axes of this tensor and then those of `other`.
        """
        xp = _xp(self)
        other = other if hasattr(other, "ndim") else xp.asarray(other)
        if not (self.ndim and other.ndim):
            return cast(T, self * other)
        return cast(T, self @ other if other.ndim <= 2 else xp.tensordot(self, other, axes=([-1], [-2])))


def _xp(tensor: Any) -> Any:
    """Return the module `eagerly.xp`."""
    return tensor.__array_namespace__()


def _one_sequence(arguments: tuple[Any, ...]) -> Any:
    """Return the integers of a call such as `x.reshape(2, 3)`, which may also be written `x.reshape((2, 3))`."""
    is_sequence = isinstance(arguments[0], tuple | list | range) or getattr(arguments[0], "ndim", 0) > 0
    return tuple(arguments[0]) if is_sequence and len(arguments) == 1 else arguments


def _in_dtype(tensor: Any, dtype: Any, statistic: Callable[..., Any], **options: Any) -> Any:
    """Compute a statistic whose function in `eagerly.xp` takes no dtype, by casting before and after it."""
    if dtype is None:
        return statistic(tensor, **options)
    return statistic(tensor.astype(dtype, copy=False), **options).astype(dtype, copy=False)
