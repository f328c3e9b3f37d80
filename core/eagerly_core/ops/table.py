"""The op table, which lists every built-in op with its kernel, its shape rule and its dtype rule.

Clients use the rules to infer the shape and dtype of an op's result, and workers call the kernel to compute it. A
kernel takes NumPy arrays and Python scalars by position, and by keyword the op's attributes, which are constants such
as an axis. It defines the op's meaning for every backend, including torch.

The rows give the fields of `Op` in order: the name and kernel, the number of operands, the attribute names, the shape
rule and the dtype rule. Attribute names are separated by spaces, so `""` means that an op has none. A row without a
dtype rule uses `dtypes.probed`. The names of ops and attributes are part of the wire protocol.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import VERSION
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import (
    contraction,
    convolution,
    dtypes,
    kernel_factories,
    kernels,
    keys,
    layers,
    neural,
    padding,
    pooling,
    python,
    sampling,
    shapes,
    shards,
    variable_kernels,
    windows,
)
from eagerly_core.ops.dtypes import (
    complex_,
    from_attribute,
    index,
    inexact,
    of_reals,
    per_result,
    promoted,
    real,
    same_as_first,
)
from eagerly_core.ops.kernel_factories import reduction
from eagerly_core.ops.kernels import returning_tuple_value
from eagerly_core.ops.op import NONE, ONE, ONE_OR_MORE, THREE, TWO, TWO_OR_MORE, Attributes, EffectKind, Kernel, Op
from eagerly_core.ops.specs import dtype_name
from eagerly_core.ops.variables import VariableCell

_UNARY = """
    abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor isfinite isinf isnan
    log log10 log1p log2 logical_not negative positive reciprocal round sign signbit sin sinh sqrt square tan
    tanh trunc
"""
_BINARY = """
    add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide equal
    floor_divide greater greater_equal hypot less less_equal logaddexp logical_and logical_or logical_xor maximum
    minimum multiply nextafter not_equal pow remainder subtract
"""


def _ops_from(module: Any, names: str, *fields: Any, **options: Any) -> list[Op]:
    """Return one op for each of the space-separated names, whose kernel is the module's function of that name."""
    return [Op(name, getattr(module, name), *fields, **options) for name in names.split()]


def _view_op(name: str, kernel: Kernel, counts: range, attribute_names: str, shape_rule: Callable[..., Any]) -> Op:
    """Return an op whose result has its first operand's dtype, and may share that operand's memory."""
    return Op(name, kernel, counts, attribute_names, shape_rule, same_as_first, is_view=True)


def _write_op(name: str, in_place: Kernel, counts: range, attribute_names: str, **options: Any) -> Op:
    """Return an op that modifies a copy of its first operand, or the operand itself if nothing else refers to it."""
    return Op(name, kernels.on_a_copy(in_place), counts, attribute_names, shapes.update, in_place=in_place, **options)


def _assignment_op(name: str, in_place: Kernel, counts: range = TWO, attribute_names: str = "") -> Op:
    """Return an op that updates a variable and has no result."""
    return _write_op(
        name,
        in_place,
        counts,
        attribute_names,
        dtype_rule=dtypes.assigned,
        effect_kind=EffectKind.VARIABLE_UPDATE,
        has_result=False,
    )


def _neural_op(kernel: Kernel, attribute_names: str, shape_rule: Callable[..., Any]) -> Op:
    """Return an op on one floating-point operand, which it overwrites if nothing else refers to it."""
    in_place = neural.overwriting(kernel)
    return Op(kernel.__name__, kernel, ONE, attribute_names, shape_rule, dtypes.floating, in_place=in_place)


def _random_op(name: str, counts: range) -> Op:
    """Return the op `random_<name>`, whose kernel is in `sampling.py`."""
    return Op(f"random_{name}", getattr(sampling, name), counts, "shape dtype", shapes.given, from_attribute)


def _key_op(name: str, counts: range, attribute_names: str, *, has_result: bool = True) -> Op:
    """Return the op `key_<name>`, which waits for the coordinator's key-value store. Its kernel is in `keys.py`."""
    kernel, names = getattr(keys, name), f"key shape dtype {attribute_names}"
    return Op(f"key_{name}", kernel, counts, names, shapes.given, from_attribute, EffectKind.BLOCKING, has_result)


