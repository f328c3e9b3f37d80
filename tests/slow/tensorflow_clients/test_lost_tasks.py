"""ParameterServerStrategy carries on without a worker, uses it again when it returns, and reports a lost ps."""

import pytest
import tensorflow as tf

from tests.slow.tensorflow_clients.clusters import wait_for_tasks
from tests.slow.tensorflow_clients.strategies import SERVERS, connected_cluster, current


@pytest.fixture(params=SERVERS)
def counting(request):
    """Yield a cluster that has run 6 steps, each of which adds 1 to a variable on each ps."""
    with connected_cluster(request.param) as cluster:
        cluster.client.run(define_step)
        assert cluster.client.run(run_steps, 6) == [6, 6]
        yield cluster


def define_step():
    with current.strategy.scope():
        current.counts = [tf.Variable(0), tf.Variable(0)]
    wait_for_tasks()

    @tf.function
    def step():
        one = tf.cast(tf.timestamp() > 0, tf.int32)  # This is no constant, so each ps fetches it from the worker.
        return [count.assign_add(one) for count in current.counts]

    current.step = step


def run_steps(count):
    for _ in range(count):
        current.coordinator.schedule(current.step)
    current.coordinator.join()
    return [int(each.numpy()) for each in current.counts]


def error_of_steps():
    with pytest.raises(tf.errors.UnavailableError) as caught:
        run_steps(2)
    return caught.value.message


def test_training_survives_a_killed_worker_and_uses_it_after_its_restart(counting):
    counting.kill("worker", 0)
    before = counting.client.run(run_steps, 6)
    assert min(before) >= 12  # The coordinator repeats a step that a change of the cluster has interrupted.
    counting.start("worker", 0)
    counting.kill("worker", 1)  # Now only a worker that has restarted can run a step.
    counting.start("worker", 1)
    assert min(counting.client.run(run_steps, 6)) >= min(before) + 6


def test_a_lost_ps_is_reported_as_such(counting):
    counting.kill("ps", 0)
    assert "remote target /job:ps/replica:0/task:0" in counting.client.run(error_of_steps)
