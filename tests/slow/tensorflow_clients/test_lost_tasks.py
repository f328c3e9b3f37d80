"""ParameterServerStrategy carries on without a worker, uses it again when it returns, and reports a lost ps."""

import pytest
import tensorflow as tf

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
    # The increment comes from the worker, so each ps must know the incarnation of a worker that has restarted.
    current.step = tf.function(lambda: [count.assign_add(tf.cast(tf.timestamp() > 0, tf.int32)) for count in current.counts])


def run_steps(count):
    for _ in range(count):
        current.coordinator.schedule(current.step)
    current.coordinator.join()
    return [int(each.numpy()) for each in current.counts]


def error_of_steps():
    with pytest.raises(tf.errors.OpError) as caught:
        run_steps(2)
    return type(caught.value).__name__, caught.value.error_code, caught.value.message


def test_training_survives_a_killed_worker_and_uses_it_after_its_restart(counting):
    counting.kill("worker", 0)
    assert counting.client.run(run_steps, 6) == [12, 12]
    counting.start("worker", 0)
    counting.kill("worker", 1)  # Now only a restarted worker can run a step.
    counting.start("worker", 1)
    assert counting.client.run(run_steps, 6) == [18, 18]


def test_a_lost_ps_is_reported_as_such(counting):
    counting.kill("ps", 0)
    name, code, message = counting.client.run(error_of_steps)
    assert (name, code) == ("PSUnavailableError", tf.errors.UNAVAILABLE), message
    assert "/job:ps/replica:0/task:0" in message