_ELEMENTWISE = [
    *_ops_from(np, _UNARY, ONE, "", shapes.broadcast),
    *_ops_from(np, "real imag", ONE, "", shapes.first, is_view=True),
    *_ops_from(np, _BINARY, TWO, "", shapes.broadcast),
    *_ops_from(np, "where", THREE, "", shapes.broadcast),
    *_ops_from(kernel_factories, "astype", ONE, "dtype", shapes.first, from_attribute),
]
_REDUCTIONS = [
    Op("all", reduction(np.logical_and, bool), ONE, "axis keepdims", shapes.reduction),
    Op("any", reduction(np.logical_or, bool), ONE, "axis keepdims", shapes.reduction),
    Op("prod", reduction(np.multiply), ONE, "axis keepdims dtype", shapes.reduction),
    Op("sum", reduction(np.add), ONE, "axis keepdims dtype", shapes.reduction),
    Op("max", reduction(np.maximum), ONE, "axis keepdims", shapes.extremum),
    Op("min", reduction(np.minimum), ONE, "axis keepdims", shapes.extremum),
    *_ops_from(kernels, "mean", ONE, "axis keepdims", shapes.reduction),
    *_ops_from(np, "std var", ONE, "axis keepdims correction", shapes.reduction),
    *_ops_from(np, "argmax argmin", ONE, "axis keepdims", shapes.extremum),
    *_ops_from(np, "cumulative_prod cumulative_sum", ONE, "axis dtype include_initial", shapes.cumulation),
]
_CREATION = [
    *_ops_from(kernels, "full", ONE, "shape dtype", shapes.broadcast_to, dtypes.filled),
    *_ops_from(kernels, "full_like", TWO, "dtype", shapes.update, dtypes.filled),
    *_ops_from(kernels, "arange", THREE, "shape dtype", shapes.given, from_attribute),
    *_ops_from(kernels, "linspace", TWO, "shape dtype endpoint", shapes.given, from_attribute),
    *_ops_from(kernels, "eye", NONE, "shape dtype k", shapes.given, from_attribute),
    *(_random_op(name, THREE) for name in ("uniform", "normal", "integers")),
    _random_op("permutation", ONE),
    Op("random_mask", sampling.mask, THREE, "", shapes.first, dtypes.fixed("bool")),
    Op("entropy", sampling.entropy, NONE, "", shapes.scalar, dtypes.fixed("uint64"), EffectKind.CONTEXT),
]
_MANIPULATION = [
    _view_op("identity", np.asarray, ONE, "", shapes.first),
    _view_op("reshape", kernel_factories.reshape, ONE, "shape", shapes.reshape),
    _view_op("permute_dims", kernel_factories.permute_dims, ONE, "axes", shapes.permutation),
    _view_op("expand_dims", np.expand_dims, ONE, "axis", shapes.expansion),
    _view_op("squeeze", np.squeeze, ONE, "axis", shapes.squeezing),
    _view_op("flip", np.flip, ONE, "axis", shapes.along),
    _view_op("crop", padding.crop, ONE, "widths", padding.cropped_shape),
    _view_op("diagonal", np.linalg.diagonal, ONE, "offset", shapes.diagonal),
    _view_op("getitem", kernel_factories.getitem, ONE_OR_MORE, "pattern", shapes.selection),
    Op("gather", kernel_factories.getitem, TWO_OR_MORE, "pattern", shapes.selection, same_as_first),
    _write_op("setitem", kernels.set_item, TWO_OR_MORE, "pattern", dtype_rule=dtypes.stored),
    _write_op("add_at", kernels.add_at, TWO_OR_MORE, "pattern", dtype_rule=dtypes.stored),
    _write_op("reduce_at", kernels.reduce_at, TWO_OR_MORE, "pattern reduction", dtype_rule=dtypes.stored),
    *_ops_from(kernels, "bitcast", ONE, "shape dtype", shapes.given, from_attribute),
    *_ops_from(kernels, "copy", ONE, "", shapes.first, same_as_first, in_place=kernels.compact),
    *_ops_from(np, "broadcast_to", ONE, "shape", shapes.broadcast_to, same_as_first),
    *_ops_from(np, "roll", ONE, "shift axis", shapes.along, same_as_first),
    *_ops_from(np, "tile", ONE, "reps", shapes.tiling, same_as_first),
    *_ops_from(padding, "pad", TWO, "widths", padding.padded_shape, dtypes.stored),
    *_ops_from(np, "tril triu", ONE, "k", shapes.matrices, same_as_first),
    *_ops_from(kernels, "repeat", TWO, "axis length", shapes.repetition, dtypes.indexed),
    *_ops_from(kernel_factories, "concat", ONE_OR_MORE, "axis", shapes.concatenation, promoted),
    *_ops_from(kernels, "stack", ONE_OR_MORE, "axis", shapes.stacking, promoted),
    *_ops_from(kernels, "take", TWO, "axis", shapes.take, dtypes.indexed),
    *_ops_from(np, "take_along_axis", TWO, "axis", shapes.take_along, dtypes.indexed),
]
_SEARCHING = [
    *_ops_from(kernels, "sort argsort", ONE, "axis descending", shapes.along),
    *_ops_from(np, "searchsorted", TWO, "side", shapes.insertion, index),
    *_ops_from(np, "isin", TWO, "", shapes.first, dtypes.fixed("bool")),
    *_ops_from(kernels, "unique_values", ONE, "", shapes.unknown, promoted),
    Op(
        "unique_all",
        returning_tuple_value(np.unique_all),
        ONE,
        "",
        shapes.uniques,
        per_result(promoted, index, index, index),
    ),
    Op("nonzero", returning_tuple_value(np.nonzero), ONE, "", shapes.coordinates, index),
]
_LINEAR_ALGEBRA = [
    *_ops_from(kernels, "matmul", TWO, "", shapes.matmul),
    *_ops_from(contraction, "contract", TWO, "left right output", contraction.contraction_shape, promoted),
    *_ops_from(np, "vecdot", TWO, "", shapes.vecdot),
    *_ops_from(np.linalg, "cholesky", ONE, "upper", shapes.squares, inexact),
    *_ops_from(np.linalg, "inv", ONE, "", shapes.squares, inexact),
    *_ops_from(np.linalg, "matrix_power", ONE, "n", shapes.squares, promoted),
    *_ops_from(np.linalg, "det", ONE, "", shapes.one_per_square, inexact),
    *_ops_from(np.linalg, "eigvalsh", ONE, "", shapes.eigenvalues, real),
    *_ops_from(kernels, "eigvals", ONE, "", shapes.eigenvalues, complex_),
    *_ops_from(kernels, "eig", ONE, "", shapes.eigenpairs, complex_),
    *_ops_from(np.linalg, "svdvals", ONE, "", shapes.singular_values, real),
    *_ops_from(np.linalg, "solve", TWO, "", shapes.solution, inexact),
    *_ops_from(kernels, "pinv", TWO, "", shapes.pseudo_inverse, dtypes.first_inexact),
    *_ops_from(np.linalg, "vector_norm", ONE, "axis keepdims ord", shapes.reduction, real),
    Op("eigh", returning_tuple_value(np.linalg.eigh), ONE, "", shapes.eigenpairs, per_result(real, inexact)),
    Op("qr", returning_tuple_value(np.linalg.qr), ONE, "mode", shapes.qr, inexact),
    Op("slogdet", returning_tuple_value(np.linalg.slogdet), ONE, "", shapes.two_per_square, per_result(inexact, real)),
    Op(
        "svd",
        returning_tuple_value(np.linalg.svd),
        ONE,
        "full_matrices",
        shapes.svd,
        per_result(inexact, real, inexact),
    ),
    *_ops_from(np.fft, "fftn ifftn", ONE, "s axes norm", shapes.spectrum, complex_),
    *_ops_from(np.fft, "rfftn", ONE, "s axes norm", shapes.half_spectrum, of_reals(complex_)),
    *_ops_from(np.fft, "irfftn", ONE, "s axes norm", shapes.spectrum, real),
]
_NEURAL = [
    *_ops_from(neural, "relu", ONE, "", shapes.first, of_reals(dtypes.probed)),
    *_ops_from(neural, "sigmoid normal_cdf erf", ONE, "", shapes.first, dtypes.floating),
    *_ops_from(neural, "hardtanh", THREE, "", shapes.broadcast, of_reals(promoted)),
    _neural_op(neural.silu, "", shapes.first),
    _neural_op(neural.gelu, "approximate", shapes.first),
    _neural_op(neural.softmax, "axis", shapes.along),
    _neural_op(neural.log_softmax, "axis", shapes.along),
    _neural_op(neural.standardise, "axis eps", shapes.along),
    *_ops_from(layers, "linear", range(2, 4), "", layers.linear_shape, promoted),
    *_ops_from(layers, "layer_norm", THREE, "eps", layers.layer_norm_shape, dtypes.floating),
    *_ops_from(layers, "attention", range(3, 5), "scale is_causal", layers.attention_shape, dtypes.floating),
    *_ops_from(neural, "check_labels", ONE, "classes", shapes.first, dtypes.fixed("int64")),
]
_CONV, _MAX_POOL = "stride padding dilation groups", "size stride padding dilation ceil_mode"
_AVG_POOL = f"{_MAX_POOL} count_include_pad"
_WINDOWED = [
    *_ops_from(convolution, "conv", TWO, _CONV, windows.convolution_shape, dtypes.floating),
    *_ops_from(convolution, "conv_input_gradient conv_weight_gradient", THREE, _CONV, windows.last, dtypes.floating),
    *_ops_from(pooling, "max_pool", ONE, _MAX_POOL, windows.pooling_shape, dtypes.floating),
    *_ops_from(pooling, "max_pool_gradient", TWO, _MAX_POOL, windows.last, dtypes.floating),
    *_ops_from(pooling, "max_pool_select", TWO, _MAX_POOL, windows.pooled_last, dtypes.floating),
    *_ops_from(pooling, "avg_pool", ONE, _AVG_POOL, windows.pooling_shape, dtypes.floating),
    *_ops_from(pooling, "avg_pool_gradient", TWO, _AVG_POOL, windows.last, dtypes.floating),
]
_RUNTIME = [
    _view_op("after", kernels.first, ONE_OR_MORE, "", shapes.first),
    _view_op("stop_gradient", kernels.first, ONE, "", shapes.first),
    Op("pick", kernels.get_tuple_item, ONE, "at shape dtype", shapes.given, from_attribute, is_view=True),
    Op("measure", kernels.fetch_shape, ONE, "dtype", shapes.unknown, from_attribute, is_view=True),
    Op("call", python.call, ONE_OR_MORE, "", shapes.unknowns, dtypes.fixed("uint8"), EffectKind.BLOCKING),
    Op(
        "variable",
        variable_kernels.create,
        ONE,
        "name exist_ok",
        shapes.first,
        same_as_first,
        EffectKind.CONTEXT,
        is_view=True,
    ),
    Op(
        "open",
        variable_kernels.find,
        NONE,
        "name shape dtype",
        shapes.given,
        from_attribute,
        EffectKind.CONTEXT,
        is_view=True,
    ),
    # Since version 1 of the table, a read may have an index. It then gives only what "gather" would select.
    Op(
        "read",
        VariableCell.read,
        ONE_OR_MORE,
        "pattern",
        variable_kernels.read_shape,
        same_as_first,
        EffectKind.VARIABLE,
    ),
    *_ops_from(VariableCell, "check destroy", ONE, "", shapes.scalar, same_as_first, EffectKind.VARIABLE),
    _assignment_op("assign", kernels.fill),
    _assignment_op("assign_add", kernels.add_to),
    _assignment_op("assign_sub", kernels.subtract_from),
    _assignment_op("assign_item", kernels.set_item, TWO_OR_MORE, "pattern"),
    Op(
        "scatter_add",
        kernels.on_a_copy(variable_kernels.add_to_rows),
        THREE,
        "",
        variable_kernels.scatter_shape,
        dtypes.assigned,
        EffectKind.VARIABLE_UPDATE,
        has_result=False,
        in_place=variable_kernels.add_to_rows,
    ),
    Op("save", shards.write, ONE_OR_MORE, "url shape dtype", shapes.given, from_attribute, EffectKind.BLOCKING),
    Op("load", shards.read, NONE, "name pieces shape dtype", shapes.given, from_attribute, EffectKind.BLOCKING),
    _key_op("insert", ONE, "overwrite", has_result=False),
    _key_op("delete", NONE, "", has_result=False),
    _key_op("get", NONE, "wait timeout"),
    _key_op("increment", ONE, ""),
]

