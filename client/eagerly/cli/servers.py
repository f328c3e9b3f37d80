"""The `eagerly coordinator`, `eagerly worker` and `eagerly cluster` commands, which run servers in the foreground.

A run is a namespace in the coordinator. An agent is a client of the coordinator, and a member is an agent that has
registered as a task of a run.
"""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

import eagerly
from eagerly.cli import options
from eagerly.cli.output import log_to_stderr
from eagerly.cli.worker_task import choose_task
from eagerly.processes.foreground import run_until_signalled
from eagerly_coordination.monitoring.commands import displayed_address
from eagerly_core import environment
from eagerly_core.cluster import server_def as server_defs
from eagerly_core.cluster.addresses import Address
from eagerly_core.network import tokens

DEFAULT_STATE = "eagerly-state.db"


def coordinator(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The address to listen on.")
    ] = environment.DEFAULT_COORDINATOR,
    state: Annotated[
        str, typer.Option(metavar="FILE|memory|etcd://...", help="Where to store the state.")
    ] = DEFAULT_STATE,
    http: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve the status page, /metrics and /healthz here.")
    ] = None,
    run_ttl: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Remove a run that has had no agent for this long.")
    ] = None,
    heartbeat_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Declare a member dead after this much silence.")
    ] = 10,
    stock_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The address to listen on for stock JAX and TensorFlow.")
    ] = None,
    stock_job: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="A job of stock clients and its number of tasks.")
    ] = None,
    stock_run: Annotated[str | None, typer.Option(metavar="NAME", help="The run that stock clients join.")] = None,
    stock_strict: Annotated[
        bool, typer.Option("--stock-strict", help="End all stock tasks when one of them fails.")
    ] = False,
    stock_grace: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="After a stock task dies, the time that others have to reach a barrier."),
    ] = None,
    token_file: options.TokenFile = None,
    read_only_token_file: options.ReadOnlyTokenFile = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    no_tls_client_auth: options.NoTlsClientAuth = False,
    insecure: options.Insecure = False,
    no_direct: options.NoDirect = False,
) -> None:
    """Run a coordinator, which serves keys, locks, membership and barriers.

    The --stock flags serve "stock" clients: unmodified JAX and TensorFlow jobs, which use their own protocols.

    The token files and TLS files are read again every second, and on SIGHUP.
    """
    log_to_stderr()
    security = options.security(token_file, tls_ca, tls_cert, tls_key, client_auth=not no_tls_client_auth)
    state_location = state if state == "memory" or "://" in state else os.path.abspath(os.path.expanduser(state))

    def announce(started: eagerly.Coordinator) -> None:
        print(f"Coordinator listening on {started.address} with its state in {state_location}", flush=True)
        _announce_http(started.http_address)
        _announce_status_page(started.http_address, has_tls=security["tls"] is not None)
        if started.stock_address:
            run = environment.run(stock_run)
            print(
                f"Stock clients call {started.stock_address}. Their run is {run!r}",
                flush=True,
            )

    run_until_signalled(
        lambda: eagerly.Coordinator(
            listen,
            state=state,
            http=http,
            run_ttl=run_ttl,
            heartbeat_timeout=heartbeat_timeout,
            insecure=insecure,
            direct=False if no_direct else None,
            stock_listen=stock_listen,
            stock_jobs=options.job_sizes(stock_job or []),
            stock_run=stock_run,
            stock_strict=stock_strict,
            stock_grace=stock_grace,
            read_only_token=read_only_token_file,
            **security,
        ),
        announce,
        on_hangup=lambda started: started.reload_credentials(),
    )


