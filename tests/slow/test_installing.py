"""The README's example runs in a clean environment, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("EAGERLY_COMPILED", "PYTHONPATH")}
    return subprocess.run(
        command, cwd=cwd, env=inherited | variables, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.fixture
def clone(tmp_path):
    """Return a git repository with a copy of the working tree, including uncommitted changes."""
    folder = tmp_path / "clone"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache", "build"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "-m", "test"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.mark.parametrize(("source", "has_compiler"), [("wheel", True), ("git", True), ("git", False)])
def test_the_example_runs_once_installed(source, has_compiler, clone, tmp_path):
    run(sys.executable, "-m", "venv", "clean", cwd=tmp_path)
    python, wanted = tmp_path / "clean/bin/python", [f"git+{clone.as_uri()}"]
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", clone, cwd=tmp_path)
        wanted = list(tmp_path.glob("*.whl"))
    run(python, "-m", "pip", "install", *wanted, cwd=tmp_path, **({} if has_compiler else {"CC": "no-such-compiler"}))
    example = re.search(r"```python\n(.*?)```", (clone / "README.md").read_text(), re.DOTALL)[1]
    shutil.rmtree(clone)
    assert run(python, "-c", example, cwd=tmp_path) == "[[1.7 2. ]\n [2.5 3.2]]\n"
    version = run(tmp_path / "clean/bin/eagerly", "--version", cwd=tmp_path)
    assert re.match(r"eagerly [\d.]+ \((\w+)", version)[1] == ("compiled" if has_compiler else "uncompiled")
