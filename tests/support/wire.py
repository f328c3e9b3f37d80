"""A hand-written client of the worker's wire protocol, which can send frames that the real client never would."""

import json
import secrets
import struct
from queue import SimpleQueue

import grpc

from eagerly_core.execution import EXECUTE
from eagerly_core.network.protocol import PROTOCOL
from eagerly_core.transport.describe import DESCRIBE
from eagerly_protos import worker_pb2 as pb
from tests.support.waiting import TEST_TIMEOUT_S


def channel_to(server):
    return grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)])


def contexts_of(server):
    with channel_to(server) as channel:
        return pb.Description.FromString(channel.unary_unary(DESCRIBE)(b"", timeout=TEST_TIMEOUT_S)).contexts


def program(*words, literals="", **definitions):
    """Build a Program. Op 20 is defined as `_20="add"`, or with attributes as `_20=("sum", {...})`."""
    message = pb.Program(words=struct.pack(f"<{len(words)}q", *words), literals=literals)
    for name, definition in definitions.items():
        op, attributes = (definition, {}) if isinstance(definition, str) else definition
        message.definitions.add(id=int(name[1:]), op=op, attributes=json.dumps(attributes))
    return message


def batch(*words, partitions=(), **options):
    return pb.Frame(batches=[pb.Batch(program=program(*words, **options), partitions=partitions)])


class RawClient:
    def __init__(self, server, **opening):
        self.context = opening.pop("context", secrets.randbits(64))
        self._channel, self._outgoing = channel_to(server), SimpleQueue()
        self.send(pb.Frame(open=pb.Open(**{"protocol": PROTOCOL, "context": self.context, **opening})))
        call = self._channel.stream_stream(EXECUTE, response_deserializer=pb.Frame.FromString)
        self.frames = call(iter(self._outgoing.get, None), timeout=TEST_TIMEOUT_S)

    def send(self, *frames):
        for frame in frames:
            self._outgoing.put(frame if isinstance(frame, bytes) else frame.SerializeToString())

    def first_error(self):
        """Return the first refusal or failure that the worker sends."""
        for frame in self.frames:
            if frame.HasField("refusal") or frame.failures:
                return frame.failures[0].error if frame.failures else frame.refusal
        raise AssertionError("The call ended without a reason.")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.send(pb.Frame(close=True))
        try:
            list(self.frames)
        finally:
            self._outgoing.put(None)
            self._channel.close()
