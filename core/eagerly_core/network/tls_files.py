"""Reads and checks the PEM files of a CA, a certificate and its key, which are replaced together or not at all."""

import codecs
import re
import ssl
from dataclasses import dataclass, field

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.network.certificates import VerifyCode, describe_fault, fingerprint, load_pair, verify_own
from eagerly_core.network.reloading import ReloadableFiles


@dataclass(frozen=True)
class TlsContents:
    """The PEM text of each TLS file at one moment, or None for a file that is not used."""

    ca: bytes | None
    cert: bytes | None
    key: bytes | None = field(repr=False)


class TlsFiles(ReloadableFiles[TlsContents]):
    """The files of the CA, the certificate and the key, in that order, with their last usable contents."""

    def parse(self, contents: list[bytes | None], previous: TlsContents | None) -> TlsContents:
        """Check the files. Replacements must pass every check. At the first reading, only the PEM format is checked."""
        ca, cert, key = (None if pem is None else pem.removeprefix(codecs.BOM_UTF8) for pem in contents)
        ca_path, cert_path, key_path = self.paths
        _check_pem(ca, ca_path, "certificate")
        _check_pem(cert, cert_path, "certificate")
        _check_pem(key, key_path, "private key")
        if key is not None and re.search(rb"BEGIN ENCRYPTED |Proc-Type: 4,ENCRYPTED", key):
            raise InvalidArgumentError(f"The TLS key {key_path} is encrypted. Decrypt it with `openssl pkey`.")
        parsed = TlsContents(ca, cert, key)
        if previous is not None:
            self.check_pair(parsed)
            self.check_dates(parsed)
            self._check_ca(parsed)
        return parsed

    def describe(self, value: TlsContents) -> str:
        """Name the files, with the certificate's fingerprint and the number of CAs."""
        ca_path, cert_path, _ = self.paths
        parts = []
        if value.cert is not None:
            parts.append(f"the TLS certificate {cert_path} (SHA-256 {fingerprint(value.cert)})")
        if value.ca is not None:
            count = value.ca.count(b"-----BEGIN ")
            parts.append(f"{count} CA certificate{'s' if count > 1 else ''} from {ca_path}")
        return " and ".join(parts) or "no TLS files"

    def check_pair(self, contents: TlsContents) -> None:
        """Raise InvalidArgumentError if the private key does not belong to the certificate."""
        _, cert_path, key_path = self.paths
        try:
            if contents.cert and contents.key:
                # The context is discarded, because loading the pair is the check.
                load_pair(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), contents.cert, contents.key)
        except OSError as error:
            reraise_if_from_signal_handler(error)
            raise InvalidArgumentError(
                f"The TLS key {key_path} does not go with the certificate {cert_path}: {error}."
            ) from None

    def check_dates(self, contents: TlsContents) -> None:
        """Raise InvalidArgumentError if the certificate has expired or is not valid yet."""
        if contents.cert and contents.key:
            # A wrong key usage is not an error, since gRPC accepts it in a certificate that a client trusts directly.
            verify_code = verify_own(contents.cert, contents.key, "server")
            if verify_code in (VerifyCode.EXPIRED, VerifyCode.NOT_YET_VALID):
                fault = describe_fault(verify_code, "server")
                raise InvalidArgumentError(f"The TLS certificate {self.paths[1]} {fault}.")

    def _check_ca(self, contents: TlsContents) -> None:
        try:
            if contents.ca:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.load_verify_locations(cadata=contents.ca.decode("ascii", "ignore"))
        except ssl.SSLError as error:
            raise InvalidArgumentError(f"The TLS file {self.paths[0]} has a damaged certificate: {error}.") from None


def _check_pem(pem: bytes | None, path: str | None, content: str) -> None:
    """Check that a file, if it is used, has only whole PEM blocks, and one with a "certificate" or "private key"."""
    if pem is None:
        return
    if b"-----BEGIN " not in pem:
        raise InvalidArgumentError(f"The TLS file {path} is not PEM. Give the file that has a '-----BEGIN' line.")
    label = content.upper()
    if f"{label}-----".encode() not in pem:
        raise InvalidArgumentError(f"The TLS file {path} holds no {content}. Give one with 'BEGIN {label}'.")
    if pem.count(b"-----BEGIN ") != len(re.findall(rb"-----END [^-\n]+-----", pem)):
        raise InvalidArgumentError(f"The TLS file {path} is incomplete: a '-----BEGIN' line has no '-----END' line.")
