"""Converts a run's status into a JSON document and into tables, for `eagerly status` and the status page.

A *run* is one namespace of keys and barriers in the coordinator, and its *members* are the tasks that have registered
in it. A member that has an address is a *worker*, which holds tensors in one *context* for each connected client.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from rich.filesize import decimal

from eagerly_coordination.agent.results import state_of
from eagerly_coordination.monitoring import torchrun
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.names import describe_missing, fold_tasks
from eagerly_core.error_wire import decode_missing
from eagerly_core.errors import EagerlyError
from eagerly_core.network.security import Credentials
from eagerly_core.text import duration
from eagerly_core.transport.describe import describe
from eagerly_protos.coordination_pb2 import Member, RunStatus

MAX_MEMBER_ROWS = 100
MAX_CONCURRENT_QUERIES = 64

Document = dict[str, Any]


class Section(NamedTuple):
    """One table of the report."""

    title: str
    headings: list[str]
    rows: list[Any]


def document(run: RunStatus, torchrun_keys: Mapping[str, bytes]) -> Document:
    """Describe a run as JSON values. Each "age" and "waited" is in seconds.

    Args:
        run: The status that the coordinator reported.
        torchrun_keys: The run's keys below `torchrun.DIRECTORY`, with their values. torchrun's launchers record
            themselves there, because they are not members.
    """

    def describe_member(member: Member) -> Document:
        details = {name: getattr(member, name) or None for name in ("incarnation", "address", "version", "error")}
        return {"task": member.task, "state": state_of(member), **details, "age": run.now - member.since}

    def describe_wait(wait: RunStatus.Wait) -> Document:
        return {"name": wait.name, "waiters": list(wait.waiters), "waited": wait.waited}

    return {
        "run": run.run,
        "version": run.version,
        "recoverable": not run.strict,
        "error": run.error or None,
        "keys": run.keys,
        "members": list(map(describe_member, run.members)),
        "unregistered": list(decode_missing(run.unregistered)),
        "torchrun": torchrun.read_jobs(torchrun_keys),
        "deaths": list(map(describe_member, run.deaths)),
        "barriers": [
            {**describe_wait(barrier), "missing": decode_missing(barrier.missing)} for barrier in run.barriers
        ],
        "gets": list(map(describe_wait, run.gets)),
        "locks": [
            {"name": lock.name, "holder": lock.holder, "fence": lock.fence, "waiters": list(lock.waiters)}
            for lock in run.locks
        ],
    }


def workers(members: list[Document], credentials: Credentials) -> list[Document]:
    """Query all live workers among `members` concurrently, for their contexts and their memory use.

    Returns:
        One document for each live worker. A worker that cannot be queried has the reason in its "error" field.
    """

    def query_worker(member: Document) -> Document:
        try:
            description = describe(Address.parse(member["address"]), credentials)
        except EagerlyError as error:
            return {"task": member["task"], "error": str(error), "contexts": []}
        # "op" is the operation that the context is running, and "op_age" is the seconds for which it has run.
        fields = ("client", "run", "connected", "tensors", "bytes", "op", "op_age")
        return {
            "task": member["task"],
            "error": None,
            "contexts": [{name: getattr(context, name) for name in fields} for context in description.contexts],
            "variables": description.variables,
            "bytes": description.variable_bytes + sum(context.bytes for context in description.contexts),
            "memory_limit": description.memory_limit or None,
        }

    live_workers = [member for member in members if member["state"] == "alive" and member["address"]]
    with ThreadPoolExecutor(MAX_CONCURRENT_QUERIES) as pool:
        return list(pool.map(query_worker, live_workers))


def headlines(run: Document) -> Iterator[str]:
    """Yield the summary lines that precede the tables of a run's document."""
    alive = sum(member["state"] == "alive" for member in run["members"])
    # A run that only torchrun's launchers use has no members, and "0 of 0 members alive" would mislead.
    members = f"{alive:,} of {len(run['members']):,} members alive, " if run["members"] or not run["torchrun"] else ""
    yield f"Run {run['run']!r} on eagerly {run['version']}: {members}{run['keys']:,} keys"
    yield from map(torchrun.headline, run["torchrun"])
    if run["error"]:
        yield run["error"]
    if run["unregistered"]:
        yield f"Never registered: {fold_tasks(run['unregistered'])}"


