"""TensorFlow's and XLA's native coordination protocols, tested with raw gRPC calls.

These tests cover the methods and faults that the real clients in tests/slow do not reach.
"""

import math

import grpc
import pytest

import eagerly as eg
from eagerly_protos import stock_pb2 as common
from eagerly_protos import stock_tensorflow_pb2 as tf
from eagerly_protos import stock_xla_pb2 as xla
from tests.support.waiting import TEST_TIMEOUT_S, eventually

TASKS = [tf.Task(job="worker", index=index) for index in range(2)]


@pytest.fixture
def start(keep):
    def start_coordinator(**options):
        coordinator = keep(eg.Coordinator(stock_listen="127.0.0.1:0", **{"stock_jobs": {"worker": 2}, **options}))
        channel = keep(grpc.insecure_channel(coordinator.stock_address, [("grpc.enable_http_proxy", 0)]))

        def call(method, request, answer=common.Empty, timeout=TEST_TIMEOUT_S):
            service = "xla.coordination" if "xla" in request.DESCRIPTOR.full_name else "tensorflow"
            stub = channel.unary_unary(
                f"/{service}.CoordinationService/{method}", type(request).SerializeToString, answer.FromString
            )
            return stub.future(request, timeout)

        return coordinator, call

    return start_coordinator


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
def test_the_listener_needs_a_job_and_is_limited_to_loopback_by_default(options):
    with pytest.raises(ValueError, match=r"--stock-job|--insecure"):
        eg.Coordinator(**options)


def test_the_listener_serves_only_its_own_run_and_refuses_agents(start):
    coordinator, call = start(token="secret", stock_run="theirs")
    call("InsertKeyValue", tf.Insert(entry=common.Entry(key="a", value=b"1"))).result()
    for run, expected in [("theirs", {"a": b"1"}), ("default", {})]:
        with eg.Agent(coordinator.address, run=run, token="secret") as agent:
            assert agent.list() == expected
    with pytest.raises(ValueError, match="not a coordinator"):
        eg.Agent(coordinator.stock_address)


def test_a_registration_timeout_names_missing_tasks_and_a_task_outside_the_job_is_refused(start):
    _, call = start()
    assert (
        "/job:worker/task:1 (never registered)"
        in call("RegisterTask", xla.Register(incarnation=1), timeout=1.2).details()
    )
    for request in (xla.Register(task=2), tf.Register(task=tf.Task(job="ps"))):
        assert call("RegisterTask", request).code() == grpc.StatusCode.INVALID_ARGUMENT


def test_tensorflows_key_barrier_and_task_state_methods(start):
    _, call = start()
    register_tensorflow(call)
    assert call("IncrementKeyValue", tf.Key(key="d/n", by=3), common.Found).result().entry.value == b"3"
    assert [entry.key for entry in call("GetKeyValueDir", tf.Key(key="d"), common.Directory).result().entries] == [
        "d/n"
    ]
    assert call("TryGetKeyValue", tf.Key(key="d")).code() == grpc.StatusCode.NOT_FOUND
    call("CancelBarrier", tf.CancelBarrier(name="b", task=TASKS[0])).result()
    assert call("Barrier", tf.Barrier(name="b", task=TASKS[1], timeout_ms=9000)).code() == grpc.StatusCode.CANCELLED
    version = call("WatchJobState", tf.Watch(job="worker"), tf.States).result().version
    watch = call("WatchJobState", tf.Watch(job="worker", version=version), tf.States)
    alive = call("GetAliveTasks", tf.AskAlive(task=TASKS[0], tasks=TASKS), tf.Alive)
    call("ReportErrorToService", tf.Report(task=TASKS[1], code=3, message="bad")).result()
    assert [(state.state, state.code, state.message) for state in watch.result().states] == [
        (common.CONNECTED, 0, ""),
        (common.ERROR, 3, "bad"),
    ]
    assert list(alive.result().incarnations) == [1]
    assert [call("Heartbeat", tf.Heartbeat(incarnation=incarnation)).code().name for incarnation in (1, 2)] == [
        "OK",
        "INVALID_ARGUMENT",
    ]
    call("ResetTask", tf.Plain(task=TASKS[1])).result()
    call("RegisterTask", tf.Register(task=TASKS[1], incarnation=9)).result()
    assert [call("Heartbeat", tf.Heartbeat(incarnation=incarnation)).code().name for incarnation in (2, 9)] == [
        "ABORTED",
        "OK",
    ]


def test_in_a_strict_run_a_reported_error_reaches_every_task(start):
    _, call = start(stock_strict=True)
    first, second = (xla.Caller(incarnation=incarnation) for incarnation in (1, 2))
    for registration in [call("RegisterTask", xla.Register(task=index, incarnation=index + 1)) for index in range(2)]:
        registration.result()
    poll = call("PollForError", xla.Plain(caller=first))
    call("ReportErrorToService", xla.Report(caller=second, code=15, message="bad disk")).result()
    assert (poll.code(), "task:1" in poll.details()) == (grpc.StatusCode.DATA_LOSS, True)
    assert call("WatchTasks", xla.Watch(), xla.States).result().states[1].message == "bad disk"


