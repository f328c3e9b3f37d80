"""Binds a gRPC server to an address, and adds services to it."""

import errno
import socket
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf import descriptor_pool

from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import UnavailableError
from eagerly_core.network import server_tls
from eagerly_core.network.security import ReloadingTLS
from eagerly_core.network.tls_files import TlsContents


def bind(
    server: grpc.aio.Server, address: Address, tls: ReloadingTLS | None = None, contents: TlsContents | None = None
) -> Address:
    """Bind the server to an address, and return the address with the port that was actually bound.

    A server with TLS gives its settings, and the `contents` of their files that it is to present.
    """
    check_available(address)
    port = try_adding_port(server, address, tls, contents)
    if port is None:
        advice = "Choose another address"
        if tls:
            advice = f"Check that the TLS key {tls.key} and the certificate {tls.cert} belong together"
        raise UnavailableError(f"Cannot listen on {address}. {advice}.")
    return Address(address.host, port)


def check_available(address: Address) -> None:
    """Raise UnavailableError, with the system's reason, if a server could not listen on the address."""
    try:
        try_binding(address)
    except OSError as error:
        raise UnavailableError(
            f"Cannot listen on {address}: {error.strerror}. Stop what is using it, or choose another address."
        ) from None


def try_adding_port(
    server: grpc.aio.Server, address: Address, tls: ReloadingTLS | None, contents: TlsContents | None
) -> int | None:
    """Ask gRPC to bind the server, and return the port, or None if gRPC refuses. gRPC gives no reason."""
    try:
        if tls and contents:
            return server.add_secure_port(str(address), server_tls.for_grpc(tls, contents))
        return server.add_insecure_port(str(address))
    except RuntimeError:
        return None


def try_binding(address: Address) -> None:
    """Bind and release each IP address of the host, and raise OSError if the server could not listen there.

    gRPC reports no reason when it fails to bind, and reports success if it binds just one of a host's addresses.
    """
    failures = []
    candidates = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    for family, socket_type, _, _, socket_address in candidates:
        try:
            with socket.socket(family, socket_type) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(socket_address)
        except OSError as error:
            failures.append(error)
            # Other failures may only mean that `localhost` has an IPv6 address and this machine has no IPv6.
            if error.errno == errno.EADDRINUSE or len(failures) == len(candidates):
                raise


def add_service(server: grpc.aio.Server, name: str, **methods: Callable[..., Any]) -> None:
    """Register the methods of the named protobuf service. They receive and return serialised messages."""
    descriptors = descriptor_pool.Default().FindServiceByName(name).methods_by_name
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        method: grpc.stream_stream_rpc_method_handler(function)
        if descriptors[method].client_streaming
        else grpc.unary_stream_rpc_method_handler(function)
        if descriptors[method].server_streaming
        else grpc.unary_unary_rpc_method_handler(function)
        for method, function in methods.items()
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
