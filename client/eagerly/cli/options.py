"""The flags that several commands share, and decorators that connect a command to the coordinator.

The --run flag selects a run, which is a namespace of keys and members in the coordinator.
"""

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
from eagerly_core.network import tokens
from eagerly_core.network.security import TLS, Credentials

# The first connection has a short timeout, so that a wrong address is reported quickly. Later requests have the
# longer default timeout of an `Agent`, so that a watch survives a restart of the coordinator.
CONNECT_TIMEOUT_S = 5.0

CoordinatorFlag = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help=f"The coordinator. Default: ${environment.COORDINATOR}, or {environment.DEFAULT_COORDINATOR}.",
    ),
]
RunFlag = Annotated[
    str | None, typer.Option(metavar="NAME", help=f"The run's name. Default: ${environment.RUN}, or 'default'.")
]
TokenFile = Annotated[
    Path | None,
    typer.Option(
        help=f"A file with one token on each line. Default: ${environment.TOKEN_FILE}, or ${environment.TOKEN}."
    ),
]
ReadOnlyTokenFile = Annotated[Path | None, typer.Option(help="A file of tokens that open only status and metrics.")]
TlsCa = Annotated[
    Path | None,
    typer.Option(envvar=environment.TLS_CA, help="The PEM file of the CA that signed the peers' certificates."),
]
TlsCert = Annotated[
    Path | None, typer.Option(envvar=environment.TLS_CERT, help="This process's certificate, as a PEM file.")
]
TlsKey = Annotated[
    Path | None, typer.Option(envvar=environment.TLS_KEY, help="The certificate's private key, as a PEM file.")
]
NoTlsClientAuth = Annotated[
    bool,
    typer.Option(
        "--no-tls-client-auth", help="Use --tls-ca only to check servers. Do not require client certificates."
    ),
]
Insecure = Annotated[bool, typer.Option("--insecure", help="Allow a non-loopback address without TLS and a token.")]
Http = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve /healthz and /metrics at this address.")]
NoDirect = Annotated[bool, typer.Option("--no-direct", help="Use gRPC only, and open no port for the direct link.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Security(TypedDict):
    """The `token` and `tls` keyword arguments of a server or a client."""

    token: tokens.Tokens
    tls: TLS | None


def security(
    token_file: Path | None, ca: Path | None, cert: Path | None, key: Path | None, client_auth: bool = True
) -> Security:
    """Turn the security flags into the `token` and `tls` arguments of a server or a client."""
    tls = TLS(ca, cert, key, client_auth=client_auth) if ca or cert or key else None
    return {"token": tokens.resolve_with_default(token_file), "tls": tls}


def job_sizes(flags: list[str]) -> dict[str, int]:
    """Parse the NAME=N values of --job flags into a dict from each job to its number of tasks."""
    jobs = {}
    for flag in flags:
        job, _, size = flag.partition("=")
        if not size.isdecimal() or job in jobs:
            raise InvalidArgumentError(f"--job is {flag!r}. Give each job once, with its size, as in --job worker=2.")
        jobs[job] = int(size)
    return jobs


def with_connection(command: Callable[..., None]) -> Callable[..., None]:
    """Add the connection flags to a command, and pass it an open connection as its first argument."""
    return _add_flags(command)


def with_admin_connection(command: Callable[..., None]) -> Callable[..., None]:
    """Do the same as `with_connection`, but without the --run flag, for a command that applies to all runs."""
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
    """Open a connection to the coordinator. This function's parameters define the shared connection flags."""
    # The direct link, a faster TCP connection, takes time to negotiate. A command sends too few requests to gain.
    credentials = Credentials.resolve(**security(token_file, tls_ca, tls_cert, tls_key), direct=False)
    connection = Connection(
        joining.parse_addresses(coordinator), joining.hello(run), credentials, joining.UNREACHABLE_TIMEOUT_S
    )
    with contextlib.closing(joining.wait_until_connected(connection, CONNECT_TIMEOUT_S)):
        yield connection


def _add_flags(command: Callable[..., None], **fixed: Any) -> Callable[..., None]:
    """Wrap a command so that it connects first.

    Typer derives flags from a function's signature, so the wrapper gets the parameters of both `command` and
    `_connected`. A parameter of `_connected` that is named in `fixed` gets that value, and has no flag.
    """
    _connection, *command_flags = inspect.signature(command).parameters.values()
    connection_flags = [flag for name, flag in inspect.signature(_connected).parameters.items() if name not in fixed]

    def connect_and_run(**flag_values: Any) -> None:
        with _connected(**fixed, **{flag.name: flag_values.pop(flag.name) for flag in connection_flags}) as connection:
            command(connection, **flag_values)

    connect_and_run.__name__, connect_and_run.__doc__ = command.__name__, command.__doc__
    connect_and_run.__signature__ = inspect.Signature([*command_flags, *connection_flags])  # type: ignore[attr-defined]
    return connect_and_run
