"""The released commit and the working tree work together, in both directions and on both links.

Every client, worker and coordinator is a separate process. A function under `@client.run` is pickled by value and
called at once in the client's process, where `eg` is that process's revision. It may use only the released API.
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
from multiprocessing.connection import Client as connect_to_socket
from types import SimpleNamespace
from unittest import mock

import cloudpickle
import numpy as np
import pytest

import eagerly as eg
from eagerly import errors, xp
from tests.cluster.environments import slurm_step
from tests.support import revisions
from tests.support.arrays import LOCAL, MM, W0, W1, W2, M, assert_close, assert_equals, cluster_of, cpu
from tests.support.certificates import issue
from tests.support.processes import Processes
from tests.support.relay import Relay
from tests.support.waiting import TEST_TIMEOUT_S, Background, eventually

TOKEN = "sesame"


class Revision:
    """Starts processes from one source tree, and checks that each of them imported that tree."""

    def __init__(self, tree, direct):
        self._tree = tree
        self._env = {
            "PYTHONPATH": revisions.python_path(tree, scripts=revisions.WORKING_TREE),
            "EAGERLY_DIRECT": str(int(direct)),
            "EAGERLY_TOKEN": TOKEN,
        }

    def start(self, processes, *arguments):
        process = processes.start(sys.executable, "-P", "-m", "tests.support.revision_main", *arguments, **self._env)
        assert json.loads(process.expect(r"^imported (.*)")[1]) == revisions.package_folders(self._tree)
        return process

    def server(self, processes, *arguments):
        process = self.start(processes, *arguments)
        process.address = process.expect(r"listening on (\S+)")[1]
        return process

    def worker(self, processes, index, *flags):
        return self.server(processes, "worker", "--job", "worker", "--task", index, *flags)

    def command(self, processes, *arguments):
        """Run an `eagerly` command, which must succeed, and return its output."""
        process = self.start(processes, *arguments)
        assert process.finish() == 0, process.output
        return process.output.partition("\n")[2]


class Client:
    """A process of one revision that calls the functions that it is sent."""

    def __init__(self, revision, processes):
        with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short, and pytest's folders are not.
            self._process = revision.start(processes, "calls", f"{folder}/socket")
            self._process.expect("^listening")
            self._connection = connect_to_socket(f"{folder}/socket")
            self._process.expect("^connected")  # The process has removed the socket's file by now.

    def run(self, function):
        """Call a function in the client's process, and fail the test if it raises."""
        try:
            self._connection.send_bytes(cloudpickle.dumps(function))
            if not self._connection.poll(TEST_TIMEOUT_S):
                self._process.kill()  # A late answer would be mistaken for the next test's answer.
            failure = self._connection.recv()
        except (EOFError, OSError):
            failure = f"The client died, or did not answer in {TEST_TIMEOUT_S} s:\n{self._process.output}"
        if failure:
            pytest.fail(failure, pytrace=False)


@pytest.fixture(scope="module")
def released_tree(tmp_path_factory):
    return revisions.export(revisions.RELEASE, tmp_path_factory.mktemp("release"))


@pytest.fixture(
    scope="module",
    params=[(client, link) for client in ("released", "current") for link in ("direct", "grpc")],
    ids="{0[0]}_client-{0[1]}".format,
)
def mixed(request, released_tree, tmp_path_factory):
    """Start a cluster of two revisions.

    The client and task 2 run the revision `own`. The coordinator and tasks 0 and 1 run the revision `other`.
    """
    client_revision, link = request.param
    own, other = (Revision(tree, link == "direct") for tree in (released_tree, revisions.WORKING_TREE))
    if client_revision == "current":
        own, other = other, own
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        coordinator = other.server(processes, "coordinator", "--listen", "127.0.0.1:0", "--state", "memory")
        flags = "--coordinator", coordinator.address, "--allow-python", "--data-root", tmp_path_factory.getbasetemp()
        workers = [revision.worker(processes, index, *flags) for index, revision in enumerate([other, other, own])]
        yield SimpleNamespace(
            own=own,
            other=other,
            is_direct=link == "direct",
            client=Client(own, processes),
            coordinator=coordinator.address,
            workers=[worker.address for worker in workers],
        )


@pytest.fixture
def client(mixed):
    return mixed.client


@pytest.fixture
def address(mixed):
    """Return the coordinator's address."""
    return mixed.coordinator


@pytest.fixture
def connect(address):
    """Return a function for the client's process, which opens a context on the three registered workers."""
    return lambda **options: eg.connect(address, wait_for={"worker": 3}, **options)


