"""What a run looks like to somebody who wonders why it is not moving."""

from collections.abc import Collection

from eagerly_coordination.machine.calls import Call
from eagerly_coordination.machine.registry import abridged
from eagerly_coordination.machine.run import Run
from eagerly_core import VERSION
from eagerly_core.cluster.names import TaskName
from eagerly_core.error_wire import encode_missing
from eagerly_protos.coordination_pb2 import RunStatus, RunSummary

MAX_ROWS = 1000


def summarise(run: Run, now: float) -> RunSummary:
    return RunSummary(
        name=run.name,
        keys=len(run.keys),
        members=len(run.registry.records),
        alive=len(run.registry.alive),
        idle=None if run.idle_since is None else now - run.idle_since,
    )


def describe(run: Run, now: float) -> RunStatus:
    registry, roll_calls = run.registry, run.roll_calls

    def wait(name: str, calls: Collection[Call], absent: Collection[str] = ()) -> RunStatus.Wait:
        return RunStatus.Wait(
            name=name,
            waiters=_labels(calls),
            waited=now - min(call.started for call in calls),
            missing=encode_missing(registry.explain(absent, MAX_ROWS)),
        )

    barriers = [
        wait(name, [calls[0] for calls in current.arrivals.values()], current.absent)
        for name, current in list(run.barriers.open.items())[:MAX_ROWS]
    ]
    if roll_calls.waiting_for_all:
        barriers.append(wait("wait_for_all()", roll_calls.waiting_for_all, roll_calls.unregistered()))
    for among, asking in roll_calls.asking_who_is_alive.items():
        barriers.append(wait("alive_tasks()", [calls[0] for calls in asking.values()], roll_calls.yet_to_ask(among)))
    return RunStatus(
        run=run.name,
        version=VERSION,
        now=now,
        strict=registry.settings.strict,
        error=registry.settings.error.message,
        keys=len(run.keys),
        members=[abridged(registry.records[task].member) for task in sorted(registry.records, key=TaskName.parse)],
        unregistered=encode_missing(registry.explain(roll_calls.unregistered())),
        deaths=registry.settings.deaths,
        barriers=barriers,
        gets=[wait(key, calls) for key, calls in list(run.keys.waiting.rooms.items())[:MAX_ROWS]],
        locks=[
            RunStatus.Lock(
                name=name,
                holder=run.locks.holder(name),
                fence=lock.fence,
                waiters=_labels(run.locks.waiting.calls(name)),
            )
            for name, lock in list(run.locks.held.items())[:MAX_ROWS]
        ],
    )


def _labels(calls: Collection[Call]) -> list[str]:
    return list(dict.fromkeys(call.caller.label for call in calls))
