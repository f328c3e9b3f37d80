"""Authentication and encryption: the shared token, TLS, and the rule that an exposed server must use them."""

import codecs
import hmac
import os
import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from eagerly_core import environment
from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.network.certificates import VerifyCode, describe_fault, verify_own

PemFile = str | os.PathLike[str] | None


@dataclass(frozen=True)
class TLS:
    """The TLS settings of a client or a server.

    Args:
        ca: The PEM file of the CAs that sign the certificates of the servers that this process connects to.
            By default, the system's CAs are trusted. A server also demands client certificates signed by `ca`.
        cert: The PEM file of this process's certificate, followed by any intermediate certificates.
        key: The PEM file of the certificate's private key, which must not be encrypted.
        client_auth: If False, a server uses `ca` only to check other servers, and demands no client certificates.
            Clients ignore this argument.

    Raises:
        InvalidArgumentError: Only one of `cert` and `key` is given, or `client_auth` is not a bool.
    """

    ca: PemFile = None
    cert: PemFile = None
    key: PemFile = None
    client_auth: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("TLS needs cert and key together. Give both, or neither.")
        if not isinstance(self.client_auth, bool):
            raise InvalidArgumentError(f"client_auth is {self.client_auth!r}. Give True or False.")


@dataclass(frozen=True)
class Credentials:
    """The token and TLS settings with which a process authenticates itself and checks its peers.

    Attributes:
        token: The cluster's shared secret, if it has one.
        tls: The TLS settings, or None for plaintext connections.
        direct: Whether the process offers and uses the direct link, a plain socket that replaces a gRPC stream.
        fallback_ca: PEM certificates that verify servers if `tls` has no `ca`. A worker gets them from its client.
    """

    token: str | None = field(repr=False)
    tls: TLS | None
    direct: bool = True
    fallback_ca: bytes = b""

    @staticmethod
    def resolve(token: str | None, tls: TLS | None, direct: bool | None = None) -> "Credentials":
        """Validate a user's arguments, and take an omitted token or `direct` from the environment."""
        token = environment.token(token)
        if token is not None and not re.fullmatch(r"[!-~]{1,1024}", token):
            raise InvalidArgumentError("A token is 1 to 1,024 printable ASCII characters, with no spaces.")
        if not isinstance(tls, TLS | None):
            raise InvalidArgumentError(f"tls is {tls!r}. Give eagerly.TLS(ca=..., cert=..., key=...), or None.")
        return Credentials(token, tls, environment.direct(direct))

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The gRPC metadata that presents the token to a server."""
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    @property
    def client_ca(self) -> PemFile:
        """The CA that must have signed a client's certificate, or None if this server demands no certificates."""
        return self.tls.ca if self.tls and self.tls.client_auth else None

    @property
    def authenticates_clients(self) -> bool:
        """Whether a server with these credentials demands a token or a client certificate."""
        return bool(self.token or self.client_ca)

    def admits(self, metadata: Iterable[tuple[str, str | bytes]]) -> bool:
        """Return whether a call's metadata holds the right token, or no token is required."""
        presented = str(dict(metadata).get("authorization", ""))
        return not self.token or hmac.compare_digest(presented.encode(), f"Bearer {self.token}".encode())

    def for_channel(self) -> grpc.ChannelCredentials | None:
        """Return the credentials for a gRPC client channel, or None without TLS."""
        if self.tls is None:
            return None
        roots, cert = self._roots(self.tls), _read_certificates(self.tls.cert)
        key = _read_key(self.tls.key)
        _check_pair(self.tls)
        return grpc.ssl_channel_credentials(roots or None, key, cert)

    def for_ssl_client(self) -> ssl.SSLContext | None:
        """Return a client's SSL context that verifies like `for_channel`, or None without TLS."""
        if self.tls is None:
            return None
        # From Python 3.13, ssl.create_default_context() verifies more strictly than gRPC does. For example, it
        # rejects a CA without the key usage extension, which is what `openssl req -x509` makes.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Like gRPC, trust a configured non-root certificate.
        if roots := self._roots(self.tls):
            context.load_verify_locations(cadata=roots.decode("ascii", "ignore"))
        else:
            context.load_default_certs()
        if self.tls.cert is not None:
            # Without a password, OpenSSL would prompt on the terminal if the key is encrypted.
            context.load_cert_chain(self.tls.cert, self.tls.key, password="")
        return context

    def _roots(self, tls: TLS) -> bytes:
        """Return the root certificates for verifying servers. gRPC and the ssl module must get the same ones."""
        if roots := self.trusted_ca():
            return roots
        system_file = ssl.get_default_verify_paths().cafile
        if cert := _read(tls.cert):  # The peers may use the same self-signed certificate as this process.
            return cert + b"\n" + (_read(system_file) or b"")
        return _read(os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH") or system_file) or b""

    def trusted_ca(self) -> bytes:
        """Return the PEM certificates of the configured CA, or else of the fallback CA. They may be empty."""
        return (self.tls and _read_certificates(self.tls.ca)) or self.fallback_ca

    def for_server(self) -> grpc.ServerCredentials | None:
        """Return the credentials for a gRPC server, or None without TLS."""
        if self.tls is None:
            return None
        key, cert, ca = _read_key(self.tls.key), _read_certificates(self.tls.cert), _read_certificates(self.tls.ca)
        if key is None or cert is None:
            raise InvalidArgumentError("A server's TLS needs cert and key (--tls-cert and --tls-key).")
        # A wrong key usage is not an error here, since gRPC accepts it in a certificate that a client trusts directly.
        verify_code = verify_own(self.tls.cert or "", self.tls.key or "", "server")
        if verify_code in (VerifyCode.EXPIRED, VerifyCode.NOT_YET_VALID):
            fault = describe_fault(verify_code, "server")
            raise InvalidArgumentError(f"The TLS certificate {self.tls.cert} {fault}.")
        client_ca = ca if self.client_ca else None
        return grpc.ssl_server_credentials([(key, cert)], client_ca, require_client_auth=client_ca is not None)

    def for_ssl_server(self, verify_mode: ssl.VerifyMode) -> ssl.SSLContext | None:
        """Return a server's SSL context, or None without TLS. `verify_mode` applies if there is a client CA."""
        if self.tls is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.tls.cert or "", self.tls.key)
        if ca := _read(self.client_ca):
            context.load_verify_locations(cadata=ca.decode("ascii", "ignore"))
            context.verify_mode = verify_mode
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    def checked_http(self, text: str | None, insecure: bool) -> Address | None:
        """Parse a server's optional HTTP address, and apply `check_exposure` to it."""
        address = None if text is None else Address.parse(text, "http")
        if address is not None:
            self.check_exposure(address, insecure)
        return address

    def check_exposure(self, address: Address, insecure: bool) -> None:
        """Refuse an address beyond loopback, unless TLS and authentication protect it or `insecure` is set."""
        protected = self.tls is not None and self.authenticates_clients
        if not (address.is_loopback or protected or insecure):
            raise InvalidArgumentError(
                f"Refusing to listen on {address}, beyond loopback, without protection. Give TLS together with a "
                "token or with client certificates. On a network that you trust, pass insecure=True (--insecure)."
            )


