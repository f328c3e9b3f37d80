"""For every op, the client infers the kernel's dtype and shape, and the value matches array-api-strict.

For cases outside the standard, such as half precision, the value is compared with NumPy.
"""

import array_api_strict as strict
import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from eagerly_core.ops.table import OPS
from tests.ops.cases import CASES, EVERY, Draw
from tests.support.arrays import assert_close

pytestmark = [pytest.mark.usefixtures("on_a_worker"), pytest.mark.filterwarnings("ignore")]

SEEDS = range(2 * len(EVERY))


def as_list(result):
    return list(result) if isinstance(result, tuple) else [result]


def expected_of(case, seed):
    """Return the reference results for a case, or None if NumPy also refuses its arguments."""
    try:
        return [np.from_dlpack(result) for result in as_list(case(strict, Draw(seed, strict.asarray)))]
    except (TypeError, ValueError, IndexError, RuntimeError):
        pass
    seen = set()

    def without_bfloat16(array):
        """Replace bfloat16, which NumPy lacks, with float16. On these inputs the two differ only by rounding."""
        seen.add(array.dtype)
        return array.astype(np.float16) if array.dtype == xp.bfloat16 else array

    try:
        results = as_list(case(np, Draw(seed, without_bfloat16)))
    except (TypeError, ValueError):
        return None
    if xp.bfloat16 not in seen:
        return results
    stand_in = xp.float32 if xp.float16 in seen else xp.bfloat16
    return [result.astype(stand_in) if result.dtype == np.float16 else result for result in results]


@pytest.mark.parametrize("name", CASES)
def test_an_op_agrees_with_an_independent_implementation(name):
    compared = 0
    for seed in SEEDS:
        expected = expected_of(CASES[name], seed)
        if expected is None:
            with pytest.raises(eg.errors.InvalidArgumentError):
                CASES[name](xp, Draw(seed, xp.asarray))
            continue
        for tensor, array in zip(as_list(CASES[name](xp, Draw(seed, xp.asarray))), expected, strict=True):
            if tensor.dtype != xp.bfloat16 or np.isfinite(array).all():  # float16 overflows sooner.
                assert_close(tensor, array)
                compared += 1
    assert compared > 5


def test_every_array_op_has_a_test_case():
    # No public function consists of one of these ops alone.
    internal = {"add_at", "after", "check_labels", "copy", "measure", "normal_cdf", "pick", "stop_gradient"}
    # tests/slow/torch_models compares these with torch.
    internal |= {"bitcast", "erf", "hardtanh", "reduce_at", "silu"}
    # The standard lacks these. The other files in this folder check them.
    internal |= {name for name in OPS if name.startswith(("conv", "max_pool", "avg_pool"))} | {
        "attention",
        "contract",
        "layer_norm",
        "linear",
        "crop",
        "pad",
    }
    pure = {name for name, op in OPS.items() if not op.stateful and not name.startswith("random_")}
    assert pure - internal == set(CASES)
