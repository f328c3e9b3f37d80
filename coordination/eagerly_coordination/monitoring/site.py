"""Answers the requests for the status page: it chooses the view, and reads what the view needs.

    /                                       the overview of all runs
    /?run=NAME                              one run
    /?run=NAME&view=members                 its members
    /?run=NAME&view=keys&prefix=PREFIX      the names and sizes of its keys

A *run* is one namespace of the coordinator, and a *member* is a client that has registered in it as a task. The *I/O
thread* runs the coordinator's event loop.

A list that is longer than a page takes `page=N`. Each request has a thread of its own, which reads the state machine
through `on_loop`, because the I/O thread owns the machine. It then queries workers and renders the page on its own
thread, so that it does not delay agents.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib import resources
from typing import TypeVar

from eagerly_coordination.machine import status
from eagerly_coordination.machine.run import Run
from eagerly_coordination.monitoring import overview, page, report, torchrun
from eagerly_coordination.monitoring.commands import Commands
from eagerly_coordination.serving.service import CoordinatorService
from eagerly_core.cluster.addresses import Address
from eagerly_core.network.security import Credentials
from eagerly_core.transport import io_loop

T = TypeVar("T")

MAX_WORKERS_ASKED = 64

_STATIC_FILES = {"/status.css": "text/css", "/status.js": "text/javascript"}


class Site:
    """The status page of one coordinator.

    Args:
        service: The coordinator's service.
        address: The address that agents connect to, which the page shows.
        credentials: The coordinator's credentials, with which it queries workers.
    """

    def __init__(self, service: CoordinatorService, address: Address, credentials: Credentials) -> None:
        self._service = service
        self._credentials = credentials
        self._commands = Commands.for_coordinator(address, credentials)

    def answer(self, path: str, query: Mapping[str, str]) -> tuple[str, str] | None:
        """Return the media type and the content of a resource, or None if the path has none."""
        if path in _STATIC_FILES:
            return _STATIC_FILES[path], (resources.files(__package__) / path.removeprefix("/")).read_text("utf-8")
        return ("text/html", self._render(query)) if path == "/" else None

    def _render(self, query: Mapping[str, str]) -> str:
        page_number = int(query["page"]) if re.fullmatch("[0-9]{1,9}", query.get("page", "")) else 1
        render = on_loop(lambda: self._read(query, page_number))
        return render()

    def _read(self, query: Mapping[str, str], page_number: int) -> Callable[[], str]:
        """Copy what the view needs in one step on the I/O thread, and return a function that renders the copy."""
        service, commands = self._service, self._commands
        if not service.is_leading:
            return partial(page.standing_by, commands)
        if "run" not in query:
            return partial(page.overview, overview.rank(service.runs().values(), service.now), page_number, commands)
        run = service.runs().get(query["run"])
        if run is None:
            return partial(page.no_such_run, query["run"], commands)
        if query.get("view") == "keys":
            return self._read_keys(run, query.get("prefix", ""), page_number)
        torchrun_keys = {event.key: event.value for event in run.keys.snapshot(torchrun.DIRECTORY)}
        build_document = partial(
            report.document, status.describe(run, service.now), run.history.describe(), torchrun_keys
        )
        if query.get("view") == "members":
            return lambda: page.run_members(build_document(), page_number, commands)
        return lambda: page.run_summary(self._with_workers(build_document()), commands)

    def _read_keys(self, run: Run, prefix: str, page_number: int) -> Callable[[], str]:
        positions = run.keys.positions(prefix.lstrip("/"))  # Keys are stored without a leading slash.
        page_slice = page.Slice.nearest(page_number, len(positions))
        sizes = list(map(run.keys.size_at, positions[page_slice.rows]))
        return partial(page.run_keys, run.name, prefix, page_slice, sizes, self._commands)

    def _with_workers(self, document: report.Document) -> report.Document:
        workers = report.live_workers(document)
        document["workers"] = report.workers(workers[:MAX_WORKERS_ASKED], self._credentials)
        document["omitted"]["workers"] = len(workers) - len(document["workers"])
        return document


def on_loop(read: Callable[[], T]) -> T:
    """Call a function on the I/O thread, and wait for its result."""

    async def read_on_loop() -> T:
        return read()

    return io_loop.run(read_on_loop)
