"""First and second derivatives at zeros, ties, infinities and masked entries, compared with torch and JAX.

Central differences cannot judge these points, and the two peers often disagree there. Each entry must satisfy this:

- If a peer gives a finite number, we give a number that one of the peers gives.
- If both peers give the same infinity, we give that infinity.
- If no peer gives a finite number, anything else is allowed.

`DELIBERATE` lists the exceptions. tests/gradients/test_special_points.py checks our own values at those points.
"""

import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from array_api_compat import torch as torch_xp

import eagerly as eg
from eagerly import nn, xp
from eagerly.gradients.registry import RULES
from eagerly_core.ops.table import OPS

INF, NAN = np.inf, np.nan
UNARY_POINTS = [-INF, -1e200, -800, -2, -1, -0.0, 0, 0.5, 1, 2, 800, 1e200, INF]
BINARY_POINTS = [-INF, -2, -1, 0, 0.5, 1, 2, INF]


@pytest.fixture(autouse=True)
def double_precision():
    previous = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", previous)


class Eagerly:
    xp, nn = xp, nn
    array = staticmethod(xp.asarray)

    @staticmethod
    def gradient(fn, x):
        with eg.GradientTape() as tape:
            tape.watch(x)
            target = fn(x)
        found = tape.gradient(target, x)
        return xp.zeros_like(x) if found is None else found


class Torch:
    xp = torch_xp
    nn = SimpleNamespace(
        relu=torch.relu,
        sigmoid=torch.sigmoid,
        gelu=lambda x, approximate: torch.nn.functional.gelu(x, approximate="tanh" if approximate else "none"),
        softmax=lambda x: torch.softmax(x, -1),
        log_softmax=lambda x: torch.log_softmax(x, -1),
        layer_norm=lambda x: torch.nn.functional.layer_norm(x, x.shape[-1:]),
        cross_entropy=torch.nn.functional.cross_entropy,
    )

    @staticmethod
    def array(values):
        return torch.tensor(np.asarray(values))

    @staticmethod
    def gradient(fn, x):
        target = fn(x.requires_grad_())
        if not target.requires_grad:
            return torch.zeros_like(x)
        return torch.autograd.grad(target, x, create_graph=True, materialize_grads=True)[0]


class Jax:
    xp = jnp
    nn = SimpleNamespace(
        relu=jax.nn.relu,
        sigmoid=jax.nn.sigmoid,
        gelu=jax.nn.gelu,
        softmax=jax.nn.softmax,
        log_softmax=jax.nn.log_softmax,
        layer_norm=lambda x: jax.nn.standardize(x, epsilon=1e-5),
        cross_entropy=lambda x, labels: (
            -(jax.nn.log_softmax(x)[labels] if labels.ndim == 0 else jnp.sum(jax.nn.log_softmax(x) * labels))
        ),
    )
    array = staticmethod(jnp.asarray)

    @staticmethod
    def gradient(fn, x):
        return jax.grad(fn)(x)


def derivatives(library, fn, points, is_elementwise):
    """Return the gradient and the Hessian at each point, as an array indexed by point, row and input.

    Row 0 is the gradient. An elementwise function takes all points at once, with one row of `x` for each input.
    """

    def total(x):
        if is_elementwise:
            return library.xp.sum(fn(library, x))
        result = library.xp.reshape(fn(library, x), (-1,))
        return library.xp.sum(result * library.array(np.arange(1.0, result.shape[0] + 1)))

    def first(x):
        return library.gradient(total, x)

    def rows(x):
        second = [library.gradient(lambda x, row=row: library.xp.sum(first(x)[row]), x) for row in range(len(x))]
        return library.xp.stack([first(x), *second])

    compute = jax.jit(rows) if library is Jax else rows

    def evaluate(values):
        found = compute(library.array(values))
        return np.asarray(found.detach() if library is Torch else found)

    points = np.array(points, float)
    return np.moveaxis(evaluate(points.T), -1, 0) if is_elementwise else np.stack(list(map(evaluate, points)))


def elementwise(name):
    count = OPS[name].operand_counts[0]
    points = list(itertools.product(BINARY_POINTS if count == 2 else UNARY_POINTS, repeat=count))
    return lambda lib, x: getattr(lib.xp, name)(*[x[row] for row in range(count)]), points


def square(lib, x):
    side = round(len(x) ** 0.5)
    return lib.xp.reshape(x, (side, side))


def symmetric(lib, x):
    return (square(lib, x) + square(lib, x).T) / 2


def setitem(lib, x):
    if lib is Jax:
        return x.at[1].set(x[0] * x[0])
    copy = x * 1
    copy[1] = x[0] * x[0]
    return copy