@pytest.mark.parametrize("state", [None, "state.db"])
def test_a_new_launch_waits_for_the_previous_one_to_end_and_sees_none_of_its_keys(start, tmp_path, state):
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
        assert (agent.list(), [member.incarnation for member in agent.members().values()]) == ({}, [1])


def test_a_restarted_coordinator_discards_the_interrupted_launch(start, tmp_path):
    coordinator, call = start(state=tmp_path / "state.db")
    register_tensorflow(call)
    call("InsertKeyValue", tf.Insert(entry=common.Entry(key="old"))).result()
    coordinator.stop()
    _, call = start(state=tmp_path / "state.db")
    assert call("Heartbeat", tf.Heartbeat(incarnation=1)).code() == grpc.StatusCode.ABORTED
    register_tensorflow(call, 3)
    assert call("TryGetKeyValue", tf.Key(key="old")).code() == grpc.StatusCode.NOT_FOUND


def test_a_vanished_launch_ends_once_every_task_is_replaced_and_agents_keep_their_keys(start):
    coordinator, call = start()
    with eg.Agent(coordinator.address) as bystander:
        bystander.insert("mine", "1")
        register_tensorflow(call)
        call("IncrementKeyValue", tf.Key(key="old", by=1)).result()
        for successor in [call("RegisterTask", tf.Register(task=task, incarnation=3 + task.index)) for task in TASKS]:
            successor.result()
        assert bystander.list() == {"mine": b"1"}


def test_a_tensorflow_task_rejoins_a_live_launch_and_an_xla_task_is_told_who_is_still_running(start):
    _, call = start()
    register_tensorflow(call)
    call("InsertKeyValue", tf.Insert(entry=common.Entry(key="kept"))).result()
    refused = call("RegisterTask", xla.Register(task=1, incarnation=3), timeout=1.2)
    assert "still running, in /job:worker/task:0" in refused.details()
    successor = call("RegisterTask", tf.Register(task=TASKS[1], incarnation=4))
    eventually(lambda: call("Heartbeat", tf.Heartbeat(incarnation=1)).result() is not None and successor.done())
    assert (successor.code().name, call("TryGetKeyValue", tf.Key(key="kept")).code().name) == ("OK", "OK")


def register_jax(call, count, first_incarnation=1):
    """Register a job as JAX does, and return each task's identity and its open PollForError."""
    callers = [xla.Caller(incarnation=first_incarnation + task) for task in range(count)]
    registrations = [
        call("RegisterTask", xla.Register(task=task, incarnation=caller.incarnation))
        for task, caller in enumerate(callers)
    ]
    for registration in registrations:
        registration.result()
    return callers, [call("PollForError", xla.Plain(caller=caller)) for caller in callers]


def report_failure(call, caller):
    call("ReportErrorToService", xla.Report(caller=caller, code=15, message="bad disk")).result()


def barrier(call, caller, *tasks, name="b"):
    return call("Barrier", xla.Barrier(caller=caller, name=name, tasks=tasks, timeout_ms=TEST_TIMEOUT_S * 1000))


def assert_stays_open(future, seconds):
    with pytest.raises(grpc.FutureTimeoutError):
        future.result(seconds)


def test_by_default_a_survivor_is_terminated_after_three_heartbeat_timeouts(start):
    _, call = start(heartbeat_timeout=0.5)
    callers, polls = register_jax(call, 2)
    report_failure(call, callers[1])
    call("InsertKeyValue", xla.Insert(caller=callers[0], entry=common.Entry(key="no reaction"))).result()
    assert polls[0].code() == grpc.StatusCode.UNAVAILABLE
    assert "within 1.5 s" in polls[0].details() and "/job:worker/task:1 (bad disk)" in polls[0].details()


def test_notified_survivors_keep_running_after_a_death_and_after_a_stuck_peer_is_terminated(start):
    _, call = start(stock_jobs={"worker": 4}, stock_grace=1.2, heartbeat_timeout=1)
    (catcher, asker, _, victim), polls = register_jax(call, 4)
    waiting = barrier(call, catcher)
    alive = call("GetAliveTasks", xla.AskAlive(caller=asker, tasks=[1, 2, 3]), xla.Alive)
    report_failure(call, victim)
    assert waiting.code() == grpc.StatusCode.INTERNAL
    assert "stuck in a collective" in polls[2].details()
    assert list(alive.result().tasks) == [1]
    assert_stays_open(polls[0], 1.4)
    assert not polls[1].done()


