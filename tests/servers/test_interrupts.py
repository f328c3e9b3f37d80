"""Ctrl-C ends every kind of wait in a client, and leaves the client usable."""

import signal

import pytest

PROGRAM = """
import gc, threading
W0, W1 = "/job:worker/task:0", "/job:worker/task:1"

def interrupted(name, wait):
    try:
        # Python drops a Ctrl-C that arrives during a finalizer, and imports create some, so they are all run first.
        gc.collect()
        threading.Timer(0.2, print, ["waiting"]).start()
        wait()
    except KeyboardInterrupt:
        print("interrupted", name)

def flood(x):
    while True:
        x = x.to_device(W0).to_device(W1) + 1

with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster) as ctx:
    one = eg.xp.asarray(1, device=W0)
    for _ in range(5):
        interrupted("dispatch", lambda: flood(one))
    cluster.pause(W0)
    interrupted("connect", lambda: eg.connect(cluster))
    interrupted("fetch", one.numpy)
    interrupted("sync", ctx.sync)
    interrupted("credit", lambda: flood(one))
    cluster.resume(W0)
    ctx.sync()
    print("usable", int(one.to_device(W1) + 1), ctx.stats()[W0].tensors)
with eg.Server(eg.ServerDef({"worker": ["127.0.0.1:0"]}, "worker")) as server:
    interrupted("server", server.join)
with eg.testing.MultiProcessRunner(lambda task: task.agent.get("never"), {"worker": 1}) as runner:
    interrupted("join", runner.join)
"""


def test_every_wait_can_be_interrupted(processes):
    client = processes.script(PROGRAM)
    for name in [*["dispatch"] * 5, "connect", "fetch", "sync", "credit", "server", "join"]:
        client.expect("waiting")
        client.signal(signal.SIGINT)
        client.expect(f"interrupted {name}")
    assert client.finish() == 0 and "usable 2 1\n" in client.output, client.output


TIMED_OUT = """
import random

def give_up(*_):
    raise SystemExit

signal.signal(signal.SIGALRM, give_up)
with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster), eg.device(sys.argv[1]):
    count, one, moments, interruptions = eg.Variable(0), eg.xp.asarray(1), random.Random(0), 0
    for done in range(1, 500):
        count.assign_add(one)
        try:
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, 2e-4))
            count.numpy()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except SystemExit:
            interruptions += 1
        assert count.numpy(timeout=20) == done
assert interruptions and signal.getsignal(signal.SIGALRM) is give_up
"""


@pytest.mark.parametrize("task", ["/job:worker/task:0", "/job:localhost"])
def test_a_handler_of_another_signal_that_raises_in_a_read_loses_no_op(processes, task):
    processes.output_of(TIMED_OUT, task)
