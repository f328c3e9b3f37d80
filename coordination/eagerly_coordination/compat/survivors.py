"""Decides when to end a JAX or TensorFlow task that has outlived a peer.

A task inside a collective waits on its peer's socket, not on the coordinator. If that peer is frozen or gone, the task
waits for ever. The frameworks' own services therefore fail every task at the first death. That would also end a job
that catches the error of its barrier and recovers, so here a survivor first has a grace period in which to show that it
is not stuck:

- A barrier that fails has reported the death to the program, which may then take as long as it likes.
- A barrier or liveness round (GetAliveTasks) that completes clears the deaths among its participants: the program has
  either been told of them or has met their replacements. If other deaths remain, the grace period starts again.
- The grace period does not run while the task waits in a barrier or a liveness round.

Operations on the key-value store do not count as progress. Background threads use keys while the main thread is stuck,
and TensorFlow's key calls do not name their task.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator

from eagerly_core import errors
from eagerly_core.cluster.names import describe_missing


class SurvivorWatchdog:
    """Tracks the deaths that one task has not reacted to. It is used only on the coordinator's loop.

    Args:
        grace_s: How long the task has to react to a death.
        detection_s: How long a death can take to be detected. Tasks that die together are detected up to this far
            apart, and the error that a barrier gives for the first counts for all of them.
        end_task: Called with the reason when the grace period runs out.
    """

    def __init__(self, grace_s: float, detection_s: float, end_task: Callable[[str], None]) -> None:
        self._grace_s = grace_s
        self._detection_s = detection_s
        self._end_task = end_task
        self._deaths: dict[str, str] = {}  # The reason for each death, by task.
        self._barrier_failed_at = -math.inf
        self._open_waits = 0
        self._timer: asyncio.TimerHandle | None = None

    def note_death(self, task: str, reason: str) -> None:
        """Start the grace period for this peer's death, unless one is already running."""
        # A death that is detected soon after a failed barrier counts as already reported by that barrier's error.
        if time.monotonic() - self._barrier_failed_at > self._detection_s:
            self._deaths[task] = reason
            self._update_timer()

    @contextlib.contextmanager
    def synchronizing(self, participants: Collection[str]) -> Iterator[None]:
        """Cancel the grace period during a wait in a barrier or liveness round, and restart it in full afterwards.

        Empty `participants` means all tasks.
        """
        self._open_waits += 1
        self._update_timer()
        try:
            yield
        except (errors.InternalError, errors.DeadlineExceededError):
            self._barrier_failed_at = time.monotonic()
            self._deaths.clear()
            raise
        else:
            self._barrier_failed_at = -math.inf
            for task in list(participants or self._deaths):
                self._deaths.pop(task, None)
        finally:
            self._open_waits -= 1
            self._update_timer()

    def _update_timer(self) -> None:
        should_run = bool(self._deaths) and not self._open_waits
        if should_run and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._grace_s, self._expire)
        elif not should_run and self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _expire(self) -> None:
        self._end_task(
            f"the coordinator ended it, because it reached no barrier within {self._grace_s:g} s of losing a peer and "
            f"may be stuck in a collective (see --stock-grace). Lost: {describe_missing(self._deaths)}"
        )
