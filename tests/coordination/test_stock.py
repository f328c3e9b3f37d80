"""The stock protocols on the wire, for the methods and faults that the real clients in tests/slow do not reach."""

import grpc
import pytest

import eagerly as eg
from eagerly_protos import stock_pb2 as common
from eagerly_protos import stock_tensorflow_pb2 as tf
from eagerly_protos import stock_xla_pb2 as xla
from tests.support.waiting import PATIENCE_S, eventually

TASKS = [tf.Task(job="worker", index=index) for index in range(2)]


@pytest.fixture
def start(keep):
    def started(**options):
        coordinator = keep(eg.Coordinator(stock_listen="127.0.0.1:0", stock_jobs={"worker": 2}, **options))
        channel = keep(grpc.insecure_channel(coordinator.stock_address, [("grpc.enable_http_proxy", 0)]))

        def call(method, request, answer=common.Empty, timeout=PATIENCE_S):
            service = "xla.coordination" if "xla" in request.DESCRIPTOR.full_name else "tensorflow"
            stub = channel.unary_unary(
                f"/{service}.CoordinationService/{method}", type(request).SerializeToString, answer.FromString
            )
            return stub.future(request, timeout)

        return coordinator, call

    return started


def register_tensorflow(call, first_incarnation=1):
    for incarnation, task in enumerate(TASKS, first_incarnation):
        call("RegisterTask", tf.Register(task=task, incarnation=incarnation)).result()


@pytest.mark.parametrize(
    "options",
    [
        {"stock_listen": "127.0.0.1:0"},
        {"stock_jobs": {"worker": 1}},
        {"stock_listen": "0.0.0.0:0", "stock_jobs": {"a": 1}},
    ],
)
def test_the_listener_needs_a_job_and_stays_on_loopback_unless_told(options):
    with pytest.raises(ValueError, match=r"--stock-job|--insecure"):
        eg.Coordinator(**options)


def test_it_serves_only_its_own_run_and_no_agents(start):
    coordinator, call = start(token="secret", stock_run="theirs")
    call("InsertKeyValue", tf.Insert(entry=common.Entry(key="a", value=b"1"))).result()
    for run, expected in [("theirs", {"a": b"1"}), ("default", {})]:
        with eg.Agent(coordinator.address, run=run, token="secret") as agent:
            assert agent.list() == expected
    with pytest.raises(ValueError, match="not a coordinator"):
        eg.Agent(coordinator.stock_address)


def test_a_registration_that_times_out_names_who_is_missing_and_one_outside_the_job_is_refused(start):
    _, call = start()
    assert (
        "/job:worker/task:1 (never registered)"
        in call("RegisterTask", xla.Register(incarnation=1), timeout=1.2).details()
    )
    for request in (xla.Register(task=2), tf.Register(task=tf.Task(job="ps"))):
        assert call("RegisterTask", request).code() == grpc.StatusCode.INVALID_ARGUMENT


def test_tensorflows_keys_barriers_and_states(start):
    _, call = start()
    register_tensorflow(call)
    assert call("IncrementKeyValue", tf.Key(key="d/n", by=3), common.Found).result().entry.value == b"3"
    assert [it.key for it in call("GetKeyValueDir", tf.Key(key="d"), common.Directory).result().entries] == ["d/n"]
    assert call("TryGetKeyValue", tf.Key(key="d")).code() == grpc.StatusCode.NOT_FOUND
    call("CancelBarrier", tf.CancelBarrier(name="b", task=TASKS[0])).result()
    assert call("Barrier", tf.Barrier(name="b", task=TASKS[1], timeout_ms=9000)).code() == grpc.StatusCode.CANCELLED
    version = call("WatchJobState", tf.Watch(job="worker"), tf.States).result().version
    watch = call("WatchJobState", tf.Watch(job="worker", version=version), tf.States)
    alive = call("GetAliveTasks", tf.AskAlive(task=TASKS[0], tasks=TASKS), tf.Alive)
    call("ReportErrorToService", tf.Report(task=TASKS[1], code=3, message="bad")).result()
    assert [(it.state, it.code, it.message) for it in watch.result().states] == [
        (common.CONNECTED, 0, ""),
        (common.ERROR, 3, "bad"),
    ]
    assert list(alive.result().incarnations) == [1]
    assert [call("Heartbeat", tf.Heartbeat(incarnation=it)).code().name for it in (1, 2)] == ["OK", "INVALID_ARGUMENT"]
    call("ResetTask", tf.Plain(task=TASKS[1])).result()
    call("RegisterTask", tf.Register(task=TASKS[1], incarnation=9)).result()
    assert [call("Heartbeat", tf.Heartbeat(incarnation=it)).code().name for it in (2, 9)] == ["ABORTED", "OK"]


