"""One row for each op: its kernel, its shape rule and its dtype rule.

A kernel takes NumPy arrays and Python scalars by position, and the op's attributes by keyword. It defines the op
for every backend.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import VERSION
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import dtypes, kernels, keys, neural, python, sampling, shapes, shards, variable_kernels
from eagerly_core.ops.dtypes import complex_, each, index, inexact, kept, named, of_reals, promoted, real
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


def _from(module: Any, names: str, *row: Any, **more: Any) -> list[Op]:
    return [Op(name, getattr(module, name), *row, **more) for name in names.split()]


def _view(name: str, kernel: Kernel, counts: range, attribute_names: str, shape_rule: Callable[..., Any]) -> Op:
    return Op(name, kernel, counts, attribute_names, shape_rule, kept, is_view=True)


def _write(name: str, in_place: Kernel, counts: range, attribute_names: str, **more: Any) -> Op:
    return Op(name, kernels.on_a_copy(in_place), counts, attribute_names, shapes.update, in_place=in_place, **more)


def _assignment(name: str, in_place: Kernel, counts: range = TWO, attribute_names: str = "") -> Op:
    return _write(
        name,
        in_place,
        counts,
        attribute_names,
        dtype_rule=dtypes.assigned,
        effect_kind=EffectKind.VARIABLE_UPDATE,
        has_result=False,
    )


def _random(name: str, counts: range) -> Op:
    return Op(f"random_{name}", getattr(sampling, name), counts, "shape dtype", shapes.given, named)


def _key(name: str, counts: range, attribute_names: str, *, has_result: bool = True) -> Op:
    kernel, names = getattr(keys, name), f"key shape dtype {attribute_names}"
    return Op(f"key_{name}", kernel, counts, names, shapes.given, named, EffectKind.BLOCKING, has_result)


_ELEMENTWISE = [
    *_from(np, _UNARY, ONE, "", shapes.broadcast),
    *_from(np, "real imag", ONE, "", shapes.first, is_view=True),
    *_from(np, _BINARY, TWO, "", shapes.broadcast),
    *_from(np, "where", THREE, "", shapes.broadcast),
    *_from(kernels, "astype", ONE, "dtype", shapes.first, named),
]
_REDUCTIONS = [
    *_from(np, "all any mean", ONE, "axis keepdims", shapes.reduction),
    *_from(np, "prod sum", ONE, "axis keepdims dtype", shapes.reduction),
    *_from(np, "std var", ONE, "axis keepdims correction", shapes.reduction),
    *_from(np, "argmax argmin max min", ONE, "axis keepdims", shapes.extremum),
    *_from(np, "cumulative_prod cumulative_sum", ONE, "axis dtype include_initial", shapes.cumulation),
]
_CREATION = [
    *_from(kernels, "full", ONE, "shape dtype", shapes.broadcast_to, dtypes.filled),
    *_from(kernels, "full_like", TWO, "dtype", shapes.update, dtypes.filled),
    *_from(kernels, "arange", THREE, "shape dtype", shapes.given, named),
    *_from(kernels, "linspace", TWO, "shape dtype endpoint", shapes.given, named),
    *_from(kernels, "eye", NONE, "shape dtype k", shapes.given, named),
    *(_random(name, THREE) for name in ("uniform", "normal", "integers")),
    _random("permutation", ONE),
    Op("entropy", sampling.entropy, NONE, "", shapes.scalar, dtypes.fixed("uint64"), EffectKind.CONTEXT),
]
_MANIPULATION = [
    _view("identity", np.asarray, ONE, "", shapes.first),
    _view("reshape", kernels.reshape, ONE, "shape", shapes.reshape),
    _view("permute_dims", np.permute_dims, ONE, "axes", shapes.permutation),
    _view("expand_dims", np.expand_dims, ONE, "axis", shapes.expansion),
    _view("squeeze", np.squeeze, ONE, "axis", shapes.squeezing),
    _view("flip", np.flip, ONE, "axis", shapes.along),
    _view("diagonal", np.linalg.diagonal, ONE, "offset", shapes.diagonal),
    _view("getitem", kernels.getitem, ONE_OR_MORE, "pattern", shapes.selection),
    Op("gather", kernels.getitem, TWO_OR_MORE, "pattern", shapes.selection, kept),
    _write("setitem", kernels.set_item, TWO_OR_MORE, "pattern", dtype_rule=dtypes.stored),
    _write("add_at", kernels.add_at, TWO_OR_MORE, "pattern", dtype_rule=dtypes.stored),
    *_from(kernels, "copy", ONE, "", shapes.first, kept, in_place=kernels.compact),
    *_from(np, "broadcast_to", ONE, "shape", shapes.broadcast_to, kept),
    *_from(np, "roll", ONE, "shift axis", shapes.along, kept),
    *_from(np, "tile", ONE, "reps", shapes.tiling, kept),
    *_from(np, "tril triu", ONE, "k", shapes.matrices, kept),
    *_from(kernels, "repeat", TWO, "axis length", shapes.repetition, dtypes.indexed),
    *_from(kernels, "concat", ONE_OR_MORE, "axis", shapes.concatenation, promoted),
    *_from(kernels, "stack", ONE_OR_MORE, "axis", shapes.stacking, promoted),
    *_from(kernels, "take", TWO, "axis", shapes.take, dtypes.indexed),
    *_from(np, "take_along_axis", TWO, "axis", shapes.take_along, dtypes.indexed),
]
_SEARCHING = [
    *_from(kernels, "sort argsort", ONE, "axis descending", shapes.along),
    *_from(np, "searchsorted", TWO, "side", shapes.insertion, index),
    *_from(np, "isin", TWO, "", shapes.first, dtypes.fixed("bool")),
    *_from(kernels, "unique_values", ONE, "", shapes.unknown, promoted),
    Op(
        "unique_all", returning_tuple_value(np.unique_all), ONE, "", shapes.uniques, each(promoted, index, index, index)
    ),
    Op("nonzero", returning_tuple_value(np.nonzero), ONE, "", shapes.coordinates, index),
]
_LINEAR_ALGEBRA = [
    *_from(np, "matmul", TWO, "", shapes.matmul),
    *_from(np, "vecdot", TWO, "", shapes.vecdot),
    *_from(np.linalg, "cholesky", ONE, "upper", shapes.squares, inexact),
    *_from(np.linalg, "inv", ONE, "", shapes.squares, inexact),
    *_from(np.linalg, "matrix_power", ONE, "n", shapes.squares, promoted),
    *_from(np.linalg, "det", ONE, "", shapes.one_per_square, inexact),
    *_from(np.linalg, "eigvalsh", ONE, "", shapes.eigenvalues, real),
    *_from(kernels, "eigvals", ONE, "", shapes.eigenvalues, complex_),
    *_from(kernels, "eig", ONE, "", shapes.eigenpairs, complex_),
    *_from(np.linalg, "svdvals", ONE, "", shapes.singular_values, real),
    *_from(np.linalg, "solve", TWO, "", shapes.solution, inexact),
    *_from(kernels, "pinv", TWO, "", shapes.pseudo_inverse, dtypes.first_inexact),
    *_from(np.linalg, "vector_norm", ONE, "axis keepdims ord", shapes.reduction, real),
    Op("eigh", returning_tuple_value(np.linalg.eigh), ONE, "", shapes.eigenpairs, each(real, inexact)),
    Op("qr", returning_tuple_value(np.linalg.qr), ONE, "mode", shapes.qr, inexact),
    Op("slogdet", returning_tuple_value(np.linalg.slogdet), ONE, "", shapes.two_per_square, each(inexact, real)),
    Op("svd", returning_tuple_value(np.linalg.svd), ONE, "full_matrices", shapes.svd, each(inexact, real, inexact)),
    *_from(np.fft, "fftn ifftn", ONE, "s axes norm", shapes.spectrum, complex_),
    *_from(np.fft, "rfftn", ONE, "s axes norm", shapes.half_spectrum, of_reals(complex_)),
    *_from(np.fft, "irfftn", ONE, "s axes norm", shapes.spectrum, real),
]
_NEURAL = [
    *_from(neural, "relu", ONE, "", shapes.first, of_reals(dtypes.probed)),
    *_from(neural, "sigmoid normal_cdf", ONE, "", shapes.first, dtypes.floating),
    *_from(neural, "gelu", ONE, "approximate", shapes.first, dtypes.floating),
    *_from(neural, "softmax log_softmax", ONE, "axis", shapes.along, dtypes.floating),
    *_from(neural, "standardise", ONE, "axis eps", shapes.along, dtypes.floating),
    *_from(neural, "check_labels", ONE, "classes", shapes.first, dtypes.fixed("int64")),
]
_RUNTIME = [
    _view("after", kernels.first, ONE_OR_MORE, "", shapes.first),
    _view("stop_gradient", kernels.first, ONE, "", shapes.first),
    Op("pick", kernels.get_tuple_item, ONE, "at shape dtype", shapes.given, named, is_view=True),
    Op("measure", kernels.fetch_shape, ONE, "dtype", shapes.unknown, named, is_view=True),
    Op("call", python.call, ONE_OR_MORE, "", shapes.unknowns, dtypes.fixed("uint8"), EffectKind.BLOCKING),
    Op("variable", variable_kernels.create, ONE, "name exist_ok", shapes.first, kept, EffectKind.CONTEXT, is_view=True),
    Op("open", variable_kernels.find, NONE, "name shape dtype", shapes.given, named, EffectKind.CONTEXT, is_view=True),
    Op("read", VariableCell.read, ONE, "", shapes.first, kept, EffectKind.VARIABLE, is_view=True),
    *_from(VariableCell, "check destroy", ONE, "", shapes.scalar, kept, EffectKind.VARIABLE),
    _assignment("assign", kernels.fill),
    _assignment("assign_add", kernels.add_to),
    _assignment("assign_sub", kernels.subtract_from),
    _assignment("assign_item", kernels.set_item, TWO_OR_MORE, "pattern"),
    Op("save", shards.write, ONE_OR_MORE, "url shape dtype", shapes.given, named, EffectKind.BLOCKING),
    Op("load", shards.read, NONE, "name pieces shape dtype", shapes.given, named, EffectKind.BLOCKING),
    _key("insert", ONE, "overwrite", has_result=False),
    _key("delete", NONE, "", has_result=False),
    _key("get", NONE, "wait timeout"),
    _key("increment", ONE, ""),
]

OPS = {
    op.name: op
    for family in (_ELEMENTWISE, _REDUCTIONS, _CREATION, _MANIPULATION, _SEARCHING, _LINEAR_ALGEBRA, _NEURAL, _RUNTIME)
    for op in family
}

OP_TABLE_VERSION = 1
"""A worker reports this to its clients. It rises whenever an op is added."""

SUBSTITUTES = {
    # As an unsigned index, a negative label is out of range too, so it still fails, although with a poorer message.
    "check_labels": (1, "astype", {"dtype": "uint32"}),
}
"""For each op that older workers lack: the table version that added it, and the op and attributes to send instead."""

CUBIC_OPS = frozenset(op.name for op in _LINEAR_ALGEBRA) - {"matmul", "vecdot", "vector_norm"}
"""The decompositions and transforms, which take far longer for each element than other ops do."""


def checked_op(name: str, attributes: Attributes) -> Op:
    """For a name and attributes from outside."""
    op = OPS.get(name)
    if op is None:
        raise InvalidArgumentError(f"eagerly {VERSION} has no op {name[:100]!r}. If it is newer, upgrade")
    if not attributes.keys() <= set(op.attribute_names.split()):
        raise InvalidArgumentError(f"{op.name} takes no attributes but: {op.attribute_names or 'none'}")
    if attributes.get("dtype") is not None:
        dtype_name(str(attributes["dtype"])[:100])
    return op
