"""The limits and the security of a worker that serves TensorFlow's clients. These tests need no TensorFlow."""

import gc
import json
import random
import signal
import sys
from concurrent.futures import FIRST_COMPLETED, wait

import grpc
import numpy as np
import pytest
from grpc import StatusCode

import eagerly as eg
from docs_site import tensorflow_ops
from eagerly import xp
from eagerly_core.transport.describe import DESCRIBE
from eagerly_protos import cluster_pb2
from eagerly_protos import tensorflow_eager_pb2 as pb
from eagerly_protos.tensorflow_graph_pb2 import AttrValue
from tests.servers.test_monitoring import metrics
from tests.support.arrays import W0, M, assert_equals, cluster_of
from tests.support.certificates import issue
from tests.support.tensorflow_wire import EAGER, WORKER, TensorFlowClient, attributes, handle
from tests.support.waiting import Background, eventually
from tests.support.wire import channel_to, contexts_of

MIB = 1 << 20


@pytest.fixture
def connect(keep):
    """Return a function that creates a TensorFlow context on a worker, and returns its client."""
    return lambda server, *peers, **fields: keep(TensorFlowClient(server.address)).create_context(*peers, **fields)


def assert_fails(code, text, function, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **options)
    assert (caught.value.code(), text in caught.value.details()) == (code, True), caught.value.details()


def begin_receiving(server, client, sender):
    """Send a `_Recv` op on a stream, and return the stream once the op is waiting for the sender's task."""
    responses = client.stream(operation=client.operation("_Recv", **sender.transfer("absent")))
    eventually(lambda: any(context.op == "_Recv" for context in contexts_of(server)))
    return responses


def test_only_the_flag_loads_the_service_and_nothing_loads_tensorflow(processes):
    (processes.folder / "tensorflow.py").write_text("")  # An optional import would find this.
    processes.output_of("""
        definition = eg.ServerDef({"worker": ["127.0.0.1:0"]}, "worker", 0)
        with eg.Server(definition):
            assert not [name for name in sys.modules if "tensorflow" in name]
        with eg.Server(definition, tensorflow=True):
            assert "eagerly_server.tensorflow.kernels" in sys.modules and "tensorflow" not in sys.modules
    """)


def test_without_the_flag_the_methods_are_refused(serve):
    for options, code in [({}, StatusCode.UNIMPLEMENTED), ({"token": "sesame"}, StatusCode.UNAUTHENTICATED)]:
        with channel_to(serve(**options)) as channel:
            assert_fails(code, "", channel.unary_unary(WORKER + "GetStatus"), b"")


def test_the_flag_is_refused_beyond_loopback_and_with_tls(serve, tmp_path):
    with pytest.raises(eg.errors.InvalidArgumentError, match=r"beyond loopback, for TensorFlow.*--insecure"):
        serve(address="0.0.0.0:0", tensorflow=True, token="sesame")
    with pytest.raises(eg.errors.InvalidArgumentError, match="cannot use TLS"):
        serve(tensorflow=True, tls=issue(tmp_path, "127.0.0.1"), insecure=True)


def test_our_protocol_keeps_its_token_and_its_state(serve, connect):
    server = serve(tensorflow=True, token="sesame", allow_python=True)
    client = connect(server)
    with channel_to(server) as channel:
        assert_fails(StatusCode.UNAUTHENTICATED, "token", channel.unary_unary(DESCRIBE), b"")
        assert_fails(StatusCode.UNIMPLEMENTED, "", channel.unary_unary("/tensorflow./.." + DESCRIBE), b"")
    with eg.connect(cluster_of(server), token="sesame"), eg.device(W0):
        variable, tensor = eg.Variable(xp.asarray(M), name="secret"), xp.asarray(M) + 0
        assert_equals(tensor, M)
        for op_id in range(8):
            assert_fails(StatusCode.INVALID_ARGUMENT, "Unable to find the relevant tensor", client.get, op_id)
        operation = client.operation("VarHandleOp", shared_name="secret")
        operation.attributes["dtype"] = AttrValue(type=2).SerializeToString()
        operation.attributes["shape"] = AttrValue(shape={"unknown_rank": True}).SerializeToString()
        client.enqueue(operation=operation).result()
        assert_fails(StatusCode.FAILED_PRECONDITION, "", client.run, "ReadVariableOp", operation.id)
        client.run("AssignVariableOp", operation.id, client.put(0.0))
        for name in ["call", "PyFunc", "EagerPyFunc"]:
            assert_fails(StatusCode.UNIMPLEMENTED, name, client.run, name)
        connect(server, clear_existing_contexts=True)
        assert_equals(variable + tensor, 2 * np.asarray(M))


