from collections import Counter

from tests.simulation import queues
from tests.simulation.preemption import PreemptionWorld
from tests.simulation.world import simulate

FAULTS = {"broken stream", "crash", "failed commit", "killed agent", "late hello", "repeated message", "evicted"}
FAULTS |= {"failed but applied commit", "deferred commit", "late departure"}
OUTCOMES = {"barrier", "failed barrier", "lock", "alive_tasks", "watched event", "answered again"}
OUTCOMES |= {"transaction", "expired key", "pause"}


def test_the_machine_agrees_with_the_model_under_faults_and_makes_progress_once_healed():
    seen = sum(map(simulate, range(120)), Counter())
    assert seen.keys() >= FAULTS | OUTCOMES | queues.OUTCOMES


def test_members_agree_on_a_stop_step_under_faults():
    seen = sum((simulate(seed, world_class=PreemptionWorld) for seed in range(50)), Counter())
    assert seen.keys() >= {"stop step", "late joiner", "restart after a notice", "crash", "failed commit"}


def test_a_seed_always_runs_the_same_way():
    first, second = [], []
    simulate(7, first.append)
    simulate(7, second.append)
    assert first == second
