"""The state of a job that runs on several machines, and the rules by which it changes. This module does no I/O.

A *node* is one `eagerly run` process, normally one on each machine. An *attempt* is one start of all tasks on a fixed
list of nodes. Each attempt's tasks get a new *run*, which is a namespace of keys in the coordinator, and the nodes
themselves meet in the run that `--run` names. Each node publishes a `Node` record, and all nodes share one `JobState`,
which moves through phases:

    forming ──► running ──► succeeded
      │  ▲         │
      │  └─────────┘  a task failed, or a node was lost or joined
      ▼
    failed

An attempt starts only when each of its nodes has reported that it is ready, which means that its earlier tasks have
ended. So two attempts never overlap on a node.

When a node is lost, the tasks of the other nodes usually fail before the loss is detected. A failure is therefore
counted against the limit on restarts only at the end of the forming phase, once every node is either ready or lost.
"""

import dataclasses
import json
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from eagerly_core import errors

FORMAT = 1
DIRECTORY = "eagerly-run"
"""The directory of the launchers' keys, in the run where they meet."""
STATE_KEY = f"{DIRECTORY}/state"
MAX_NODES = 1024
MAX_TASKS = 4096
"""TF_CONFIG lists every task, and Linux limits an environment variable to 128 KiB."""


@dataclass(frozen=True)
class Rules:
    """The flags on which all nodes of a job must agree."""

    min_nodes: int
    max_nodes: int
    restart: Literal["one", "all"]
    max_restarts: int

    def __str__(self) -> str:
        nodes = f"{self.min_nodes}" if self.min_nodes == self.max_nodes else f"{self.min_nodes}:{self.max_nodes}"
        return f"--nnodes {nodes} --restart {self.restart} --max-restarts {self.max_restarts}"


@dataclass(frozen=True)
class Node:
    """What one node publishes about itself.

    Attributes:
        id: A random string that identifies the node's process.
        name: The machine's host name and the process id, for messages.
        host: The address at which other machines reach this one.
        coordinator_host: The IP address at which this node reaches the coordinator, if it is known.
        jobs: The number of tasks that this node runs in each job.
        arrival: The node's position in the order of joining.
        attempt_run: The `JobState.run` of the attempt to which the remaining fields refer.
        ports: Free ports for that attempt: one for torch's store, one for JAX's service, and then one for each task.
        exit_status: None until the node's tasks have all succeeded (0) or one has failed (its status).
        failure: A description of that failure.
    """

    id: str
    name: str
    host: str
    coordinator_host: str | None
    jobs: dict[str, int]
    arrival: int = 0
    attempt_run: str = ""
    ports: list[int] = dataclasses.field(default_factory=list)
    exit_status: int | None = None
    failure: str = ""


@dataclass(frozen=True)
class JobState:
    """The state that all nodes of a job share.

    Attributes:
        rules: The flags of the node that created the job.
        run: The namespace in the coordinator that the attempt's tasks use. It is unique, so it identifies the attempt.
        attempt: The attempt's number, from 1.
        phase: See the diagram above.
        nodes: The attempt's nodes in order of rank. While the job is forming, they are those of the previous attempt.
        finished: The ids of the nodes whose tasks have all succeeded in this attempt.
        restarts: How many failures have been counted against `rules.max_restarts`.
        reason: Why the previous attempt ended, or why the job failed.
        exit_status: The status of the task whose failure ended the previous attempt, or 0 if no task failed.
    """

    rules: Rules
    run: str
    attempt: int = 1
    phase: Literal["forming", "running", "succeeded", "failed"] = "forming"
    nodes: list[Node] = dataclasses.field(default_factory=list)
    finished: list[str] = dataclasses.field(default_factory=list)
    restarts: int = 0
    reason: str = ""
    exit_status: int = 0

    @property
    def has_ended(self) -> bool:
        """Whether the job has succeeded or failed, after which its state never changes."""
        return self.phase in ("succeeded", "failed")

    def describe(self) -> str:
        """Return a sentence about the job for `eagerly status`."""
        if self.phase == "forming":
            return f"eagerly run: waiting to start attempt {self.attempt}{self.reason and f', because {self.reason}'}."
        if self.phase == "failed":
            return f"eagerly run: the job has failed: {self.reason}"
        names = ", ".join(node.name for node in self.nodes)
        verb = "started" if self.phase == "running" else "succeeded"
        return f"eagerly run: attempt {self.attempt} {verb} on {names}. For its tasks, pass --run {self.run}"

    def is_running_on(self, node_id: str) -> bool:
        """Return whether an attempt is running and includes the node."""
        return self.phase == "running" and any(node.id == node_id for node in self.nodes)

    def lost_nodes(self, live_ids: Collection[str]) -> list[Node]:
        """Return the attempt's nodes that are no longer live, except those whose tasks had already succeeded."""
        return [node for node in self.nodes if node.id not in live_ids and node.id not in self.finished]


