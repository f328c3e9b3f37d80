"""Copies the warning filters of the parent process to a task, for the `multiprocess` marker.

A filter's category is sent by name. Pickling the class would make every task import its module, which may be pytest or
a large framework. It would also miss a class from the test's module, of which a task has only a copy.
"""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class WarningFilter(NamedTuple):
    """An entry of `warnings.filters`, as plain data. `category` is the class's module and name."""

    action: Any
    message: str
    category: tuple[str, str]
    module: str
    line: int


class _MatchByName(type):
    """The metaclass of a stand-in for a category. The `warnings` module matches a filter by calling `issubclass`."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any(_name(base) == _name(cls) for base in subclass.__mro__)


def current_filters() -> list[WarningFilter]:
    """Return the filters that are in force, in order of precedence."""
    return [
        WarningFilter(action, _pattern(message), _name(category), _pattern(module), line)
        for action, message, category, module, line in warnings.filters
    ]


@contextlib.contextmanager
def applied(filters: Sequence[WarningFilter]) -> Iterator[None]:
    """Replace this process's filters for the duration of a `with` block."""
    with warnings.catch_warnings():
        warnings.resetwarnings()
        for action, message, (category_module, category_name), module, line in filters:
            category: Any = _MatchByName(category_name, (Warning,), {"__module__": category_module})
            warnings.filterwarnings(action, message, category, module, line, append=True)
        yield


def _name(category: Any) -> tuple[str, str]:
    return category.__module__, category.__name__


def _pattern(matcher: re.Pattern[str] | str | None) -> str:
    """Return a filter's message or module as a regular expression. Python's default filters hold exact strings."""
    if isinstance(matcher, str):
        return re.escape(matcher) + r"\Z"
    return "" if matcher is None else matcher.pattern