def test_a_missing_commit_is_named(tmp_path):
    with pytest.raises(LookupError, match=r"commit 0000000 .*git fetch --unshallow"):
        revisions.export("0000000", tmp_path)


def test_ops_and_gradients_work_across_revisions(client, connect):
    @client.run
    def _():
        for sync in (False, True):
            with connect(sync=sync) as ctx, eg.device(W0):
                x = xp.asarray(M)
                assert x.device == cpu(W0)
                assert_equals(x @ x + 1, MM + 1)
                assert_equals(x[::-1, 1], M[::-1, 1])
                assert_equals(x[x > 2], M[M > 2])
                assert_close(xp.linalg.slogdet(x).logabsdet, np.log(np.float32(2)))
                with eg.GradientTape() as tape:
                    tape.watch(x)
                    loss = xp.sum(x.to_device(W2) * x)
                assert_equals(tape.gradient(loss, x), 2 * M)
                total, length = x, 3 if sync else 3000
                for _ in range(length):
                    total = total + 1
                assert_equals(total, M + length)
                assert len(ctx.stats()) == 4


def test_lookups_and_their_gradients_work_across_revisions(client, connect):
    @client.run
    def _():
        def step(table):
            with eg.GradientTape() as tape, eg.device(W1):
                loss = xp.sum(table[[1, 1]]) + xp.sum(table[[0]])
            table.assign_sub(2 * tape.gradient(loss, table))

        with connect():
            for device in (W0, W2):
                with eg.device(device):
                    table = eg.Variable(M)
                step(table)
                eg.function(step)(table)
                eg.function(lambda table=table: step(table))()
                assert_equals(table[:, 0], M[:, 0] - np.float32([6, 12]))


def test_small_and_large_tensors_cross_every_pair_of_revisions(client, connect):
    @client.run
    def _():
        with connect():
            for size in (0, 3, 100_000, 5_000_000):
                array = np.random.default_rng(size).integers(0, 1000, size, np.int32)
                tensor = xp.asarray(array)
                for task in (W0, W1, W2, W0):
                    with eg.device(task):
                        tensor = tensor + 1
                assert_equals(tensor, array + 4)


def test_a_named_variable_is_shared_by_clients_of_both_revisions(mixed, client, connect, processes):
    @client.run
    def _():
        with connect(), eg.device(W0):
            private = eg.Variable(M)
            private.assign_add(xp.asarray(M, device=W2))
            assert_equals(private.read(), 2 * M)
            assert_equals(eg.Variable(M, name="weights").assign_sub(1).read(), M - 1)

    @Client(mixed.other, processes).run
    def _():
        with connect():
            assert_equals(eg.Variable.open("weights", W0).assign(MM).read(), MM)

    @client.run
    def _():
        with connect() as ctx:
            assert_equals(ctx.variables()["weights"].read(), MM)


@pytest.mark.parametrize(("deciding", "computing"), [(W0, W2), (W2, W0), (LOCAL, W0)], ids=["other", "own", "local"])
def test_a_function_branches_and_loops_across_revisions(client, connect, deciding, computing):
    @client.run
    def _():
        def halve(number):
            with eg.device(computing):
                return number // 2

        def triple(number):
            with eg.device(W1):
                tripled_count.assign_add(1)
                return 3 * number + 1

        def step(number, steps):
            return eg.cond(number % 2 == 0, halve, triple, number), steps + 1

        @eg.function
        def collatz_steps(start):
            with eg.device(deciding):
                return eg.while_loop(lambda number, _: number != 1, step, (start, 0))[1]

        with connect():
            with eg.device(W1):
                tripled_count = eg.Variable(0)
            assert [int(collatz_steps(xp.asarray(start))) for start in (1, 6, 7)] == [0, 8, 16]
            assert int(tripled_count) == 2 + 5


def test_cancellation_ends_a_loop_and_a_wait_for_a_key(client, connect):
    @client.run
    def _():
        def step(count):
            with eg.device(W2):
                eg.keys.increment("iterations")
                return count + 1

        @eg.function
        def endless(start):
            with eg.device(W0):
                return eg.while_loop(lambda count: count >= 0, step, start)

        with connect() as ctx:
            with eg.CancellationToken() as token:
                looping = endless(xp.asarray(0))
                with eg.device(W1):
                    waiting = eg.keys.get("never", (), xp.int64)
            eventually(lambda: int(ctx.agent.try_get("iterations") or 0) > 2)
            token.cancel()
            for result in (looping, waiting):
                with pytest.raises(errors.CancelledError):
                    result.numpy()
            assert_equals(xp.asarray(M, device=W0).to_device(W2), M)