def test_in_a_strict_run_a_reported_error_reaches_all(start):
    _, call = start(stock_strict=True)
    first, second = (xla.Caller(incarnation=it) for it in (1, 2))
    for registration in [call("RegisterTask", xla.Register(task=it, incarnation=it + 1)) for it in range(2)]:
        registration.result()
    poll = call("PollForError", xla.Plain(caller=first))
    call("ReportErrorToService", xla.Report(caller=second, code=15, message="bad disk")).result()
    assert (poll.code(), "task:1" in poll.details()) == (grpc.StatusCode.DATA_LOSS, True)
    assert call("WatchTasks", xla.Watch(), xla.States).result().states[1].message == "bad disk"


@pytest.mark.parametrize("state", [None, "state.db"])
def test_the_next_launch_waits_for_the_last_to_end_and_meets_none_of_its_keys(start, tmp_path, state):
    coordinator, call = start(state=state and tmp_path / state)
    register_tensorflow(call)
    call("InsertKeyValue", tf.Insert(entry=common.Entry(key="old"))).result()
    call("ShutdownTask", tf.Plain(task=TASKS[0])).result()
    early = call("RegisterTask", tf.Register(task=TASKS[0], incarnation=3))
    with pytest.raises(grpc.FutureTimeoutError):
        early.result(0.1)
    call("ShutdownTask", tf.Plain(task=TASKS[1])).result()
    early.result()
    with eg.Agent(coordinator.address) as agent:
        assert (agent.list(), [it.incarnation for it in agent.members().values()]) == ({}, [1])


def test_a_restarted_coordinator_forgets_the_launch_that_it_lost(start, tmp_path):
    coordinator, call = start(state=tmp_path / "state.db")
    register_tensorflow(call)
    call("InsertKeyValue", tf.Insert(entry=common.Entry(key="old"))).result()
    coordinator.stop()
    _, call = start(state=tmp_path / "state.db")
    assert call("Heartbeat", tf.Heartbeat(incarnation=1)).code() == grpc.StatusCode.ABORTED
    register_tensorflow(call, 3)
    assert call("TryGetKeyValue", tf.Key(key="old")).code() == grpc.StatusCode.NOT_FOUND


def test_a_launch_that_vanished_ends_when_all_of_its_tasks_have_successors_and_others_keep_their_keys(start):
    coordinator, call = start()
    with eg.Agent(coordinator.address) as bystander:
        bystander.insert("mine", "1")
        register_tensorflow(call)
        call("IncrementKeyValue", tf.Key(key="old", by=1)).result()
        for successor in [call("RegisterTask", tf.Register(task=task, incarnation=3 + task.index)) for task in TASKS]:
            successor.result()
        assert bystander.list() == {"mine": b"1"}


def test_a_tensorflow_task_rejoins_a_launch_that_proves_alive_and_one_that_cannot_is_told_who_holds_it(start):
    _, call = start()
    register_tensorflow(call)
    call("InsertKeyValue", tf.Insert(entry=common.Entry(key="kept"))).result()
    refused = call("RegisterTask", xla.Register(task=1, incarnation=3), timeout=1.2)
    assert "still running, in /job:worker/task:0" in refused.details()
    successor = call("RegisterTask", tf.Register(task=TASKS[1], incarnation=4))
    eventually(lambda: call("Heartbeat", tf.Heartbeat(incarnation=1)).result() is not None and successor.done())
    assert (successor.code().name, call("TryGetKeyValue", tf.Key(key="kept")).code().name) == ("OK", "OK")