SINGLES = [[point] for point in UNARY_POINTS]
VECTORS = [[0, 0, 0], [0, 1, 4], [0, 0, 3], [2, 2, 1], [-2, 2, 1], [3, 3, 3], [-INF, 1, 2], [1, 2, INF], [INF, INF, 1]]
LOGITS = [[0, 0, 0], [-INF, 1, 2], [-INF, 1, -INF], [-800, 800, 0], [-1e30, 1, 1]]
INVERTIBLE = [[1, 0, 0, 1], [2, 0, 0, 1], [0, 1, 2, 0], [2, 1, 1, 2]]
SINGULAR = [[0, 0, 0, 0], [1, 0, 0, 0], [1, 2, 2, 4]]
POSITIVE_DEFINITE = [[1, 0, 0, 1], [2, 0, 0, 1], [2, 1, 1, 2]]

# torch has no derivative of floor_divide, and JAX has none of nextafter.
ELEMENTWISE = {
    **{
        name: elementwise(name)
        for name in RULES
        if name in OPS and OPS[name].is_elementwise and name not in ("floor_divide", "nextafter")
    },
    **{name: (lambda lib, x, name=name: getattr(lib.nn, name)(x[0]), SINGLES) for name in ("relu", "sigmoid")},
    **{
        f"gelu {flag}": (lambda lib, x, flag=flag: lib.nn.gelu(x[0], approximate=flag), SINGLES)
        for flag in (False, True)
    },
    **{f"pow x**{power}": (lambda lib, x, power=power: x[0] ** power, SINGLES) for power in (-1, 0, 0.5, 1, 2, 3)},
    **{f"pow {base}**x": (lambda lib, x, base=base: base ** x[0], SINGLES) for base in (0.0, 1.0, 2.0)},
    "clip": (lambda lib, x: lib.xp.clip(x[0], 0.0, 1.0), SINGLES),
    "where": (lambda lib, x: lib.xp.where(x[0] > 0, x[0], 0.0), SINGLES),
}
GENERAL = {
    **{
        name: (lambda lib, x, name=name: getattr(lib.xp, name)(x), VECTORS)
        for name in ["sum", "mean", "prod", "var", "std", "cumulative_sum", "cumulative_prod", "sort", "flip"]
    },
    **{name: (lambda lib, x, name=name: getattr(lib.xp, name)(x), [*VECTORS, [1, NAN, 2]]) for name in ("max", "min")},
    **{
        f"vector_norm {order}": (lambda lib, x, order=order: lib.xp.linalg.vector_norm(x, ord=order), VECTORS)
        for order in (-INF, -1, 0, 0.5, 1, 1.5, 2, 3, INF)
    },
    **{name: (lambda lib, x, name=name: getattr(lib.nn, name)(x), LOGITS) for name in ("softmax", "log_softmax")},
    "standardise": (lambda lib, x: lib.nn.layer_norm(x), VECTORS[:6]),
    "cross_entropy classes": (lambda lib, x: lib.nn.cross_entropy(x, lib.array(1)), LOGITS),
    "cross_entropy probabilities": (
        lambda lib, x: lib.nn.cross_entropy(x[:2], x[2:]),
        [[1, 2, 0, 1], [0, 0, 0.5, 0.5], [-INF, 2, 0, 1]],
    ),
    "gather": (lambda lib, x: x[lib.array([1, 1, 0])] ** 2, VECTORS),
    "setitem": (setitem, VECTORS),
    "take": (lambda lib, x: lib.xp.take(x, lib.array([1, 1]), axis=0) ** 2, VECTORS),
    "take_along_axis": (lambda lib, x: lib.xp.take_along_axis(x, lib.array([1, 1]), axis=0) ** 2, VECTORS),
    "vecdot": (lambda lib, x: lib.xp.vecdot(x, x), VECTORS),
    "matmul": (lambda lib, x: square(lib, x) @ square(lib, x), INVERTIBLE + SINGULAR),
    **{
        name: (lambda lib, x, name=name: getattr(lib.xp, name)(square(lib, x)), [[1, INF, 0, 2], [1, 0, -INF, 2]])
        for name in ("tril", "triu")
    },
    "diagonal": (lambda lib, x: lib.xp.linalg.diagonal(square(lib, x)) ** 2, [[1, INF, NAN, 0]]),
    "det": (lambda lib, x: lib.xp.linalg.det(square(lib, x)), INVERTIBLE + SINGULAR),
    "det 3x3": (lambda lib, x: lib.xp.linalg.det(square(lib, x)), [[0] * 9, [1] * 9, [1, 2, 3, 2, 4, 6, 0, 1, 1]]),
    "slogdet": (lambda lib, x: lib.xp.linalg.slogdet(square(lib, x))[1], INVERTIBLE),
    "inv": (lambda lib, x: lib.xp.linalg.inv(square(lib, x)), INVERTIBLE),
    "solve": (lambda lib, x: lib.xp.linalg.solve(square(lib, x), x[:2]), INVERTIBLE),
    "pinv": (lambda lib, x: lib.xp.linalg.pinv(square(lib, x)), INVERTIBLE + SINGULAR),
    "matrix_power": (lambda lib, x: lib.xp.linalg.matrix_power(square(lib, x), 3), INVERTIBLE + SINGULAR),
    "cholesky": (lambda lib, x: lib.xp.linalg.cholesky(symmetric(lib, x)), POSITIVE_DEFINITE),
    "qr": (lambda lib, x: lib.xp.linalg.qr(square(lib, x))[1] ** 2, INVERTIBLE),
    "eigvalsh": (lambda lib, x: lib.xp.linalg.eigvalsh(symmetric(lib, x)), POSITIVE_DEFINITE + SINGULAR),
    "eigh": (lambda lib, x: lib.xp.linalg.eigh(symmetric(lib, x))[1] ** 2, POSITIVE_DEFINITE + SINGULAR),
    "svdvals": (lambda lib, x: lib.xp.linalg.svdvals(square(lib, x)) ** 2, INVERTIBLE + SINGULAR),
    "svd": (lambda lib, x: lib.xp.linalg.svd(square(lib, x), full_matrices=False)[0] ** 2, INVERTIBLE[1:]),
}

