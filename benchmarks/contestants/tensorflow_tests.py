"""A three-process test under TensorFlow's MultiProcessRunner.

The runner forks from a server process that has imported TensorFlow. Its usual entry point needs Bazel, so this script
configures that fork server itself.
"""

import functools
import json
import os

from tensorflow.python.distribute import multi_process_lib, multi_process_runner, multi_worker_test_base

from benchmarks.contestants.measuring import require, seconds_each, serve


def body():
    multi_process_runner.get_barrier().wait()
    return json.loads(os.environ["TF_CONFIG"])["task"]["index"]


def cluster():
    return multi_worker_test_base.create_cluster_spec(num_workers=3)


def timed(run):
    return seconds_each(lambda: require(sorted(run()) == [0, 1, 2], "not every task ran"), 1)


def fresh():
    return timed(lambda: multi_process_runner.run(body, cluster()).return_value)


@functools.cache
def pool():
    return multi_process_runner.MultiProcessPoolRunner(cluster())


def pooled():
    return timed(lambda: pool().run(body))


if __name__ == "__main__":
    from benchmarks.contestants import tensorflow_tests  # Child processes find `body` only under this name.

    multi_process_lib._test_main_called = True
    multi_process_lib.multiprocessing.set_forkserver_preload(["tensorflow", multi_worker_test_base.__name__])
    serve(tensorflow_tests.fresh, tensorflow_tests.pooled)
