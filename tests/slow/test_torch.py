"""Our torch Store and rendezvous backend, tested with real torch."""

import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch import distributed

import eagerly as eg
from tests.support.waiting import Background, eventually

BRIEFLY = timedelta(milliseconds=50)
SCRIPT = [
    *[("set", key, key * 2) for key in ("a", "a/b", "a//b", "/a", "", "é %2F", "%queues")],
    ("set", "raw", b"\0\xff"), ("multi_get", ["a", "a/b", "a//b", "/a", "", "é %2F", "raw"]),
    ("delete_key", "a"), ("delete_key", "a"), ("get", "a/b"), ("check", ["a/b"]), ("check", ["a/b", "a"]),
    ("add", "n", 5), ("add", "n", -7), ("get", "n"), ("set", "n", "10"), ("add", "n", 1),
    ("compare_set", "c", "x", "1"), ("check", ["c"]), ("compare_set", "c", "", "1"), ("compare_set", "c", "", "2"),
    ("compare_set", "c", "1", ""), ("compare_set", "c", "", "3"), ("append", "c", "4"), ("append", "new", "5"),
    ("multi_set", ["x", "y"], ["1", "2"]), ("multi_get", ["c", "new", "y"]), ("has_extended_api",), ("num_keys",),
    ("wait", ["x", "y"]), ("wait", ["x", "absent"], BRIEFLY), ("barrier", "alone", 1), ("barrier", "pair", 2, BRIEFLY),
    ("queue_push", "q", "1"), ("queue_push", "q", "2"), ("queue_len", "q"), ("check", ["q"]), ("queue_pop", "q"),
    ("queue_pop", "q", False), ("queue_pop", "q", False), ("queue_len", "other"),
    ("set_timeout", timedelta(milliseconds=500)), ("get", "absent"), ("queue_pop", "q"),
]  # fmt: skip


def outcomes(store):
    for name, *arguments in SCRIPT:
        try:
            yield name, arguments, getattr(store, name)(*arguments)
        except RuntimeError as error:
            yield name, arguments, type(error)
    yield (
        store.clone().get("x"),
        store.clone().timeout,
        sorted(name for name in store.list_keys() if not name.startswith(("q", "alone", "pair"))),
    )


