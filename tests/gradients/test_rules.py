"""Every gradient rule is checked against central differences."""

import zlib

import numpy as np
import pytest

import eagerly as eg
from eagerly import nn, xp
from eagerly.gradients.registry import RULES
from eagerly.xp import linalg
from eagerly.xp.arguments import run_op
from eagerly_core.ops.table import OPS
from tests.support.arrays import assert_close

BLOCK, SQUARES, TALL = (2, 3), (2, 2, 2), (3, 2)
ONE, PAIR = [BLOCK], [(2, 1, 3), (2, 1)]


def positive_definite(x):
    return x @ x.mT + xp.eye(x.shape[-1])


def setitem(key):
    def write(x, value):
        x = +x
        x[key] = value
        return x

    return write


def gradient_of(fn):
    def first(*inputs):
        with eg.GradientTape() as tape:
            tape.watch(inputs)
            target = weighted(fn(*inputs))
        return [gradient for gradient in tape.gradient(target, inputs) if gradient is not None] or [inputs[0] * 0]

    return first


def weighted(results):
    """Reduce the results to a scalar with unequal weights, so that a rule that permutes elements fails."""
    parts = results if isinstance(results, tuple | list) else [results]
    scales = [
        np.cos(np.arange(part.size)).reshape(part.shape) * (1 + 0.5j if part.dtype.kind == "c" else 1) for part in parts
    ]
    return sum(xp.sum(xp.real(part * part + part * scale)) for part, scale in zip(parts, scales, strict=True))


def reductions(name, **options):
    reduce = getattr(linalg if name == "vector_norm" else xp, name)
    return [
        (
            lambda x: [
                reduce(x, **options),
                reduce(x, axis=(0, -1), **options),
                reduce(x, axis=1, keepdims=True, **options),
            ],
            [SQUARES],
        )
    ]


def cumulative(name):
    total = getattr(xp, name)
    return [(lambda x: [total(x, axis=-1), total(x * (x > 0.5), axis=0, include_initial=True)], [(5, 2)])]


def transforms(name):
    transform = getattr(xp.fft, name)
    return [(lambda x: [transform(x, norm="ortho"), transform(x, s=(2, 5), axes=(1, 0))], ONE)]


