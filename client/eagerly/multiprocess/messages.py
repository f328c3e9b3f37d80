"""The messages between the parent and a task's process, and how functions are pickled for them.

The parent sends a `RunRequest`, and the child answers with `Returned` or `Raised`. Before that, the child may send any
number of `ExplainRequest` messages, each of which the parent answers. Both processes run the same Python and the same
eagerly, so the messages are plain pickles with no version.
"""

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

# eagerly's error classes name `eagerly.errors` as their module. Unless that module is imported, cloudpickle copies each
# class instead of referring to it.
import eagerly.errors  # noqa: F401

END_OF_OUTPUT = "\0eagerly: end of output\n"
"""The child prints this line after each function, so that the parent knows when it has read all earlier output."""

_REWRITER = "_pytest.assertion.rewrite"
_pickle_lock = threading.Lock()  # Guards cloudpickle's global registry of modules that are pickled by value.


@dataclass(frozen=True)
class RunRequest:
    """Tells a task's process to run a function.

    Attributes:
        function: A pickled function that takes a `Task`.
        environment: Environment variables to set first.
        working_directory: The parent's working directory.
        import_path: The parent's `sys.path`.
        is_last: Whether the process exits afterwards. A pool's process waits for another request instead.
    """

    function: bytes
    environment: dict[str, str]
    working_directory: str
    import_path: list[str]
    is_last: bool


@dataclass(frozen=True)
class Returned:
    """Reports that the function returned. `value` is its pickled return value."""

    value: bytes


@dataclass(frozen=True)
class Raised:
    """Reports that the function raised an exception.

    Attributes:
        error: The pickled exception, or None if it cannot be pickled or must not be raised in the parent.
        summary: The exception's type and message.
        traceback: The formatted traceback.
        raised_at: The `time.monotonic()` of the failure, which is comparable between processes on one machine.
        is_exit: Whether the exception is a `SystemExit` or a `KeyboardInterrupt`.
    """

    error: bytes | None
    summary: str
    traceback: str
    raised_at: float
    is_exit: bool


@dataclass(frozen=True)
class ExplainRequest:
    """Asks the parent's pytest to explain a failed comparison. `arguments` holds the pickled operator and operands."""

    arguments: bytes


class LazyAssertionModule:
    """Stands in for pytest's assertion module in a child, so that a passing test never imports pytest.

    pytest rewrites each `assert` to call that module on failure. The first attribute access imports the real module.

    Attributes:
        explain: Replaces pytest's hook that explains a failed comparison. The child sets it to ask the parent.
    """

    explain: ClassVar[Callable[..., Any] | None] = None

    def __getattr__(self, name: str) -> Any:
        if LazyAssertionModule.explain is not None:
            vars(importlib.import_module("_pytest.assertion.util"))["_reprcompare"] = LazyAssertionModule.explain
        return getattr(importlib.import_module(_REWRITER), name)


class _TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that preserves source locations, and avoids importing pytest in the child."""

    def reducer_override(self, value: object) -> Any:
        """Pickle code objects with marshal, and replace pytest's assertion module with a lazy stand-in."""
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which tracebacks need to show source.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, LazyAssertionModule) or (isinstance(value, ModuleType) and value.__name__ == _REWRITER):
            return LazyAssertionModule, ()
        return super().reducer_override(value)


def dumps(value: object, function: Callable[..., Any] | None = None) -> bytes:
    """Pickle a value for another process.

    The module of `function` and each conftest module are pickled by value if pytest has rewritten their asserts,
    because importing them again in the child would lose that rewriting.
    """
    names = {getattr(function, "__module__", ""), *(name for name in sys.modules if name.endswith("conftest"))}
    with _pickle_lock:
        names -= cloudpickle.list_registry_pickle_by_value()
        # pytest adds the global "@pytest_ar" to each module whose asserts it rewrites.
        rewritten = [module for name in names if hasattr(module := sys.modules.get(name), "@pytest_ar")]
        for module in rewritten:
            cloudpickle.register_pickle_by_value(module)
        try:
            _TaskPickler(pickled := io.BytesIO()).dump(value)
            return pickled.getvalue()
        finally:
            for module in rewritten:
                cloudpickle.unregister_pickle_by_value(module)
