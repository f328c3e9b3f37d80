"""A run's status as a document, and as tables. `eagerly status` and the status page both show this."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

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
ASKING_AT_ONCE = 64

Document = dict[str, Any]
Section = tuple[str, list[str], list[Any]]
"""A title, headings and rows."""


def document(run: RunStatus, torchrun_keys: Mapping[str, bytes]) -> Document:
    """Describe a run as JSON values. `torchrun_keys` are its keys below `torchrun.DIRECTORY`."""

    def member(it: Member) -> Document:
        details = {name: getattr(it, name) or None for name in ("incarnation", "address", "version", "error")}
        return {"task": it.task, "state": state_of(it), **details, "age": run.now - it.since}

    def wait(it: RunStatus.Wait) -> Document:
        return {"name": it.name, "waiters": list(it.waiters), "waited": it.waited}

    return {
        "run": run.run,
        "version": run.version,
        "recoverable": not run.strict,
        "error": run.error or None,
        "keys": run.keys,
        "members": list(map(member, run.members)),
        "unregistered": list(decode_missing(run.unregistered)),
        "torchrun": torchrun.read_jobs(torchrun_keys),
        "deaths": list(map(member, run.deaths)),
        "barriers": [{**wait(it), "missing": decode_missing(it.missing)} for it in run.barriers],
        "gets": list(map(wait, run.gets)),
        "locks": [
            {"name": it.name, "holder": it.holder, "fence": it.fence, "waiters": list(it.waiters)} for it in run.locks
        ],
    }


def workers(members: list[Document], credentials: Credentials) -> list[Document]:
    def ask(member: Document) -> Document:
        try:
            it = describe(Address.parse(member["address"]), credentials)
        except EagerlyError as error:
            return {"task": member["task"], "error": str(error), "contexts": []}
        fields = ("client", "run", "connected", "tensors", "bytes", "op", "op_age")
        return {
            "task": member["task"],
            "error": None,
            "contexts": [{name: getattr(context, name) for name in fields} for context in it.contexts],
            "variables": it.variables,
            "bytes": it.variable_bytes + sum(context.bytes for context in it.contexts),
            "memory_limit": it.memory_limit or None,
        }

    workers = [it for it in members if it["state"] == "alive" and it["address"]]
    with ThreadPoolExecutor(ASKING_AT_ONCE) as pool:
        return list(pool.map(ask, workers))


def headlines(run: Document) -> Iterator[str]:
    alive = sum(it["state"] == "alive" for it in run["members"])
    members = f"{alive:,} of {len(run['members']):,} members alive, " if run["members"] or not run["torchrun"] else ""
    yield f"Run {run['run']!r} on eagerly {run['version']}: {members}{run['keys']:,} keys"
    yield from map(torchrun.headline, run["torchrun"])
    if run["error"]:
        yield run["error"]
    if run["unregistered"]:
        yield f"Never registered: {fold_tasks(run['unregistered'])}"


def sections(run: Document) -> list[Section]:
    """Those that have any rows."""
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
            [_context_row(worker["task"], it) for worker in run["workers"] for it in worker["contexts"]],
        ),
        "Recent deaths": (
            ["task", "incarnation", "ago", "reason"],
            [(it["task"], it["incarnation"], duration(it["age"]), it["error"]) for it in run["deaths"]],
        ),
        "Open barriers": (
            ["name", "for", "waiting", "missing"],
            [(it["name"], duration(it["waited"]), _who(it), describe_missing(it["missing"])) for it in run["barriers"]],
        ),
        "Blocked gets": (
            ["key", "for", "waiting"],
            [(it["name"], duration(it["waited"]), _who(it)) for it in run["gets"]],
        ),
        "Locks": (
            ["name", "holder", "fence", "waiting"],
            [(it["name"], it["holder"], it["fence"], _who(it)) for it in run["locks"]],
        ),
    }
    return [(title, headings, rows) for title, (headings, rows) in tables.items() if rows]


def _member_rows(members: list[Document]) -> list[tuple[Any, ...]]:
    """One for each member or, in a large run, one for each state and version."""
    if len(members) <= MAX_MEMBER_ROWS:
        return [
            (
                it["task"],
                it["state"],
                duration(it["age"]),
                it["incarnation"],
                it["address"] or "",
                it["version"],
            )
            for it in members
        ]
    groups: dict[tuple[str, str], list[str]] = {}
    for it in members:
        groups.setdefault((it["state"], it["version"]), []).append(it["task"])
    return [(fold_tasks(tasks), state, "", "", "", version) for (state, version), tasks in groups.items()]


def _worker_row(it: Document) -> tuple[Any, ...]:
    if it["error"]:
        return it["task"], "?", "?", f"does not answer: {it['error']}"
    limit = f" of {decimal(it['memory_limit'])}" if it["memory_limit"] else ""
    return it["task"], len(it["contexts"]), it["variables"], decimal(it["bytes"]) + limit


def _context_row(task: str, it: Document) -> tuple[Any, ...]:
    client = it["client"] + ("" if it["connected"] else " (away)")
    activity = (it["op"], duration(it["op_age"])) if it["op"] else ("idle", "")
    return task, client, it["run"], it["tensors"], decimal(it["bytes"]), *activity


def _who(wait: Document) -> str:
    tasks = [name for name in wait["waiters"] if name.startswith("/")]
    others = [name for name in wait["waiters"] if not name.startswith("/")]
    return ", ".join(filter(None, [fold_tasks(tasks), *others]))
