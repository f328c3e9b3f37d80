"""An agent's gRPC stream."""

import asyncio

import grpc
from google.protobuf.message import DecodeError

from eagerly_coordination.serving.outlet import Outlet
from eagerly_coordination.serving.service import Service
from eagerly_core import errors
from eagerly_protos.coordination_pb2 import Requests

Context = grpc.aio.ServicerContext[bytes, bytes]


async def attach(service: Service, _: object, context: Context) -> None:
    outlet = Outlet()
    reader = asyncio.create_task(_read(service, context, outlet))
    try:
        while (message := await outlet.take()) is not None:
            await context.write(message)
    except grpc.aio.InternalError:
        pass  # The agent went away during a write.
    finally:
        reader.cancel()


async def _read(service: Service, context: Context, outlet: Outlet) -> None:
    stream = None
    try:
        while isinstance(data := await context.read(), bytes):
            message = Requests.FromString(data)
            stream = stream or service.connect(message.hello, outlet)
            service.receive(stream, message)
            await outlet.room()
    except DecodeError:
        outlet.hang_up(errors.InvalidArgumentError("The coordinator cannot decode this agent's message."))
    except errors.EagerlyError as error:
        outlet.hang_up(error)
    except grpc.aio.BaseError:
        pass  # The agent went away during a read.
    finally:
        outlet.close()
        if stream is not None:
            service.disconnect(stream)
