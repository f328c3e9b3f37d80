"""Calls from this task to the other tasks of a TensorFlow cluster, one of which is the client itself.

A *context* is one client's state on a task, and a *component* is the part of a function that runs on one task. A
device's *incarnation* is a random number that changes when its task restarts.
"""

import asyncio
import functools
import itertools
import secrets
from typing import Any

import grpc
from google.protobuf.message import Message

from eagerly_core import errors
from eagerly_core.network import options
from eagerly_core.transport import io_loop
from eagerly_protos import tensorflow_eager_pb2 as pb
from eagerly_protos.cluster_pb2 import ServerDef
from eagerly_protos.tensorflow_graph_pb2 import AttrValue, FunctionDef, NodeDef
from eagerly_server.tensorflow.rendezvous import DEAD, TransferWatch
from eagerly_server.tensorflow.running import KernelRunner
from eagerly_server.tensorflow.tensors import decode_tensor

EAGER_SERVICE = "tensorflow.eager.EagerService"
WORKER_SERVICE = "tensorflow.WorkerService"

# TensorFlow's servers disconnect a caller that sends keep-alive pings, and it does not divide a tensor into messages.
_CHANNEL_OPTIONS = [
    (name, -1 if name == "grpc.max_receive_message_length" else value)
    for name, value in options.for_channel(options.WORKER_SILENCE_S)
    if "keepalive" not in name
]

_request_ids = itertools.count(secrets.randbits(62))  # A server refuses a request whose id it has seen before.


def task_of(device: str) -> str:
    """Return the part of a full device name that names the task, such as "/job:ps/replica:0/task:0"."""
    return device.partition("/device:")[0]


class _Channel:
    """A gRPC channel to one address, with the number of calls that are using it."""

    def __init__(self, address: str) -> None:
        self.grpc_channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self.method = functools.cache(self.grpc_channel.unary_unary)
        self.call_count = 0


class Peers:
    """The addresses of a context's tasks, and the channels to them. The I/O thread owns it.

    Attributes:
        bytes_received: The total size of the tensors that have been fetched.
    """

    def __init__(self, watch: TransferWatch, runner: KernelRunner) -> None:
        self._watch = watch
        self._runner = runner
        self._addresses: dict[str, str] = {}
        self._incarnations: dict[str, int] = {}
        self._channels: dict[str, _Channel] = {}
        self.bytes_received = 0

    def update(self, server_def: ServerDef, devices: list[pb.DeviceAttributes]) -> None:
        """Take the addresses and the incarnations from a request that creates or updates the context."""
        self._addresses = {
            f"/job:{job.name}/replica:0/task:{index}": address
            for job in server_def.cluster.job
            for index, address in job.tasks.items()
        }
        self._incarnations |= {device.name: device.incarnation for device in devices}
        for address in self._channels.keys() - self._addresses.values():
            self._retire(address)

    def close(self) -> None:
        """Close every channel, as soon as its calls have ended."""
        for address in list(self._channels):
            self._retire(address)

    async def receive(self, step_id: int, key: str) -> Any:
        """Fetch a value from the task whose device the key names as the sender."""
        request = pb.RecvTensorRequest(step_id=step_id, key=key, request_id=next(_request_ids))
        response = pb.RecvTensorResponse.FromString(
            await self._call(key.partition(";")[0], f"/{WORKER_SERVICE}/RecvTensor", request, key)
        )
        if response.is_dead:
            return DEAD
        array = self._runner.within_limit(decode_tensor, response.tensor)
        self.bytes_received += array.nbytes
        return array

    async def fetch(self, context_id: int, handle: pb.RemoteTensorHandle, own_device: str) -> Any:
        """Fetch a function's argument from the task that holds it.

        No RPC reads a handle. So this runs a component on that task, whose only op sends its argument here.
        """
        sender = handle.device
        step_id = next(_request_ids)
        incarnation = self._incarnations.get(sender, 0)
        function = _sending_function(sender, incarnation, own_device, handle.dtype)
        key = f"{sender};{incarnation:016x};{own_device};argument;0:0"

        async def enqueue(**item: Any) -> None:
            request = pb.EnqueueRequest(context_id=context_id, items=[pb.QueueItem(**item)])
            await self._call(sender, f"/{EAGER_SERVICE}/Enqueue", request, key)

        await enqueue(register_function={"function": function, "is_component_function": True})
        operation = pb.Operation(
            id=-1,
            name=function.signature.name,
            device=sender,
            is_function=True,
            is_component_function=True,
            step_id=step_id,
            inputs=[pb.Operation.Input(handle=handle)],
        )
        request = pb.RunComponentFunctionRequest(context_id=context_id, operation=operation)
        await self._call(sender, f"/{EAGER_SERVICE}/RunComponentFunction", request, key)
        value = await self.receive(step_id, key)
        await enqueue(cleanup_function={"step_id": step_id})
        return value

    async def _call(self, device: str, method: str, request: Message, key: str) -> bytes:
        """Call a method of a device's task, as part of the transfer with this key, and return the response."""
        address = self._addresses.get(task_of(device))
        if address is None:
            raise errors.InvalidArgumentError(f"The cluster has no task with the device {device[:200]!r}.")
        channel = self._channels.get(address) or self._channels.setdefault(address, _Channel(address))
        channel.call_count += 1
        call = channel.method(method)(request.SerializeToString())
        ended = asyncio.Future[None]()
        # The watch ends a wait by failing a future, and a gRPC call is not a future.
        call.add_done_callback(lambda _: None if ended.done() else ended.set_result(None))
        try:
            await self._watch.wait(ended, key)
            response: bytes = await call
            return response
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.UNAVAILABLE:
                raise errors.class_for(error.code().value[0])(error.details() or "") from None
            if self._channels.get(address) is channel:  # A new channel connects at once, and this one would back off.
                self._retire(address)
            raise errors.UnavailableError(f"Cannot reach {task_of(device)} at {address}: {error.details()}") from None
        finally:
            call.cancel()
            channel.call_count -= 1
            if not channel.call_count and self._channels.get(address) is not channel:
                io_loop.spawn(channel.grpc_channel.close())

    def _retire(self, address: str) -> None:
        """Stop using a channel for new calls. Its last call closes it."""
        channel = self._channels.pop(address)
        if not channel.call_count:
            io_loop.spawn(channel.grpc_channel.close())


@functools.lru_cache(256)
def _sending_function(sender: str, incarnation: int, receiver: str, dtype: int) -> FunctionDef:
    """Return a function that sends its argument. Its name differs for each combination of these arguments."""
    signed_incarnation = incarnation - 2**64 if incarnation >= 2**63 else incarnation  # The attribute is an int64.
    values = {
        "T": AttrValue(type=dtype),
        "tensor_name": AttrValue(s=b"argument"),
        "send_device": AttrValue(s=sender.encode()),
        "send_device_incarnation": AttrValue(i=signed_incarnation),
        "recv_device": AttrValue(s=receiver.encode()),
    }
    attributes = {name: value.SerializeToString() for name, value in values.items()}
    return FunctionDef(
        signature=FunctionDef.Signature(
            name=f"eagerly_send_{secrets.token_hex(8)}",
            inputs=[FunctionDef.Signature.Argument(name="argument", dtype=dtype)],
            is_stateful=True,
            side_effects=["send"],
        ),
        nodes=[NodeDef(name="send", op="_Send", inputs=["argument"], device=sender, attributes=attributes)],
        side_effects={"send": "send"},
    )