def test_an_error_keeps_its_class_and_origin_across_revisions(client, connect):
    @client.run
    def _():
        with connect():
            for failing, dependent in [(W0, W2), (W2, W0)]:
                with eg.device(failing):
                    inverse = xp.linalg.inv(xp.zeros((2, 2)))
                with eg.device(dependent):
                    result = inverse + 1
                with pytest.raises(errors.InvalidArgumentError, match="Singular") as raised:
                    result.numpy()
                description = "\n".join([str(raised.value), *getattr(raised.value, "__notes__", [])])
                assert f"inv failed on {failing}" in description and "issued here" in description, description
                assert_equals(xp.asarray(M, device=failing).to_device(dependent), M)


def test_key_ops_work_across_revisions(client, connect):
    @client.run
    def _():
        with connect() as ctx:
            for reader, writer in [(W0, W2), (W2, W0)]:
                with eg.device(reader):
                    awaited = eg.keys.get("ops/matrix", (2, 2), xp.float32)
                with eg.device(writer):
                    eg.keys.insert("ops/matrix", M)
                    assert int(eg.keys.increment("ops/count", 5)) == 5
                assert_equals(awaited, M)
                assert ctx.agent.list("ops") == {"ops/count": b"5", "ops/matrix": M.tobytes()}
                with eg.device(reader):
                    eg.keys.delete("ops")
                    with pytest.raises(errors.NotFoundError):
                        eg.keys.get("ops/count", (1,), xp.uint8, wait=False).numpy()


def test_a_python_call_returns_nested_results(client, connect):
    @client.run
    def _():
        def describe(arrays, *, scale):
            return {"product": arrays["x"] @ arrays["x"], "rest": [(scale * arrays["x"], "text"), None, {3: 1.5}]}

        with connect(), eg.device(W0):
            result = eg.call(describe, {"x": xp.asarray(M, device=W2)}, scale=2)
            (scaled, text), nothing, numbers = result["rest"]
            assert_equals(result["product"], MM)
            assert_equals(scaled, 2 * M)
            assert (scaled.device, text, nothing, float(numbers[3])) == (cpu(W0), "text", None, 1.5)
            assert (type(result["rest"]), type(result["rest"][0])) == (list, tuple)
            with pytest.raises(errors.EagerlyError, match="ZeroDivisionError"):
                eg.call(lambda: 1 / 0)


def test_each_revision_loads_the_checkpoint_shards_of_the_other(client, connect, tmp_path):
    @client.run
    def _():
        arrays = {"a": M, "b": np.arange(300_000), "c": np.array([True, False])}
        arrays |= {f"small/{number}": np.full(3, number, np.float32) for number in range(3)}  # These load as a batch.
        with connect():
            tasks = {"b": W2, "c": LOCAL}
            tensors = {name: xp.asarray(array, device=tasks.get(name, W0)) for name, array in arrays.items()}
            eg.save(tmp_path, tensors, metadata={"step": 3})
            assert eg.CheckpointReader(tmp_path).metadata == {"step": 3}
            for task in (W0, W2, LOCAL):
                loaded = eg.load(tmp_path, devices=task)
                for name, array in arrays.items():
                    assert loaded[name].device == cpu(task)
                    assert_equals(loaded[name], array)


def test_cross_entropy_with_integer_labels_works_across_revisions(client, connect):
    @client.run
    def _():
        def loss_and_gradient(logits, labels):
            with eg.GradientTape() as tape:
                tape.watch(logits)
                loss = eg.nn.cross_entropy(logits, labels)
            return loss, tape.gradient(loss, logits)

        probabilities = np.exp(M) / np.exp(M).sum(axis=1, keepdims=True)
        with connect(), eg.device(W0):
            for compute in (loss_and_gradient, eg.function(loss_and_gradient)):
                loss, gradient = compute(xp.asarray(M), xp.asarray([0, 1]))
                assert_close(loss, -np.log(probabilities.diagonal()).mean())
                assert_close(gradient, (probabilities - np.eye(2, dtype=np.float32)) / 2)


def test_a_client_resumes_a_cut_connection_and_each_op_runs_once(mixed, client):
    worker, is_direct = mixed.workers[0], mixed.is_direct

    @client.run
    def _():
        with Relay(worker) as relay, eg.connect(cluster_of(relay)), eg.device(W0):
            count = eg.Variable(0)
            for cuts in range(1, 4):
                assert int(count) == 100 * (cuts - 1)
                before = relay.bytes
                relay.lose_replies()
                for _ in range(100):
                    count.assign_add(1)
                answer = Background(int, count)
                eventually(lambda before=before: relay.bytes > before + 2000)
                relay.cut()
                assert answer.result() == 100 * cuts
            assert (relay.direct_bytes > 0) == is_direct


