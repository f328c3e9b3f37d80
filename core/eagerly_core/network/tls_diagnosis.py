"""Finds out whether TLS is the reason that a connection failed.

gRPC reports a failed handshake with the same status code as a server that is down, and its message is not a stable
interface. So after a failed attempt, `diagnose` repeats the handshake with the ssl module, whose errors are typed.
Its probes use connections of their own, and send neither the token nor any application data.
"""

import contextlib
import socket
import ssl

from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.network.certificates import VerifyCode, describe_fault, verify_own
from eagerly_core.network.security import Credentials, ReloadingTLS

PROBE_TIMEOUT_S = 2.0
"""The limit on each probe's connect, and on its handshake. A diagnosis makes at most three probes."""

# The content types of the TLS records with which a server can answer a ClientHello: alert and handshake.
_TLS_RECORD_TYPES = (b"\x15", b"\x16")


def diagnose(address: Address, credentials: Credentials) -> str | None:
    """Probe a server to which a connection has just failed. This blocks while the probes run.

    Args:
        address: The address that was dialled. The server's certificate must name its host.
        credentials: The credentials of the failed attempt, with or without TLS.

    Returns:
        The cause and its fix, without a final period, or None if the probes find no TLS fault or reach no server.
    """
    try:
        return _find_cause(address, credentials)
    except (OSError, UnicodeError, InvalidArgumentError):  # The server is down, or the name or a file is unusable.
        return None


def _find_cause(address: Address, credentials: Credentials) -> str | None:
    server_uses_tls = _answers_with_tls(address)
    tls, context = credentials.tls, credentials.for_ssl_client()
    if tls is None or context is None:
        if server_uses_tls:
            return "the server uses TLS, and this process does not. Pass tls=eagerly.TLS(ca=...) or --tls-ca"
        return None
    if not server_uses_tls:
        return "the server does not use TLS. Check the port, give the server a certificate, or connect without TLS"
    context.set_alpn_protocols(["h2"])  # Offer HTTP/2, as gRPC's own client does.
    try:
        _handshake(address, context)
    except ssl.SSLCertVerificationError as error:
        return _describe_server_certificate(error, address, credentials)
    return _describe_client_certificate(tls) if _rejects_client(address, context) else None


def _answers_with_tls(address: Address) -> bool:
    """Send a ClientHello, and tell whether the answer is a TLS record. Raises OSError if there is no answer."""
    client_hello = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
            incoming=ssl.MemoryBIO(), outgoing=client_hello, server_hostname=address.host
        ).do_handshake()
    with socket.create_connection(address, PROBE_TIMEOUT_S) as connection:
        connection.sendall(client_hello.read())
        first_byte = connection.recv(1)
    if not first_byte:
        raise ConnectionResetError("the connection closed")
    return first_byte in _TLS_RECORD_TYPES


def _handshake(address: Address, context: ssl.SSLContext) -> None:
    with socket.create_connection(address, PROBE_TIMEOUT_S) as connection:
        context.wrap_socket(connection, server_hostname=address.host).close()


def _rejects_client(address: Address, context: ssl.SSLContext) -> bool:
    """Tell whether a server whose certificate we accept rejects ours, or the lack of one.

    In TLS 1.3 the client's handshake ends before the server checks the client, and gRPC then closes the connection
    without an alert, just as a proxy with no backend does. In TLS 1.2 the rejection fails the handshake itself, so
    this probe uses that version.
    """
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    try:
        _handshake(address, context)
    except ssl.SSLError as error:
        # A server that refuses TLS 1.2 altogether has said nothing about our certificate.
        return error.reason != "TLSV1_ALERT_PROTOCOL_VERSION"
    except ConnectionResetError:
        return True
    return False


def _describe_server_certificate(
    error: ssl.SSLCertVerificationError, address: Address, credentials: Credentials
) -> str:
    if fault := describe_fault(error.verify_code, "server"):
        return f"the server's TLS certificate, or that of its CA, {fault}"
    if error.verify_code in (VerifyCode.HOST_NAME_MISMATCH, VerifyCode.IP_ADDRESS_MISMATCH):
        return (
            f"the server's TLS certificate does not name the host {address.host!r}. Connect by a name that it has, "
            "or add this one to its subject alternative names"
        )
    if credentials.tls is not None and credentials.tls.ca is not None:
        trusted = f"the CA in {credentials.tls.ca}"
    else:
        trusted = "the client's CA" if credentials.fallback_ca else "the system's CAs"
    return (
        f"the server's TLS certificate is not trusted by {trusted} ({error.verify_message}). "
        "Give the CA that signed it as TLS(ca=...) or --tls-ca"
    )


def _describe_client_certificate(tls: ReloadingTLS) -> str:
    contents = tls.files.current
    if contents.cert is None or contents.key is None:
        return "the server demands a TLS client certificate. Pass TLS(cert=..., key=...), or --tls-cert and --tls-key"
    if fault := describe_fault(verify_own(contents.cert, contents.key, "client"), "client"):
        return f"the server rejected the TLS client certificate {tls.cert}, which {fault}"
    return f"the server rejected the TLS client certificate {tls.cert}. Use one that is signed by the server's CA"