CASES = {
    **{
        name: [(getattr(xp, name), ONE if op.operand_counts[0] == 1 else PAIR)]
        for name, op in OPS.items()
        if op.is_elementwise and RULES.get(name)
    },
    **{name: [(getattr(xp, name), ONE)] for name in ("real", "imag", "flip", "tril", "triu", "sort")},
    **{
        name: [(lambda x, name=name: getattr(nn, name)(x - 0.5), ONE)]
        for name in ("relu", "sigmoid", "softmax", "log_softmax")
    },
    **{name: reductions(name) for name in ("sum", "mean", "prod", "max", "min")},
    **{name: reductions(name, correction=1) for name in ("var", "std")},
    **{name: transforms(name) for name in ("fftn", "ifftn", "rfftn", "irfftn")},
    **{name: cumulative(name) for name in ("cumulative_sum", "cumulative_prod")},
    **{
        name: [(lambda x, name=name: getattr(linalg, name)(x + xp.eye(2) * 2), [SQUARES])]
        for name in ("inv", "det", "slogdet")
    },
    **{name: [(getattr(linalg, name), [shape]) for shape in (BLOCK, TALL)] for name in ("svdvals", "pinv")},
    "acosh": [(lambda x: xp.acosh(x + 1), ONE)],
    "pow": [(xp.pow, PAIR), (lambda x: [x**2, x**0, 2**x], ONE)],
    "where": [(lambda a, b: xp.where(a > 0.5, a, b), PAIR)],
    "astype": [(lambda x: xp.astype(x, xp.complex128), ONE)],
    "identity": [(lambda x: xp.asarray(x, copy=True), ONE)],
    "gelu": [(lambda x: [nn.gelu(x * 4 - 2), nn.gelu(x * 4 - 2, approximate=True)], ONE)],
    "standardise": [(nn.layer_norm, [BLOCK, (3,), (3,)]), (lambda x: nn.cross_entropy(x, [2, 0]), ONE)],
    "linear": [(lambda *args: run_op("linear", *args), shapes) for shapes in ([(2, 1, 3), BLOCK, (2,)], [(3,), BLOCK])],
    "layer_norm": [(lambda *args: run_op("layer_norm", *args, eps=0.1), [BLOCK, (3,), (3,)])],
    "attention": [
        (lambda *args: nn.attention(*args, is_causal=True), [(2, 2, 1), (3, 1), (3, 2)]),
        (nn.attention, [(2, 2), (2, 2), (2, 2, 1), (2,)]),
    ],
    "conv": [
        (lambda x, weight, bias: nn.conv(x, weight, bias, stride=2, padding=1, groups=2), [(1, 2, 3), (2, 1, 2), (2,)])
    ],
    "max_pool": [(lambda x: nn.max_pool(x, 2, stride=1, padding=(0, 1)), [(1, 1, 3, 2)])],
    "avg_pool": [(lambda x: nn.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True), [(1, 1, 4)])],
    "pad": [(lambda x, value: xp.pad(x, [(1, 0), (0, 2)], constant_values=value), [BLOCK, ()])],
    "contract": [(lambda a, b: xp.einsum("bij,bj->ib", a, b), [(2, 1, 3), (1, 3)])],
    "vector_norm": [case for order in (1, 2, 3, np.inf) for case in reductions("vector_norm", ord=order)],
    "full": [(lambda x: xp.full(BLOCK, x), [()])],
    "full_like": [(lambda x: xp.full_like(xp.ones(2), x), [()])],
    "reshape": [(lambda x: xp.reshape(x, (3, -1)), ONE)],
    "permute_dims": [(lambda x: xp.permute_dims(x, (1, -1, 0)), [(2, 3, 1)])],
    "expand_dims": [(lambda x: xp.expand_dims(x, (0, -1)), ONE)],
    "squeeze": [(lambda x: xp.squeeze(x, -2), PAIR[:1])],
    "broadcast_to": [(lambda x: xp.broadcast_to(x, (2, 2, 3)), PAIR[1:])],
    "roll": [(lambda x: [xp.roll(x, 2), xp.roll(x, (1, -1), axis=(0, 1))], ONE)],
    "tile": [(lambda x: [xp.tile(x, (2,)), xp.tile(x, (2, 1, 2))], ONE)],
    "repeat": [(lambda x: [xp.repeat(x, 2), xp.repeat(x, np.array([0, 2, 1]), axis=1)], ONE)],
    "diagonal": [(lambda x: [linalg.diagonal(x, offset=offset) for offset in (-1, 0, 2)], ONE)],
    "concat": [(lambda a, b: [xp.concat([a, b, a], axis=-1), xp.concat([a, b], axis=None)], [BLOCK, (2, 1)])],
    "stack": [(lambda a, b: xp.stack([a, b, a], axis=-1), [BLOCK, BLOCK])],
    "getitem": [(lambda x: [x[1, ::-2], x[None, :, 0], x[0, 1]], ONE)],
    "gather": [(lambda x: [x[[1, 1, 0], 1:], xp.mean(x[x > 0.3] ** 2)], ONE)],
    "setitem": [
        (setitem(np.s_[:, 1:]), [BLOCK, (2,)]),
        (setitem(np.s_[:, [0, 2, 0]]), [BLOCK, (3,)]),
        (lambda x, value: setitem(x > 0.5)(x, value), [BLOCK, ()]),
    ],
    "take": [(lambda x: xp.take(x, [2, 0, 2], axis=-1), ONE)],
    "take_along_axis": [(lambda x: xp.take_along_axis(x, xp.asarray([[2, 2], [0, 1]])), ONE)],
    "matmul": [
        (xp.matmul, pair) for pair in [(BLOCK, TALL), ((2,), SQUARES), (SQUARES, (2,)), ((2,), (2,)), (TALL, SQUARES)]
    ],
    "vecdot": [(xp.vecdot, [BLOCK, (3,)])],
    "solve": [(lambda a, b: linalg.solve(a + xp.eye(2) * 2, b), [SQUARES, shape]) for shape in ((2,), BLOCK)],
    "matrix_power": [(lambda x: [linalg.matrix_power(x + xp.eye(2), n) for n in (0, 3, -2)], [SQUARES])],
    "cholesky": [(lambda x: [linalg.cholesky(positive_definite(x), upper=upper) for upper in (False, True)], [(3, 3)])],
    "eigh": [(lambda x: [factor * factor for factor in linalg.eigh(positive_definite(x))], [(3, 3)])],
    "eigvalsh": [(lambda x: linalg.eigvalsh(positive_definite(x)), [SQUARES])],
    "qr": [(linalg.qr, [TALL])],
    "svd": [
        (lambda x: [factor * factor for factor in linalg.svd(x, full_matrices=False)], [shape])
        for shape in (BLOCK, TALL)
    ],
}
ALSO_COMPLEX = """
    abs acos acosh add asin asinh atan atanh conj contract cos det divide exp fftn ifftn imag inv irfftn log matmul
    matrix_power mean multiply pow prod real sign solve sqrt tanh var vecdot vector_norm
"""


def inputs_for(name, shapes, is_complex=False):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    return [
        xp.asarray(random.uniform(0.1, 0.9, shape) + (1j * random.uniform(0.1, 0.9, shape) if is_complex else 0))
        for shape in shapes
    ]


@pytest.mark.parametrize("name", CASES)
def test_a_rule_agrees_with_central_differences_to_the_second_order_and_in_a_trace(name):
    for fn, shapes in CASES[name]:
        inputs = inputs_for(name, shapes)
        eg.check_gradients(lambda *args, fn=fn: weighted(fn(*args)), inputs)
        eg.check_gradients(lambda *args, fn=fn: weighted(gradient_of(fn)(*args)), inputs)
        for traced, eager in zip(eg.function(gradient_of(fn))(*inputs), gradient_of(fn)(*inputs), strict=True):
            assert_close(traced, eager.numpy())


@pytest.mark.parametrize("name", ALSO_COMPLEX.split())
def test_a_rule_holds_for_complex_numbers(name):
    for fn, shapes in CASES[name]:
        eg.check_gradients(lambda *args, fn=fn: weighted(fn(*args)), inputs_for(name, shapes, is_complex=True))


def test_every_rule_has_a_test_case():
    in_second_derivatives, in_other_tests = {"add_at", "normal_cdf"}, {"copy", "read"}
    in_other_tests |= {"erf", "hardtanh", "reduce_at", "silu"}  # tests/slow/torch_models compares these with torch.
    in_second_derivatives |= {"conv_input_gradient", "conv_weight_gradient", "crop"}
    in_second_derivatives |= {"avg_pool_gradient", "max_pool_gradient", "max_pool_select"}
    assert {name for name, rule in RULES.items() if rule and name in OPS} == {
        *CASES,
        *in_second_derivatives,
        *in_other_tests,
    }
