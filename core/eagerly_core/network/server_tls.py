"""A server's TLS settings for gRPC and for plain sockets, which follow the server's reloaded files.

Nothing here reads a file while it accepts a connection. Each handshake uses the contents that were loaded last.
"""

import contextlib
import ssl
from typing import Any

import grpc

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.network.certificates import load_pair
from eagerly_core.network.security import ReloadingTLS
from eagerly_core.network.tls_files import TlsContents


def for_grpc(tls: ReloadingTLS) -> grpc.ServerCredentials:
    """Return the credentials for a gRPC server. Raises InvalidArgumentError if the files are unusable."""
    served = tls.files.reload()
    if served.cert is None:
        raise InvalidArgumentError("A server's TLS needs cert and key (--tls-cert and --tls-key).")
    tls.files.check_dates(served)
    demands_certificates = tls.client_auth and tls.ca is not None

    def configuration() -> grpc.ServerCertificateConfiguration:
        pair = served.key or b"", served.cert or b""
        return grpc.ssl_server_certificate_configuration([pair], served.ca if demands_certificates else None)

    def changed_configuration() -> grpc.ServerCertificateConfiguration | None:
        """Return None if nothing has changed. gRPC calls this on its own threads, one at a time, for each handshake."""
        nonlocal served
        if tls.files.current is served:
            return None
        served = tls.files.current
        return configuration()

    fetcher: Any = changed_configuration  # gRPC documents the result None, which its type stubs leave out.
    return grpc.dynamic_ssl_server_credentials(configuration(), fetcher, demands_certificates)


class SocketTls:
    """Supplies the SSL context for each connection of a listening socket. Any thread may use it.

    Args:
        tls: The server's settings.
        verify_mode: Whether a client certificate is optional or required, if the server demands them at all.
    """

    def __init__(self, tls: ReloadingTLS, verify_mode: ssl.VerifyMode) -> None:
        self._tls, self._verify_mode = tls, verify_mode
        self._built = self._build(tls.files.current)

    def context(self) -> ssl.SSLContext:
        """Return the context for the contents that were loaded last."""
        if (contents := self._tls.files.current) is not self._built[0]:
            with contextlib.suppress(OSError):  # The process is out of descriptors, so a later connection tries again.
                self._built = self._build(contents)
        return self._built[1]

    def _build(self, contents: TlsContents) -> tuple[TlsContents, ssl.SSLContext]:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        load_pair(context, contents.cert or b"", contents.key or b"")
        if contents.ca and self._tls.client_auth:
            context.load_verify_locations(cadata=contents.ca.decode("ascii", "ignore"))
            context.verify_mode = self._verify_mode
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return contents, context
