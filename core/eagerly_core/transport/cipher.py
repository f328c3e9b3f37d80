"""TLS for the direct link, which is a plain socket that replaces a gRPC stream. This module does no I/O."""

import contextlib
import ssl

_RECORD_BYTES = 1 << 14


class Cipher:
    """One end of a TLS connection. Only one thread at a time may use it. Its methods raise `ssl.SSLError`.

    Args:
        context: The certificates and verification settings.
        server_name: The host that the server's certificate must name, or None on the server's side.
    """

    def __init__(self, context: ssl.SSLContext, server_name: str | None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_side=server_name is None, server_hostname=server_name
        )

    @property
    def is_established(self) -> bool:
        """Whether the handshake is complete."""
        return self._tls.version() is not None

    def decrypt(self, ciphertext: bytes | bytearray) -> bytes:
        """Take received bytes, and return any plaintext that they complete.

        They may also advance the handshake. So the caller must then send `encrypt(b"")`, which is any reply to them.
        """
        self._incoming.write(ciphertext)
        records = []
        with contextlib.suppress(ssl.SSLWantReadError):
            while record := self._tls.read(_RECORD_BYTES):
                records.append(record)
        return b"".join(records)

    def encrypt(self, plaintext: bytes | memoryview) -> bytes:
        """Return the bytes to send: any handshake messages that are waiting, and then the encrypted plaintext."""
        if plaintext:
            self._tls.write(plaintext)
        return self._outgoing.read()
