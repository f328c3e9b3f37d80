"""A hand-written client of TensorFlow's protocol, which needs no TensorFlow and can send what TensorFlow never does."""

import itertools
import secrets
from queue import SimpleQueue

import grpc
import numpy as np

from eagerly_protos import tensorflow_eager_pb2 as pb
from eagerly_protos.tensorflow_graph_pb2 import AttrValue
from eagerly_server.tensorflow.tensors import decode_tensor, write_tensor
from tests.support.waiting import TEST_TIMEOUT_S

EAGER, WORKER = "/tensorflow.eager.EagerService/", "/tensorflow.WorkerService/"


def attributes(**values):
    """Serialise the attributes of an op. Each is a string, an integer or a list of TensorFlow's dtype numbers."""
    fields = {
        str: lambda text: {"s": text.encode()},
        int: lambda i: {"i": i},
        list: lambda types: {"list": {"type": types}},
    }
    return {name: AttrValue(**fields[type(value)](value)).SerializeToString() for name, value in values.items()}


def device(index):
    return f"/job:worker/replica:0/task:{index}/device:CPU:0"


def handle(op_id):
    return pb.RemoteTensorHandle(op_id=op_id)


class TensorFlowClient:
    """A connection to one task of the job "worker". A tensor is known by the id of the op that made it."""

    def __init__(self, address, index=0):
        self.address, self.index, self.context_id = address, index, secrets.randbits(63)
        self._channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._op_ids, self._streams = itertools.count(1), []
        self.incarnation = (
            pb.DeviceList.FromString(self.start(WORKER + "GetStatus", b"").result()).devices[0].incarnation
        )

    def start(self, method, request):
        """Begin a call with a message or with bytes, and return the future of the response's bytes."""
        data = request if isinstance(request, bytes) else request.SerializeToString()
        return self._channel.unary_unary(method).future(data, timeout=TEST_TIMEOUT_S)

    def create_context(self, *peers, **fields):
        """Create the context, in a cluster of this task and those of the other clients, and return this client."""
        tasks = {client.index: client.address for client in (self, *peers)}
        cluster = {"job": [{"name": "worker", "tasks": tasks}]}
        server_def = {"cluster": cluster, "job_name": "worker", "task_index": self.index}
        request = pb.CreateContextRequest(server_def=server_def, context_id=self.context_id, **fields)
        self.start(EAGER + "CreateContext", request).result()
        return self

    def close_context(self):
        self.start(EAGER + "CloseContext", pb.CloseContextRequest(context_id=self.context_id)).result()

    def request(self, **item):
        return pb.EnqueueRequest(context_id=self.context_id, items=[pb.QueueItem(**item)])

    def enqueue(self, **item):
        """Send one item, and return the future of its response."""
        return self.start(EAGER + "Enqueue", self.request(**item))

    def stream(self, **item):
        """Open a stream, send one item on it, and return the stream's responses."""
        self._streams.append(requests := SimpleQueue())
        requests.put(self.request(**item).SerializeToString())
        method = self._channel.stream_stream(EAGER + "StreamingEnqueue")
        return method(iter(requests.get, None), timeout=TEST_TIMEOUT_S)

    def operation(self, name, *op_ids, **values):
        inputs = [{"handle": handle(op_id)} for op_id in op_ids]
        return pb.Operation(id=next(self._op_ids), name=name, inputs=inputs, attributes=attributes(**values))

    def run(self, name, *op_ids, **values):
        operation = self.operation(name, *op_ids, **values)
        self.enqueue(operation=operation).result()
        return operation.id

    def put(self, value):
        item = pb.QueueItem.SendTensor(op_id=next(self._op_ids))
        write_tensor(item.tensors.add(), np.asarray(value))
        self.enqueue(send_tensor=item).result()
        return item.op_id

    def get(self, op_id):
        self.run("_Send", op_id, **self.transfer("read"))
        return decode_tensor(pb.RecvTensorResponse.FromString(self.receive("read").result()).tensor)

    def transfer(self, name):
        """Return the attributes of the `_Send` and `_Recv` ops that carry a tensor from this task."""
        signed = self.incarnation - 2**64 * (self.incarnation >= 2**63)
        ends = {"send_device": device(self.index), "recv_device": "receiver"}
        return {"tensor_name": name, "send_device_incarnation": signed, **ends}

    def receive(self, name, step_id=None):
        """Ask this task for a tensor that it sends, and return the future of the response."""
        key = f"{device(self.index)};{self.incarnation:016x};receiver;{name};0:0"
        return self.start(WORKER + "RecvTensor", pb.RecvTensorRequest(step_id=step_id or self.context_id, key=key))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for requests in self._streams:
            requests.put(None)
        self._channel.close()
