"""The flags that several commands share."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypedDict

import typer

from eagerly_coordination import ADMINISTRATIVE_RUN
from eagerly_coordination.agent import joining
from eagerly_coordination.agent.connection import Connection
from eagerly_core import environment
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.network.security import TLS, Credentials

# Somebody at a terminal would soon hear that nothing is listening, but a watch should outlast a restart.
CONNECT_TIMEOUT_S = 5.0

CoordinatorFlag = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help=f"Default: ${environment.COORDINATOR}, or {environment.DEFAULT_COORDINATOR}."),
]
RunFlag = Annotated[str | None, typer.Option(metavar="NAME", help=f"Default: ${environment.RUN}, or 'default'.")]
TokenFile = Annotated[Path | None, typer.Option(help=f"A file that holds the token. Default: ${environment.TOKEN}.")]
TlsCa = Annotated[Path | None, typer.Option(help="The PEM file of the CA that peers' certificates are signed by.")]
TlsCert = Annotated[Path | None, typer.Option(help="This process's certificate, as a PEM file.")]
TlsKey = Annotated[Path | None, typer.Option(help="The certificate's private key, as a PEM file.")]
NoTlsClientAuth = Annotated[
    bool,
    typer.Option("--no-tls-client-auth", help="Use --tls-ca only to check servers. Demand no client certificates."),
]
Insecure = Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback without TLS and a token.")]
Http = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve /healthz and /metrics there.")]
NoDirect = Annotated[bool, typer.Option("--no-direct", help="Use gRPC alone, and open no second port.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Security(TypedDict):
    token: str | None
    tls: TLS | None


def security(
    token_file: Path | None, ca: Path | None, cert: Path | None, key: Path | None, client_auth: bool = True
) -> Security:
    """Turn the security flags into the `token` and `tls` arguments of a server or a client."""
    tls = TLS(ca, cert, key, client_auth=client_auth) if ca or cert or key else None
    return {"token": read_token(token_file), "tls": tls}


def read_token(path: Path | None) -> str | None:
    if path is None:
        return environment.token()
    try:
        token = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise InvalidArgumentError(f"Cannot read the token file {path}: {error.strerror}.") from None
    if not token:
        raise InvalidArgumentError(f"The token file {path} is empty. Write the token in it.")
    return token


def job_sizes(flags: list[str]) -> dict[str, int]:
    jobs = {}
    for flag in flags:
        job, _, size = flag.partition("=")
        if not size.isdecimal() or job in jobs:
            raise InvalidArgumentError(f"--job is {flag!r}. Give each job once, with its size, as in --job worker=2.")
        jobs[job] = int(size)
    return jobs


def with_connection(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags that find a coordinator, and calls it with the connection as its first argument."""
    return _add_flags(command)


def with_admin_connection(command: Callable[..., None]) -> Callable[..., None]:
    """As `with_connection`, for a command that concerns no one run."""
    return _add_flags(command, run=ADMINISTRATIVE_RUN)


@contextlib.contextmanager
def _connected(
    *,
    coordinator: CoordinatorFlag = None,
    run: RunFlag = None,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> Iterator[Connection]:
    credentials = Credentials.resolve(**security(token_file, tls_ca, tls_cert, tls_key), direct=False)  # No gain here.
    connection = Connection(
        joining.parse_addresses(coordinator), joining.hello(run), credentials, joining.UNREACHABLE_TIMEOUT_S
    )
    with contextlib.closing(joining.await_welcome(connection, CONNECT_TIMEOUT_S)):
        yield connection


def _add_flags(command: Callable[..., None], **fixed: Any) -> Callable[..., None]:
    _, *command_flags = inspect.signature(command).parameters.values()
    connection_flags = [flag for name, flag in inspect.signature(_connected).parameters.items() if name not in fixed]

    def connect_and_run(**flag_values: Any) -> None:
        with _connected(**fixed, **{flag.name: flag_values.pop(flag.name) for flag in connection_flags}) as connection:
            command(connection, **flag_values)

    connect_and_run.__name__, connect_and_run.__doc__ = command.__name__, command.__doc__
    connect_and_run.__signature__ = inspect.Signature([*command_flags, *connection_flags])  # type: ignore[attr-defined]
    return connect_and_run
