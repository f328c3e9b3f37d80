"""Shares a job's state among its nodes, through keys in the coordinator.

A *node* is one `eagerly run` process, and an *attempt* is one start of all tasks. `job_state.py` has the records and
the rules. The nodes meet in one *run*, which is a namespace of keys. Each node keeps its record in an ephemeral key,
which the coordinator deletes when the node dies, and watches the other nodes' records and the job's state.

The live node that arrived first applies the rules and writes the new state. It holds nothing that the others lack, so
the next node takes over when it is lost. Writes use compare-and-swap, in case two nodes briefly both take that role.

A coordinator that restarts from its state file only delays these calls. If it restarts without its state, each node
connects again and writes back what it remembers, and the tasks keep running.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import NamedTuple

from eagerly.processes import job_state, node_environment
from eagerly.processes.job_state import DIRECTORY, STATE_KEY, JobState, Node, Rules
from eagerly_coordination.agent import requests
from eagerly_coordination.agent.blocking import Agent
from eagerly_coordination.agent.joining import connection_of
from eagerly_coordination.agent.results import Event
from eagerly_core import errors
from eagerly_core.network.security import TLS
from eagerly_core.network.tokens import Tokens

SETTLE_S = 3.0
"""How long after a node's arrival an elastic job waits for further nodes, so that it does not restart for each one."""
RECONNECT_GRACE_S = 10.0
"""How long a node that had to connect again waits for the other nodes to do so, before it counts them as lost."""

_NODES, _ARRIVALS_KEY = f"{DIRECTORY}/nodes", f"{DIRECTORY}/arrivals"
_POLL_S = 0.2


class Meeting(NamedTuple):
    """Where the nodes of a job meet: the coordinator's address, the run's name, and the credentials."""

    address: str
    run: str
    token: Tokens
    tls: TLS | None

    def connect(self, run: str, jobs: dict[str, int] | None = None) -> Agent:
        """Connect to a run. The agent waits for an unreachable coordinator, because the launcher has the deadline."""
        return Agent(self.address, run=run, jobs=jobs, token=self.token, tls=self.tls, timeout=None)


class View(NamedTuple):
    """The job's state and the records of its live nodes, as one node last saw them."""

    state: JobState
    live: dict[str, Node]


