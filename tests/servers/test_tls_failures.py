"""A TLS fault is reported with its cause, without waiting out a timeout, unless the connection once worked."""

import asyncio
import contextlib
import dataclasses
import re
import socketserver
import ssl
import subprocess
import urllib.error
import urllib.request
from concurrent import futures
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import grpc
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import ExtendedKeyUsageOID

import eagerly as eg
from eagerly import errors, xp
from tests.support.arrays import MM, W0, W1, M, assert_equals, cluster_of
from tests.support.certificates import issue
from tests.support.relay import Relay
from tests.support.waiting import Background, eventually

HOST = "127.0.0.1"
NOW, DAY = datetime.now(UTC), timedelta(days=1)
EXPIRED = {"not_before": NOW - 2 * DAY, "not_after": NOW - DAY}
NOT_YET_VALID = {"not_before": NOW + DAY, "not_after": NOW + 2 * DAY}
BAD_DATES = [(EXPIRED, "has expired"), (NOT_YET_VALID, "is not valid yet")]


@pytest.fixture
def authority():
    return trustme.CA()


@pytest.fixture
def sign(authority, tmp_path):
    """Return a function that issues certificates from one CA, each in a folder with the given name."""
    return lambda name, host=HOST, **options: issue(tmp_path / name, host, authority=authority, **options)


@pytest.fixture
def tls(sign):
    return sign("good")


@pytest.fixture
def untrusted_tls(tmp_path):
    return issue(tmp_path / "stranger", HOST)


def connect_to_worker(server, tls):
    eg.connect(cluster_of(server), tls=tls, timeout=None).close()


def connect_to_coordinator(server, tls):
    eg.connect(server.address, tls=tls, timeout=None).close()


def join(server, tls):
    eg.Agent(server.address, tls=tls, timeout=None).close()


def join_asynchronously(server, tls):
    async def main():
        async with eg.AsyncAgent(server.address, tls=tls, timeout=None):
            pass

    asyncio.run(main())


def failure_of(caller, *arguments):
    """Return the message of the call's UnavailableError. The callers have no timeout, so only a diagnosis ends them."""
    error = Background(caller, *arguments).exception()
    assert type(error) is errors.UnavailableError
    assert "Check that" not in str(error)
    return str(error)


FAULTS = {
    "another CA": r"not trusted by the CA in \S+stranger/ca.pem",
    "no CA": "not trusted by the system's CAs",
    "another host": "does not name the host '127.0.0.1'",
    "plain client": "the server uses TLS",
    "plain server": "the server does not use TLS",
    "no client certificate": "demands a TLS client certificate",
    "a stranger's client certificate": r"rejected the TLS client certificate \S+stranger/cert.pem. Use one",
    "expired client certificate": r"client certificate \S+, which has expired",
    "future client certificate": r"client certificate \S+, which is not valid yet",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_every_caller_names_the_cause(fault, tls, untrusted_tls, sign, serve, keep):
    server_tls, client_tls = {
        "another CA": (tls, dataclasses.replace(tls, ca=untrusted_tls.ca)),
        "no CA": (tls, eg.TLS()),
        "another host": (sign("elsewhere", "elsewhere.invalid"), tls),
        "plain client": (tls, None),
        "plain server": (None, tls),
        "no client certificate": (tls, eg.TLS(ca=tls.ca)),
        "a stranger's client certificate": (tls, dataclasses.replace(untrusted_tls, ca=tls.ca)),
        "expired client certificate": (tls, sign("old", **EXPIRED)),
        "future client certificate": (tls, sign("early", **NOT_YET_VALID)),
    }[fault]
    worker, coordinator = serve(tls=server_tls), keep(eg.Coordinator(tls=server_tls))
    callers = [(connect_to_worker, worker)]
    callers += [(caller, coordinator) for caller in (connect_to_coordinator, join, join_asynchronously)]
    for caller, server in callers:
        message = failure_of(caller, server, client_tls)
        assert re.search(FAULTS[fault], message)
        assert server.address in message


@pytest.mark.parametrize(("dates", "cause"), BAD_DATES)
def test_a_running_server_with_an_out_of_date_certificate_is_diagnosed(dates, cause, sign):
    """Our servers refuse to start with such a certificate, so a bare gRPC server simulates one that started earlier."""
    tls, server = sign("dated", **dates), grpc.server(futures.ThreadPoolExecutor(1))
    port = server.add_secure_port(
        f"{HOST}:0", grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.cert.read_bytes())])
    )
    server.start()
    try:
        for caller in (connect_to_worker, join):
            message = failure_of(caller, SimpleNamespace(address=f"{HOST}:{port}"), eg.TLS(ca=tls.ca))
            assert f"the server's TLS certificate, or that of its CA, {cause}" in message
    finally:
        server.stop(None).wait()


