"""Keeps a context's workers in step with a coordinator's registry.

A context is a client's connection to a cluster. The coordinator is eagerly's server for keys and membership, and an
agent is a client of it. Its registry lists the members, which are the processes that have registered as tasks. A task's
incarnation number increases each time the task registers.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from eagerly.contexts.workers import Workers
from eagerly_coordination.agent.blocking import Agent
from eagerly_coordination.agent.results import Member
from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.names import TaskName

RETRY_DELAY_S = 1.0


class MembershipWatcher:
    """Watches the coordinator's registry on a thread, and tells `Workers` when a worker registers or departs.

    If the coordinator is unreachable, the watcher keeps retrying, and the context keeps the workers that it has.

    Users' threads also apply changes, through `Workers.poll_registry`. `_update_lock` makes the threads apply one
    change at a time.
    """

    def __init__(self, workers: Workers, make_agent: Callable[[], Agent], known_members: Iterable[Member]) -> None:
        self._workers = workers
        self._make_agent = make_agent
        self._agent: Agent | None = None
        self._stopped = threading.Event()
        self._first_attempt = threading.Event()  # Set once the first attempt to connect has succeeded or failed.
        self._update_lock = threading.Lock()
        self._seen = {member.task: member for member in known_members}  # The latest applied state of each task.
        workers.poll_registry = self._poll_registry
        threading.Thread(target=self._watch, name="eagerly-membership", daemon=True).start()

    def paused(self) -> AbstractContextManager[object]:
        """Return a context manager during whose block no change in the registry is applied."""
        return self._update_lock

    def stop(self) -> None:
        """Stop applying changes and end the watch, without waiting for the thread to exit."""
        self._stopped.set()
        self._workers.poll_registry = lambda: None
        if self._agent is not None:
            self._agent.close()

    def _watch(self) -> None:
        """Apply the registry's changes until `stop`, reconnecting after each error. Runs on the watcher's thread."""
        while True:
            with contextlib.suppress(errors.EagerlyError), self._make_agent() as self._agent:
                self._first_attempt.set()
                if not self._stopped.is_set():
                    for member in self._agent.watch_members():
                        self._apply(member)
            self._first_attempt.set()
            # A coordinator that has lost its state counts incarnations from 1 again, so its updates would look older
            # than the states in `_seen`.
            self._agent, self._seen = None, {}
            if self._stopped.wait(RETRY_DELAY_S):
                return

    def _poll_registry(self) -> None:
        """Read the whole registry now, because an op may name a new worker before the watch has reported it."""
        self._first_attempt.wait()
        agent = self._agent
        if agent is None:
            return
        with contextlib.suppress(errors.EagerlyError):
            for member in agent.members().values():
                self._apply(member)

    def _apply(self, member: Member) -> None:
        """Pass a member's state on to `Workers`, unless the same or a later state has been applied already."""
        task = TaskName.parse(member.task)
        with self._update_lock:
            # A watch event and a polled list can arrive in either order, so this state may be out of date.
            last = self._seen.get(member.task)
            if (
                self._stopped.is_set()
                or not member.address  # Only workers have an address.
                or member == last
                or (last and _recency(member) < _recency(last))
            ):
                return
            self._seen[member.task] = member
            if member.state == "alive":
                self._workers.note_registered(task, Address.parse(member.address))
            else:
                has_left = member.state == "left"
                self._workers.note_departed(
                    task, "it left" if has_left else f"{member.state}: {member.error}", has_left
                )


def _recency(member: Member) -> tuple[int, bool]:
    """Return a key that orders a task's states in time: by incarnation, and then alive before departed."""
    return member.incarnation, member.state != "alive"
