"""Clusters of our tasks and TensorFlow's, and the child process in which a TensorFlow program uses one.

TensorFlow cannot disconnect from a cluster, so each cluster has a client process of its own. Importing TensorFlow takes
seconds, so one process imports it, and every client and every `tf.distribute.Server` is a fork of that process.
"""

import contextlib
import gc
import multiprocessing
import os
import traceback

import pytest
import tensorflow as tf

import eagerly as eg
from eagerly_core.cluster.ports import PortReservation

TIMEOUT_S = 100
TASK0, TASK1, CLIENT = "/job:worker/task:0", "/job:worker/task:1", "/job:localhost/task:0"

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tensorflow", "keras", "tf_keras", "pytest", __name__])


class Child:
    """A process that has imported TensorFlow, and calls the module-level functions that it is sent."""

    def __init__(self):
        self._pipe, other_end = _FORKS.Pipe()
        self._process = _FORKS.Process(target=_serve_calls, args=[other_end], daemon=True)
        self._process.start()
        other_end.close()

    def run(self, function, /, *arguments, **keywords):
        """Call a function in the process and return its result. If it raises, fail the test with its traceback."""
        self._pipe.send((function, arguments, keywords))
        if not self._pipe.poll(TIMEOUT_S):
            self.kill()
            pytest.fail(f"{function.__name__} did not return within {TIMEOUT_S} s.", pytrace=False)
        result, failure = self._pipe.recv()
        if failure:
            pytest.fail(failure, pytrace=False)
        return result

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


class Cluster(contextlib.ExitStack):
    """Tasks and a client, which all end with the `with` block.

    Args:
        ours: The number of our tasks in each job.
        tensorflows: The number of TensorFlow's tasks in each job. Their indices follow those of ours.
        options: Arguments for our tasks' `Server`.
    """

    def __init__(self, ours, tensorflows, **options):
        super().__init__()
        self._servers = {}
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._ours = self.enter_context(eg.LocalCluster(ours, tensorflow=True, **options)) if ours else None
            self.jobs = self._ours.spec.as_dict() if ours else {}
            for job, count in tensorflows.items():
                ports = [self.enter_context(contextlib.closing(PortReservation())) for _ in range(count)]
                self.jobs[job] = [*self.jobs.get(job, []), *(port.address for port in ports)]
            for job in tensorflows:
                for index in range(ours.get(job, 0), len(self.jobs[job])):
                    self.start(job, index)
            self.client = self._child()
            on_failure.pop_all()

    def start(self, job, index):
        """Start one of TensorFlow's tasks."""
        self._servers[job, index] = self._child()
        self._servers[job, index].run(_start_server, self.jobs, job, index)

    def kill(self, job, index):
        """Kill a task of either kind."""
        if (job, index) in self._servers:
            self._servers.pop((job, index)).kill()
        else:
            self._ours.kill(f"/job:{job}/task:{index}")

    def _child(self):
        child = Child()
        self.callback(child.kill)
        return child


def connect(jobs):
    """Connect this process's TensorFlow to a cluster."""
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(jobs))


def wait_for_tasks():
    """Wait for every eager op. A function that spans tasks could otherwise overtake an assignment to a variable."""
    with tf.experimental.async_scope():
        pass  # The scope waits for every task as it ends.


def clear_errors():
    """Wait for the ops in flight after an error, which may report the error again or pass it to a later op."""
    with contextlib.suppress(tf.errors.OpError):
        wait_for_tasks()
    tf.experimental.async_clear_error()


def task_of(tensor):
    """Return the task that holds a tensor or a variable, in the form of `TASK0`."""
    device = tf.DeviceSpec.from_string(tensor.device)
    return f"/job:{device.job}/task:{device.task}"


def _start_server(jobs, job, index):
    tf.distribute.Server(tf.train.ClusterSpec(jobs), job, index, "grpc")  # A server that has started never stops.


def _serve_calls(pipe):
    gc.freeze()  # A collection would otherwise write to every inherited object, and so copy its page.
    os.environ["GRPC_FAIL_FAST"] = "use_caller"  # TensorFlow's guide to parameter servers requires this.
    while True:
        try:
            function, arguments, keywords = pipe.recv()
        except EOFError:
            os._exit(0)  # An ordinary exit would wait for the tasks, which have ended with the tests' process.
        try:
            pipe.send((function(*arguments, **keywords), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
