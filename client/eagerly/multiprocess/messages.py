"""What passes between the parent and a task's process. Both run the same Python and the same eagerly."""

import importlib
import io
import marshal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any, ClassVar

import cloudpickle

import eagerly.errors  # noqa: F401  Our errors pickle by this name, but only if it has been imported.

END_OF_OUTPUT = "\0eagerly: end of output\n"
"""Written after each order, so that the parent knows when it has read all that came before."""

_REWRITER = "_pytest.assertion.rewrite"
_pickle_lock = threading.Lock()


@dataclass(frozen=True)
class RunRequest:
    function: bytes  # A pickled function of the task.
    environment: dict[str, str]
    working_directory: str
    import_path: list[str]
    is_last: bool


@dataclass(frozen=True)
class Returned:
    value: bytes


@dataclass(frozen=True)
class Raised:
    error: bytes | None  # None if it cannot be pickled, or must not be raised in the parent.
    summary: str
    traceback: str
    raised_at: float  # By the machine's monotonic clock.
    is_exit: bool


@dataclass(frozen=True)
class ExplainRequest:
    """An assertion failed, and the parent's pytest is asked to explain it."""

    arguments: bytes


class LazyAssertionModule:
    """Stands for the module that pytest's rewritten asserts call when they fail, so a passing test never loads it."""

    explain: ClassVar[Callable[..., Any] | None] = None

    def __getattr__(self, name: str) -> Any:
        if LazyAssertionModule.explain is not None:
            vars(importlib.import_module("_pytest.assertion.util"))["_reprcompare"] = LazyAssertionModule.explain
        return getattr(importlib.import_module(_REWRITER), name)


class _TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, and tracebacks their source.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, LazyAssertionModule) or (isinstance(value, ModuleType) and value.__name__ == _REWRITER):
            return LazyAssertionModule, ()
        return super().reducer_override(value)


def dumps(value: object, function: Callable[..., Any] | None = None) -> bytes:
    """Pickles a test module's functions and classes whole, since importing it again would lose pytest's rewriting."""
    names = {getattr(function, "__module__", ""), *(name for name in sys.modules if name.endswith("conftest"))}
    with _pickle_lock:
        names -= cloudpickle.list_registry_pickle_by_value()
        rewritten = [module for name in names if hasattr(module := sys.modules.get(name), "@pytest_ar")]
        for module in rewritten:
            cloudpickle.register_pickle_by_value(module)
        try:
            _TaskPickler(pickled := io.BytesIO()).dump(value)
            return pickled.getvalue()
        finally:
            for module in rewritten:
                cloudpickle.unregister_pickle_by_value(module)
