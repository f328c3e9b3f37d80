"""Histories and restores, on the states that the simulation reaches through crashes and failed commits."""

import random
from collections import Counter

from eagerly_coordination.machine.effects import NO_RUN
from eagerly_coordination.machine.machine import Machine
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import state_pb2
from tests.simulation.world import GRACE_S, World


def machine_from(disk, now):
    return Machine([(*key, data) for key, data in disk.items()], now, GRACE_S, None)


def test_every_registration_is_in_the_history_once_and_every_state_can_be_restored():
    released = Counter()
    for seed in range(25):
        world = World(random.Random(seed), trace=None)
        world.run_with_faults()
        world._commit()
        disk, model, now = dict(world._disk), world._model, world._now + 1000
        (run,) = machine_from(disk, now).runs.values()
        entries = run.history.describe().entries
        assert [entry.number for entry in entries] == list(range(1, len(entries) + 1))
        joins = [(entry.task, entry.incarnation) for entry in entries if entry.kind == pb.HistoryEntry.JOINED]
        assert sorted(joins) == [
            (task, number + 1) for task, count in sorted(model._incarnations.items()) for number in range(count)
        ]

        released.update(kind for _, kind, _ in disk)
        disk[NO_RUN, "backup", ""] = state_pb2.Backup(taken=world._now).SerializeToString()
        machine = machine_from(disk, now)
        machine.restore_backup()
        world._disk = disk
        world._store(machine.take_effects().changes)
        held = {"agent", "reply", "lock", "missed", "event", "participant", "notice", "backup"}
        assert not held & {kind for _, kind, _ in world._disk}
        (run,) = machine_from(world._disk, now).runs.values()
        keys = {event.key: event.value for event in run.keys.snapshot("")}
        assert keys == {key: value for key, value in model.keys.items() if model.owners[key] is None}
        assert run.journal.revision > now * 1e6 - 1 and not run.registry.alive
    assert released.keys() >= {"agent", "reply", "lock", "event"}