def test_the_memory_limit_is_shared_and_memory_returns(serve, connect, request):
    gc.disable()  # The inputs of an op that failed must be freed without a collection.
    request.addfinalizer(gc.enable)
    server = serve(tensorflow=True, memory_limit="3MiB")
    client, block = connect(server), np.ones(MIB // 4, np.float32)
    first = client.put(block)
    second = client.run("AddV2", first, first)
    client.run("AddV2", first, second)
    assert_fails(StatusCode.RESOURCE_EXHAUSTED, "memory_limit", client.run, "AddV2", first, second)
    assert_fails(StatusCode.RESOURCE_EXHAUSTED, "memory_limit", client.put, block)
    huge = {"dtype": 1, "shape": {"axes": [{"length": 1 << 40}]}, "floats": [1]}
    assert_fails(StatusCode.RESOURCE_EXHAUSTED, "memory_limit", client.enqueue(send_tensor={"tensors": [huge]}).result)
    client.enqueue(handle_to_decref=handle(second)).result()
    np.testing.assert_array_equal(client.get(client.run("AddV2", first, first)), 2 * block)
    with eg.connect(cluster_of(server)), eg.device(W0):
        with pytest.raises(eg.errors.ResourceExhaustedError):
            xp.ones(MIB, dtype=xp.uint8).numpy()
        client.close_context()
        assert xp.ones(3 * MIB - 1024, dtype=xp.uint8).numpy().all()


def test_the_arrays_in_a_tensor_list_count_against_the_memory_limit(serve, connect):
    client = connect(serve(tensorflow=True, memory_limit="3MiB"))
    items = client.run("TensorListFromTensor", client.put(np.ones((7, MIB // 8), np.uint8)), client.put(-1))
    total = client.run("AddN", items, items)
    client.run("ZerosLike", items)
    assert_fails(StatusCode.RESOURCE_EXHAUSTED, "memory_limit", client.run, "AddN", items, items)
    assert_fails(StatusCode.RESOURCE_EXHAUSTED, "memory_limit", client.run, "TensorListStack", items, client.put(-1))
    assert_fails(StatusCode.INVALID_ARGUMENT, "tensor list", client.run, "TensorListResize", items, client.put(2**30))
    client.enqueue(handle_to_decref=handle(total)).result()
    client.run("AddN", items, items)


def test_the_text_of_strings_counts_against_the_memory_limit(serve, connect):
    client, text = connect(serve(tensorflow=True, memory_limit="3MiB")), np.array([b"x" * 2 * MIB], object)
    client.put(text)
    assert_fails(StatusCode.RESOURCE_EXHAUSTED, "memory_limit", client.put, text)


def test_a_context_is_reported_until_it_expires(serve, connect, coordinator, processes):
    server = serve(tensorflow=True, http="127.0.0.1:0", coordinator=coordinator.address)
    client = connect(server)
    client.get(client.run("Identity", client.put(np.zeros(1000))))
    found = metrics(server)
    assert (found["contexts"], found["tensors"], found["memory_bytes tensors"]) == (1, 2, 8000)
    assert found["transferred_bytes_total sent"] == found["transferred_bytes_total received"] == 8000
    status = json.loads(processes.eagerly("status", "--json", "--coordinator", coordinator.address).stdout)
    assert "(TensorFlow)" in json.dumps(status["workers"])

    client.create_context(keep_alive_secs=1)  # This replaces the context, which has the same id.
    eventually(lambda: not contexts_of(server))
    assert_fails(StatusCode.ABORTED, "Unable to find a context_id", client.put, 1)
    assert metrics(server)["ops_total"] == 1


def test_a_transfer_that_never_completes_ends_with_a_message(serve, connect, keep, caplog):
    definition = cluster_pb2.ServerDef.FromString(eg.ServerDef({"worker": ["127.0.0.1:0"]}, "worker").to_bytes())
    definition.default_session_config.operation_timeout_in_ms = 100
    server = keep(eg.Server(eg.ServerDef.from_bytes(definition.SerializeToString()), tensorflow=True))
    peer = keep(TensorFlowClient(serve(1, tensorflow=True).address, 1))
    client = connect(server, peer)
    waits = [client.receive("unsent"), client.enqueue(operation=client.operation("_Recv", **peer.transfer("unsent")))]
    for waiting in waits:
        assert_fails(
            StatusCode.DEADLINE_EXCEEDED, "gave up after 0.1 s of waiting for the tensor 'unsent'", waiting.result
        )
    assert "raise operation_timeout_in_ms" in caplog.text


def test_the_command_serves_a_peer_whose_receive_ends_when_it_dies(serve, connect, keep, processes):
    process = processes.server("worker", "--tensorflow", "--job", "worker", "--task", "1", "--listen", "127.0.0.1:0")
    server, peer = serve(tensorflow=True), keep(TensorFlowClient(process.address, 1)).create_context()
    client = keep(TensorFlowClient(server.address))
    client.context_id = peer.context_id
    client.create_context(peer)
    peer.run("_Send", peer.put([1, 2]), **peer.transfer("x"))
    assert client.get(client.run("_Recv", **peer.transfer("x"))).tolist() == [1, 2]
    responses = begin_receiving(server, client, peer)
    process.signal(signal.SIGKILL)
    assert_fails(
        StatusCode.UNAVAILABLE, f"Cannot reach /job:worker/replica:0/task:1 at {peer.address}", next, responses
    )


def test_a_failed_component_fails_the_requests_of_its_step(serve, connect):
    client = connect(serve(tensorflow=True))
    function = {
        "signature": {"name": "f", "inputs": [{"name": "x"}, {"name": "y"}]},
        "nodes": [
            {"name": "sum", "op": "AddV2", "inputs": ["x", "y"]},
            {"name": "send", "op": "_Send", "inputs": ["sum:z:0"], "attributes": attributes(**client.transfer("sum"))},
        ],
    }
    client.enqueue(register_function={"function": function, "is_component_function": True}).result()

    def run(step_id, *values):
        operation = client.operation("f", *map(client.put, values))
        operation.is_function, operation.is_component_function, operation.step_id = True, True, step_id
        request = pb.RunComponentFunctionRequest(context_id=client.context_id, operation=operation)
        return client.start(EAGER + "RunComponentFunction", request)

    early, other_step = client.receive("sum", step_id=1), client.receive("sum", step_id=2)
    for failing in [run(1, [1, 2], [1, 2, 3]), early]:
        assert_fails(StatusCode.INVALID_ARGUMENT, "AddV2 failed", failing.result)
    assert_fails(StatusCode.INVALID_ARGUMENT, "AddV2 failed", client.receive("sum", step_id=1).result)
    run(2, [1, 2], [1, 2]).result()
    assert pb.RecvTensorResponse.FromString(other_step.result()).tensor.content == np.array([2, 4]).tobytes()


def test_a_second_request_for_a_tensor_is_refused_and_the_first_gets_it(serve, connect):
    client = connect(serve(tensorflow=True))
    requests = [Background(client.receive("x").result) for _ in range(2)]
    (refused,), (waiting,) = wait(requests, return_when=FIRST_COMPLETED)
    assert_fails(StatusCode.ABORTED, "requested twice", refused.result)
    client.run("_Send", client.put(7), **client.transfer("x"))
    assert pb.RecvTensorResponse.FromString(waiting.result()).tensor.content == np.array(7).tobytes()


def test_a_request_for_an_earlier_incarnation_is_aborted(serve, connect):
    client = connect(serve(tensorflow=True))
    client.incarnation ^= 2
    assert_fails(StatusCode.ABORTED, "has restarted, and lost the tensor 'x'", client.receive("x").result)


@pytest.mark.parametrize("reason", ["its client closed it", "the worker was stopped"])
def test_the_end_of_a_context_ends_its_open_calls(serve, connect, keep, reason):
    server, peer = serve(tensorflow=True), keep(TensorFlowClient(serve(1, tensorflow=True).address, 1))
    client = connect(server, peer)
    idle, responses = client.stream(sync={}), begin_receiving(server, client, peer)
    next(idle)
    if "stopped" in reason:
        Background(server.stop).result()
        assert_fails(StatusCode.UNAVAILABLE, "was stopped", next, idle)
    else:
        client.close_context()
    assert_fails(StatusCode.ABORTED, reason, next, responses)


def test_malformed_requests_get_errors_and_leave_the_context_working(serve, connect):
    client = connect(serve(tensorflow=True, memory_limit="1MiB"))
    kept, axis = client.put([1.0, 2.0]), {"axes": [{"length": 3}]}
    for method in ["CreateContext", "Enqueue", "StreamingEnqueue", "RunComponentFunction"]:
        assert_fails(StatusCode.INVALID_ARGUMENT, "malformed", client.start(EAGER + method, b"\xff\xff").result)
    for item in [
        {"send_tensor": {"tensors": [{"dtype": 1, "shape": axis, "content": b"12345"}]}},
        {"send_tensor": {"tensors": [{"dtype": 1, "shape": {"axes": [{"length": -2}]}}]}},
        {"operation": client.operation("AddV2", kept)},
        {"operation": client.operation("_Recv")},
        {"operation": pb.Operation(name="Const", attributes={"value": b"\xff"})},
        {"operation": client.operation("_Recv", **client.transfer("x") | {"send_device": "nowhere"})},
    ]:
        assert_fails(StatusCode.INVALID_ARGUMENT, "", client.enqueue(**item).result)
    assert_fails(
        StatusCode.UNIMPLEMENTED, "TensorFlow 1", client.start("/tensorflow.MasterService/RunStep", b"").result
    )
    client.incarnation ^= 2
    assert_fails(StatusCode.ABORTED, "has restarted", client.receive("\N{GRINNING FACE}" * 3000).result)
    client.incarnation ^= 2

    generator, operation = random.Random(0), client.operation("AddV2", kept, kept, T="unused")
    operation.id = 1000
    valid = client.request(operation=operation).SerializeToString()
    for _ in range(200):
        damaged = bytearray(valid)
        damaged[generator.randrange(9, len(valid))] = generator.randrange(2, 256)
        error = client.start(EAGER + "Enqueue", bytes(damaged)).exception()
        assert error is None or error.code() in (StatusCode.INVALID_ARGUMENT, StatusCode.UNIMPLEMENTED), error.details()
    assert client.get(kept).tolist() == [1.0, 2.0]


def test_the_manual_lists_the_ops_of_the_table():
    page = tensorflow_ops.PAGE.read_text()
    assert page == tensorflow_ops.with_current_ops(page), f"Run {sys.executable} -m docs_site.tensorflow_ops"
