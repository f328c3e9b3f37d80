"""Compares the shape, indexing, segment and diagonal ops with TensorFlow's own, on generated inputs."""

import numpy as np
import pytest
import tensorflow as tf

from eagerly_server.tensorflow.kernels.table import TENSORFLOW_OPS
from tests.slow.tensorflow_ops.comparing import compare

REALS = ["float32", "int32", "float64", "int64", "float16", "bfloat16"]
NUMBERS = [*REALS, "complex64", "uint8"]
EVERY = ["string", "bool", *NUMBERS]
CASE_COUNTS = {"StridedSlice": 30, "GatherV2": 15}
DEFAULT_CASE_COUNT = 5
MASKS = ["begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask"]


class Inputs:
    """Generates the inputs of one case. `x` is a tensor of the case's dtype, and `shape` is its shape."""

    def __init__(self, seed, dtype, ranks):
        self.random, self.dtype = np.random.default_rng(seed), dtype
        self.index_dtype = ["int32", "int64"][self.number(0, 1)]
        self.rank = self.number(*ranks)
        self.shape = self.lengths(self.rank)
        self.x = self.tensor(self.shape)
        self.axis = self.number(-self.rank, self.rank - 1)

    def number(self, low, high):
        return int(self.random.integers(low, max(low, high) + 1))

    def lengths(self, count):
        return [0 if self.random.random() < 0.06 else self.number(1, 4) for _ in range(count)]

    def tensor(self, shape):
        numbers = self.random.integers(-3, 5, shape)
        if self.dtype == "string":
            return np.array([b"ab" * abs(number) for number in numbers.flat], object).reshape(shape)
        return numbers.astype(tf.as_dtype(self.dtype).as_numpy_dtype)

    def ints(self, values):
        return np.array(values, self.index_dtype)

    def between(self, low, high, shape):
        return self.ints(self.random.integers(low, max(low, high) + 1, shape))

    def rows(self, length, shape):
        return self.between(0, length - 1, shape)

    def coordinates(self):
        """Return distinct vectors that index the first axes of `x`, and updates for them."""
        depth = self.number(1, self.rank)
        chosen = self.random.permutation(np.argwhere(np.ones(self.shape[:depth])))[:3]
        return {"indices": self.ints(chosen), "updates": self.tensor([len(chosen), *self.shape[depth:]])}

    def repeated_coordinates(self):
        return {name: np.stack([value, value]) for name, value in self.coordinates().items()}

    def strided(self):
        count = self.number(1, self.rank)
        masks = {name: self.number(0, 2**count - 1) & self.number(0, 2**count - 1) for name in MASKS}
        bounds = {"begin": self.between(-3, 1, count), "end": self.between(-1, 5, count)}
        strides = self.ints(self.random.choice([1, 1, 1, 1, 2, -1, -2], count))
        return {**masks, **bounds, "strides": strides, "ellipsis_mask": 1 << self.number(0, count + 1) >> 2}

    def slice_and_value(self, name):
        arguments = self.strided()
        try:
            return arguments | {name: self.tensor(tf.raw_ops.StridedSlice(input=self.x, **arguments).shape)}
        except tf.errors.InvalidArgumentError:
            return arguments | {name: self.x}

    def sorted_ids(self, count):
        return np.sort(self.between(0, 4, count))

    def band(self):
        height, width = self.shape[-2:]
        k = sorted(self.number(1 - height, width - 1) if self.x.size else 0 for _ in range(2))
        align = str(self.random.choice(["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"]))
        return {"k": np.int32(k), "align": align}

    def packed_band(self):
        band = self.band()
        packed = tf.raw_ops.MatrixDiagPartV3(input=self.x, padding_value=self.tensor([]), **band)
        return band | {"diagonal": self.tensor(packed.shape)}


def gather_arguments(g):
    axis = g.axis % g.rank
    batch_dims = g.number(0, axis)
    indices = g.rows(g.shape[axis], g.shape[:batch_dims] + g.lengths(g.number(0, 2)))
    return {"params": g.x, "indices": indices, "axis": g.ints(g.axis), "batch_dims": batch_dims}


