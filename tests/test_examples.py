"""Runs the examples, and every Python block in the docs."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from examples import digits

ROOT = Path(__file__).parent.parent
BLOCKS = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


def test_the_digits_demo_finds_the_weights_that_plain_numpy_does(capsys):
    weights = digits.main()
    (pixels, labels), _ = digits.load()
    expected = np.zeros((65, 10))
    for _ in range(300):
        exponentials = np.exp(pixels @ expected)
        expected -= (
            2.0 * pixels.T @ (exponentials / exponentials.sum(1, keepdims=True) - np.eye(10)[labels]) / len(pixels)
        )
    np.testing.assert_allclose(weights, expected, atol=1e-9)
    output = capsys.readouterr().out
    assert float(re.search(r"held-out digits: ([\d.]+)%", output)[1]) > 95
    assert len(re.findall(r"/task:\d +ran [1-9]", output)) == 3


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_in_the_docs_runs(block, processes):
    path = processes.folder / "test_block.py"
    path.write_text(block)
    process = processes.start(sys.executable, *(["-m", "pytest"] if "def test_" in block else []), path)
    assert process.finish() == 0, process.output


def test_the_estimators_example_fits_on_a_worker(processes):
    process = processes.start(sys.executable, ROOT / "examples/estimators.py")
    assert process.finish() == 0, process.output
    assert float(re.search(r"held-out digits: ([\d.]+)%", process.output)[1]) > 90
    assert "components are on /job:worker" in process.output
