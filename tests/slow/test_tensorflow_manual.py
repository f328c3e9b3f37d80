"""Runs the test that the manual shows for TensorFlow's clients."""

import re
import sys

from docs_site.tensorflow_ops import PAGE


def test_the_manuals_tensorflow_test_passes(processes):
    (block,) = [block for block in re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL) if "def test_" in block]
    (processes.folder / "test_block.py").write_text(block)
    process = processes.start(sys.executable, "-m", "pytest", "test_block.py")
    assert process.finish() == 0, process.output
