"""Runs a suite of tests in a child pytest, and splits its report into sections."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.processes import Processes


class SuiteRun(NamedTuple):
    folder: Path
    output: str
    sections: dict[str, str]  # The text under each heading of a failure or an error.


def run_suite(folder, files, *options, **environment):
    """Write files to a folder and run pytest there. At least one of the tests must fail."""
    for name, text in files.items():
        (folder / name).write_text(text)
    with Processes(folder) as processes:
        run = processes.start(sys.executable, "-m", "pytest", *options, **environment)
        assert run.finish() == 1, run.output
    _, *pieces = re.split(r"(?m)^_+ (?!_ )(.+?) _+\n(?:\[gw.*\n)?", run.output)
    return SuiteRun(folder, run.output, dict(zip(pieces[::2], pieces[1::2], strict=True)))
