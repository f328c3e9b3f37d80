"""A function that the first release saved still loads and runs.

`to_bytes` of commit 931d4eb wrote format_1.json, which must never change. The function counts its calls in a variable,
and multiplies `x` by the captured matrix M twice, in a loop on task 1. A branch then negates the product if its first
element is negative. From that it takes the elements above 12, and the cross entropy for the labels 0 and 1 with its
gradient. It also returns the sign of the product's determinant.
"""

from pathlib import Path

import numpy as np
import pytest

import eagerly as eg
from tests.support.arrays import MM, W1, M, assert_close, assert_equals, cpu


@pytest.mark.parametrize("sign", [1, -1])
def test_a_function_saved_by_the_first_release_runs(ctx, sign):
    loaded, calls = eg.Function.from_bytes(Path(__file__).with_name("format_1.json").read_bytes()), eg.Variable(0)
    result = loaded({"x": sign * np.eye(2, dtype=np.float32)}, calls, count=2)
    large, determinant_sign, (loss, gradient), *constants = result["rest"]
    probabilities = np.exp(MM) / np.exp(MM).sum(axis=1, keepdims=True)

    assert (loaded.__name__, loaded.__doc__) == ("powers", "Multiplies by a captured matrix.")
    assert (result["power"].device, constants, int(calls)) == (cpu(W1), ["text", None], 1)
    assert_equals(result["power"], sign * M @ M)
    assert_equals(large, MM[MM > 12])
    assert_equals(determinant_sign, np.float32(1))
    assert_close(loss, -np.log(probabilities.diagonal()).mean())
    assert_close(gradient, (probabilities - np.eye(2, dtype=np.float32)) / 2)
