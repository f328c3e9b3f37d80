"""The gRPC server for JAX and TensorFlow.

The frameworks send no credentials, so this server gives access to only one *run* (a namespace of keys and barriers).
"""

import contextlib
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from eagerly_coordination.compat.job import FrameworkJob, JobSettings
from eagerly_coordination.compat.shared import CallInfo
from eagerly_coordination.compat.tensorflow import TensorFlowService
from eagerly_coordination.compat.xla import XlaService
from eagerly_coordination.serving.service import CoordinatorService
from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import EagerlyError, UnavailableError
from eagerly_core.network import options, serving
from eagerly_protos import stock_pb2

MAX_ERROR_CHARACTERS = 2000  # An error travels in a header, which clients cap at 8 KiB.

_PAYLOADS = stock_pb2.ErrorPayloads(by_type={"type.googleapis.com/tensorflow.CoordinationServiceError": b""})
_SERVICE_ERROR = (("grpc-status-details-bin", _PAYLOADS.SerializeToString()),)
"""Marks an error as the service's answer. Without it, both frameworks assume a network fault and register again."""


async def listen(
    service: CoordinatorService, address: Address | str, settings: JobSettings
) -> tuple[grpc.aio.Server, str]:
    """Serve both frameworks at a TCP `Address` or a `unix:` string, and return the server and its bound address."""
    job = FrameworkJob(service, settings)
    server = grpc.aio.server(options=options.for_server(settings.heartbeat_timeout_s))
    # Create the run now. A standby coordinator refuses, and creates it when a client calls after it has become leader.
    with contextlib.suppress(UnavailableError):
        await job.launch_agent()
    for servicer in (XlaService(job), TensorFlowService(job)):
        methods = {
            name: _handler(method)
            for name, method in inspect.getmembers(servicer, inspect.ismethod)
            if name[0].isupper()  # The capitalized methods are the RPCs.
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(servicer.SERVICE, methods)])
    if isinstance(address, str):
        server.add_insecure_port(address)
    else:
        address = serving.bind(server, address)
    await server.start()
    return server, str(address)


def _handler(method: Callable[..., Awaitable[Any]]) -> "grpc.RpcMethodHandler[Any, Any]":
    """Wrap a method that takes a request, and perhaps a CallInfo. The request's annotation gives its message type."""
    request_parameter, *wants_call_info = inspect.signature(method).parameters.values()

    async def handle(request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        try:
            if wants_call_info:
                return await method(request, CallInfo(context.peer(), context.time_remaining()))
            return await method(request)
        except EagerlyError as error:
            # A coordinator that is standing by or reloading its state may accept the same registration later.
            should_retry = method.__name__ == "RegisterTask" and isinstance(error, UnavailableError)
            await context.abort(error.code, str(error)[:MAX_ERROR_CHARACTERS], () if should_retry else _SERVICE_ERROR)

    return grpc.unary_unary_rpc_method_handler(
        handle, request_parameter.annotation.FromString, lambda response: response.SerializeToString()
    )
