"""The direct link: when it is used, when gRPC is used instead, and which connections it accepts."""

import contextlib
import socket
import ssl

import grpc
import numpy as np
import psutil
import pytest

import eagerly as eg
from eagerly import xp
from eagerly_coordination import ATTACH
from eagerly_core.execution import EXECUTE
from eagerly_core.transport.codec import LENGTHS
from eagerly_core.transport.connector import NEGOTIATE
from eagerly_protos.link_pb2 import Ask, Offer
from tests.support.arrays import W0, W1, assert_equals, cluster_of
from tests.support.certificates import issue
from tests.support.processes import EAGERLY
from tests.support.relay import Relay
from tests.support.waiting import TEST_TIMEOUT_S, eventually
from tests.support.wire import channel_to

DATA = np.random.default_rng(0).integers(0, 255, (3 << 20) + 5, np.uint8)


@pytest.fixture(autouse=True)
def _with_direct_links(monkeypatch):
    monkeypatch.delenv("EAGERLY_DIRECT", raising=False)


@pytest.fixture(params=["worker", "coordinator"])
def kind(request):
    return request.param


@pytest.fixture
def start(kind, serve, keep):
    return serve if kind == "worker" else lambda **options: keep(eg.Coordinator(**options))


@pytest.fixture
def echo(kind):
    """Return a function that sends a few MiB to a server and reads them back."""

    def with_worker(server, **options):
        with eg.connect(cluster_of(server), **options):
            assert_equals(xp.asarray(DATA, device=W0), DATA)

    def with_coordinator(server, **options):
        with eg.Agent(server.address, **options) as agent:
            agent.insert("data", DATA.tobytes(), overwrite=True)
            assert agent.get("data") == DATA.tobytes()

    return with_worker if kind == "worker" else with_coordinator


@pytest.fixture
def negotiate(kind, keep):
    """Return a function that gets a direct link offer, together with the gRPC call that keeps the offer valid."""

    def ask(server, **options):
        call = ask_for_offer(keep(channel_to(server)), kind, **options)
        return next(call), call

    return ask


@pytest.fixture
def connect_directly(keep):
    def connect(offer, data):
        connection = keep(socket.create_connection(("127.0.0.1", offer.port), TEST_TIMEOUT_S))
        connection.sendall(data)
        return connection

    return connect


def ask_for_offer(channel, kind, **options):
    begin = channel.unary_stream(NEGOTIATE, Ask.SerializeToString, Offer.FromString)
    return begin(Ask(method=EXECUTE if kind == "worker" else ATTACH), timeout=TEST_TIMEOUT_S, **options)


def framed(data):
    return LENGTHS.pack(len(data), 0) + data


def read_reply(connection):
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        return connection.recv(1000)
    return b""


def test_data_uses_the_direct_link(start, echo, keep):
    relay = keep(Relay(start(token="sesame").address))
    echo(relay, token="sesame")
    assert relay.direct_bytes > 2 * DATA.nbytes and relay.bytes - relay.direct_bytes < 10_000


