"""What a read-only token opens, and what it does not."""

import json

import grpc
import pytest

import eagerly as eg
from eagerly import errors
from eagerly.processes import job_state
from eagerly_coordination import ATTACH, limits
from eagerly_coordination.agent.joining import connection_of
from eagerly_coordination.machine import read_only
from eagerly_coordination.monitoring import torchrun
from eagerly_core.transport import io_loop
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import worker_pb2
from tests.support.metrics import http_status

W0 = "/job:worker/task:0"
TOKENS = {"token": "full", "read_only_token": "viewer"}
VIEWER = [("authorization", "Bearer viewer")]


@pytest.fixture
def coordinator(keep, tmp_path):
    return keep(eg.Coordinator(state=tmp_path / "state.db", http="127.0.0.1:0", **TOKENS))


def exchange(coordinator, hello, requests=()):
    """Send one message with the read-only token, and return the replies up to the last request's or a refusal."""
    hello.protocol, hello.attempt, replies = 1, 99, []

    async def run():
        async with grpc.aio.insecure_channel(coordinator.address) as channel:
            call = channel.stream_stream(ATTACH)(metadata=VIEWER)
            await call.write(pb.Requests(hello=hello, requests=requests).SerializeToString())
            while len(replies) <= len(requests) and (frame := await call.read()):
                replies.extend(pb.Replies.FromString(frame).replies)

    io_loop.run(run)
    return replies


def test_it_opens_status_runs_events_and_the_http_port(coordinator, serve, processes):
    worker = serve(coordinator=coordinator.address, http="127.0.0.1:0", **TOKENS)
    assert [http_status(server, token) for server in (coordinator, worker) for token in ("viewer", "")] == [
        200,
        401,
    ] * 2

    def output(*command):
        result = processes.eagerly(*command, "--coordinator", coordinator.address, EAGERLY_TOKEN="viewer")
        assert result.returncode == 0, result.stderr
        return result.stdout.decode()

    assert [(each["task"], each["error"]) for each in json.loads(output("status", "--json"))["workers"]] == [(W0, None)]
    assert W0 in output("status")
    assert "default" in output("runs", "ls")
    assert W0 in output("events")
    assert {("list", torchrun.DIRECTORY), ("try_get", job_state.STATE_KEY)} == read_only.STATUS_KEYS


def test_every_command_outside_the_allow_list_is_refused_and_nothing_is_stored(coordinator, tmp_path):
    def stored():
        return [path.read_bytes() for path in sorted(tmp_path.glob("state.db*")) if not path.name.endswith("shm")]

    commands = pb.Request.DESCRIPTOR.oneofs_by_name["command"].fields
    requests = [
        pb.Request(number=number, **{field.name: {} if field.message_type else field.default_value})
        for number, field in enumerate(commands, start=1)
    ]
    with eg.Agent(coordinator.address, task=W0, token="full") as member:
        member.insert("key", "secret value")
        member.try_get("key")  # This acknowledges the insert, which is the member's last change to the storage.
        before = stored()
        for run in ("default", "absent"):
            _welcome, *replies = exchange(coordinator, pb.Hello(agent="reader", run=run), requests)
            answered = {commands[reply.number - 1].name for reply in replies if "read-only" not in reply.error.message}
            assert answered == read_only.COMMANDS | {"end", "leave"}
            assert not any(b"secret value" in reply.SerializeToString() for reply in replies)
        assert stored() == before


def test_it_cannot_join_a_run_or_disturb_a_member(coordinator, keep, monkeypatch):
    member = keep(eg.Agent(coordinator.address, task=W0, token="full"))
    member.insert("key", "1", ephemeral=True)
    for options in ({"task": W0}, {"jobs": {"worker": 1}}, {"recoverable": False}):
        with pytest.raises(errors.PermissionDeniedError, match="read-only, so it cannot"):
            eg.Agent(coordinator.address, token="viewer", **options)
    same_id = pb.Hello(agent=connection_of(member).hello.agent, run="default")
    assert "read-only" in exchange(coordinator, same_id, [pb.Request(number=9, leave={})])[-1].error.message
    too_many = [pb.Request(number=1, status={})] * (limits.MAX_READ_ONLY_REQUESTS + 1)
    assert "at once" in exchange(coordinator, pb.Hello(agent="a", run="default"), too_many)[-1].error.message

    viewer = keep(eg.Agent(coordinator.address, token="viewer"))
    for read in (viewer.get, viewer.try_get, viewer.list):
        with pytest.raises(errors.PermissionDeniedError, match="read-only"):
            read("key")
    assert (viewer.members()[W0].incarnation, member.get("key")) == (1, b"1")
    monkeypatch.setattr(limits, "MAX_READ_ONLY_AGENTS", 1)
    with pytest.raises(errors.ResourceExhaustedError, match="read-only agents"):
        eg.Agent(coordinator.address, token="viewer")


def test_it_runs_nothing_on_a_worker(serve):
    worker = serve(**TOKENS)
    for direct in (True, False):
        with pytest.raises(errors.PermissionDeniedError, match="read-only"):
            eg.connect({"worker": [worker.address]}, token="viewer", direct=direct)
    with grpc.insecure_channel(worker.address) as channel:
        for method in set(worker_pb2.DESCRIPTOR.services_by_name["Worker"].methods_by_name) - {"Describe"}:
            with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                channel.unary_unary(f"/eagerly.worker.Worker/{method}")(b"", metadata=VIEWER)


def test_it_can_be_withdrawn(tmp_path, keep):
    (path := tmp_path / "viewers").write_text("first\nsecond\n")
    coordinator = keep(eg.Coordinator(token="full", read_only_token=path, http="127.0.0.1:0"))
    assert http_status(coordinator, "first") == 200
    path.write_text("second\n")
    coordinator.reload_credentials()
    assert [http_status(coordinator, token) for token in ("first", "second")] == [401, 200]


def test_settings_that_would_not_restrict_anybody_are_refused():
    with pytest.raises(errors.InvalidArgumentError, match="needs a token too"):
        eg.Coordinator(read_only_token="viewer")
    with pytest.raises(errors.InvalidArgumentError, match="different tokens"):
        eg.Coordinator(token="same", read_only_token="same")
