"""Loads and checks a process's own certificate without a network connection.

The ssl module has no public way to parse a certificate. It does verify one during a handshake, so this module runs a
handshake in memory, in which the certificate is its own trust anchor. That handshake cannot fail for lack of a CA, so
any failure is a fault of the certificate itself, such as its dates.
"""

import base64
import contextlib
import enum
import hashlib
import os
import ssl
import tempfile
import time
from typing import IO

_PEM_END = "-----END CERTIFICATE-----"
_HANDSHAKE_ROUNDS = 3


class VerifyCode(enum.IntEnum):
    """The values of `ssl.SSLCertVerificationError.verify_code` that we tell apart, from OpenSSL's x509_vfy.h."""

    OK = 0
    NOT_YET_VALID = 9
    EXPIRED = 10
    WRONG_PURPOSE = 26
    HOST_NAME_MISMATCH = 62
    IP_ADDRESS_MISMATCH = 64


def describe_fault(verify_code: int, role: str) -> str | None:
    """Describe a fault in a certificate's dates or key usage, and its fix.

    Args:
        verify_code: The result of OpenSSL's verification.
        role: "server" or "client", the role in which the certificate was presented.

    Returns:
        Text that continues a sentence whose subject is the certificate, or None for any other code.
    """
    now = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    faults: dict[int, str] = {
        VerifyCode.EXPIRED: f"has expired. Renew it, or correct this machine's clock, which says {now}",
        VerifyCode.NOT_YET_VALID: f"is not valid yet. Check its start date, and this machine's clock, which says {now}",
        VerifyCode.WRONG_PURPOSE: f"does not allow {role} use. Issue one for digitalSignature and {role}Auth",
    }
    return faults.get(verify_code)


def verify_own(cert: bytes, key: bytes, role: str) -> int:
    """Check the dates and the key usage of the first certificate of a chain.

    Args:
        cert: The PEM text of the certificate.
        key: The PEM text of its private key.
        role: "server" or "client", the role in which this process presents the certificate.

    Returns:
        OpenSSL's verify code. Files that cannot be loaded give `VerifyCode.OK`, because the code that loads them
        for a connection reports that.
    """
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
    verifier = client if role == "server" else server
    verifier.verify_mode = ssl.CERT_REQUIRED
    verifier.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        first_certificate = cert.decode("ascii", "ignore").partition(_PEM_END)[0] + _PEM_END
        verifier.load_verify_locations(cadata=first_certificate)
        for context in (server, client):
            load_pair(context, cert, key)
        _handshake_in_memory(client, server)
    except ssl.SSLCertVerificationError as error:
        return error.verify_code
    except OSError:
        return VerifyCode.OK
    return VerifyCode.OK


def fingerprint(cert: bytes) -> str:
    """Return the start of the first certificate's SHA-256 fingerprint, as `openssl x509 -fingerprint` writes it."""
    body = cert.partition(b"-----BEGIN CERTIFICATE-----")[2].partition(_PEM_END.encode())[0]
    return hashlib.sha256(base64.b64decode(body)).digest()[:8].hex(":").upper()


def load_pair(context: ssl.SSLContext, cert: bytes, key: bytes) -> None:
    """Give an SSL context a certificate chain and its key, as PEM text. Raises OSError if they are unusable.

    The ssl module loads these only from paths, and the original files may have changed since they were checked. So the
    text is passed through files that have no name.
    """
    with _anonymous_file() as cert_file, _anonymous_file() as key_file:
        for file, pem in ((cert_file, cert), (key_file, key)):
            file.write(pem)
            file.seek(0)  # This also flushes the file.
        # Without a password, OpenSSL could prompt for one.
        context.load_cert_chain(f"/dev/fd/{cert_file.fileno()}", f"/dev/fd/{key_file.fileno()}", password="")


def _anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # Such a file stays in memory, and needs no writable file system.
        return open(os.memfd_create("eagerly-tls"), "w+b")
    return tempfile.TemporaryFile()


def _handshake_in_memory(client: ssl.SSLContext, server: ssl.SSLContext) -> None:
    to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(to_client, to_server), server.wrap_bio(to_server, to_client, server_side=True)
    for end in ends * _HANDSHAKE_ROUNDS:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
