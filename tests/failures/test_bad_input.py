"""A worker refuses malformed frames, and keeps serving its other clients."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eagerly as eg
from eagerly import xp
from eagerly_core import errors
from eagerly_core.execution.programs import CALL, RECEIVE, SEND, SYNC
from eagerly_core.ops.table import OPS
from eagerly_protos import worker_pb2 as pb
from tests.support.arrays import MM, W0, M, assert_equals, cluster_of
from tests.support.wire import RawClient, batch, contexts_of, program

ONES = ("full", {"shape": [2], "dtype": "float32"})


@pytest.fixture(scope="module")
def server():
    with eg.Server(eg.ServerDef({"worker": ["127.0.0.1:0"]}, "worker"), memory_limit="64MiB") as started:
        yield started


@pytest.fixture(autouse=True)
def bystander(server):
    with eg.connect(cluster_of(server)):
        x = xp.asarray(M, device=W0)
        yield
        assert_equals(x @ x, MM)
        assert len(contexts_of(server)) == 1


def tensor(dtype, shape, data):
    return pb.Frame(chunks=[pb.Chunk(id=30, tensor=pb.Header(dtype=dtype, shape=shape), data=data)])


def call_partition(*words, **more):
    return batch(CALL, 0, 41, 1, 40, partitions=[pb.Partition(id=40, program=program(*words, **more))])


MALFORMED_FRAMES = {
    "not a frame": (b"\xff\xff\xff", "cannot be decoded"),
    "an unknown op": (batch(_20="system"), "no op 'system'"),
    "an unknown code": (batch(20, 0, 30, 0), "code 20 names no op"),
    "an unknown id": (batch(20, 0, 30, 2, 31, 32, _20="add"), "id 31"),
    "an extra operand": (batch(20, 0, 30, 2, -1, -1, literals="[1]", _20="abs"), "no op of 2 operands"),
    "an extra attribute": (batch(_20=("abs", {"out": 1})), "takes no attributes"),
    "a truncated instruction": (batch(20, 0, 30, 2, 31, _20="add"), "cut short"),
    "a truncated header": (batch(20, 0), "malformed"),
    "half a word": (pb.Frame(batches=[pb.Batch(program=pb.Program(words=b"1234"))]), "malformed"),
    "a literal that is text": (batch(SYNC, 0, 30, 0, literals='["a"]'), "not a number"),
    "a cast to objects": (batch(_20=("astype", {"dtype": "object"})), "dtype object"),
    "a tensor of objects": (tensor("object", [1], bytes(8)), "unknown dtype"),
    "too few bytes": (tensor("int8", [9], bytes(8)), "disagrees with its bytes"),
    "too many bytes": (tensor("int8", [7], bytes(8)), "disagrees with its bytes"),
    "bytes with no header": (pb.Frame(chunks=[pb.Chunk(id=30, data=b"1")]), "no header"),
    "an enormous result": (
        batch(20, 0, 30, 1, -1, literals="[1]", _20=("full", {"shape": [1 << 40], "dtype": "int8"})),
        "memory_limit",
    ),
    "a cyclic graph": (call_partition(20, 0, 30, 1, 31, 20, 0, 31, 1, 30, _20="abs"), "id 31"),
    "a part that calls itself": (call_partition(CALL, 0, 42, 1, 40), "itself inside a part"),
    "a call of no part": (batch(CALL, 0, 41, 1, 40), "names no part"),
}


@pytest.mark.parametrize("name", MALFORMED_FRAMES)
def test_a_malformed_frame_is_refused_cleanly(server, name):
    frame, expected_message = MALFORMED_FRAMES[name]
    with RawClient(server) as client:
        client.send(frame)
        error = client.first_error()
    assert expected_message in error.message
    assert errors.class_for(error.code) in (errors.InvalidArgumentError, errors.ResourceExhaustedError)


def test_a_version_mismatch_names_both_versions(server):
    with RawClient(server, protocol=99) as client:
        error = client.first_error()
    assert errors.class_for(error.code) is errors.FailedPreconditionError
    assert "version 99" in error.message and "version 1" in error.message


def test_a_closed_context_or_one_from_before_a_restart_is_aborted(server):
    with RawClient(server) as closed:
        instance = next(closed.frames).welcome.instance
    for known, why in [(instance, "has been closed"), (instance ^ 2, "restarted")]:
        with RawClient(server, context=closed.context, instance=known) as client:
            error = client.first_error()
        assert errors.class_for(error.code) is errors.AbortedError and why in error.message


ids = st.sampled_from([30, 31, 32, -1, -2]) | st.integers(-(2**63), 2**63 - 1)
instructions = st.builds(
    lambda code, result, operands: [code, 0, result, len(operands), *operands],
    st.sampled_from([20, 20, 21, SEND, RECEIVE, CALL, SYNC]),
    ids,
    st.lists(ids, max_size=3),
) | st.lists(ids, max_size=3)
values = st.recursive(st.none() | st.booleans() | st.integers(-3, 3) | st.sampled_from(["int8", "O"]), st.lists)
definitions = st.sampled_from(list(OPS.values())).flatmap(
    lambda op: st.tuples(st.just(op.name), st.fixed_dictionaries(dict.fromkeys(op.attribute_names.split(), values)))
)
programs = st.builds(
    lambda body, first: program(
        *[21, 0, 30, 1, -1],
        *[word for instruction in body for word in instruction],
        literals="[1, 2.5]",
        _20=first,
        _21=ONES,
    ),
    st.lists(instructions, max_size=4),
    definitions,
)
FRAMES = {
    "batches": programs.map(lambda generated: pb.Frame(batches=[pb.Batch(program=generated)])),
    "graphs": st.builds(
        lambda body, inputs, outputs, operands: batch(
            CALL,
            0,
            41,
            1 + len(operands),
            40,
            *operands,
            partitions=[pb.Partition(id=40, program=body, inputs=inputs, outputs=outputs)],
        ),
        programs,
        *[st.lists(ids, max_size=1)] * 3,
    ),
    "tensors": st.builds(
        tensor,
        st.sampled_from(["int8", "float32", "bool", "O", "V8", ""]),
        st.lists(st.integers(0, 3) | st.integers(0, 2**64 - 1), max_size=70),
        st.binary(max_size=12) | st.just(bytes(1 << 20)),
    ),
    "bytes": st.binary(max_size=40),
}


@pytest.mark.parametrize("kind", FRAMES)
@given(data=st.data())
def test_any_frame_is_served_or_refused(server, kind, data):
    with RawClient(server) as client:
        client.send(data.draw(FRAMES[kind]), batch(22, 0, 98, 1, -1, SEND, 0, 99, 2, 0, 98, literals="[1]", _22=ONES))
        last = next(
            frame
            for frame in client.frames
            if frame.HasField("refusal") or any(chunk.id == 99 for chunk in frame.chunks)
        )
    assert errors.class_for(last.refusal.code) is not errors.InternalError