OPS = {
    op.name: op
    for group in (
        _ELEMENTWISE,
        _REDUCTIONS,
        _CREATION,
        _MANIPULATION,
        _SEARCHING,
        _LINEAR_ALGEBRA,
        _NEURAL,
        _WINDOWED,
        _RUNTIME,
    )
    for op in group
}

OP_TABLE_VERSION = 2
"""A worker reports this to its clients. Increase it whenever an op is added."""

SUBSTITUTES = {
    # As an unsigned index, a negative label is out of range too, so it still fails, although with a poorer message.
    "check_labels": (1, "astype", {"dtype": "uint32"}),
}
"""For each op that older workers lack: the table version that added it, and the op and attributes to send instead."""

_PRODUCTS = {"contract", "matmul", "vecdot", "vector_norm"}
CUBIC_OPS = frozenset(op.name for op in _LINEAR_ALGEBRA + _WINDOWED) - _PRODUCTS | {"attention"}
"""The decompositions, transforms, windowed ops and attention, which take far longer for each element than others do."""


def checked_op(name: str, attributes: Attributes) -> Op:
    """Look up an op that a client named, and raise InvalidArgumentError if the op or an attribute is unknown."""
    op = OPS.get(name)
    if op is None:
        raise InvalidArgumentError(f"eagerly {VERSION} has no op {name[:100]!r}. If it is newer, upgrade")
    if not attributes.keys() <= set(op.attribute_names.split()):
        raise InvalidArgumentError(f"{op.name} takes no attributes but: {op.attribute_names or 'none'}")
    if attributes.get("dtype") is not None:
        dtype_name(str(attributes["dtype"])[:100])  # This raises if the dtype is not supported.
    return op
