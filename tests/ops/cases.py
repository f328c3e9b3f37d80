"""For each op in the table, a way to draw a call of it. A case takes a namespace and a `Draw`."""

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
    """The same seed gives the same arguments in any namespace."""

    def __init__(self, seed, convert):
        self._random = np.random.default_rng(seed)
        self.convert = convert
        self.shape = tuple(self.number(1, 4) for _ in range(self.number(1, 3)))
        self.axis = self.number(-len(self.shape), len(self.shape) - 1)
        self._dtype_choice = self.number(0, 1000)

    def number(self, low, high):
        return int(self._random.integers(low, high, endpoint=True))

    def among(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def flag(self):
        return self.among(False, True)

    def dtype(self, names):
        return getattr(xp, names[self._dtype_choice % len(names)])

    def plain(self, names=EVERY, shape=None):
        """Quarters from 0 to 4, which every floating dtype holds exactly."""
        dtype, shape = self.dtype(names), self.shape if shape is None else shape
        real, imaginary = self._random.integers(0, 16, (2, *shape)) / 4
        return np.asarray(real > 2 if dtype == xp.bool else real + 1j * imaginary if dtype.kind == "c" else real, dtype)

    def array(self, names=EVERY, shape=None):
        return self.convert(self.plain(names, shape))

    def partner(self, names=EVERY):
        """Something that broadcasts with an array."""
        return self.among(self.array(names), self.array(names, self.shape[1:]), self.array(names, (1,)), 2)

    def indices(self, shape=(3,)):
        return self.convert(self._random.integers(0, self.shape[self.axis], shape))

    def matrix(self, names=FLOATS + COMPLEX):
        """A stack of well-conditioned, positive definite matrices."""
        side = self.shape[-1]
        x = self.plain(names, (*self.shape[:-1][:1], side, side)) / 8
        return self.convert(x @ x.conj().mT + np.diag(np.arange(1, side + 1) * 3).astype(x.dtype))


def _elementwise(name):
    if OPS[name].operand_counts[0] == 1:
        return lambda it, d: getattr(it, name)(d.array())
    return lambda it, d: getattr(it, name)(d.array(), d.partner())


def _reduction(name, names=EVERY):
    return lambda it, d: getattr(it, name)(d.array(names), axis=d.among(None, d.axis), keepdims=d.flag())


def _of_matrix(name, **options):
    return lambda it, d: getattr(it.linalg, name)(d.matrix(), **options)


def _transform(name, names):
    return lambda it, d: getattr(it.fft, name)(d.array(names), s=[d.number(2, 5)], axes=[d.axis], norm="ortho")


def _sort(name):
    def case(it, d):
        x, descending = d.array(REAL), d.flag()
        if it is np:  # Which cannot sort downwards.
            order = np.argsort(x.astype(float) * (-1 if descending else 1), d.axis, stable=True)
            return order if name == "argsort" else np.take_along_axis(x, order, d.axis)
        return getattr(it, name)(x, axis=d.axis, descending=descending)

    return case


def _setitem(it, d):
    x = d.array()
    x[::2, ...] = d.array(shape=d.shape[1:])
    return x


def _svd(it, d):
    u, s, vh = it.linalg.svd(d.array(FLOATS + COMPLEX, (*d.shape, 3)), full_matrices=d.flag())
    return s, it.zeros_like(u), (u[..., : s.shape[-1]] * s[..., None, :]) @ vh[..., : s.shape[-1], :]


def _qr(it, d):
    q, r = it.linalg.qr(d.array(FLOATS + COMPLEX, (*d.shape, 3)), mode=d.among("reduced", "complete"))
    return it.zeros_like(q), q @ r


def _eigenpairs(name):
    def case(it, d):
        values, vectors = getattr(it.linalg, name)(d.matrix(COMPLEX))
        return it.sort(it.real(values)), (vectors * values[..., None, :]) @ it.linalg.inv(vectors)

    return case


def _neural(ours, formula):
    def case(it, d):
        x = d.plain(FLOATS + HALVES) - d.dtype(FLOATS + HALVES).type(2)
        if it is xp:
            return ours(d.convert(x), d.axis)
        if it is not np:
            raise TypeError("the standard has none of these")
        return formula(x.astype(float), d.axis).astype(np.asarray(d.convert(x)).dtype)

    return case


def _unique_values(it, d):
    return it.sort(it.unique_values(d.array(REAL)))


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
    "where": lambda it, d: it.where(d.array(BOOL), d.array(), d.partner()),
    "astype": lambda it, d: it.astype(d.array(REAL), getattr(it, d.among("bool", "int8", "float32", "complex64"))),
    "cumulative_sum": lambda it, d: it.cumulative_sum(d.array(), axis=d.axis, include_initial=d.flag()),
    "cumulative_prod": lambda it, d: it.cumulative_prod(d.array(), axis=d.axis, include_initial=d.flag()),
    "full": lambda it, d: it.full(d.shape, d.among(True, 3, 0.5, 2j)),
    "full_like": lambda it, d: it.full_like(d.array(REAL), 3),
    "arange": lambda it, d: it.arange(d.number(-3, 3), d.number(-3, 9), d.among(1, -2, 0.75)),
    "linspace": lambda it, d: it.linspace(d.number(-3, 3), d.among(4, 2j), d.number(0, 5), endpoint=d.flag()),
    "eye": lambda it, d: it.eye(d.number(0, 3), d.number(0, 3), k=d.number(-2, 2)),
    "identity": lambda it, d: it.asarray(d.array(), copy=True),
    "reshape": lambda it, d: it.reshape(d.array(), (-1, d.shape[0])),
    "permute_dims": lambda it, d: it.permute_dims(d.array(), tuple(reversed(range(len(d.shape))))),
    "expand_dims": lambda it, d: it.expand_dims(d.array(), axis=d.axis),
    "squeeze": lambda it, d: it.squeeze(d.array(shape=(1, *d.shape, 1)), axis=d.among(0, (0, -1))),
    "flip": lambda it, d: it.flip(d.array(), axis=d.among(None, d.axis)),
    "diagonal": lambda it, d: it.linalg.diagonal(d.array(shape=(*d.shape, 3)), offset=d.number(-3, 3)),
    "getitem": lambda it, d: d.array()[None, d.among(0, slice(None, None, -2), slice(1, None)), ...],
    "gather": lambda it, d: d.array()[d.array(BOOL)],
    "setitem": _setitem,
    "broadcast_to": lambda it, d: it.broadcast_to(d.array(), (2, *d.shape)),
    "roll": lambda it, d: it.roll(d.array(), d.number(-5, 5), axis=d.among(None, d.axis)),
    "tile": lambda it, d: it.tile(d.array(), (d.number(0, 2), 2)),
    "tril": lambda it, d: it.tril(d.array(shape=(*d.shape, 3)), k=d.number(-2, 2)),
    "triu": lambda it, d: it.triu(d.array(shape=(*d.shape, 3)), k=d.number(-2, 2)),
    "repeat": lambda it, d: it.repeat(d.array(), d.among(2, d.indices(d.shape[d.axis])), axis=d.axis),
    "concat": lambda it, d: it.concat([d.array(), d.array(REAL)], axis=d.among(None, d.axis)),
    "stack": lambda it, d: it.stack([d.array(), d.array(REAL)], axis=d.axis),
    "take": lambda it, d: it.take(d.array(), d.indices(), axis=d.axis),
    "take_along_axis": lambda it, d: it.take_along_axis(d.array(), d.indices(d.shape), axis=d.axis),
    "searchsorted": lambda it, d: it.searchsorted(it.sort(d.array(REAL, (6,))), d.array(REAL), side="right"),
    "isin": lambda it, d: it.isin(d.array(INTEGERS), d.array(INTEGERS, (2,))),
    "unique_values": _unique_values,
    "unique_all": lambda it, d: it.unique_all(d.array(REAL)),
    "nonzero": lambda it, d: it.nonzero(d.array()),
    "matmul": lambda it, d: d.array(REAL + COMPLEX) @ d.array(REAL + COMPLEX, (d.shape[-1], 2)),
    "vecdot": lambda it, d: it.vecdot(d.array(REAL + COMPLEX), d.array(REAL + COMPLEX), axis=-len(d.shape)),
    "cholesky": lambda it, d: it.linalg.cholesky(d.matrix(), upper=d.flag()),
    "matrix_power": lambda it, d: it.linalg.matrix_power(d.matrix(), d.number(-2, 3)),
    "eigvals": lambda it, d: it.sort(it.real(it.linalg.eigvals(d.matrix(COMPLEX)))),
    "solve": lambda it, d: it.linalg.solve(d.matrix(), d.array(FLOATS + COMPLEX, (d.shape[-1], *d.among((), (2,))))),
    "vector_norm": lambda it, d: it.linalg.vector_norm(d.array(FLOATS + COMPLEX), axis=d.axis, ord=d.among(1, 2, 3)),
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
