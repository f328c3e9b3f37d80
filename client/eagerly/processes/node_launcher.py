"""Runs one machine's share of a job whose tasks start and stop together, as with `eagerly run --nnodes`.

A *node* is one `eagerly run` process, and an *attempt* is one start of all tasks on all nodes. The nodes agree on the
job's state through `rendezvous.py`, which keeps it in the *coordinator*, eagerly's server for keys. A *spare* is a node
for which the job has no room, and a *standby* is a process that `--preload` starts ahead of its task. This module makes
the local processes match that state: it runs tasks while the state has a running attempt that includes this node, and
otherwise stops them and reports that the node is ready.

The main thread never waits for the coordinator. So tasks keep running, and signals are handled, while it is down.
"""

import contextlib
import math
import os
import secrets
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue

from eagerly.processes import forwarding, node_environment
from eagerly.processes.children import Child, describe_exit
from eagerly.processes.job_state import JobState, Node, Rules
from eagerly.processes.rendezvous import Meeting, Rendezvous, View
from eagerly.processes.standby import Standby
from eagerly.processes.supervisor import Supervisor
from eagerly_coordination.agent.joining import parse_addresses
from eagerly_core import environment, errors
from eagerly_core.cluster.names import fold_tasks
from eagerly_core.cluster.ports import PortReservation
from eagerly_core.network import tokens
from eagerly_core.text import printable

STANDBY_DELAY_S = 3.0
"""How long after an attempt's start the next standbys start, so that their imports do not slow the tasks' start."""
REMINDER_S = 30.0

_QUIET_WAIT_S = 1.0  # A wait for the coordinator, or for nodes to stop their tasks, is reported only after this long.
_POLL_S = 0.2  # The kernel may deliver a signal to another thread without waking the main thread.


@dataclass(frozen=True)
class NodeOptions:
    """The flags that concern only this node.

    Attributes:
        command: The program of each task, and its arguments.
        standby_command: With --preload, the command of a process that imports modules before it becomes a task.
        jobs: The number of tasks that this node runs in each job.
        advertise: The host at which other machines reach this one, or None to find it out.
        join_timeout_s: How long a node that has no running tasks waits for missing nodes or for the coordinator.
        stop_timeout_s: The time between SIGTERM and SIGKILL.
    """

    command: list[str]
    standby_command: list[str] | None
    jobs: dict[str, int]
    advertise: str | None
    join_timeout_s: float
    stop_timeout_s: float