def _check_pair(tls: TLS) -> None:
    """Raise InvalidArgumentError if the private key does not belong to the certificate."""
    try:
        if tls.cert is not None:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        reraise_if_from_signal_handler(error)
        raise InvalidArgumentError(
            f"The TLS key {tls.key} does not go with the certificate {tls.cert}: {error}."
        ) from None


def _read_certificates(path: PemFile) -> bytes | None:
    pem = _read(path)
    if pem is not None and b"CERTIFICATE-----" not in pem:
        raise InvalidArgumentError(f"The TLS file {path} holds no certificate. Give one with 'BEGIN CERTIFICATE'.")
    return pem


def _read_key(path: PemFile) -> bytes | None:
    pem = _read(path)
    if pem is not None and b"PRIVATE KEY-----" not in pem:
        raise InvalidArgumentError(f"The TLS file {path} holds no private key. Give the certificate's key file.")
    if pem is not None and re.search(rb"BEGIN ENCRYPTED |Proc-Type: 4,ENCRYPTED", pem):
        raise InvalidArgumentError(f"The TLS key {path} is encrypted. Decrypt it with `openssl pkey`.")
    return pem


def _read(path: PemFile) -> bytes | None:
    try:
        pem = None if path is None else Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        reraise_if_from_signal_handler(error)
        raise InvalidArgumentError(f"Cannot read the TLS file {path}: {error.strerror}.") from None
    if pem is not None and b"-----BEGIN " not in pem:
        raise InvalidArgumentError(f"The TLS file {path} is not PEM. Give the file that has a '-----BEGIN' line.")
    return pem
