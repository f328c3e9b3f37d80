"""The compiled modules are used only while they match their sources."""

import ast
import functools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from eagerly import xp
from eagerly_core import compiled

ROOT = Path(__file__).parents[1]
FOLDERS = ["protos", "core", "coordination", "server", "client"]
PROGRAM = """
import sys
from eagerly import xp
from eagerly_core import compiled
assert (xp.ones(2) + 1).numpy().tolist() == [2, 2]
print({sys.modules[name].__file__.endswith(".py") for name in compiled.MODULES if name in sys.modules})
print(compiled.describe())
"""


def run_in(checkout, **variables):
    path = os.pathsep.join(str(checkout / folder) for folder in FOLDERS)
    env = os.environ | {"PYTHONPATH": path} | variables
    return subprocess.run([sys.executable, "-c", PROGRAM], env=env, check=True, capture_output=True, text=True).stdout


def test_the_modules_are_compiled_if_the_environment_requires_it():
    is_compiled = compiled.current_folder() is not None
    assert run_in(ROOT).startswith("{False}\ncompiled" if is_compiled else "{True}\nuncompiled")
    assert is_compiled or os.environ.get("EAGERLY_COMPILED") != "1"


def test_a_variable_switches_the_binaries_off():
    assert run_in(ROOT, EAGERLY_COMPILED="0") == "{True}\nuncompiled, because EAGERLY_COMPILED=0\n"


@pytest.mark.parametrize("edited", ["client/eagerly/runtime/dispatch.py", "client/eagerly/runtime/handles.pxd"])
def test_no_binary_is_used_after_an_edit(edited, tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    assert run_in(tmp_path) == run_in(ROOT)
    with (tmp_path / edited).open("a") as file:
        file.write("# An edit.\n")
    assert run_in(tmp_path).startswith("{True}\nuncompiled")


def test_every_declaration_file_belongs_to_a_compiled_module():
    declared = {
        ".".join(path.relative_to(ROOT / folder).with_suffix("").parts)
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*.pxd")
    }
    assert declared
    assert declared <= set(compiled.MODULES)


def test_a_module_of_the_server_can_be_the_first_import():
    program = "import eagerly_server.engine.jobs, eagerly_server.engine.engine"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_op_can_be_issued_with_no_python_frame_on_the_stack():
    program = """
import atexit
from eagerly import xp
x = xp.ones(1)
x.numpy()
atexit.register(lambda: print(x.numpy()))
atexit.register(x.__iadd__, 1)
atexit.register(xp.tanh, x)
"""
    result = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[2.]\n", "")


def test_an_error_from_a_signal_handler_passes_unchanged_through_a_compiled_function():
    class Interrupting:
        # This is a C function, so the handler runs with no Python frame between it and the code that parses the index.
        __index__ = staticmethod(functools.partial(signal.raise_signal, signal.SIGUSR1))

    def handler(number, frame):
        raise TypeError("from the handler")

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TypeError, match="from the handler"):
            xp.ones(2)[Interrupting() :]
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_no_compiled_module_returns_a_value_from_inside_a_with_block():
    """Cython leaks that value if `__exit__` raises, as it can after Ctrl-C. A leaked tensor stays on its worker."""
    sources = compiled.read_sources([str(ROOT / folder) for folder in FOLDERS])
    trees = {path: ast.parse(text) for path, text in sources.items() if path.endswith(".py")}
    assert len(trees) == len(compiled.MODULES)
    assert not [
        f"{path}:{statement.lineno}"
        for path, tree in trees.items()
        for block in ast.walk(tree)
        if isinstance(block, ast.With)
        for statement in ast.walk(block)
        if isinstance(statement, ast.Return) and statement.value
    ]