@pytest.mark.parametrize(("dates", "cause"), BAD_DATES)
def test_a_server_does_not_start_with_a_certificate_that_is_out_of_date(dates, cause, sign, serve):
    tls = sign("dated", **dates)
    for start in (lambda: serve(tls=tls), eg.Coordinator(tls=tls).start):
        with pytest.raises(errors.InvalidArgumentError, match=rf"dated/cert\.pem {cause}"):
            start()


def test_a_certificate_for_the_other_role_is_diagnosed(tls, authority, sign, keep):
    client_only = sign("client")
    restrict_usage(client_only, authority, ExtendedKeyUsageOID.CLIENT_AUTH)
    assert "does not allow server use" in failure_of(join, keep(eg.Coordinator(tls=client_only)), tls)
    restrict_usage(tls, authority, ExtendedKeyUsageOID.SERVER_AUTH)
    coordinator = keep(eg.Coordinator(tls=tls))
    assert "does not allow client use" in failure_of(join, coordinator, tls)
    join(coordinator, client_only)


def restrict_usage(tls, authority, usage):
    """Sign the certificate again, with `usage` as its only extended key usage."""
    old = x509.load_pem_x509_certificate(tls.cert.read_bytes())
    builder = x509.CertificateBuilder(old.issuer, old.subject, old.public_key(), old.serial_number)
    builder = builder.not_valid_before(NOW - DAY).not_valid_after(NOW + DAY)
    for extension in old.extensions:
        is_usage = isinstance(extension.value, x509.ExtendedKeyUsage)
        value = x509.ExtendedKeyUsage([usage]) if is_usage else extension.value
        builder = builder.add_extension(value, extension.critical)
    new = builder.sign(serialization.load_pem_private_key(authority.private_key_pem.bytes(), None), hashes.SHA256())
    tls.cert.write_bytes(new.public_bytes(serialization.Encoding.PEM))