def worker(
    server_def: Annotated[Path | None, typer.Option(metavar="FILE", help="A ServerDef or TF_CONFIG file.")] = None,
    job: Annotated[str | None, typer.Option(metavar="NAME", help="This task's job.")] = None,
    task: Annotated[int | None, typer.Option(metavar="N", help="This task's index in its job.")] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The address to listen on. Default: any loopback port.")
    ] = None,
    coordinator: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Register with this coordinator.")] = None,
    run: options.RunFlag = None,
    http: options.Http = None,
    backend: Annotated[str, typer.Option(metavar="numpy|torch", help="The array library that executes ops.")] = "numpy",
    imports: Annotated[
        list[str] | None, typer.Option("--import", metavar="MODULE", help="Import a module that defines custom ops.")
    ] = None,
    data_root: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Allow checkpoints under this path or URL.")
    ] = None,
    allow_python: Annotated[
        bool, typer.Option("--allow-python", help="Let clients run arbitrary Python code.")
    ] = False,
    tensorflow: Annotated[
        bool, typer.Option("--tensorflow", help="Also serve TensorFlow's clients, which need no token.")
    ] = False,
    memory_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most memory for tensors, such as 8GiB.")
    ] = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="The address to register with the coordinator.")
    ] = None,
    token_file: options.TokenFile = None,
    read_only_token_file: options.ReadOnlyTokenFile = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    no_tls_client_auth: options.NoTlsClientAuth = False,
    insecure: options.Insecure = False,
    no_direct: options.NoDirect = False,
) -> None:
    """Run a worker, which executes clients' ops.

    With no flags, the worker's task comes from $TF_CONFIG, $EAGERLY_TASK, a launcher or a scheduler. With --server-def,
    the flags --job and --task can select any task in the file, so one file serves a whole cluster.

    The token files and TLS files are read again every second, and on SIGHUP.
    """
    log_to_stderr()
    if imports:
        sys.path.append(os.getcwd())
    task_def, run = choose_task(server_def, job, task, listen, run)
    if listen is None and server_defs.listen_address(task_def).port == 0:
        # The kernel chooses the port, so clients can find this worker only through a coordinator.
        coordinator = environment.coordinator(coordinator) or environment.DEFAULT_COORDINATOR
    security = options.security(token_file, tls_ca, tls_cert, tls_key, client_auth=not no_tls_client_auth)

    def announce(started: eagerly.Server) -> None:
        print(f"Worker {server_defs.own_task(task_def)} listening on {started.address}", flush=True)
        _announce_http(started.http_address)

    run_until_signalled(
        lambda: eagerly.Server(
            task_def,
            coordinator=coordinator,
            run=run,
            advertise=advertise,
            http=http,
            backend=backend,
            imports=imports or (),
            data_roots=data_root or (),
            allow_python=allow_python,
            tensorflow=tensorflow,
            memory_limit=memory_limit,
            insecure=insecure,
            direct=False if no_direct else None,
            read_only_token=read_only_token_file,
            **security,
        ),
        announce,
        on_hangup=lambda started: started.reload_credentials(),
    )


def cluster(
    job: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="A job and its number of tasks. Default: worker=2.")
    ] = None,
    run: options.RunFlag = None,
    token_file: options.TokenFile = None,
    no_direct: options.NoDirect = False,
) -> None:
    """Run a coordinator and workers on this machine, and print how to connect."""
    log_to_stderr()
    jobs, token = options.job_sizes(job or ["worker=2"]), tokens.resolve_with_default(token_file)

    def announce(started: eagerly.LocalCluster) -> None:
        settings = {environment.COORDINATOR: started.coordinator_address, environment.RUN: started.run}
        if token is None:
            settings[environment.TOKEN] = started.token
        print(f"Running {started.spec.as_dict()}. To connect from another shell:\n")
        for name, value in settings.items():
            print(f"export {name}={shlex.quote(value)}")
        print(
            "python -c 'import eagerly; print(eagerly.connect().devices())'\n\nCtrl-C stops the cluster.",
            flush=True,
        )

    run_until_signalled(
        lambda: eagerly.LocalCluster(jobs, run=run, token=token, direct=False if no_direct else None), announce
    )


def _announce_http(address: str | None) -> None:
    if address is not None:
        print(f"Serving HTTP on {address}", flush=True)


def _announce_status_page(http_address: str | None, has_tls: bool) -> None:
    if http_address is None:
        print("To get a status page, add --http 127.0.0.1:9411", flush=True)
    else:
        address = displayed_address(Address.parse(http_address))
        print(f"The status page is at {'https' if has_tls else 'http'}://{address}/", flush=True)