@pytest.mark.parametrize(("source", "target"), [(0, 2), (2, 0)], ids=["other_to_own", "own_to_other"])
def test_a_transfer_between_workers_resumes_after_a_cut(mixed, client, source, target):
    workers, is_direct = mixed.workers, mixed.is_direct

    @client.run
    def _():
        array = np.random.default_rng(0).integers(0, 255, 24 << 20, np.uint8)
        with Relay(workers[target]) as relay, eg.connect({"worker": {source: workers[source], target: relay.address}}):
            source_task, target_task = (f"/job:worker/task:{index}" for index in (source, target))
            assert_equals(xp.asarray(M, device=source_task).to_device(target_task), M)
            relay.lose_replies()  # The sender gets no acknowledgement, so it must learn what arrived when it resumes.
            moved = xp.asarray(array, device=source_task).to_device(target_task)
            eventually(lambda: relay.bytes > 1 << 15)
            relay.cut()
            assert_equals(moved, array)
            assert (relay.direct_bytes > array.size) == is_direct


def test_an_agent_resumes_a_cut_connection_and_a_write_takes_effect_once(mixed, client, address):
    is_direct = mixed.is_direct

    @client.run
    def _():
        with Relay(address) as relay, eg.Agent(relay.address, run="cut") as agent, eg.Agent(address, run="cut") as peer:
            with agent.watch("") as watch:
                assert agent.increment("count") == 1
                relay.lose_replies()
                answer = Background(agent.increment, "count")
                eventually(lambda: peer.try_get("count") == b"2")
                relay.cut()
                assert (answer.result(), peer.increment("count")) == (2, 3)
                assert [next(watch).value for _ in range(3)] == [b"1", b"2", b"3"]
            assert (relay.direct_bytes > 0) == is_direct


def test_a_restarted_worker_loses_only_its_own_tensors(mixed, client, address, processes, keep):
    # The replacement is ready before the kill. After a slow start, the client would report the task as unreachable.
    first, replacement = (mixed.other.worker(processes, 0, "--listen", "127.0.0.1:0") for _ in range(2))
    relay, agent = keep(Relay(first.address)), keep(eg.Agent(address, run="restart", token=TOKEN))
    cluster = {"worker": {0: relay.address, 2: mixed.workers[2]}}

    def use_the_worker_across_its_restart():
        with eg.connect(cluster), eg.Agent(address, run="restart") as client_agent:
            kept = xp.asarray(M, device=W2)
            with eg.device(W0):
                lost = kept @ kept
            assert_equals(lost.to_device(W2), MM)
            client_agent.insert("ready", "")
            client_agent.get("restarted")
            with pytest.raises(errors.AbortedError, match="restarted"):
                (lost + 1).numpy()
            with eg.device(W0):
                assert_equals((kept @ kept).to_device(W2), MM)

    running = Background(client.run, use_the_worker_across_its_restart)
    eventually(lambda: running.done() or agent.list())
    relay.target = replacement.address
    first.kill()
    agent.insert("restarted", "")
    running.result()


def test_tls_with_a_token_works_across_revisions(mixed, client, processes, tmp_path):
    tls = issue(tmp_path / "tls", "127.0.0.1")
    files = str(tls.ca), str(tls.cert), str(tls.key)
    flags = "--tls-ca", tls.ca, "--tls-cert", tls.cert, "--tls-key", tls.key
    address = mixed.other.server(processes, "coordinator", "--listen", "127.0.0.1:0", *flags).address
    worker = mixed.other.worker(processes, 0, "--coordinator", address, *flags).address
    mixed.own.worker(processes, 1, "--coordinator", address, *flags)

    @client.run
    def _():
        tls = eg.TLS(*files)
        with eg.connect(address, tls=tls, wait_for={"worker": 2}) as ctx:
            for source, target in [(W0, W1), (W1, W0)]:
                with eg.device(target):
                    eg.keys.insert(f"to{target}", xp.asarray(M, device=source) @ M)
                assert ctx.agent.get(f"to{target}") == MM.tobytes()
        with pytest.raises(errors.UnauthenticatedError):
            eg.connect({"worker": [worker]}, tls=tls, token="wrong")
        with pytest.raises(errors.UnauthenticatedError):
            eg.Agent(address, tls=tls, token="wrong")


