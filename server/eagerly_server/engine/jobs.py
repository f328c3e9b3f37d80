"""Values that are yet to come, and the instructions that are parked until they do."""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any

from eagerly_core.errors import ResourceExhaustedError
from eagerly_core.ops.variables import Cell
from eagerly_server.engine import limits

PENDING: Any = object()

Tokens = tuple[int, ...]

Action = Callable[[list[Any]], Any]
"""It gets the only list of its operands, so that it can tell whether anything else holds one."""


class Promise:
    __slots__ = ("jobs", "value")

    def __init__(self) -> None:
        self.value = PENDING
        self.jobs: list[Job] = []


class Job:
    __slots__ = ("action", "followers", "missing", "operands", "result", "tokens", "weight")

    def __init__(self, action: Action, operands: list[Any], missing: int, weight: int, tokens: Tokens) -> None:
        self.action = action
        self.operands = operands
        self.missing = missing
        self.weight = weight
        self.tokens = tokens
        self.result = Promise()
        self.followers: list[Callable[[], None]] = []


class Scheduler:
    def __init__(self) -> None:
        self.parked_weight = 0
        self._held: dict[int, int] = {}  # How many parked jobs hold each large array, by its id.
        self._held_bytes = 0
        self._parked: OrderedDict[Job, None] = OrderedDict()
        self._ready = deque[Job]()
        self._is_running = False

    @property
    def is_idle(self) -> bool:
        return not self._parked

    @property
    def holds_too_much(self) -> bool:
        return self._held_bytes > limits.MAX_HELD_BYTES and len(self._held) > limits.MIN_HELD_ARRAYS

    def run(self, action: Action, operands: list[Any], weight: int, tokens: Tokens = ()) -> Any:
        """Returns what the action returns for the operands' values, or a promise of it. Actions do not raise."""
        awaited = [it for it in operands if type(it) is Promise and it.value is PENDING]
        if not awaited:
            operands[:] = map(settled, operands)
            return action(operands)
        if len(self._parked) >= limits.MAX_PARKED:
            raise ResourceExhaustedError(f"The context has over {limits.MAX_PARKED:,} ops that are waiting")
        job = Job(action, operands, len(awaited), weight, tokens)
        for promise in awaited:
            promise.jobs.append(job)
        self._parked[job] = None
        self.parked_weight += weight
        self._count_held(operands, 1)
        return job.result

    def after_all(self, action: Callable[[], None]) -> None:
        """Runs the action once every job that is parked now has run."""
        if self._parked:
            next(reversed(self._parked)).followers.append(action)
        else:
            action()

    def fulfil(self, promise: Promise, value: Any) -> None:
        self._ready += _settle(promise, value)
        del promise, value  # A chain over large arrays must not hold its first one to the end.
        self._run_ready()

    def forward(self, promise: Promise, source: Any) -> None:
        """Fulfils the promise with a value, or with what another one comes to."""
        self.run(lambda ready: self.fulfil(promise, ready.pop()), [source], 0)

    def cancel(self, token: int, failure: Any) -> bool:
        """Runs the token's parked jobs now, with the failure for every operand. Returns whether there were any."""
        jobs = [job for job in self._parked if token in job.tokens]
        for job in jobs:
            self._count_held(job.operands, -1)
            job.operands[:], job.missing = [failure] * len(job.operands), -1  # So no promise makes it ready again.
        self._ready += jobs
        self._run_ready()
        return bool(jobs)

    def clear(self) -> None:
        for job in self._parked:
            job.operands.clear()
        self._parked.clear()
        self._ready.clear()

    def _run_ready(self) -> None:
        """An action may fulfil promises too. Their jobs join the queue, so that a long chain needs no deep stack."""
        if self._is_running:
            return
        self._is_running = True
        while self._ready:
            job = self._ready.popleft()
            self._count_held(job.operands, -1)
            job.operands[:] = map(settled, job.operands)
            self._ready += _settle(job.result, job.action(job.operands))
            job.operands.clear()
            self._retire(job)
        self._is_running = False

    def _count_held(self, operands: Sequence[Any], change: int) -> None:
        for operand in operands:
            if getattr(operand, "nbytes", 0) >= limits.SMALL_BYTES and type(operand) is not Cell:
                before = self._held.pop(id(operand), 0)
                if before + change:
                    self._held[id(operand)] = before + change
                if 0 in (before, before + change):
                    self._held_bytes += change * operand.nbytes

    def _retire(self, job: Job) -> None:
        earlier = self._before(job) if job.followers else None
        del self._parked[job]
        self.parked_weight -= job.weight
        if earlier is not None:
            earlier.followers += job.followers
        else:
            for action in job.followers:
                action()

    def _before(self, job: Job) -> Job | None:
        later_first = reversed(self._parked)
        while next(later_first) is not job:
            pass
        return next(later_first, None)


def settled(value: Any) -> Any:
    """The value, or the promise itself while it is pending."""
    return value.value if type(value) is Promise and value.value is not PENDING else value


def _settle(promise: Promise, value: Any) -> list[Job]:
    promise.value = value
    jobs, promise.jobs = promise.jobs, []
    ready = []
    for job in jobs:
        job.missing -= 1
        if not job.missing:
            ready.append(job)
    return ready