def sections(run: Document) -> list[Section]:
    """Return the non-empty tables of a run's document.

    `document` does not query workers, so the caller must first set `run["workers"]` to the result of `workers()`.
    """
    # A "for" column holds a duration: how long the row's state, op or wait has lasted.
    tables: dict[str, tuple[list[str], list[Any]]] = {
        "Members": (
            ["task", "state", "for", "incarnation", "address", "version"],
            _member_rows(run["members"]),
        ),
        "torchrun nodes": (
            ["job", "node", "state", "launcher"],
            [
                (job["id"], node["node"], node["state"], node["launcher"])
                for job in run["torchrun"]
                for node in job["nodes"][:MAX_MEMBER_ROWS]
            ],
        ),
        "Workers": (["task", "contexts", "variables", "memory"], list(map(_worker_row, run["workers"]))),
        "Contexts": (
            ["task", "client", "run", "tensors", "memory", "op", "for"],
            [_context_row(worker["task"], context) for worker in run["workers"] for context in worker["contexts"]],
        ),
        "Recent deaths": (
            ["task", "incarnation", "ago", "reason"],
            [(death["task"], death["incarnation"], duration(death["age"]), death["error"]) for death in run["deaths"]],
        ),
        "Open barriers": (
            ["name", "for", "waiting", "missing"],
            [
                (
                    barrier["name"],
                    duration(barrier["waited"]),
                    _waiters_text(barrier),
                    describe_missing(barrier["missing"]),
                )
                for barrier in run["barriers"]
            ],
        ),
        "Blocked gets": (
            ["key", "for", "waiting"],
            [(get["name"], duration(get["waited"]), _waiters_text(get)) for get in run["gets"]],
        ),
        "Locks": (
            ["name", "holder", "fence", "waiting"],
            [(lock["name"], lock["holder"], lock["fence"], _waiters_text(lock)) for lock in run["locks"]],
        ),
    }
    return [Section(title, headings, rows) for title, (headings, rows) in tables.items() if rows]


def _member_rows(members: list[Document]) -> list[tuple[Any, ...]]:
    """Return a row for each member or, in a large run, a row for each combination of state and version."""
    if len(members) <= MAX_MEMBER_ROWS:
        return [
            (
                member["task"],
                member["state"],
                duration(member["age"]),
                member["incarnation"],
                member["address"] or "",
                member["version"],
            )
            for member in members
        ]
    groups: dict[tuple[str, str], list[str]] = {}
    for member in members:
        groups.setdefault((member["state"], member["version"]), []).append(member["task"])
    return [(fold_tasks(tasks), state, "", "", "", version) for (state, version), tasks in groups.items()]


def _worker_row(worker: Document) -> tuple[Any, ...]:
    if worker["error"]:
        return worker["task"], "?", "?", f"does not answer: {worker['error']}"
    limit = f" of {decimal(worker['memory_limit'])}" if worker["memory_limit"] else ""
    return worker["task"], len(worker["contexts"]), worker["variables"], decimal(worker["bytes"]) + limit


def _context_row(task: str, context: Document) -> tuple[Any, ...]:
    client = context["client"] + ("" if context["connected"] else " (away)")
    activity = (context["op"], duration(context["op_age"])) if context["op"] else ("idle", "")
    return task, client, context["run"], context["tensors"], decimal(context["bytes"]), *activity


def _waiters_text(wait: Document) -> str:
    """List who waits for a barrier, key or lock: first the tasks, as ranges, and then the clients that have no task."""
    # Only a task's name, such as "/job:worker/task:0", starts with a slash.
    tasks = [name for name in wait["waiters"] if name.startswith("/")]
    others = [name for name in wait["waiters"] if not name.startswith("/")]
    return ", ".join(filter(None, [fold_tasks(tasks), *others]))