# These rules only move or add up the incoming gradient and never read a value, so they have no special points.
LINEAR = """
    add_at astype broadcast_to concat copy expand_dims full full_like getitem identity imag nextafter permute_dims read
    real repeat reshape roll squeeze stack tile
"""

# Each case maps to a function of a point and a derivative's order, which says whether we differ on purpose.
DELIBERATE = {
    # The function is NaN at these points, and so is our derivative.
    "acosh": lambda point, order: point[0] < 1,
    "atanh": lambda point, order: np.isinf(point[0]),
    # The derivative by the exponent is not finite here, and it spreads to the whole Hessian.
    "pow": lambda point, order: order == 2 and point[1] == 0 and not 0 <= point[0] < INF,
    # We give 0, as all three libraries do for abs and torch does for the 2-norm. torch gives NaN, and JAX 0.5.
    "hypot": lambda point, order: point == (0, 0),
    # We give the limit. torch gives NaN, and JAX replaces the infinity with 0 in its formula.
    "logaddexp": lambda point, order: INF in point,
    # The result is NaN, and like torch we keep that visible in the gradient. JAX gives 0.
    **dict.fromkeys(["max", "min"], lambda point, order: np.isnan(point).any()),
    # A masked class with probability 0 adds nothing to our loss. The peers' loss is NaN.
    "cross_entropy probabilities": lambda point, order: point[0] == -INF,
}


@pytest.mark.parametrize("name", [*ELEMENTWISE, *GENERAL])
def test_derivatives_at_special_points_agree_with_a_peer(name):
    fn, points = (ELEMENTWISE | GENERAL)[name]
    by_eagerly, by_torch, by_jax = (
        derivatives(library, fn, points, name in ELEMENTWISE) for library in (Eagerly, Torch, Jax)
    )
    matches = np.isclose(by_eagerly, by_torch, 1e-6, 1e-9) | np.isclose(by_eagerly, by_jax, 1e-6, 1e-9)
    is_decided = np.isfinite(by_torch) | np.isfinite(by_jax) | (by_torch == by_jax)
    is_wrong, is_deliberate = is_decided & ~matches, DELIBERATE.get(name, lambda point, order: False)
    differences = [
        f"order {order} at {point}: {by_eagerly[index, rows].tolist()}, torch {by_torch[index, rows].tolist()}, "
        f"JAX {by_jax[index, rows].tolist()}"
        for index, point in enumerate(points)
        for order, rows in [(1, 0), (2, slice(1, None))]
        if is_wrong[index, rows].any() and not is_deliberate(point, order)
    ]
    assert not differences, "\n".join(differences)


def test_every_rule_is_audited():
    audited = {name.split()[0] for name in ELEMENTWISE | GENERAL} | {*LINEAR.split(), "normal_cdf"}  # Part of gelu.
    # tests/slow/torch_models compares these with torch.
    audited |= {"erf", "fftn", "hardtanh", "ifftn", "irfftn", "reduce_at", "rfftn", "silu"}
    # test_nn.py compares these with torch, including the ties of max_pool.
    audited |= {name for name in OPS if name.startswith(("conv", "max_pool", "avg_pool"))} | {"contract", "crop", "pad"}
    audited |= {"attention", "layer_norm", "linear"}  # test_fused_operators.py compares these with torch.
    assert {name for name, rule in RULES.items() if rule and name in OPS} <= audited
