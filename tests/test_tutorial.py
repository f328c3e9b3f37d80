"""The tutorial's examples print what the tutorial says that they print."""

import os
import re
import sys
from pathlib import Path

import pytest

TUTORIAL = (Path(__file__).parent.parent / "docs/tutorial.md").read_text()
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL, re.DOTALL | re.MULTILINE)


def examples(language):
    """Return the code of each block in a language, with the text block that follows it as its output."""
    return [
        (code, next_code if next_language == "text" else "")
        for (block_language, code), (next_language, next_code) in zip(BLOCKS, [*BLOCKS[1:], ("", "")], strict=True)
        if block_language == language
    ]


*PROGRAMS, (PYTEST_EXAMPLE, FAILURE_REPORT) = examples("python")


@pytest.mark.parametrize(("program", "output"), PROGRAMS, ids=range(len(PROGRAMS)))
def test_a_program_prints_the_output_that_is_shown(program, output, processes):
    process = processes.start(sys.executable, "-c", program)
    assert process.finish() == 0, process.output
    assert process.output.splitlines() == output.splitlines()


def test_the_shell_commands_print_the_output_that_is_shown(processes, fixed_address):
    commands, outputs = zip(*examples("sh"), strict=True)
    script, replaced = re.subn(r"127\.0\.0\.1:\d+", fixed_address, "".join(commands))
    assert replaced == 1
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = processes.start("bash", "-e", "-c", script, PATH=path)
    assert process.finish() == 0, process.output
    assert process.output.splitlines() == "".join(outputs).splitlines()


def test_the_broken_test_gives_the_report_that_is_shown(processes):
    """The unbroken test is run by test_examples.py, like every Python block in the docs."""
    old, new = re.search(r"change `(.+?)` to `(.+?)`", TUTORIAL).groups()
    (processes.folder / "test_sums.py").write_text(PYTEST_EXAMPLE.replace(old, new))
    process = processes.start(sys.executable, "-m", "pytest", "test_sums.py")
    assert process.finish() == 1, process.output
    pattern = ".*".join(re.escape(line.removesuffix("...").strip()) for line in FAILURE_REPORT.splitlines())
    assert re.search(pattern, process.output, re.DOTALL), process.output
