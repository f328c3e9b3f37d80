"""A name with a leading underscore belongs to the module that defines it.

ruff's SLF001 is not used, because it also rejects a module's own functions, and those are how a public class shares its
state with the rest of the library without showing it to users.
"""

import ast
import importlib.util
from pathlib import Path

import pytest

PACKAGES = ["eagerly", "eagerly_server", "eagerly_coordination", "eagerly_core"]

# These are private names of other libraries that have no public equivalent.
FOREIGN_NAMES = {
    *("_asdict", "_fields", "_make", "_replace"),  # The public interface of a named tuple.
    "_exit",  # os
    *("_current_frames", "_getframe"),  # sys
    "_parent",  # fsspec
    "_strip_protocol",  # fsspec
    *("_fixtureinfo", "_reprcompare", "_request", "_setupstate", "_tmp_path_factory"),  # pytest
    *("_prepareconfig", "_do_configure", "_ensure_unconfigure"),  # The steps of `pytest.main`.
    "_context_handle",  # TensorFlow
    *("_base", "_C", "_cdata", "_pytree", "_schema"),  # torch
    "_init_weights",  # transformers
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in FOREIGN_NAMES


def is_own_instance(node):
    """Return whether an expression is `self`, `cls` or `super()`, through which a subclass uses inherited names."""
    return ast.unparse(node) in ("self", "cls", "super()")


def foreign_private_names(source):
    """Return the line and the name of each use of a private name that the source does not define."""
    defined, used, imported = set(), [], []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute) and not is_own_instance(node.value):
            used.append((node.lineno, node.attr))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            defined.add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            imported += [(node.lineno, alias.name) for alias in node.names]
    foreign = imported + [(line, name) for line, name in used if name not in defined]
    return sorted((line, name) for line, name in foreign if is_private(name))


@pytest.mark.parametrize("package", PACKAGES)
def test_no_module_uses_another_modules_private_names(package):
    paths = sorted(Path(importlib.util.find_spec(package).origin).parent.rglob("*.py"))
    assert len(paths) > 10
    assert [f"{path}:{line}: {name}" for path in paths for line, name in foreign_private_names(path.read_text())] == []


def test_the_check_tells_a_modules_own_names_from_those_of_others():
    source = """from other import _helper
class Box(Base):
    def __init__(self):
        self._own = self._inherited
def peek(box, stranger):
    stranger._written = box._own, stranger._read, box.__class__
"""
    assert foreign_private_names(source) == [(1, "_helper"), (6, "_read"), (6, "_written")]