def test_one_barrier_error_covers_simultaneous_deaths_but_not_one_after_the_job_has_resumed(start):
    _, call = start(stock_jobs={"worker": 4}, stock_grace=0.2)
    callers, polls = register_jax(call, 4)
    waiting = barrier(call, callers[0])
    others = [barrier(call, callers[task]) for task in (1, 2)]
    report_failure(call, callers[3])
    assert {future.code() for future in (waiting, *others)} == {grpc.StatusCode.INTERNAL}
    report_failure(call, callers[2])
    assert_stays_open(polls[0], 0.4)
    for future in [barrier(call, caller, 0, 1, name="resumed") for caller in callers[:2]]:
        future.result()
    report_failure(call, callers[1])
    assert "Lost: /job:worker/task:1 (bad disk)" in polls[0].details()


def test_a_barrier_without_the_dead_task_only_postpones_termination(start):
    _, call = start(stock_jobs={"worker": 3}, stock_grace=0.5)
    callers, polls = register_jax(call, 3)
    unaffected, affected = barrier(call, callers[0], 0, 1), barrier(call, callers[1], 1, 2, name="other")
    report_failure(call, callers[2])
    assert affected.code() == grpc.StatusCode.INTERNAL
    assert_stays_open(polls[0], 0.7)
    barrier(call, callers[1], 0, 1).result()
    unaffected.result()
    assert "Lost: /job:worker/task:2" in polls[0].details()


def test_no_task_is_terminated_after_a_clean_shutdown_or_with_an_infinite_grace_period(start):
    _, call = start(stock_grace=0)
    callers, after_shutdown = register_jax(call, 2)
    call("ShutdownTask", xla.Plain(caller=callers[0])).result()
    _, call = start(stock_grace=math.inf, heartbeat_timeout=0.5)
    callers, after_failure = register_jax(call, 2)
    report_failure(call, callers[0])
    assert_stays_open(after_failure[1], 1.7)
    assert not after_shutdown[1].done()


@pytest.mark.parametrize(("fault", "reason"), [("silence", "it sent no heartbeat"), ("shutdown", "left")])
def test_a_tensorflow_survivor_is_notified_by_heartbeats_and_leaves_no_keys_for_the_next_launch(start, fault, reason):
    def heartbeat():
        return call("Heartbeat", tf.Heartbeat(incarnation=2))

    _, call = start(heartbeat_timeout=1, stock_grace=0)
    register_tensorflow(call)
    if fault == "silence":  # The coordinator infers the heartbeat interval from this call's deadline.
        call("Heartbeat", tf.Heartbeat(incarnation=1), timeout=0.5).exception()
    else:
        call("ShutdownTask", tf.Plain(task=TASKS[0])).result()
    eventually(lambda: heartbeat().exception())
    call("InsertKeyValue", tf.Insert(entry=common.Entry(key="written after the end"))).result()
    assert f"Lost: /job:worker/task:0 ({reason}" in heartbeat().details()
    register_tensorflow(call, 3)
    assert call("TryGetKeyValue", tf.Key(key="written after the end")).code() == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize("framework", ["JAX", "TensorFlow"])
def test_polling_for_a_key_keeps_its_oldest_and_newest_gets(start, framework):
    _, call = start()
    (caller, _), _polls = register_jax(call, 2)

    def get():
        request = xla.Key(caller=caller, key="late") if framework == "JAX" else tf.Key(key="late")
        return call("GetKeyValue", request, common.Found)

    gets = [get() for _ in range(300)]
    eventually(lambda: sum(future.done() for future in gets) == 300 - 256)
    assert {future.code() for future in gets if future.done()} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    call("InsertKeyValue", tf.Insert(entry=common.Entry(key="late", value=b"here"))).result()
    assert [future.result().entry.value for future in (gets[0], gets[-1])] == [b"here", b"here"]


def is_final(refusal):
    """Apply the rule by which XLA and TensorFlow decide not to register again."""
    details = dict(refusal.trailing_metadata()).get("grpc-status-details-bin", b"")
    has_payload = b"type.googleapis.com/tensorflow.CoordinationServiceError" in details
    return has_payload and refusal.code().name not in ("OK", "ABORTED", "INTERNAL")


def test_permanent_refusals_are_not_retried(start):
    coordinator, call = start()
    assert is_final(call("RegisterTask", xla.Register(task=2)))
    assert is_final(call("RegisterTask", tf.Register(task=tf.Task(job="ps"))))
    replaced = call("RegisterTask", xla.Register(incarnation=1))
    with eg.Agent(coordinator.address) as agent:
        eventually(agent.members)
    successor = call("RegisterTask", xla.Register(incarnation=2), timeout=1.2)
    assert is_final(replaced) and "its own process_id" in replaced.details()
    assert is_final(successor) and "never registered" in successor.details()


def test_a_declared_evaluator_takes_part_in_native_barriers(start):
    _, call = start(stock_jobs={"worker": 1, "evaluator": 1})
    callers, _polls = register_jax(call, 2)
    for arrival in [barrier(call, caller) for caller in callers]:
        assert arrival.code() == grpc.StatusCode.OK


def test_the_command_line_passes_the_grace_period_on(processes):
    refused = processes.eagerly("coordinator", "--listen", "127.0.0.1:0", "--stock-grace", "-1")
    assert refused.returncode != 0 and b"stock_grace is -1.0" in refused.stderr