class NodeLauncher:
    """Supervises the tasks of one node. The main thread owns its state. Other threads call `_wake` and `_spawn`."""

    def __init__(self, meeting: Meeting, rules: Rules, options: NodeOptions) -> None:
        self._meeting, self._rules, self._options = meeting, rules, options
        self._task_count = sum(options.jobs.values())
        self._environment = {**forwarding.inherited_environment(self._task_count), **_meeting_environment(meeting)}
        host, coordinator_host = _find_hosts(meeting.address, options.advertise)
        name = f"{socket.gethostname()} (pid {os.getpid()})"
        self._node = Node(secrets.token_hex(8), name, host, coordinator_host, options.jobs)
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._stop_signals: list[int] = []
        self._supervisor: Supervisor[Child] | None = None  # The supervisor of the attempt whose tasks have started.
        self._standbys: list[Standby] = []
        self._ports: list[PortReservation] = []
        self._rendezvous = Rendezvous(meeting, rules, self._node, self._wake)

    def run(self) -> int:
        """Take part in the job until it ends or a stop signal arrives, and return the launcher's exit status."""
        forwarding.handle_forwarded_signals(self._forward_signal)
        try:
            self._start_standbys()
            while (state := self._wait_for_attempt()) is not None:
                if state.has_ended:
                    if state.phase == "succeeded":
                        if all(node.id != self._node.id for node in state.nodes):
                            _notify("the job has succeeded on the other nodes, and did not need this spare")
                        return 0
                    _notify(f"the job has failed: {state.reason}")
                    return state.exit_status
                if (status := self._run_attempt(state)) is not None:
                    return status
            return forwarding.shell_status(-self._stop_signals[0])
        finally:
            for standby in self._standbys:
                standby.discard()
            self._rendezvous.close()

    def _wait_for_attempt(self) -> JobState | None:
        """Wait until an attempt includes this node or the job has ended. Return None after a stop signal."""
        began_at = idle_since = time.monotonic()
        reported, reported_at = "", -math.inf
        while not self._stop_signals:
            view, now = self._view(), time.monotonic()
            if view is not None:
                if view.state.has_ended or view.state.is_running_on(self._node.id):
                    return view.state
                # --join-timeout limits only a wait for something that is missing. It does not limit the wait of a
                # spare, or the short wait for further nodes when enough are ready.
                ready = [node for node in view.live.values() if node.attempt_run == view.state.run]
                are_all_ready = len(ready) == len(view.live) >= self._rules.min_nodes
                if self._rendezvous.is_connected and (view.state.phase == "running" or are_all_ready):
                    idle_since = now
                if view.state.phase == "forming" and self._node.attempt_run != view.state.run:
                    self._report_ready(view.state)
            progress, is_urgent = self._describe_wait(view)
            if now - idle_since >= self._options.join_timeout_s:
                raise errors.DeadlineExceededError(
                    f"Gave up after {self._options.join_timeout_s:g} s of waiting {printable(progress)}. Check that "
                    "the coordinator is up and that every node has the same --coordinator and --run, and the TLS "
                    "flags that the coordinator needs, or raise --join-timeout."
                )
            is_due = progress != reported or now - reported_at >= REMINDER_S
            if is_due and (is_urgent or now - began_at >= _QUIET_WAIT_S):
                _notify(f"waiting {progress}")
                reported, reported_at = progress, now
            self._sleep()
        return None

    def _describe_wait(self, view: View | None) -> tuple[str, bool]:
        """Return the words that follow "waiting", and whether to print them even if the wait has only just begun."""
        if view is None:
            return f"to join the run {self._meeting.run!r} at {self._meeting.address}", False
        if not self._rendezvous.is_connected:
            return f"for the coordinator at {self._meeting.address}", False
        (state, live), rules = view, self._rules
        if state.phase == "running":
            if len(state.nodes) < rules.max_nodes and not state.finished:
                return f"to be added to the job, which runs on {_nodes(len(state.nodes))}", False
            return f"as a spare, while the job runs on {_nodes(len(state.nodes))}", True
        if (missing := rules.min_nodes - len(live)) > 0:
            present = _list_names(list(live.values()))
            lost = f"; lost: {_list_names(nodes)}" if (nodes := state.lost_nodes(live)) else ""
            return f"for {_nodes(missing, 'more ')} ({len(live)} of {rules.min_nodes} here: {present}{lost})", True
        if busy := [node for node in live.values() if node.attempt_run != state.run]:
            return f"for {_list_names(busy)} to stop the previous tasks", False
        return f"briefly for further nodes ({len(live)} of at most {rules.max_nodes} here)", False

    def _report_ready(self, state: JobState) -> None:
        """Offer new ports for an attempt, so that a leftover task of an earlier attempt cannot reach the new tasks."""
        self._ports = [PortReservation() for _ in range(node_environment.SERVICE_PORTS + self._task_count)]
        ports = [reservation.port for reservation in self._ports]
        self._publish(replace(self._node, attempt_run=state.run, ports=ports, exit_status=None, failure=""))

    def _run_attempt(self, state: JobState) -> int | None:
        """Run this node's tasks until the attempt is over or a stop signal arrives.

        Returns:
            The tasks' exit status if a signal stopped them after they had all started, and otherwise None.
        """
        variables = node_environment.task_environments(state, self._node.id)
        _notify(
            f"attempt {state.attempt} starts on {_nodes(len(state.nodes))}, in the run {state.run}, after "
            f"{state.restarts} of {self._rules.max_restarts} restarts. This node runs {fold_tasks(variables)}"
        )
        supervisor = self._supervisor = Supervisor(
            lambda task, on_exit: self._spawn(task, variables[task], on_exit),
            self._rules.max_restarts if self._rules.restart == "one" else 0,
        )
        try:
            # Holding the lock keeps an early failure from being restarted, on another thread, during this loop.
            with supervisor.changed:
                for task in variables:
                    if not self._stop_signals:
                        supervisor.start(task)
                        if self._stop_signals:  # The handler may have run before the supervisor knew the new process.
                            supervisor.children[task].signal_group(self._stop_signals[0])
            self._watch_tasks(state, supervisor)
            supervisor.disable_restarts()
            if not self._stop_signals:
                supervisor.signal_all(signal.SIGTERM)
            supervisor.signal_all(signal.SIGCONT)  # A paused process cannot handle a signal.
            supervisor.wait(lambda: not supervisor.running or len(self._stop_signals) > 1, self._options.stop_timeout_s)
        finally:
            supervisor.stop()
            self._supervisor = None
        if not self._stop_signals or len(supervisor.children) < len(variables):
            return None
        exit_status, _ = _outcome(supervisor)
        return exit_status or 0

    def _watch_tasks(self, attempt: JobState, supervisor: Supervisor[Child]) -> None:
        """Publish the outcome of this node's tasks, and return when the attempt is over or a stop signal arrives."""
        started_at = connected_at = time.monotonic()
        has_published = has_reported_outage = False
        while not self._stop_signals:
            view, now = self._view(), time.monotonic()
            assert view is not None
            if view.state.phase == "succeeded":
                return
            if view.state.run != attempt.run:  # Each attempt has its own run, so this attempt is over.
                _notify(f"stopping all tasks, because {view.state.reason or 'the job is forming again'}")
                return
            exit_status, failure = _outcome(supervisor)
            if exit_status is not None and not has_published:
                has_published = True
                self._publish(replace(self._node, attempt_run=attempt.run, exit_status=exit_status, failure=failure))
            if self._rendezvous.is_connected:
                if has_reported_outage:
                    _notify("the coordinator is back")
                connected_at, has_reported_outage = now, False
            elif exit_status is not None and now - connected_at >= self._options.join_timeout_s:
                raise errors.DeadlineExceededError(
                    f"Could not tell the other nodes that {failure or 'the tasks here have succeeded'}. Check the "
                    f"coordinator at {self._meeting.address}."
                )
            elif now - connected_at >= _QUIET_WAIT_S and not has_reported_outage:
                _notify(f"cannot reach the coordinator at {self._meeting.address}. The tasks keep running meanwhile")
                has_reported_outage = True
            if exit_status is None and now - started_at >= STANDBY_DELAY_S:
                self._start_standbys()
            self._sleep()

    def _spawn(self, task: str, variables: dict[str, str], on_exit: Callable[[Child], None]) -> Child:
        """Start a task's process. With `--restart one`, the thread that waited for a failed process calls this too."""

        def on_exit_and_wake(child: Child) -> None:
            on_exit(child)
            self._wake()

        assert self._supervisor is not None
        if previous := self._supervisor.children.get(task):
            forwarding.print_restart(task, previous.exit_code, has_peers=variables["WORLD_SIZE"] != "1")
        if self._standbys and (child := self._standbys.pop().become(task, variables, on_exit_and_wake)):
            return child
        return forwarding.start_task(task, self._options.command, self._environment | variables, on_exit_and_wake)

    def _start_standbys(self) -> None:
        while self._options.standby_command and len(self._standbys) < self._task_count:
            self._standbys.append(Standby(self._options.standby_command, self._environment))

    def _forward_signal(self, number: int, _: object) -> None:
        if number in forwarding.STOP_SIGNALS:
            self._stop_signals.append(number)
        if self._supervisor is not None:
            if self._stop_signals:
                self._supervisor.disable_restarts()
            self._supervisor.signal_all(number)
        self._wake()

    def _view(self) -> View | None:
        if self._rendezvous.error is not None:
            raise self._rendezvous.error
        return self._rendezvous.view

    def _publish(self, node: Node) -> None:
        self._node = node
        self._rendezvous.publish(node)

    def _wake(self) -> None:
        self._wakeups.put(None)

    def _sleep(self) -> None:
        with contextlib.suppress(Empty):
            self._wakeups.get(timeout=_POLL_S)


