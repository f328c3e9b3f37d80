"""A generator of random calls for each op in the table. Each case takes an array namespace and a `Draw`."""

import math

import numpy as np

import eagerly as eg
from eagerly import xp
from eagerly_core.ops.table import OPS

BOOL = ["bool"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS, HALVES, COMPLEX = ["float32", "float64"], ["float16", "bfloat16"], ["complex64", "complex128"]
REAL = INTEGERS + FLOATS + HALVES
EVERY = BOOL + REAL + COMPLEX


class Draw:
    """A seeded source of random arguments. The same seed gives the same arguments in any namespace."""

    def __init__(self, seed, convert):
        self._random = np.random.default_rng(seed)
        self.convert = convert
        self.shape = tuple(self.number(1, 4) for _ in range(self.number(1, 3)))
        self.axis = self.number(-len(self.shape), len(self.shape) - 1)
        self._dtype_choice = self.number(0, 1000)

    def number(self, low, high):
        return int(self._random.integers(low, high, endpoint=True))

    def choice(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def flag(self):
        return self.choice(False, True)

    def dtype(self, names):
        return getattr(xp, names[self._dtype_choice % len(names)])

    def numpy_array(self, names=EVERY, shape=None):
        """Return a NumPy array of multiples of 0.25 below 4, which every floating dtype represents exactly."""
        dtype, shape = self.dtype(names), self.shape if shape is None else shape
        real, imaginary = self._random.integers(0, 16, (2, *shape)) / 4
        return np.asarray(real > 2 if dtype == xp.bool else real + 1j * imaginary if dtype.kind == "c" else real, dtype)

    def array(self, names=EVERY, shape=None):
        return self.convert(self.numpy_array(names, shape))

    def broadcastable(self, names=EVERY):
        """Return an array or a scalar that broadcasts with the result of `array`."""
        return self.choice(self.array(names), self.array(names, self.shape[1:]), self.array(names, (1,)), 2)

    def indices(self, shape=(3,)):
        return self.convert(self._random.integers(0, self.shape[self.axis], shape))

    def matrix(self, names=FLOATS + COMPLEX):
        """Return a stack of well-conditioned, positive definite matrices."""
        side = self.shape[-1]
        x = self.numpy_array(names, (*self.shape[:-1][:1], side, side)) / 8
        return self.convert(x @ x.conj().mT + np.diag(np.arange(1, side + 1) * 3).astype(x.dtype))


def _elementwise(name):
    if OPS[name].operand_counts[0] == 1:
        return lambda lib, draw: getattr(lib, name)(draw.array())
    return lambda lib, draw: getattr(lib, name)(draw.array(), draw.broadcastable())


def _reduction(name, names=EVERY):
    return lambda lib, draw: getattr(lib, name)(
        draw.array(names), axis=draw.choice(None, draw.axis), keepdims=draw.flag()
    )


def _of_matrix(name, **options):
    return lambda lib, draw: getattr(lib.linalg, name)(draw.matrix(), **options)


def _transform(name, names):
    return lambda lib, draw: getattr(lib.fft, name)(
        draw.array(names), s=[draw.number(2, 5)], axes=[draw.axis], norm="ortho"
    )


def _sort(name):
    def case(lib, draw):
        x, descending = draw.array(REAL), draw.flag()
        if lib is np:  # NumPy cannot sort in descending order.
            order = np.argsort(x.astype(float) * (-1 if descending else 1), draw.axis, stable=True)
            return order if name == "argsort" else np.take_along_axis(x, order, draw.axis)
        return getattr(lib, name)(x, axis=draw.axis, descending=descending)

    return case


def _setitem(lib, draw):
    x = draw.array()
    x[::2, ...] = draw.array(shape=draw.shape[1:])
    return x


def _svd(lib, draw):
    u, s, vh = lib.linalg.svd(draw.array(FLOATS + COMPLEX, (*draw.shape, 3)), full_matrices=draw.flag())
    return s, lib.zeros_like(u), (u[..., : s.shape[-1]] * s[..., None, :]) @ vh[..., : s.shape[-1], :]


def _qr(lib, draw):
    q, r = lib.linalg.qr(draw.array(FLOATS + COMPLEX, (*draw.shape, 3)), mode=draw.choice("reduced", "complete"))
    return lib.zeros_like(q), q @ r


def _eigenpairs(name):
    def case(lib, draw):
        values, vectors = getattr(lib.linalg, name)(draw.matrix(COMPLEX))
        return lib.sort(lib.real(values)), (vectors * values[..., None, :]) @ lib.linalg.inv(vectors)

    return case


def _neural(function, formula):
    def case(lib, draw):
        x = draw.numpy_array(FLOATS + HALVES) - draw.dtype(FLOATS + HALVES).type(2)
        if lib is xp:
            return function(draw.convert(x), draw.axis)
        if lib is not np:
            raise TypeError("the standard has none of these")
        return formula(x.astype(float), draw.axis).astype(np.asarray(draw.convert(x)).dtype)

    return case


def _unique_values(lib, draw):
    return lib.sort(lib.unique_values(draw.array(REAL)))


def _softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


CASES = {
    **{name: _elementwise(name) for name, op in OPS.items() if op.is_elementwise or name in ("real", "imag", "round")},
    **{name: _reduction(name) for name in ("all", "any", "mean", "prod", "sum")},
    **{name: _reduction(name, REAL) for name in ("argmax", "argmin", "max", "min", "std", "var")},
    **{name: _of_matrix(name) for name in ("inv", "det", "slogdet", "eigvalsh", "svdvals", "pinv")},
    **{name: _transform(name, COMPLEX) for name in ("fftn", "ifftn", "irfftn")},
    **{name: _sort(name) for name in ("sort", "argsort")},
    **{name: _eigenpairs(name) for name in ("eig", "eigh")},
    "rfftn": _transform("rfftn", FLOATS),
    "where": lambda lib, draw: lib.where(draw.array(BOOL), draw.array(), draw.broadcastable()),
    "astype": lambda lib, draw: lib.astype(
        draw.array(REAL), getattr(lib, draw.choice("bool", "int8", "float32", "complex64"))
    ),
    "cumulative_sum": lambda lib, draw: lib.cumulative_sum(draw.array(), axis=draw.axis, include_initial=draw.flag()),
    "cumulative_prod": lambda lib, draw: lib.cumulative_prod(draw.array(), axis=draw.axis, include_initial=draw.flag()),
    "full": lambda lib, draw: lib.full(draw.shape, draw.choice(True, 3, 0.5, 2j)),
    "full_like": lambda lib, draw: lib.full_like(draw.array(REAL), 3),
    "arange": lambda lib, draw: lib.arange(draw.number(-3, 3), draw.number(-3, 9), draw.choice(1, -2, 0.75)),
    "linspace": lambda lib, draw: lib.linspace(
        draw.number(-3, 3), draw.choice(4, 2j), draw.number(0, 5), endpoint=draw.flag()
    ),
    "eye": lambda lib, draw: lib.eye(draw.number(0, 3), draw.number(0, 3), k=draw.number(-2, 2)),
    "identity": lambda lib, draw: lib.asarray(draw.array(), copy=True),
    "reshape": lambda lib, draw: lib.reshape(draw.array(), (-1, draw.shape[0])),
    "permute_dims": lambda lib, draw: lib.permute_dims(draw.array(), tuple(reversed(range(len(draw.shape))))),
    "expand_dims": lambda lib, draw: lib.expand_dims(draw.array(), axis=draw.axis),
    "squeeze": lambda lib, draw: lib.squeeze(draw.array(shape=(1, *draw.shape, 1)), axis=draw.choice(0, (0, -1))),
    "flip": lambda lib, draw: lib.flip(draw.array(), axis=draw.choice(None, draw.axis)),
    "diagonal": lambda lib, draw: lib.linalg.diagonal(draw.array(shape=(*draw.shape, 3)), offset=draw.number(-3, 3)),
    "getitem": lambda lib, draw: draw.array()[None, draw.choice(0, slice(None, None, -2), slice(1, None)), ...],
    "gather": lambda lib, draw: draw.array()[draw.array(BOOL)],
    "setitem": _setitem,
    "broadcast_to": lambda lib, draw: lib.broadcast_to(draw.array(), (2, *draw.shape)),
    "roll": lambda lib, draw: lib.roll(draw.array(), draw.number(-5, 5), axis=draw.choice(None, draw.axis)),
    "tile": lambda lib, draw: lib.tile(draw.array(), (draw.number(0, 2), 2)),
    "tril": lambda lib, draw: lib.tril(draw.array(shape=(*draw.shape, 3)), k=draw.number(-2, 2)),
    "triu": lambda lib, draw: lib.triu(draw.array(shape=(*draw.shape, 3)), k=draw.number(-2, 2)),
    "repeat": lambda lib, draw: lib.repeat(
        draw.array(), draw.choice(2, draw.indices(draw.shape[draw.axis])), axis=draw.axis
    ),
    "concat": lambda lib, draw: lib.concat([draw.array(), draw.array(REAL)], axis=draw.choice(None, draw.axis)),
    "stack": lambda lib, draw: lib.stack([draw.array(), draw.array(REAL)], axis=draw.axis),
    "take": lambda lib, draw: lib.take(draw.array(), draw.indices(), axis=draw.axis),
    "take_along_axis": lambda lib, draw: lib.take_along_axis(draw.array(), draw.indices(draw.shape), axis=draw.axis),
    "searchsorted": lambda lib, draw: lib.searchsorted(
        lib.sort(draw.array(REAL, (6,))), draw.array(REAL), side="right"
    ),
    "isin": lambda lib, draw: lib.isin(draw.array(INTEGERS), draw.array(INTEGERS, (2,))),
    "unique_values": _unique_values,
    "unique_all": lambda lib, draw: lib.unique_all(draw.array(REAL)),
    "nonzero": lambda lib, draw: lib.nonzero(draw.array()),
    "matmul": lambda lib, draw: draw.array(REAL + COMPLEX) @ draw.array(REAL + COMPLEX, (draw.shape[-1], 2)),
    "vecdot": lambda lib, draw: lib.vecdot(
        draw.array(REAL + COMPLEX), draw.array(REAL + COMPLEX), axis=-len(draw.shape)
    ),
    "cholesky": lambda lib, draw: lib.linalg.cholesky(draw.matrix(), upper=draw.flag()),
    "matrix_power": lambda lib, draw: lib.linalg.matrix_power(draw.matrix(), draw.number(-2, 3)),
    "eigvals": lambda lib, draw: lib.sort(lib.real(lib.linalg.eigvals(draw.matrix(COMPLEX)))),
    "solve": lambda lib, draw: lib.linalg.solve(
        draw.matrix(), draw.array(FLOATS + COMPLEX, (draw.shape[-1], *draw.choice((), (2,))))
    ),
    "vector_norm": lambda lib, draw: lib.linalg.vector_norm(
        draw.array(FLOATS + COMPLEX), axis=draw.axis, ord=draw.choice(1, 2, 3)
    ),
    "qr": _qr,
    "svd": _svd,
    "relu": _neural(lambda x, _: eg.nn.relu(x), lambda x, _: x * (x > 0)),
    "sigmoid": _neural(lambda x, _: eg.nn.sigmoid(x), lambda x, _: 1 / (1 + np.exp(-x))),
    "gelu": _neural(lambda x, _: eg.nn.gelu(x), lambda x, _: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
    "softmax": _neural(eg.nn.softmax, _softmax),
    "log_softmax": _neural(eg.nn.log_softmax, lambda x, axis: np.log(_softmax(x, axis))),
    "standardise": _neural(
        lambda x, axis: eg.nn.layer_norm(x, axis=axis),
        lambda x, axis: (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5),
    ),
}
