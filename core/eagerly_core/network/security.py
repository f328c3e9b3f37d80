"""Authentication and encryption: tokens, TLS, and the rule that an exposed server must use them.

Credentials that come from files can change while a process runs. A caller reads its files before each connection, and a
server reads them periodically (`transport/authentication.py`). `reloading.py` says what happens to unusable files.
"""

import functools
import logging
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from eagerly_core import environment
from eagerly_core.cluster.addresses import Address
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.network import tokens
from eagerly_core.network.certificates import load_pair
from eagerly_core.network.tls_files import TlsContents, TlsFiles
from eagerly_core.network.tokens import Access, Token, TokenFile, Tokens

PemFile = str | os.PathLike[str] | None

_log = logging.getLogger("eagerly.credentials")


@dataclass(frozen=True)
class TLS:
    """The TLS settings of a client or a server.

    The files can be replaced while the process runs. New connections then use the new contents.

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
class ReloadingTLS(TLS):
    """TLS settings with the last usable contents of their files. Passing it on as a `tls` argument shares those."""

    @functools.cached_property
    def files(self) -> TlsFiles:
        """The files, which are first read when they are needed."""
        return TlsFiles("TLS file", self.ca, self.cert, self.key)


@dataclass(frozen=True)
class Credentials:
    """The tokens and TLS settings with which a process authenticates itself and checks its peers.

    Attributes:
        token: The cluster's shared secret, or a file of them, if it has any.
        tls: The TLS settings, or None for plaintext connections.
        direct: Whether the process offers and uses the direct link, a plain socket that replaces a gRPC stream.
        fallback_ca: PEM certificates that verify servers if `tls` has no `ca`. A worker gets them from its client.
        read_only_token: The secret, or a file of them, for which a server shows only its status and metrics.
    """

    token: Tokens = field(repr=False)
    tls: ReloadingTLS | None
    direct: bool = True
    fallback_ca: bytes = b""
    read_only_token: Tokens = field(default=None, repr=False)

    @staticmethod
    def resolve(
        token: Token | None, tls: TLS | None, direct: bool | None = None, read_only_token: Token | None = None
    ) -> "Credentials":
        """Validate a user's arguments, and take an omitted token or `direct` from the environment."""
        full = tokens.resolve_with_default(token)
        read_only = tokens.resolve(read_only_token, "read-only token file")
        if read_only and not full:
            raise InvalidArgumentError(
                "A read-only token needs a token too, or callers without one would have full access. "
                "Pass token= or --token-file."
            )
        if set(tokens.current(full)) & set(tokens.current(read_only)):
            raise InvalidArgumentError("A read-only token is also a token with full access. Use different tokens.")
        if not isinstance(tls, TLS | None):
            raise InvalidArgumentError(f"tls is {tls!r}. Give eagerly.TLS(ca=..., cert=..., key=...), or None.")
        if not isinstance(tls, ReloadingTLS | None):
            tls = ReloadingTLS(tls.ca, tls.cert, tls.key, client_auth=tls.client_auth)
        return Credentials(full, tls, environment.direct(direct), read_only_token=read_only)

    @property
    def token_files(self) -> list[TokenFile]:
        """The files of the tokens and the read-only tokens, where those come from files."""
        return [source for source in (self.token, self.read_only_token) if isinstance(source, TokenFile)]

    @property
    def files(self) -> list[TokenFile | TlsFiles]:
        """All the files that `reload` reads."""
        return [*self.token_files, *([self.tls.files] if self.tls else [])]

    def reload(self) -> None:
        """Read the token files and the TLS files again, and log any change."""
        for files in self.files:
            files.reload()

    def reload_tokens(self) -> None:
        """Read only the token files again."""
        for file in self.token_files:
            file.reload()

    def reload_and_log(self) -> None:
        """Read all the files again, and log what is in use even if nothing has changed."""
        for files in self.files:
            files.reload(is_verbose=True)
        if not self.files:
            _log.info("There are no token files or TLS files to reload.")

    @property
    def client_ca(self) -> PemFile:
        """The CA that must have signed a client's certificate, or None if this server demands no certificates."""
        return self.tls.ca if self.tls and self.tls.client_auth else None

    @property
    def authenticates_clients(self) -> bool:
        """Whether a server with these credentials demands a token or a client certificate."""
        return bool(self.token or self.client_ca)

    def access(self, authorization: str) -> Access | None:
        """Return what the value of a caller's authorization header allows on this server, or None for nothing."""
        if not self.token or tokens.accepts(self.token, authorization):
            return Access.FULL
        return Access.READ_ONLY if tokens.accepts(self.read_only_token, authorization) else None

    def for_channel(self) -> grpc.ChannelCredentials | None:
        """Read the TLS files, and return the credentials for a gRPC client channel, or None without TLS."""
        if self.tls is None:
            return None
        contents = self.tls.files.reload()
        self.tls.files.check_pair(contents)
        return grpc.ssl_channel_credentials(self._roots(contents) or None, contents.key, contents.cert)

    def for_ssl_client(self) -> ssl.SSLContext | None:
        """Return a client's SSL context that verifies like `for_channel`, or None without TLS."""
        if self.tls is None:
            return None
        # From Python 3.13, ssl.create_default_context() verifies more strictly than gRPC does. For example, it
        # rejects a CA without the key usage extension, which is what `openssl req -x509` makes.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Like gRPC, trust a configured non-root certificate.
        contents = self.tls.files.current
        if roots := self._roots(contents):
            context.load_verify_locations(cadata=roots.decode("ascii", "ignore"))
        else:
            context.load_default_certs()
        if contents.cert and contents.key:
            load_pair(context, contents.cert, contents.key)
        return context

    def _roots(self, contents: TlsContents) -> bytes:
        """Return the root certificates for verifying servers. gRPC and the ssl module must get the same ones."""
        if roots := contents.ca or self.fallback_ca:
            return roots
        system_file = ssl.get_default_verify_paths().cafile
        if contents.cert:  # The peers may use the same self-signed certificate as this process.
            return contents.cert + b"\n" + _read_roots(system_file)
        return _read_roots(os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH") or system_file)

    def trusted_ca(self) -> bytes:
        """Return the PEM certificates of the configured CA, or else of the fallback CA. They may be empty."""
        return (self.tls and self.tls.files.current.ca) or self.fallback_ca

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


def _read_roots(path: str | None) -> bytes:
    try:
        return Path(path).read_bytes() if path else b""
    except OSError as error:
        reraise_if_from_signal_handler(error)
        raise InvalidArgumentError(f"Cannot read the TLS file {path}: {error.strerror}.") from None