def _outcome(supervisor: Supervisor[Child]) -> tuple[int | None, str]:
    """Return the status and a description of the first failure. Without one, the status is None while tasks run."""
    with supervisor.changed:
        ended = {task: child for task, child in supervisor.children.items() if task not in supervisor.running}
        if failed := [task for task, child in ended.items() if child.exit_code]:
            first = min(failed, key=lambda task: ended[task].ended_at)
            code = ended[first].exit_code or 0
            return forwarding.shell_status(code), f"{first} {describe_exit(code)}"
        return None if supervisor.running else 0, ""


def _find_hosts(coordinator: str, advertise: str | None) -> tuple[str, str | None]:
    """Return this node's host and the coordinator's IP address, which is None if there is no route to it yet."""
    try:
        own_host, coordinator_host = node_environment.find_route(parse_addresses(coordinator))
    except errors.UnavailableError:
        if advertise is None:
            raise
        return advertise, None
    return advertise or own_host, coordinator_host


def _meeting_environment(meeting: Meeting) -> dict[str, str]:
    """Return the variables with which a task reaches the coordinator."""
    variables = {
        environment.COORDINATOR: meeting.address,
        **tokens.child_environment(meeting.token),
        "EAGERLY_PARENT_RUN": meeting.run,
    }
    if tls := meeting.tls:
        files = {environment.TLS_CA: tls.ca, environment.TLS_CERT: tls.cert, environment.TLS_KEY: tls.key}
        variables |= {name: os.path.abspath(path) for name, path in files.items() if path}
    return variables


def _nodes(count: int, adjective: str = "") -> str:
    return f"{count} {adjective}node{'' if count == 1 else 's'}"


def _list_names(nodes: list[Node]) -> str:
    names = [node.name for node in nodes]
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _notify(message: str) -> None:
    """Print a notice that may contain text from other machines."""
    forwarding.print_notice(printable(message))
