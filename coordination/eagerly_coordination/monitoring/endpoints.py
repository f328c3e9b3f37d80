"""The coordinator's HTTP endpoints: the health check, the Prometheus metrics and the status page.

Each request has a thread of its own. It reads the state machine through `_on_loop`, because the I/O thread owns the
machine. It then queries workers and renders the page on its own thread, so that it does not delay agents.

An *agent* is a client of the coordinator, a *run* is one namespace of keys and barriers, and a *member* is an agent
that has registered as a task of its run.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from eagerly_coordination.machine import status
from eagerly_coordination.machine.effects import Effects
from eagerly_coordination.monitoring import page, report, torchrun
from eagerly_coordination.serving.service import CoordinatorService
from eagerly_core.cluster.addresses import Address
from eagerly_core.network.security import Credentials
from eagerly_core.network.web import HttpServer, histogram, metric_family
from eagerly_core.transport import io_loop
from eagerly_protos.coordination_pb2 import RunStatus, RunSummary

T = TypeVar("T")

MAX_WORKERS_ASKED = 64

_STANDING_BY = "This coordinator is standing by. The leading coordinator shows the runs."


class _Measurements:
    """The service's observer, which accumulates its counter and histograms. Only the I/O thread uses it."""

    def __init__(self) -> None:
        self.requests = Counter[str]()
        self.commits = histogram("eagerly_coordinator_commit_seconds", "How long commits to storage took.")
        self.waits = histogram("eagerly_coordinator_wait_seconds", "How long requests waited.", "command")
        self._waits_by_command = {command: self.waits.labels(command) for command in status.WAITING_COMMANDS}

    def observe_effects(self, effects: Effects) -> None:
        for command in effects.commands:
            self.requests[command] += 1
        for command, seconds in effects.waits:
            if command in self._waits_by_command:
                self._waits_by_command[command].observe(seconds)

    def observe_commit(self, seconds: float) -> None:
        self.commits.observe(seconds)


def serve(service: CoordinatorService, address: Address, credentials: Credentials) -> HttpServer:
    """Start measuring the service, and serve its health, metrics and status page. Call it on the I/O thread."""
    measurements = service.observer = _Measurements()

    def read_status(run_name: str | None) -> tuple[list[RunSummary], RunStatus | None]:
        runs, now = service.runs(), service.now
        summaries = sorted(
            (status.summarize(run, now) for run in runs.values() if not run.is_empty),
            key=lambda summary: (-summary.alive, summary.name),
        )
        run = runs.get(run_name or (summaries[0].name if summaries else ""))
        return summaries, None if run is None else status.describe(run, now)

    def list_keys(name: str, directory: str) -> dict[str, bytes]:
        run = service.runs().get(name)
        return {event.key: event.value for event in run.keys.snapshot(directory)} if run else {}

    def render_page(query: Mapping[str, str]) -> str:
        summaries, run = _on_loop(lambda: read_status(query.get("run")))
        if run is None:
            notice = "There is no such run." if "run" in query else "There are no runs yet."
            return page.render(summaries, run=None, notice=notice if service.is_leading else _STANDING_BY)
        document = report.document(run, _on_loop(lambda: list_keys(run.run, torchrun.DIRECTORY)))
        workers = [member for member in document["members"] if member["address"] and member["state"] == "alive"]
        document["workers"] = report.workers(workers[:MAX_WORKERS_ASKED], credentials)
        events = _on_loop(
            lambda: [(service.now - when, text) for when, name, text in service.log_entries if name == run.run]
        )
        return page.render(summaries, document, events=events)

    def health() -> str:
        return _on_loop(lambda: "leading" if service.is_leading else "standing by")

    return HttpServer(
        address, credentials, health, lambda: _on_loop(lambda: list(_metrics(service, measurements))), render_page
    )


def _metrics(service: CoordinatorService, measurements: _Measurements) -> Iterable[Metric]:
    def gauge(name: str, help_text: str, value: float | Mapping[str, float], label: str = "") -> Metric:
        return metric_family(GaugeMetricFamily, f"eagerly_coordinator_{name}", help_text, value, label)

    totals = status.totals(service.runs().values())
    yield gauge("leading", "Whether this coordinator serves agents.", service.is_leading)
    yield gauge("runs", "Runs that are not empty.", totals.runs)
    yield gauge("agents", "Agents in all runs, including those that are not members.", totals.agents)
    yield gauge("keys", "Keys in all runs.", totals.keys)
    yield gauge("key_bytes", "The size of all keys and values.", totals.key_bytes)
    yield gauge("queue_items", "Items in the work queues of all runs.", totals.queue_items, "state")
    yield gauge("queue_bytes", "The size of all items in work queues.", totals.queue_bytes)
    yield gauge("members", "Members of all runs.", totals.members, "state")
    yield gauge("open_waits", "Requests that are waiting.", totals.waits, "command")
    yield gauge(
        "longest_wait_seconds", "The age of the oldest waiting request.", max(service.now - totals.oldest_wait, 0.0)
    )
    yield metric_family(
        CounterMetricFamily, "eagerly_coordinator_requests", "Requests from agents.", measurements.requests, "command"
    )
    yield from measurements.waits.collect()
    yield from measurements.commits.collect()


def _on_loop(read: Callable[[], T]) -> T:
    """Call a function on the I/O thread, and wait for its result."""

    async def read_on_loop() -> T:
        return read()

    return io_loop.run(read_on_loop)