def new_job(name: str, rules: Rules) -> JobState:
    """Return the first state of a job whose nodes meet in the run `name`."""
    return JobState(rules, _attempt_run(name, attempt=1))


def advance(name: str, state: JobState, live: Mapping[str, Node], is_settled: bool) -> JobState:
    """Return the job's next state, which equals `state` if nothing has to change.

    Args:
        name: The run in which the nodes meet.
        state: The current state.
        live: The latest record of each live node, by id.
        is_settled: Whether no node has joined recently. Until then, a job with room for more nodes waits for them.
    """
    may_start = is_settled or len(live) >= state.rules.max_nodes
    if state.phase == "forming":
        return _advance_forming(state, live, may_start)
    if state.phase == "running":
        return _advance_running(name, state, live, may_start)
    return state


def _advance_forming(state: JobState, live: Mapping[str, Node], may_start: bool) -> JobState:
    rules, previous_ids = state.rules, {node.id for node in state.nodes}
    # The nodes of the previous attempt keep their places, and any places that are left go in order of arrival.
    chosen = sorted(live.values(), key=lambda node: (node.id not in previous_ids, node.arrival))[: rules.max_nodes]
    if any(node.attempt_run != state.run for node in chosen):
        return state  # That node has not yet reported that it is ready for this attempt.
    uses_restart = state.exit_status != 0 and not state.lost_nodes(live)
    # With `--restart one`, a node reports a failure only after it has used up that task's restarts itself.
    if uses_restart and (rules.restart == "one" or state.restarts >= rules.max_restarts):
        return replace(state, phase="failed")
    if len(chosen) < rules.min_nodes or not may_start:
        return state
    if problem := _size_problem(chosen):
        return replace(state, phase="failed", reason=problem, exit_status=1)
    by_rank = sorted(chosen, key=lambda node: (not node.jobs.get("chief"), node.arrival))
    return replace(state, phase="running", nodes=by_rank, finished=[], restarts=state.restarts + uses_restart)


def _advance_running(name: str, state: JobState, live: Mapping[str, Node], may_start: bool) -> JobState:
    reports = [live[node.id] for node in state.nodes if node.id in live and live[node.id].attempt_run == state.run]
    state = replace(state, finished=sorted({*state.finished, *(node.id for node in reports if node.exit_status == 0)}))
    if len(state.finished) == len(state.nodes):
        return replace(state, phase="succeeded")
    has_room = len(state.nodes) < state.rules.max_nodes
    exit_status = 0
    if lost := state.lost_nodes(live):
        reason = f"the node {lost[0].name} was lost"
    elif failed := next((node for node in reports if node.exit_status), None):
        reason, exit_status = failed.failure, failed.exit_status or 0
    elif len(live) > len(state.nodes) and has_room and may_start and not state.finished:
        newcomer = live[min(live.keys() - {node.id for node in state.nodes})]
        reason = f"the node {newcomer.name} joined"
    else:
        return state
    attempt = state.attempt + 1
    return replace(
        state, phase="forming", attempt=attempt, run=_attempt_run(name, attempt), reason=reason, exit_status=exit_status
    )


def _size_problem(nodes: list[Node]) -> str | None:
    """Say why these nodes cannot form a job, or return None if they can."""
    if (chiefs := sum(node.jobs.get("chief", 0) for node in nodes)) > 1:
        return f"There can be only one chief, not {chiefs}. Pass --job chief=1 on one node only."
    if (tasks := sum(sum(node.jobs.values()) for node in nodes)) > MAX_TASKS:
        return f"A job has at most {MAX_TASKS:,} tasks, not {tasks:,}."
    return None


def _attempt_run(name: str, attempt: int) -> str:
    return f"{name}.{attempt}-{secrets.token_hex(3)}"


def encode(record: Node | JobState) -> bytes:
    """Serialise a record as JSON, with the format's version."""
    return json.dumps({"format": FORMAT, **dataclasses.asdict(record)}).encode()


def decode_node(data: bytes) -> Node:
    """Parse an encoded `Node`, or raise FailedPreconditionError."""
    return Node(**_read_fields(data, Node))


def decode_state(data: bytes) -> JobState:
    """Parse an encoded `JobState`, or raise FailedPreconditionError."""
    fields = _read_fields(data, JobState)
    fields.update(rules=Rules(**fields["rules"]), nodes=[Node(**node) for node in fields["nodes"]])
    return JobState(**fields)


def _read_fields(data: bytes, record_class: type[Node | JobState]) -> dict[str, Any]:
    try:
        fields = json.loads(data)
    except ValueError:
        fields = None
    names = {field.name for field in dataclasses.fields(record_class)}
    if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT or fields.keys() != names:
        raise errors.FailedPreconditionError(
            f"This run holds a launcher's record that is not in format {FORMAT}. Use the same version of eagerly on "
            "every node, or choose another --run."
        )
    return fields
