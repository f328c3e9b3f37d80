"""A server's TLS settings for gRPC and for plain sockets. No handshake reads a file."""

import contextlib
import ssl

import grpc

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.network.certificates import load_pair
from eagerly_core.network.security import ReloadingTLS
from eagerly_core.network.tls_files import TlsContents


def load(tls: ReloadingTLS) -> TlsContents:
    """Read the files of a server that is starting. Raises InvalidArgumentError if they are unusable."""
    contents = tls.files.reload()
    if contents.cert is None:
        raise InvalidArgumentError("A server's TLS needs cert and key (--tls-cert and --tls-key).")
    tls.files.check_dates(contents)
    return contents


def for_grpc(tls: ReloadingTLS, contents: TlsContents) -> grpc.ServerCredentials:
    """Return the credentials with which a gRPC server presents these contents of its files."""
    client_ca = contents.ca if tls.client_auth else None
    pair = contents.key or b"", contents.cert or b""
    return grpc.ssl_server_credentials([pair], client_ca, require_client_auth=client_ca is not None)


class SocketTls:
    """Supplies the SSL context for each connection of a listening socket. Any thread may use it.

    Args:
        tls: The server's settings.
        verify_mode: Whether a client certificate is optional or required, if the server demands them at all.
    """

    def __init__(self, tls: ReloadingTLS, verify_mode: ssl.VerifyMode) -> None:
        self._tls, self._verify_mode = tls, verify_mode
        # The contents and their context are one tuple, so that threads can replace both at once without a lock.
        self._cache = self._build(tls.files.current)

    def context(self) -> ssl.SSLContext:
        """Return the context for the contents that were loaded last."""
        contents = self._tls.files.current
        cached_contents, _ = self._cache
        if contents is not cached_contents:
            with contextlib.suppress(OSError):  # The process is out of descriptors, so a later connection tries again.
                self._cache = self._build(contents)
        _, context = self._cache
        return context

    def _build(self, contents: TlsContents) -> tuple[TlsContents, ssl.SSLContext]:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        load_pair(context, contents.cert or b"", contents.key or b"")
        if contents.ca and self._tls.client_auth:
            context.load_verify_locations(cadata=contents.ca.decode("ascii", "ignore"))
            context.verify_mode = self._verify_mode
            # With this flag, the CA file may hold an intermediate CA without its root.
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return contents, context