def test_keys_watches_and_locks_work_across_revisions(client, address):
    @client.run
    def _():
        with eg.Agent(address, run="keys") as agent, agent.watch("config") as watch:
            with eg.Agent(address, run="keys") as owner:
                owner.insert("config/owner", "me", ephemeral=True)
                with pytest.raises(errors.AlreadyExistsError):
                    agent.insert("config/owner", "you")
                with owner.lock("lock") as first_fence, pytest.raises(errors.DeadlineExceededError):
                    agent.lock("lock", timeout=0.05).__enter__()
            with agent.lock("lock") as second_fence:
                assert second_fence > first_fence
            events = [next(watch) for _ in range(2)]
            assert [(event.key, event.value) for event in events] == [("config/owner", b"me"), ("config/owner", None)]
            large = bytes(range(256)) * 20_000
            assert [agent.compare_and_swap("large", None, large) for _ in range(2)] == [True, False]
            assert agent.get("large") == large
            assert agent.delete("large") == 1


def test_barriers_and_members_with_blocking_and_asynchronous_agents(client, address):
    @client.run
    def _():
        options = {"run": "members", "jobs": {"worker": 2}}

        async def second_task():
            async with eg.AsyncAgent(address, task=W1, **options) as agent:
                await agent.barrier("start")
                alive = await agent.alive_tasks()
                await agent.report_error("out of memory")
                return alive

        with eg.Agent(address, task=W0, **options) as agent:
            with pytest.raises(errors.DeadlineExceededError) as raised:
                agent.barrier("early", timeout=0.05)
            assert raised.value.missing == {W1: "never registered"}
            second = Background(asyncio.run, second_task())
            agent.wait_for_all()
            agent.barrier("start")
            assert agent.alive_tasks() == second.result() == [W0, W1]
            assert (agent.members()[W1].state, agent.members()[W1].error) == ("failed", "out of memory")
            with pytest.raises(errors.InternalError, match="out of memory"):
                agent.barrier("end")


def test_an_extra_task_joins_a_run_whose_members_come_from_the_environment(client, address):
    variables = {name: str(value) for name, value in slurm_step([[0, 1]], 0).items()}

    @client.run
    def _():
        with (
            mock.patch.dict(os.environ, variables),
            eg.Agent.from_env(address=address, run="launched") as worker,
            eg.Agent(address, run="launched", task="/job:chief/task:0") as chief,
        ):
            assert set(worker.members()) == {W0, chief.task}


def test_the_command_line_works_across_revisions(mixed, processes, address):
    def command(*arguments):
        return mixed.own.command(processes, *arguments, "--coordinator", address)

    command("kv", "put", "greeting", "hello", "--run", "commands")
    assert command("kv", "ls", "--run", "commands") == "greeting\thello\n"
    assert "commands" in [run["name"] for run in json.loads(command("runs", "ls", "--json"))]
    members = json.loads(command("status", "--json"))["members"]
    assert [(member["state"], member["address"]) for member in members] == [
        ("alive", worker) for worker in mixed.workers
    ]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_coordinator_is_upgraded_on_its_state_file_while_agents_hold_locks_and_watches(
    released_tree, processes, fixed_address, ending
):
    released, current = (Revision(tree, direct=True) for tree in (released_tree, revisions.WORKING_TREE))
    arguments = "coordinator", "--listen", fixed_address, "--state", "state.db"
    coordinator, client = released.server(processes, *arguments), Client(released, processes)

    def hold_state_across_the_upgrade():
        with eg.Agent(fixed_address, task=W0, jobs={"worker": 2}) as agent, agent.watch("config") as watch:
            agent.insert("config/rate", "0.1", ephemeral=True)
            with agent.lock("lock") as fence:
                agent.insert("fence", str(fence))
                agent.barrier("upgraded")
            assert [next(watch).value for _ in range(2)] == [b"0.1", b"0.2"]

    running = Background(client.run, hold_state_across_the_upgrade)
    with eg.Agent(fixed_address, task=W1, jobs={"worker": 2}, token=TOKEN) as agent:
        fence = agent.get("fence", timeout=TEST_TIMEOUT_S)
        coordinator.signal(ending)
        coordinator.finish()
        current.server(processes, *arguments)
        assert agent.list() == {"config/rate": b"0.1", "fence": fence}
        assert [(member.state, member.incarnation) for member in agent.members().values()] == [("alive", 1)] * 2
        with pytest.raises(errors.DeadlineExceededError, match=W0), agent.lock("lock", timeout=0.05):
            pass
        agent.insert("config/rate", "0.2", overwrite=True)
        agent.barrier("upgraded", timeout=TEST_TIMEOUT_S)
        with agent.lock("lock") as next_fence:
            assert next_fence > int(fence)
    running.result()
