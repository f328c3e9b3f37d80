"""Checks a process's own certificate without a network connection.

The ssl module has no public way to parse a certificate. It does verify one during a handshake, so this module runs a
handshake in memory, in which the certificate is its own trust anchor. That handshake cannot fail for lack of a CA, so
any failure is a fault of the certificate itself, such as its dates.
"""

import contextlib
import enum
import os
import ssl
import time
from pathlib import Path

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


def verify_own(cert: str | os.PathLike[str], key: str | os.PathLike[str], role: str) -> int:
    """Check the dates and the key usage of the first certificate in a file.

    Args:
        cert: The path of the PEM certificate.
        key: The path of its private key.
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
        first_certificate = Path(cert).read_text("ascii", "ignore").partition(_PEM_END)[0] + _PEM_END
        verifier.load_verify_locations(cadata=first_certificate)
        for context in (server, client):
            context.load_cert_chain(cert, key, password="")  # Without a password, OpenSSL could prompt for one.
        _handshake_in_memory(client, server)
    except ssl.SSLCertVerificationError as error:
        return error.verify_code
    except OSError:
        return VerifyCode.OK
    return VerifyCode.OK


def _handshake_in_memory(client: ssl.SSLContext, server: ssl.SSLContext) -> None:
    to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(to_client, to_server), server.wrap_bio(to_server, to_client, server_side=True)
    for end in ends * _HANDSHAKE_ROUNDS:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