def slice_arguments(g):
    begin = [g.number(0, length // 2) for length in g.shape]
    size = [g.number(-1, length - start) for start, length in zip(begin, g.shape, strict=True)]
    return {"input": g.x, "begin": g.ints(begin), "size": g.ints(size)}


def mirror_gradient_arguments(g):
    paddings = g.between(0, 2, [g.rank, 2])
    mode = ["REFLECT", "SYMMETRIC"][g.number(0, 1)]
    return {"input": g.tensor(paddings.sum(1) + g.shape + 2), "paddings": paddings, "mode": mode}


def resized_parts(g):
    shapes = np.tile(g.shape, (3, 1))
    shapes[:, g.axis] = g.lengths(3)
    return shapes


def broadcast_shapes(g):
    shapes = ([length if g.number(0, 2) else 1 for length in g.shape[g.number(0, 1) :]] for _ in range(2))
    return dict(zip(["s0", "s1"], map(g.ints, shapes), strict=True))


def unsorted_arguments(g):
    return {"data": g.x, "segment_ids": g.between(-1, 3, g.shape[: g.number(1, g.rank)]), "num_segments": g.ints(5)}


def sparse_arguments(g):
    return {"data": g.x, "indices": g.rows(g.shape[0], 5), "segment_ids": g.sorted_ids(5)}


def sparse_gradient_arguments(g):
    return {"grad": g.tensor([5, *g.shape]), "indices": g.rows(4, 6), "segment_ids": g.sorted_ids(6)}


def stitch_arguments(g):
    first, second = np.split(g.random.permutation(5).astype(np.int32), [1])
    indices = [first.reshape(()), second.reshape(2, 2)]
    return {"indices": indices, "data": [g.tensor([*each.shape, *g.shape]) for each in indices]}


def bincount_arguments(g):
    weights = g.x if g.number(0, 1) else g.tensor([0])
    is_binary = not weights.size and bool(g.number(0, 1))
    return {"input": g.rows(6, g.shape), "size": g.ints(4), "weights": weights, "binary_output": is_binary}


def range_arguments(g):
    scale = 0.1 if "float" in g.dtype else 1
    values = g.number(-9, 9), g.number(0, 30), g.number(-1, 4)
    sign = g.random.choice([-1, 1])
    return {
        name: np.array(value * scale * sign, g.dtype)
        for name, value in zip(["start", "limit", "delta"], values, strict=True)
    }


ANY_RANK, ROWS, MATRICES, VECTOR = (0, 3), (1, 3), (2, 3), (1, 1)
FLOATS = ["float32", "float64"]
SPARSE = ["SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"]

# Each row has the ops, their dtypes, the least and greatest rank of `x`, and a function that gives the arguments.
ROWS_OF_OPS = [
    ("Shape Size", EVERY, ANY_RANK, lambda g: {"input": g.x, "out_type": g.index_dtype}),
    ("ShapeN", EVERY, ANY_RANK, lambda g: {"input": [g.x, g.tensor([2])]}),
    ("Rank", EVERY, ANY_RANK, lambda g: {"input": g.x}),
    ("Reshape", EVERY, ANY_RANK, lambda g: {"tensor": g.x, "shape": g.ints([-1, *g.shape[1:]][::-1])}),
    ("ExpandDims", EVERY, ANY_RANK, lambda g: {"input": g.x, "axis": g.ints(g.number(-g.rank - 1, g.rank + 1))}),
    ("Squeeze", EVERY, ANY_RANK, lambda g: {"input": g.x[..., None], "axis": [[], [-1], [0]][g.number(0, 2)]}),
    ("EnsureShape", EVERY, ANY_RANK, lambda g: {"input": g.x, "shape": [None, *g.shape[1:]]}),
    ("Transpose", EVERY, ANY_RANK, lambda g: {"x": g.x, "perm": g.ints(g.random.permutation(g.rank))}),
    ("InvertPermutation", FLOATS, VECTOR, lambda g: {"x": g.ints(g.random.permutation(g.shape[0]))}),
    ("BroadcastArgs BroadcastGradientArgs", EVERY, ANY_RANK, broadcast_shapes),
    ("Bitcast", REALS, ANY_RANK, lambda g: {"input": g.x, "type": ["uint8", "int32", "int16"][g.number(0, 2)]}),
    ("Fill", EVERY, ANY_RANK, lambda g: {"dims": g.ints(g.shape), "value": g.tensor([])}),
    ("ZerosLike", EVERY, ANY_RANK, lambda g: {"x": g.x}),
    ("OnesLike", [*NUMBERS, "bool"], ANY_RANK, lambda g: {"x": g.x}),
    ("Range", REALS[:4], ANY_RANK, range_arguments),
    (
        "OneHot",
        EVERY,
        ANY_RANK,
        lambda g: {
            "indices": g.between(-1, 3, g.shape),
            "depth": 3,
            "on_value": g.tensor([]),
            "off_value": g.tensor([]),
            "axis": g.number(-1, g.rank),
        },
    ),
    ("BroadcastTo", EVERY, ANY_RANK, lambda g: {"input": g.x[..., None], "shape": g.ints([2, *g.shape, 3])}),
    ("Tile", EVERY, ANY_RANK, lambda g: {"input": g.x, "multiples": g.ints(g.lengths(g.rank))}),
    ("Pack", EVERY, ANY_RANK, lambda g: {"values": [g.x, g.tensor(g.shape)], "axis": g.axis}),
    ("Unpack", EVERY, ROWS, lambda g: {"value": g.x, "num": g.shape[g.axis] or 1, "axis": g.axis}),
    ("ConcatV2", EVERY, ROWS, lambda g: {"values": [*map(g.tensor, resized_parts(g))], "axis": g.ints(g.axis)}),
    ("ConcatOffset", FLOATS, ROWS, lambda g: {"concat_dim": g.axis, "shape": [*np.int32(resized_parts(g))]}),
    ("Split", EVERY, ROWS, lambda g: {"axis": g.axis, "value": g.x, "num_split": g.number(1, 2)}),
    (
        "SplitV",
        EVERY,
        ROWS,
        lambda g: {"value": g.x, "size_splits": g.ints([1, -1, 0]), "axis": g.axis, "num_split": 3},
    ),
    ("Pad", EVERY, ANY_RANK, lambda g: {"input": g.x, "paddings": g.between(0, 2, [g.rank, 2])}),
    (
        "PadV2",
        EVERY,
        ANY_RANK,
        lambda g: {"input": g.x, "paddings": g.between(0, 2, [g.rank, 2]), "constant_values": g.tensor([])},
    ),
    (
        "MirrorPad",
        EVERY,
        ANY_RANK,
        lambda g: {
            "input": g.x,
            "paddings": g.between(0, 2, [g.rank, 2]),
            "mode": ["REFLECT", "SYMMETRIC"][g.number(0, 1)],
        },
    ),
    ("ReverseV2", EVERY, ROWS, lambda g: {"tensor": g.x, "axis": g.between(-g.rank, g.rank - 1, g.number(0, 2))}),
    ("Roll", EVERY, ROWS, lambda g: {"input": g.x, "shift": g.between(-5, 5, 2), "axis": g.between(-1, g.rank - 1, 2)}),
    ("MirrorPadGrad", FLOATS, ROWS, mirror_gradient_arguments),
    ("Slice", EVERY, ANY_RANK, slice_arguments),
    ("StridedSlice", EVERY, ROWS, lambda g: dict(input=g.x, **g.strided())),
    ("StridedSliceGrad", NUMBERS, ROWS, lambda g: dict(shape=g.ints(g.shape), **g.slice_and_value("dy"))),
    ("TensorStridedSliceUpdate", EVERY, ROWS, lambda g: dict(input=g.x, **g.slice_and_value("value"))),
    ("Gather", EVERY, ROWS, lambda g: {"params": g.x, "indices": g.rows(g.shape[0], g.lengths(g.number(0, 2)))}),
    ("GatherV2", EVERY, (1, 4), gather_arguments),
    ("GatherNd", EVERY, ROWS, lambda g: {"params": g.x, "indices": g.repeated_coordinates()["indices"]}),
    ("ScatterNd", [*NUMBERS, "bool"], ROWS, lambda g: dict(shape=g.ints(g.shape), **g.repeated_coordinates())),
    ("TensorScatterUpdate", EVERY, ROWS, lambda g: dict(tensor=g.x, **g.coordinates())),
    (
        "TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax",
        REALS,
        ROWS,
        lambda g: dict(tensor=g.x, **g.repeated_coordinates()),
    ),
    ("Where", [*NUMBERS, "bool"], ROWS, lambda g: {"condition": g.x}),
    (
        "Unique UniqueWithCounts",
        ["string", *REALS],
        VECTOR,
        lambda g: {"x": g.tensor([g.shape[0] * 4]), "out_idx": g.index_dtype},
    ),
    ("ListDiff", ["string", *REALS], VECTOR, lambda g: {"x": g.tensor([9]), "y": g.x, "out_idx": g.index_dtype}),
    ("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin", REALS, ROWS, unsorted_arguments),
    ("SegmentSum SegmentMean", REALS, ROWS, lambda g: {"data": g.x, "segment_ids": g.sorted_ids(g.shape[0])}),
    *((op, FLOATS, ROWS, sparse_arguments) for op in SPARSE),
    *((f"{op}WithNumSegments", FLOATS, ROWS, lambda g: dict(num_segments=6, **sparse_arguments(g))) for op in SPARSE),
    *((f"{op}Grad", FLOATS, (0, 2), lambda g: dict(output_dim0=5, **sparse_gradient_arguments(g))) for op in SPARSE),
    *(
        (f"{op}GradV2", FLOATS, (0, 2), lambda g: dict(dense_output_dim0=5, **sparse_gradient_arguments(g)))
        for op in SPARSE
    ),
    (
        "DynamicPartition",
        EVERY,
        ANY_RANK,
        lambda g: {"data": g.x, "partitions": np.int32(g.rows(3, g.shape[: g.number(0, 2)])), "num_partitions": 3},
    ),
    ("DynamicStitch ParallelDynamicStitch", EVERY, (0, 2), stitch_arguments),
    ("DenseBincount", REALS[:4], (1, 2), bincount_arguments),
    ("MatrixDiagPartV3", NUMBERS, MATRICES, lambda g: dict(input=g.x, padding_value=g.tensor([]), **g.band())),
    ("MatrixSetDiagV3", NUMBERS, MATRICES, lambda g: dict(input=g.x, **g.packed_band())),
    (
        "MatrixDiagV3",
        NUMBERS,
        MATRICES,
        lambda g: dict(
            num_rows=[-1, g.shape[-2]][g.number(0, 1)],
            num_cols=[-1, g.shape[-1]][g.number(0, 1)],
            padding_value=g.tensor([]),
            **g.packed_band(),
        ),
    ),
    ("Diag", REALS[:4], (0, 2), lambda g: {"diagonal": g.x}),
    ("DiagPart", REALS[:4], (1, 2), lambda g: {"input": g.tensor(g.shape * 2)}),
    (
        "MatrixBandPart",
        [*NUMBERS, "bool"],
        MATRICES,
        lambda g: {"input": g.x, "num_lower": g.between(-1, 2, ()), "num_upper": g.between(-1, 2, ())},
    ),
]
CASES = {op: row for ops, *row in ROWS_OF_OPS for op in ops.split()}
TESTED = [*CASES, "_MklTranspose"]

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
BAD_INPUTS = [
    ("Reshape", {"tensor": MATRIX, "shape": [4, -1]}),
    ("Reshape", {"tensor": MATRIX, "shape": [2, -3]}),
    ("Transpose", {"x": MATRIX, "perm": [0, 0]}),
    ("InvertPermutation", {"x": [0, 2]}),
    ("BroadcastArgs", {"s0": [2], "s1": [3]}),
    ("BroadcastGradientArgs", {"s0": [2], "s1": [3]}),
    ("BroadcastTo", {"input": MATRIX[:1], "shape": [3]}),
    ("Fill", {"dims": [-1], "value": 1.0}),
    ("Tile", {"input": MATRIX, "multiples": [2]}),
    ("Pack", {"values": [MATRIX, MATRIX.T]}),
    ("ConcatV2", {"values": [MATRIX, MATRIX.T], "axis": 0}),
    ("Pad", {"input": MATRIX, "paddings": [[0, -1], [0, 0]]}),
    ("Slice", {"input": MATRIX, "begin": [1, 0], "size": [2, 1]}),
    ("StridedSlice", {"input": MATRIX, "begin": [0], "end": [1], "strides": [0]}),
    *(("GatherV2", {"params": MATRIX, "indices": [index], "axis": 0}) for index in (-1, 2)),
    *(("GatherNd", {"params": MATRIX, "indices": [index]}) for index in ([0, -1], [0, 3], [0, 0, 0])),
    ("ScatterNd", {"indices": [[-1]], "updates": [1.0], "shape": [2]}),
    ("TensorScatterUpdate", {"tensor": MATRIX, "indices": [[0]], "updates": [[1.0]]}),
    ("GatherNd", {"params": MATRIX[:, :0], "indices": [[0]]}),
    ("Unique", {"x": MATRIX}),
    ("UnsortedSegmentSum", {"data": MATRIX, "segment_ids": [0, 2], "num_segments": 2}),
    *(("SegmentSum", {"data": MATRIX, "segment_ids": ids}) for ids in ([1, 0], [-1, 0], [0])),
    ("SparseSegmentSum", {"data": MATRIX, "indices": [2], "segment_ids": [0]}),
    ("DynamicPartition", {"data": MATRIX, "partitions": [0, 2], "num_partitions": 2}),
    ("DynamicStitch", {"indices": [[0, -1]], "data": [MATRIX]}),
    ("DenseBincount", {"input": [-1], "size": 2, "weights": [1.0]}),
    ("MatrixDiagPartV3", {"input": MATRIX, "k": 3, "padding_value": 0.0}),
]


@pytest.mark.parametrize("op", CASES)
def test_an_op_agrees_with_tensorflow(op):
    dtypes, ranks, arguments = CASES[op]
    # Every op gets its first dtype, and a different selection of the others.
    others = np.resize(
        np.random.default_rng([*op.encode()]).permutation(dtypes), CASE_COUNTS.get(op, DEFAULT_CASE_COUNT) - 1
    )
    cases = (Inputs([seed, *op.encode()], dtype, ranks) for seed, dtype in enumerate([dtypes[0], *others.tolist()]))
    assert sum(compare(op, **arguments(inputs)) for inputs in cases)


def test_bad_inputs_are_refused_as_tensorflow_refuses_them():
    for op, arguments in BAD_INPUTS:
        assert not compare(op, **arguments), op


def test_the_onednn_form_of_transpose_has_the_same_kernel():
    assert TENSORFLOW_OPS["_MklTranspose"].kernel is TENSORFLOW_OPS["Transpose"].kernel