@pytest.mark.parametrize("prefix", ["", "/job//7"])
def test_calls_give_the_same_results_as_tcpstore(join, prefix):
    listener, agent = socket.create_server(("127.0.0.1", 0)), join()
    tcp_store = distributed.TCPStore(
        *listener.getsockname(), is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    agent.insert("other/key", "is none of the store's")
    assert list(outcomes(eg.torch.Store(agent, prefix))) == list(outcomes(tcp_store))


def test_threads_lose_no_append_and_share_no_item_of_a_queue(join):
    store = eg.torch.Store(join())

    def work(number):
        store.append("all", f"{number},")
        store.queue_push("q", str(number))
        return int(store.queue_pop("q"))

    assert sorted(ThreadPoolExecutor(8).map(work, range(40))) == list(range(40))
    assert sorted(map(int, store.get("all").split(b",")[:-1])) == list(range(40))
    waiter = Background(distributed.PrefixStore("p", store).get, "late")
    store.set("p/late", "here")
    assert waiter.result() == b"here"
    wrapped = distributed.PrefixStore("p", store)
    assert (wrapped.num_keys(), wrapped.delete_key("late"), wrapped.num_keys()) == (2, True, 1)


CALLS = [
    ("set", "a", "1"), ("get", "a"), ("add", "n", 1), ("append", "a", "1"), ("compare_set", "a", "", "1"),
    ("check", ["a"]), ("wait", ["a"]), ("delete_key", "a"), ("list_keys",), ("num_keys",), ("multi_get", ["a"]),
    ("multi_set", ["a"], ["1"]), ("queue_push", "q", "1"), ("queue_pop", "q"), ("queue_pop", "q", False),
    ("queue_len", "q"), ("barrier", "b", 1),
]  # fmt: skip


@pytest.mark.parametrize("fault", ["killed", "stopped", "closed"])
def test_every_call_raises_torchs_network_error_once_the_coordinator_is_lost(processes, fault):
    server = processes.server("coordinator", "--listen", "127.0.0.1:0", "--state", "memory")
    with eg.Agent(server.address, timeout=0.5) as agent:
        store = eg.torch.Store(agent)
        if fault == "closed":
            agent.close()
        else:
            os.kill(server.pid, signal.SIGKILL if fault == "killed" else signal.SIGTERM)
            server.finish()
        for name, *arguments in CALLS:
            with pytest.raises(distributed.DistNetworkError) as raised:
                getattr(store, name)(*arguments)
            assert isinstance(raised.value.__cause__, eg.errors.EagerlyError)
        with pytest.raises(distributed.DistNetworkError):
            distributed.PrefixStore("p", store).get("a")


def test_a_refused_request_raises_torchs_store_error(join):
    store = eg.torch.Store(join())
    store.set("word", "many")
    with pytest.raises(distributed.DistStoreError, match="not a decimal integer"):
        store.add("word", 1)
    with pytest.raises(distributed.DistStoreError, match="bytes"):
        store.set("k" * 5000, "")
    with pytest.raises(TypeError):
        store.set("a", 1)


def test_status_names_the_torchrun_nodes_that_are_missing(processes, coordinator):
    def start(host):
        return processes.start(
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=3", f"--local-addr={host}", "--rdzv-id=my/job"),
            *("--rdzv-backend=eagerly", f"--rdzv-endpoint={coordinator.address}", "train.py"),
        )

    def await_status(text):
        eventually(lambda: text in processes.eagerly("status", "--coordinator", coordinator.address).stdout.decode())

    first = start("127.0.0.1")
    await_status("'my/job': 1 of 3 nodes alive. Missing: node 1 (never registered), node 2 (never registered)")
    start("127.0.0.2")
    await_status("2 of 3 nodes alive")
    first.kill()
    await_status(f"Missing: node 0 (gone: 127.0.0.1, pid {first.pid}), node 2 (never registered)")


TRAIN = """
import torch, torch.distributed as dist
{join}
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
for _ in range(3):
    model.zero_grad()
    model(torch.full((1, 2), dist.get_rank() + 1.0)).sum().backward()
print("gradient", model.module.weight.grad.tolist(), "of", dist.get_world_size(), "in", os.getpid(), flush=True)
{then}
dist.destroy_process_group()
"""


def test_ddp_starts_through_our_store_though_the_coordinator_is_killed_meanwhile(processes, fixed_address):
    join = "dist.init_process_group('gloo', None, None, 2, int(sys.argv[2]), eg.torch.Store(eg.Agent(sys.argv[1])))"

    def start(rank):
        return processes.script(TRAIN.format(join=join, then=""), fixed_address, rank, GLOO_SOCKET_IFNAME="lo")

    server, first = processes.server("coordinator", "--listen", fixed_address), start(0)
    with eg.Agent(fixed_address) as agent:
        eventually(agent.list)
    server.kill()
    second = start(1)
    processes.server("coordinator", "--listen", fixed_address)
    for process in (first, second):
        assert process.finish() == 0, process.output
        assert "gradient [[1.5, 1.5]] of 2" in process.output


def test_two_torchrun_launchers_meet_through_us_and_again_after_a_worker_is_killed(processes, coordinator):
    epilogue = "eg.Agent(sys.argv[1]).get('finish'); dist.barrier()"
    script = processes.folder / "train.py"
    script.write_text(
        "import os, sys, eagerly as eg" + TRAIN.format(join="dist.init_process_group('gloo')", then=epilogue)
    )
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=eagerly", f"--rdzv-endpoint={coordinator.address}", script, coordinator.address),
    ]
    with eg.Agent(coordinator.address) as agent:
        for should_kill in (True, False):  # The second launch has the same id as the first.
            launchers = [
                processes.start(*command, GLOO_SOCKET_IFNAME="lo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
                for _ in range(2)
            ]
            pids = [int(launcher.expect(r"gradient \[\[1.5, 1.5\]\] of 2 in (\d+)")[1]) for launcher in launchers]
            if should_kill:
                os.kill(pids[0], signal.SIGKILL)
                assert all(int(launcher.expect(r"of 2 in (\d+)")[1]) not in pids for launcher in launchers)
                agent.insert("finish", "yes")
            assert [launcher.finish() for launcher in launchers] == [0, 0], launchers[0].output