def test_the_direct_link_uses_the_same_tls_settings(kind, start, echo, connect_directly, tmp_path, caplog):
    tls = issue(tmp_path, "127.0.0.1")
    server = start(tls=tls)
    with caplog.at_level("DEBUG", "eagerly"):
        echo(server, tls=tls)
    assert "Keeping to gRPC" not in caplog.text

    credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in (tls.ca, tls.key, tls.cert)))
    with grpc.secure_channel(server.address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        offer = next(call := ask_for_offer(channel, kind))
        assert offer.nonce not in read_reply(connect_directly(offer, framed(offer.ticket)))
        context = ssl.create_default_context(cafile=tls.ca)
        with context.wrap_socket(connect_directly(offer, b""), server_hostname="127.0.0.1") as no_certificate:
            with contextlib.suppress(OSError):
                no_certificate.sendall(framed(offer.ticket))
            assert read_reply(no_certificate) == b""
        context.load_cert_chain(tls.cert, tls.key)
        with context.wrap_socket(connect_directly(offer, b""), server_hostname="127.0.0.1") as tls_socket:
            tls_socket.sendall(framed(offer.ticket))
            assert read_reply(tls_socket) == framed(offer.nonce)
        call.cancel()


def test_workers_send_to_each_other_over_the_direct_link(serve, keep):
    source, relay = serve(0), keep(Relay(serve(1).address))
    with eg.connect(cluster_of(source, relay)):
        assert int(xp.sum(xp.asarray(DATA, device=W0).to_device(W1))) == DATA.sum()
    assert relay.direct_connections == 2 and relay.direct_bytes > DATA.nbytes


@pytest.mark.parametrize("disabled_by", ["server", "client", "environment"])
def test_either_end_can_disable_the_direct_link(start, echo, keep, disabled_by, monkeypatch):
    if disabled_by == "environment":
        monkeypatch.setenv("EAGERLY_DIRECT", "0")
    relay = keep(Relay(start(**({"direct": False} if disabled_by == "server" else {})).address))
    echo(relay, **({"direct": False} if disabled_by == "client" else {}))
    assert relay.bytes > 2 * DATA.nbytes and not relay.direct_connections


def test_a_closed_port_falls_back_to_grpc(start, echo, keep, fixed_address, caplog):
    relay = keep(Relay(start().address, offers=lambda _: int(fixed_address.split(":")[1])))
    echo(relay)
    assert relay.bytes > 2 * DATA.nbytes and not caplog.records


def test_a_port_of_another_server_falls_back_to_grpc(start, echo, negotiate, keep):
    other, _call = negotiate(start())
    relay = keep(Relay(start().address, offers=lambda _: other.port))
    echo(relay)
    assert relay.bytes > 2 * DATA.nbytes


def test_an_offer_needs_the_token(start, negotiate):
    server = start(token="sesame")
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        negotiate(server)
    assert negotiate(server, metadata=[("authorization", "Bearer sesame")])[0].ticket


def test_a_ticket_works_once_and_only_while_its_call_is_open(start, negotiate, connect_directly):
    offer, call = negotiate(start())
    admitted = connect_directly(offer, framed(offer.ticket))
    assert read_reply(admitted) == framed(offer.nonce)
    assert read_reply(connect_directly(offer, framed(offer.ticket))) == b""
    call.cancel()
    while read_reply(admitted):
        pass


@pytest.mark.parametrize("words", [framed(bytes(32)), framed(b""), LENGTHS.pack(1 << 31, 0), b"GET / HTTP/1.1\r\n\r\n"])
def test_a_connection_without_a_ticket_gets_no_reply_and_affects_no_client(
    start, echo, negotiate, connect_directly, words
):
    server = start()
    offer, _call = negotiate(server)
    assert read_reply(connect_directly(offer, words)) == b""
    echo(server)


@pytest.mark.parametrize("limit", ["-n 128", "-Sn 64"])
def test_a_coordinator_serves_many_agents_under_a_low_open_file_limit(processes, keep, limit):
    command = [*EAGERLY, "coordinator", "--state", "memory", "--listen", "127.0.0.1:0"]
    coordinator = processes.start("sh", "-c", f'ulimit {limit}; exec "$@"', "-", *command)
    address = coordinator.expect(r"listening on (\S+)")[1]
    assert [keep(eg.Agent(address, timeout=TEST_TIMEOUT_S)).increment("count") for _ in range(75)] == list(range(1, 76))


def test_an_oversized_message_is_refused_and_not_resent_forever(ctx):
    @eg.op
    def tagged(x, *, tag):
        return x

    with pytest.raises(eg.errors.ResourceExhaustedError):
        tagged(xp.ones(1, device=W0), tag="x" * (65 << 20)).numpy(TEST_TIMEOUT_S)


def test_servers_stop_busy_polling_after_a_burst(processes):
    coordinator = processes.server("coordinator", "--state", "memory", "--listen", "127.0.0.1:0")
    worker = processes.server("worker", "--job", "worker", "--coordinator", coordinator.address)
    with eg.connect(coordinator.address, wait_for={"worker": 1}) as ctx:
        one = xp.asarray(1, device=W0)
        for server, ask in [(worker, one.numpy), (coordinator, lambda: ctx.agent.increment("count"))]:
            assert all(ask() for _ in range(500))
            eventually(lambda: psutil.Process(server.pid).cpu_percent(0.1) < 5)  # noqa: B023
