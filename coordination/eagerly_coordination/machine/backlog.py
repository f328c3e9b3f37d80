"""Changes that full storage refused, and that are kept in memory until it has free space.

If every refused change were undone, full storage would also stop what a user needs in order to understand it: a new
agent (a client of the coordinator) could not connect to read, and a barrier could not time out. So a commit that holds
only such *deferrable* changes, which `effects.py` lists, is acknowledged anyway, and goes to storage with the next
commit that succeeds.

A crash, or the loss of an etcd lease, loses the backlog. Then an agent that connected meanwhile gets AbortedError, and
the tasks of a barrier that timed out meanwhile can disagree by one on how often the barrier has been used. Keys, locks,
members, revisions and barriers that passed are never deferred.
"""

from collections.abc import Iterable, Iterator

from eagerly_coordination import limits
from eagerly_coordination.machine.effects import Changes, Record


class Backlog:
    """Acknowledged changes that are not stored yet. They are valid only while no other coordinator writes."""

    def __init__(self) -> None:
        self._changes = Changes()

    def __len__(self) -> int:
        return len(self._changes.records) + len(self._changes.dropped_runs)

    def followed_by(self, later: Changes) -> Changes:
        """Return one commit that makes the deferred changes and then the later ones."""
        if not self:
            return later
        kept = {
            (run, kind, name): record
            for (run, kind, name), record in self._changes.records.items()
            if run not in later.dropped_runs
        }
        return Changes(self._changes.dropped_runs | later.dropped_runs, kept | later.records)

    def try_add(self, changes: Changes) -> bool:
        """Add the changes, or return False if the backlog is at its limit.

        The backlog keeps the messages in `changes`, so the caller must not modify them afterwards.
        """
        # An empty commit, which probes storage for free space, must not fail here: a failure disconnects every agent.
        if len(self) >= limits.MAX_DEFERRED_RECORDS and (changes.records or changes.dropped_runs):
            return False
        self._changes = self.followed_by(changes)
        return True

    def applied_to(self, stored: Iterable[Record]) -> Iterator[Record]:
        """Return the records as they will be once the backlog is stored."""
        for run, kind, name, data in stored:
            if run not in self._changes.dropped_runs and (run, kind, name) not in self._changes.records:
                yield run, kind, name, data
        for key, message in self._changes.records.items():
            if message is not None:
                yield (*key, message.SerializeToString())