def test_a_tls_proxy_whose_server_is_down_is_waited_for(tls, keep):
    """The proxy completes each handshake and then closes the connection, which must not be taken for a rejection."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls.cert, tls.key)
    context.set_alpn_protocols(["h2"])
    connections = []

    def handle(connection, client_address, _):
        connections.append(client_address)
        with contextlib.suppress(OSError):
            context.wrap_socket(connection, server_side=True).close()

    proxy = keep(socketserver.TCPServer((HOST, 0), handle))
    Background(proxy.serve_forever, 0.01)
    try:
        with pytest.raises(errors.UnavailableError, match=r"Gave up .* Check that it is running"):
            eg.Agent(f"{HOST}:{proxy.server_address[1]}", tls=tls, timeout=1)
    finally:
        proxy.shutdown()
    assert connections


def test_unusable_files_are_named_by_clients_and_servers(tls, untrusted_tls, serve, tmp_path):
    worker, encrypted = serve(tls=tls), tmp_path / "encrypted.pem"
    encrypted.write_bytes(
        serialization.load_pem_private_key(tls.key.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"pw")
        )
    )
    for files, cause in [
        ({"key": encrypted}, r"encrypted\.pem is encrypted"),
        ({"key": tls.cert}, r"cert\.pem holds no private key"),
        ({"ca": tls.key}, r"key\.pem holds no certificate"),
    ]:
        for use in (connect_to_worker, join, lambda _, tls: serve(tls=tls)):
            with pytest.raises(errors.InvalidArgumentError, match=cause):
                use(worker, dataclasses.replace(tls, **files))
    for caller in (connect_to_worker, join):
        with pytest.raises(errors.InvalidArgumentError, match=r"stranger/key\.pem does not go with"):
            caller(worker, dataclasses.replace(tls, key=untrusted_tls.key))


def test_commands_name_the_cause(tls, untrusted_tls, keep, processes):
    coordinator = keep(eg.Coordinator(tls=tls))
    flags = [
        "--coordinator",
        coordinator.address,
        "--tls-ca",
        untrusted_tls.ca,
        "--tls-cert",
        tls.cert,
        "--tls-key",
        tls.key,
    ]
    for command in (["status"], ["worker", "--job", "worker"]):
        result = processes.eagerly(*command, *flags)
        assert result.returncode == 1
        assert re.search("error: Cannot connect to the coordinator. .* is not trusted by", result.stderr.decode())


def test_a_worker_names_the_cause_when_it_cannot_send_to_another(tls, untrusted_tls, serve, tmp_path):
    both = tmp_path / "both.pem"
    both.write_bytes(tls.ca.read_bytes() + untrusted_tls.ca.read_bytes())
    workers = serve(0, tls=tls), serve(1, tls=dataclasses.replace(untrusted_tls, ca=tls.ca))
    with eg.connect(cluster_of(*workers), tls=dataclasses.replace(tls, ca=both), keep_alive=0):
        copy = xp.asarray(xp.ones(2, device=W0), device=W1)
        with pytest.raises(errors.UnavailableError, match=r"task:0 cannot send to .*task:1 .* is not trusted by"):
            copy.numpy()


def test_connect_fails_only_if_it_needs_the_worker_with_the_fault(tls, sign, serve, caplog):
    cluster = cluster_of(serve(0, tls=tls), serve(1, tls=sign("elsewhere", "elsewhere.invalid")))
    with pytest.raises(errors.UnavailableError) as raised:
        eg.connect(cluster, tls=tls, timeout=None)
    assert list(raised.value.missing) == ["/job:worker/task:1"]
    with eg.connect(cluster, tls=tls, wait_for={"worker": 1}):
        assert re.search("Continuing without /job:worker/task:1 .* does not name the host", caplog.text)
        assert int(xp.asarray(3, device=W0) + 1) == 4


def test_an_agent_fails_only_if_every_coordinator_has_a_fault(tls, untrusted_tls, keep, fixed_address):
    good, bad, plain = (keep(eg.Coordinator(tls=settings)).address for settings in (tls, untrusted_tls, None))
    with eg.Agent([bad, good], tls=tls) as agent:
        assert agent.increment("count") == 1
    with pytest.raises(errors.UnavailableError, match=f"Gave up .* At {bad}, .* is not trusted"):
        eg.Agent([bad, fixed_address], tls=tls, timeout=1)
    message = failure_of(lambda: eg.Agent([bad, plain], tls=tls, timeout=None))
    assert "is not trusted" in message
    assert "does not use TLS" in message


@pytest.mark.parametrize("kind", ["coordinator", "worker"])
def test_a_connection_that_once_worked_survives_a_tls_fault(kind, tls, untrusted_tls, serve, keep):
    start = serve if kind == "worker" else lambda **options: keep(eg.Coordinator(**options))
    good, bad = start(tls=tls), start(tls=untrusted_tls)
    relay = keep(Relay(good.address))
    if kind == "worker":
        keep(eg.connect(cluster_of(relay), tls=tls, direct=False))
        one = xp.ones((), dtype=xp.int32, device=W0)
        assert int(one) == 1
    else:
        agent = keep(eg.Agent(relay.address, tls=tls, direct=False))
        assert agent.increment("count") == 1
    relay.target, before = bad.address, relay.connections
    relay.cut()
    eventually(lambda: relay.connections > before + 12)  # Four attempts, each with two probes.
    relay.target = good.address
    assert (int(one + 1) if kind == "worker" else agent.increment("count")) == 2


def test_an_agent_survives_the_replacement_of_its_tls_files(tls, untrusted_tls, keep, caplog):
    relay = keep(Relay(keep(eg.Coordinator(tls=tls)).address))
    agent, key = keep(eg.Agent(relay.address, tls=tls, direct=False)), tls.key.read_bytes()
    tls.key.write_bytes(untrusted_tls.key.read_bytes())
    relay.cut()
    assert agent.try_get("key") is None
    assert "does not go with the certificate" in caplog.text
    tls.key.write_bytes(key)
    assert agent.try_get("key") is None


def test_servers_can_trust_a_private_ca_without_demanding_client_certificates(sign, keep, serve, processes):
    def settings(name):
        return {"tls": dataclasses.replace(sign(name), client_auth=False), "token": "sesame"}

    coordinator, tls = keep(eg.Coordinator(http=f"{HOST}:0", **settings("coordinator"))), sign("first")
    flags = ["--tls-ca", tls.ca, "--tls-cert", tls.cert, "--tls-key", tls.key, "--no-tls-client-auth"]
    processes.server("worker", "--job", "worker", "--coordinator", coordinator.address, *flags, EAGERLY_TOKEN="sesame")
    serve(1, coordinator=coordinator.address, **settings("second"))
    with eg.connect(coordinator.address, tls=eg.TLS(ca=tls.ca), token="sesame", wait_for={"worker": 2}):
        assert_equals(xp.asarray(xp.asarray(M, device=W0) @ M, device=W1), MM)

    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=tls.ca))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
    url = f"https://{coordinator.http_address}/metrics"
    with opener.open(urllib.request.Request(url, headers={"Authorization": "Bearer sesame"})) as response:
        assert b"eagerly_build_info" in response.read()
    with pytest.raises(urllib.error.HTTPError, match="401") as raised:
        opener.open(url)
    raised.value.close()


def test_a_ca_without_client_auth_does_not_count_as_protection(tls):
    tls = dataclasses.replace(tls, client_auth=False)
    with pytest.raises(errors.InvalidArgumentError, match="without protection"):
        eg.Coordinator("0.0.0.0:0", tls=tls)
    with pytest.raises(errors.InvalidArgumentError, match="allow_python"):
        eg.Server(eg.ServerDef({"worker": [f"{HOST}:0"]}, "worker", 0), tls=tls, allow_python=True)


def test_a_ca_from_openssl_with_its_defaults_keeps_the_direct_link(serve, keep, tmp_path, caplog):
    """Such a CA has no key usage extension, which the default context of Python 3.13 and later insists on."""
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    (tmp_path / "extensions").write_text(f"subjectAltName=IP:{HOST}")
    for command in (
        f"req -x509 {new_key} -subj /CN=ca -keyout ca.key -out ca.pem",
        f"req {new_key} -subj /CN=server -keyout key.pem -out request.pem",
        "x509 -req -in request.pem -CA ca.pem -CAkey ca.key -set_serial 1 -extfile extensions -out cert.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    assert_uses_direct_links(eg.TLS(*(tmp_path / f"{name}.pem" for name in ("ca", "cert", "key"))), serve, keep, caplog)


def test_an_intermediate_ca_keeps_the_direct_link(serve, keep, tmp_path, caplog):
    assert_uses_direct_links(issue(tmp_path, HOST, authority=trustme.CA().create_child_ca()), serve, keep, caplog)


def assert_uses_direct_links(tls, serve, keep, caplog):
    coordinator = keep(eg.Coordinator(tls=tls, direct=True))
    with caplog.at_level("DEBUG", "eagerly"):
        serve(coordinator=coordinator.address, tls=tls, direct=True)
        with eg.connect(coordinator.address, tls=tls, direct=True):
            assert int(xp.asarray(3, device=W0) + 1) == 4
    assert "Keeping to gRPC" not in caplog.text


def test_a_client_without_a_ca_trusts_the_file_in_ssl_cert_file(tls, keep, monkeypatch):
    coordinator = keep(eg.Coordinator(tls=dataclasses.replace(tls, ca=None)))
    monkeypatch.delenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.ca))
    with eg.Agent(coordinator.address, tls=eg.TLS()) as agent:
        assert agent.increment("count") == 1


def test_a_local_cluster_passes_client_auth_to_its_workers(tls, keep):
    cluster = keep(eg.LocalCluster({"worker": 1}, tls=dataclasses.replace(tls, client_auth=False)))
    with eg.connect(cluster, tls=eg.TLS(ca=tls.ca), wait_for={"worker": 1}):
        assert int(xp.asarray(3, device=W0) + 1) == 4