class Rendezvous:
    """One node's link to its job. No method but `close` waits for the coordinator.

    The rendezvous thread makes all calls to the coordinator and writes every attribute, except that `publish` writes
    `_node` and `close` writes `_is_closed`. A second thread only moves the watch's events into `_inbox`.

    Args:
        meeting: Where the nodes meet.
        rules: This node's flags, which must equal those of the job.
        node: This node's first record.
        on_change: Called on the rendezvous thread after `view` or `error` has changed.

    Attributes:
        view: The latest view, or None until this node has joined.
        error: The error that has ended the rendezvous thread, if any.
    """

    def __init__(self, meeting: Meeting, rules: Rules, node: Node, on_change: Callable[[], object]) -> None:
        self._meeting, self._rules, self._node, self._on_change = meeting, rules, node, on_change
        self.view: View | None = None
        self.error: Exception | None = None
        self._inbox: SimpleQueue[Event | errors.EagerlyError | None] = SimpleQueue()  # None only wakes the thread.
        self._agent: Agent | None = None
        self._attempt_agent: Agent | None = None  # Declares the tasks of the attempt's run, and keeps that run alive.
        self._is_closed = False
        threading.Thread(target=self._run, name="eagerly-rendezvous", daemon=True).start()

    @property
    def is_connected(self) -> bool:
        """Whether the coordinator can be reached. If not, `view` may be out of date."""
        return self._agent is not None and connection_of(self._agent).is_connected

    def publish(self, node: Node) -> None:
        """Replace this node's record. The other nodes see it as soon as the coordinator can be reached."""
        self._node = node
        self._inbox.put(None)

    def close(self) -> None:
        """Leave the job, so that the other nodes see at once that this node has gone."""
        self._is_closed = True
        self._close_agents()

    def _close_agents(self) -> None:
        for agent in (self._agent, self._attempt_agent):
            if agent is not None:
                agent.close()

    def _run(self) -> None:
        try:
            self._agent = self._meeting.connect(self._meeting.run)
            arrival, state = self._join(self._agent)
            trust_absences_at = 0.0  # On the first connection, a node that is absent has really gone.
            while not self._is_closed:
                # These errors mean that the coordinator has evicted this node or lost its state, or that the watch has
                # missed events. The remedy for each is a new agent.
                with contextlib.suppress(errors.AbortedError, errors.OutOfRangeError):
                    self._follow(self._agent, arrival, self.view.state if self.view else state, trust_absences_at)
                self._close_agents()
                self._agent, self._attempt_agent = self._meeting.connect(self._meeting.run), None
                trust_absences_at = time.monotonic() + RECONNECT_GRACE_S
        except Exception as error:
            self.error = error
            self._on_change()

    def _join(self, agent: Agent) -> tuple[int, JobState]:
        """Join the run's job, or create a job if the run has no live node. Return this node's arrival and the state."""
        while True:
            with agent.lock(DIRECTORY, timeout=None):
                stored = agent.try_get(STATE_KEY)
                state = None if stored is None else job_state.decode_state(stored)
                if state is None or not agent.list(_NODES):
                    state = job_state.new_job(self._meeting.run, self._rules)
                    agent.insert(STATE_KEY, job_state.encode(state), overwrite=True)
                if not state.has_ended:
                    if state.rules != self._rules:
                        raise errors.InvalidArgumentError(
                            f"The other nodes of the run {self._meeting.run!r} have `{state.rules}`, but this one has "
                            f"`{self._rules}`. Pass the same flags on every node, or choose another --run."
                        )
                    node = replace(self._node, arrival=agent.increment(_ARRIVALS_KEY))
                    agent.insert(f"{_NODES}/{node.id}", job_state.encode(node), ephemeral=True)
                    return node.arrival, state
            time.sleep(_POLL_S)  # The nodes of an earlier job are still reading its result, and are about to leave.

    def _follow(self, agent: Agent, arrival: int, state: JobState, trust_absences_at: float) -> None:
        """Publish this node's record, update `view` and apply the rules, until the agent fails or is closed.

        Args:
            agent: The connection to the run.
            arrival: This node's position in the order of joining.
            state: The last known state, which is written back if the coordinator has none.
            trust_absences_at: The `time.monotonic()` before which a missing node may just be reconnecting.
        """
        inbox = self._inbox = SimpleQueue()
        watch = agent.watch(DIRECTORY)
        # The watch does not mark the end of its snapshot. The event for this write comes after the snapshot.
        marker_key, has_snapshot = f"{DIRECTORY}/watching/{self._node.id}", False
        agent.insert(marker_key, "", overwrite=True, ephemeral=True)
        threading.Thread(target=_pump, args=(watch, inbox), name="eagerly-rendezvous-watch", daemon=True).start()
        live: dict[str, Node] = {}
        stored: bytes | None = None
        published: Node | None = None
        last_arrival_at = time.monotonic()
        while True:
            for event in _drain(inbox):
                if event.key == marker_key:
                    has_snapshot = True
                elif event.key == STATE_KEY:
                    stored = event.value
                    state = state if stored is None else job_state.decode_state(stored)
                elif event.key.startswith(f"{_NODES}/"):
                    node_id = event.key.removeprefix(f"{_NODES}/")
                    if event.value is None:
                        live.pop(node_id, None)
                        continue
                    if node_id not in live:
                        last_arrival_at = time.monotonic()
                    live[node_id] = job_state.decode_node(event.value)
            if not has_snapshot:
                continue
            node = replace(self._node, arrival=arrival)
            if stored is None:  # The coordinator has lost the state. Write it back, unless another node just has.
                agent.compare_and_swap(STATE_KEY, None, job_state.encode(state))
            if node != published or node.id not in live:
                agent.insert(f"{_NODES}/{node.id}", job_state.encode(node), overwrite=True, ephemeral=True)
                published = node
            self._show(View(state, dict(live)))
            now = time.monotonic()
            first = min(live.values(), key=lambda other: (other.arrival, other.id), default=None)
            if not state.lost_nodes(live):
                trust_absences_at = now  # Every node is back.
            if stored and first and first.id == node.id and now >= trust_absences_at:
                following = job_state.advance(self._meeting.run, state, live, now - last_arrival_at >= SETTLE_S)
                if following != state:
                    self._write(agent, stored, state, following)

    def _write(self, agent: Agent, stored: bytes, state: JobState, following: JobState) -> None:
        """Replace the state, unless another node has. When an attempt starts, remove the previous attempt's run."""
        if following.exit_status and (state.phase, following.phase) == ("running", "forming"):
            following = replace(following, reason=following.reason + self._describe_first_error(state))
        is_written = agent.compare_and_swap(STATE_KEY, stored, job_state.encode(following))
        if is_written and state.nodes and (state.phase, following.phase) == ("forming", "running"):
            previous_run = state.nodes[0].attempt_run  # A forming job still lists the nodes of the previous attempt.
            # Removing that run also evicts the agents of any task that is still running on a node that was cut off.
            with contextlib.suppress(errors.NotFoundError):
                connection_of(agent).ask(requests.remove_run(previous_run, force=True))

    def _describe_first_error(self, state: JobState) -> str:
        """Return a clause about the first error that a task's own agent reported in the attempt, or else "".

        A task reports its error before it exits, so the peers that it causes to fail can exit sooner than it does.
        """
        if self._attempt_agent is None or self._attempt_agent.run != state.run:
            return ""
        deaths = connection_of(self._attempt_agent).ask(requests.status()).deaths
        return f" (the first error was in {deaths[0].task}: {deaths[0].error[:200]})" if deaths else ""

    def _show(self, view: View) -> None:
        """Pass a view to the launcher. If the view will make it start tasks, first declare their jobs' sizes."""
        state, previous = view.state, self._attempt_agent
        if state.is_running_on(self._node.id) and (previous is None or previous.run != state.run):
            self._attempt_agent = self._meeting.connect(state.run, node_environment.total_jobs(state.nodes))
            if previous is not None:
                previous.close()
        if view != self.view:
            self.view = view
            self._on_change()


def _pump(watch: Iterator[Event], inbox: SimpleQueue[Event | errors.EagerlyError | None]) -> None:
    """Put each of a watch's events in the inbox, and then the error that ends the watch."""
    try:
        for event in watch:
            inbox.put(event)
    except errors.EagerlyError as error:
        inbox.put(error)


def _drain(inbox: SimpleQueue[Event | errors.EagerlyError | None]) -> Iterator[Event]:
    """Wait briefly for the inbox to fill, and then yield all of its events. Raise an error that it holds."""
    with contextlib.suppress(Empty):
        item = inbox.get(timeout=_POLL_S)
        while True:
            if isinstance(item, errors.EagerlyError):
                raise item
            if item is not None:
                yield item
            item = inbox.get_nowait()
