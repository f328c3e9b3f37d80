"""Promises of values, and the jobs that are parked until those values exist.

A *job* is a `ParkedOp`: an action, such as running a kernel, with its operands. A *parked* job has not run yet.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from eagerly_core.errors import ResourceExhaustedError
from eagerly_core.ops.variables import VariableCell
from eagerly_server.engine import limits

PENDING: Any = object()
"""The value of a promise that has not been fulfilled."""

DEFERRED: Any = object()
"""An action returns this, having changed nothing, if it is too slow for the I/O thread. It is called again later."""

Tokens = tuple[int, ...]
"""The cancellation tokens under which work was issued. Cancelling any of them cancels the work."""

Action = Callable[[list[Any]], Any]
"""Computes a job's result. No copy of its operand list exists, so reference counts show which it may overwrite."""


class Promise:
    """A value that may not exist yet, and the jobs that wait for it."""

    __slots__ = ("jobs", "value")

    def __init__(self) -> None:
        self.value = PENDING
        self.jobs: list[ParkedOp] = []


class ParkedOp:
    """An action that could not run when it was issued.

    Attributes:
        action: What to run.
        operands: The values, and promises of values, to run it on.
        missing: The number of operands that are still pending. The job is in the ready queue once this is 0 or less.
        cost: How much the job counts in the client's flow control until it has run, in instruction words.
        tokens: The tokens that cancel it.
        result: The promise of what the action returns.
        followers: Callbacks that wait for this job and for all that were parked before it.
    """

    __slots__ = ("action", "cost", "followers", "missing", "operands", "result", "tokens")

    def __init__(self, action: Action, operands: list[Any], missing: int, cost: int, tokens: Tokens) -> None:
        self.action = action
        self.operands = operands
        self.missing = missing
        self.cost = cost
        self.tokens = tokens
        self.result = Promise()
        self.followers: list[Callable[[], object]] = []

    def drop_references(self) -> None:
        """Release the operands and the action. A promise that is never fulfilled may keep the job itself alive."""
        self.operands.clear()
        self.action = list.clear  # This is a placeholder that refers to nothing.


class Scheduler:
    """Runs an action at once if its operands exist, and otherwise parks it as a job.

    Fulfilling a promise never runs a job. It only moves jobs to the ready queue, from which the engine runs one at a
    time, so the engine can pause anywhere in a chain of dependent jobs.

    Attributes:
        parked: The jobs that have not run, oldest first. It includes the ready ones.
        ready: The jobs whose operands all exist.
        parked_cost: The total cost of the parked jobs.
        holds_too_much: Whether the parked jobs hold so much memory that no more instructions should be issued.
    """

    def __init__(self) -> None:
        self.parked: OrderedDict[ParkedOp, None] = OrderedDict()
        self.ready = deque[ParkedOp]()
        self.parked_cost = 0
        self.holds_too_much = False
        self._held: dict[int, int] = {}  # How many parked jobs hold each large array, keyed by its `id()`.
        self._held_bytes = 0

    def run(self, action: Action, operands: list[Any], cost: int, tokens: Tokens = ()) -> Any:
        """Return what the action returns for the values of the operands, or a promise of it if the action must wait."""
        awaited = _settle_all(operands)
        if not awaited and (result := action(operands)) is not DEFERRED:
            return result
        if len(self.parked) >= limits.MAX_PARKED:
            raise ResourceExhaustedError(f"The context has over {limits.MAX_PARKED:,} ops that are waiting")
        job = ParkedOp(action, operands, len(awaited), cost, tokens)
        for promise in awaited:
            promise.jobs.append(job)
        if not awaited:
            self.ready.append(job)
        self.parked[job] = None
        self.parked_cost += cost
        self._count_held(operands, 1)
        return job.result

    def run_next(self) -> bool:
        """Run the first ready job. Return False, and leave the job first in the queue, if it returned `DEFERRED`."""
        job = self.ready[0]
        self._count_held(job.operands, -1)
        _settle_all(job.operands)
        if (result := job.action(job.operands)) is DEFERRED:
            self._count_held(job.operands, 1)
            return False
        self.ready.popleft()
        job.drop_references()
        self.fulfil(job.result, result)
        self._retire(job)
        return True

    def after_all(self, callback: Callable[[], object]) -> None:
        """Call the callback once every job that is parked now has run."""
        if self.parked:
            job = next(reversed(self.parked))
            job.followers.append(callback)
        else:
            callback()

    def fulfil(self, promise: Promise, value: Any) -> None:
        """Give the promise its value, and queue the jobs that waited for nothing else."""
        promise.value = value
        for job in promise.jobs:
            job.missing -= 1
            if not job.missing:
                self.ready.append(job)
        promise.jobs.clear()

    def forward(self, promise: Promise, source: Any) -> None:
        """Fulfil the promise with `source`, or with its eventual value if `source` is itself a promise."""
        self.run(lambda ready: self.fulfil(promise, ready.pop()), [source], cost=0)

    def cancel(self, token: int, failure: Any) -> bool:
        """Make the token's jobs ready, with the failure for every operand. Return whether there were any."""
        has_jobs = False
        for job in self.parked:
            if token not in job.tokens:
                continue
            has_jobs = True
            self._count_held(job.operands, -1)
            if job.missing > 0:
                self.ready.append(job)
            # A negative count never returns to 0, so no promise queues the job a second time.
            job.operands[:], job.missing = [failure] * len(job.operands), -1
        return has_jobs

    def clear(self) -> None:
        """Drop every job and its operands."""
        for job in self.parked:
            job.drop_references()
        self.parked.clear()
        self.ready.clear()

    def _count_held(self, operands: list[Any], change: int) -> None:
        """Add (1) or remove (-1) a job's hold on its large operands. An array counts once, however many hold it."""
        for operand in operands:
            if type(operand) is Promise or type(operand) is VariableCell:
                continue
            if getattr(operand, "nbytes", 0) >= limits.SMALL_BYTES:
                before = self._held.pop(id(operand), 0)
                if before + change:
                    self._held[id(operand)] = before + change
                if 0 in (before, before + change):  # This is the array's first hold, or its last.
                    self._held_bytes += change * operand.nbytes
        self.holds_too_much = self._held_bytes > limits.MAX_HELD_BYTES and len(self._held) > limits.MIN_HELD_ARRAYS

    def _retire(self, job: ParkedOp) -> None:
        """Forget a job that has run. Its followers pass to the job parked before it, or are called if there is none."""
        earlier = self._parked_before(job) if job.followers else None
        del self.parked[job]
        self.parked_cost -= job.cost
        if earlier is not None:
            earlier.followers += job.followers
        else:
            for callback in job.followers:
                callback()

    def _parked_before(self, job: ParkedOp) -> ParkedOp | None:
        later_first = reversed(self.parked)
        while next(later_first) is not job:
            pass
        return next(later_first, None)


def _settle_all(operands: list[Any]) -> list[Promise]:
    """Replace each fulfilled promise in the list by its value, and return the promises that are still pending."""
    pending = []
    for position in range(len(operands)):
        if type(operands[position]) is Promise:
            operand = operands[position] = settled(operands[position])
            if type(operand) is Promise:
                pending.append(operand)
    return pending


def settled(value: Any) -> Any:
    """Return the value of a fulfilled promise, and anything else unchanged."""
    return value.value if type(value) is Promise and value.value is not PENDING else value
