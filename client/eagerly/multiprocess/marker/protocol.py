"""What the parent asks of a task's pytest session, and the notices that the task sends back while it works."""

from dataclasses import dataclass
from typing import Any

import pytest

from eagerly.multiprocess.messages import Raised
from eagerly.multiprocess.monitors import Notice

NodeAddress = tuple[str, ...]
"""Identifies a test or a collector in every process: its path, and then the names of the nodes inside that file."""


def address_of(node: pytest.Item | pytest.Collector) -> NodeAddress:
    """Return a node's address, which is empty for the session. A node id would not do, because xdist rewrites ids."""
    if isinstance(node, pytest.Session):
        return ()
    inner_nodes = [inner for inner in node.listchain()[1:] if not isinstance(inner, pytest.Directory | pytest.File)]
    return str(node.path), *(inner.name for inner in inner_nodes)


@dataclass(frozen=True)
class SessionSettings:
    """How a task starts its pytest session.

    Attributes:
        arguments: The command line.
        plugins: The names of the plugins that were passed to `pytest.main`.
        directory: The directory in which the parent's pytest was started.
        temporary_directory: The parent's base for temporary directories.
        xdist_input: The parent's `config.workerinput` if it is an xdist worker, and otherwise None.
    """

    arguments: list[str]
    plugins: list[str]
    directory: str
    temporary_directory: str
    xdist_input: dict[str, Any] | None


@dataclass(frozen=True)
class ParentValues:
    """The results of the fixtures that the parent has set up for one test.

    Attributes:
        pickled: The pickled value of each parent fixture, and of pytest's `tmp_path`, by name.
        unneeded: The names of the ordinary fixtures that only parent fixtures request. A task does not set them up.
    """

    pickled: dict[str, bytes]
    unneeded: set[str]


@dataclass(frozen=True)
class RunTest:
    """Asks a task to run one test.

    Attributes:
        settings: How to start the session, if the task has none yet.
        address: The test.
        parent_values: The values of the test's parent fixtures.
        has_xfail_marker: Whether the parent sees an xfail marker, and so decides itself whether a pass is a failure.
        keeps_session: Whether the task is in a pool, and so tears down only the test's function-scoped fixtures.
    """

    settings: SessionSettings
    address: NodeAddress
    parent_values: ParentValues
    has_xfail_marker: bool
    keeps_session: bool


@dataclass(frozen=True)
class EndScope:
    """Asks a pool's task to tear down the fixtures of a class, a module, a package or the session."""

    address: NodeAddress


class TaskFailedError(Exception):
    """Stands for an exception in a task. The parent does not unpickle that one, which could import a framework."""


@dataclass(frozen=True)
class PhaseEnded(Notice):
    """Reports that a phase of the test did not pass.

    Attributes:
        phase: "setup", "call" or "teardown".
        raised: The exception, with pytest's own rendering of it as the traceback.
        is_skip: Whether the test called `pytest.skip` or `pytest.xfail`, as opposed to failing.
        xfail_reason: The reason if an xfail marker expects this failure, and otherwise None.
    """

    phase: str
    raised: Raised
    is_skip: bool = False
    xfail_reason: str | None = None


@dataclass(frozen=True)
class SubtestEnded(Notice):
    """Carries a subtest's report, in the form that `pytest_report_to_serializable` returns."""

    report: dict[str, Any]


@dataclass(frozen=True)
class LogCaptured(Notice):
    """Carries the log records that pytest captured in one phase, as text."""

    phase: str
    text: str


@dataclass(frozen=True)
class PropertyRecorded(Notice):
    """Carries one call of `record_property`, with the value as text."""

    name: str
    value: str


@dataclass(frozen=True)
class WarningRecorded(Notice):
    """Carries a warning for pytest's summary. `categories` has the module and name of its class and of each base."""

    message: str
    categories: tuple[tuple[str, str], ...]
    filename: str
    line: int


@dataclass(frozen=True)
class ExitRequested(Notice):
    """Reports a call of `pytest.exit`, which is also how the debugger quits."""

    reason: str
    exit_code: int | None


@dataclass(frozen=True)
class TerminalWanted(Notice):
    """Asks for the parent's terminal. The reply is False, or True followed by its three standard file descriptors."""

    is_post_mortem: bool
    process_group: int


@dataclass(frozen=True)
class TerminalReturned(Notice):
    """Gives the terminal back."""
