"""TLS and the token, on every link."""

import dataclasses

import grpc
import pytest

import eagerly as eg
from eagerly import errors, xp
from eagerly_protos import coordination_pb2, worker_pb2
from tests.support.arrays import MM, W0, W1, M, assert_equals, cluster_of
from tests.support.certificates import issue
from tests.support.wire import channel_to


@pytest.fixture
def tls(tmp_path):
    return issue(tmp_path, "127.0.0.1")


def use_every_link(ctx):
    with eg.device(W1):
        eg.keys.insert("product", xp.asarray(M, device=W0) @ M)
    assert_equals(eg.keys.get("product", (2, 2), xp.float32), MM)
    assert ctx.agent.get("product") == MM.tobytes()


def test_mutual_tls_on_every_link(tls):
    with eg.LocalCluster({"worker": 2}, tls=tls) as cluster, eg.connect(cluster) as ctx:
        use_every_link(ctx)


def test_tls_with_a_token_needs_no_client_certificate(tls, serve, keep):
    servers = {"tls": dataclasses.replace(tls, ca=None), "token": "sesame"}
    coordinator = keep(eg.Coordinator(**servers))
    for index in range(2):
        serve(index, coordinator=coordinator.address, **servers)
    with eg.connect(coordinator.address, tls=eg.TLS(ca=tls.ca), token="sesame") as ctx:
        use_every_link(ctx)


@pytest.mark.parametrize("flaw", ["plain", "no certificate", "a stranger's certificate", "another CA"])
def test_a_client_with_the_wrong_tls_settings_is_rejected(tls, serve, keep, tmp_path, flaw):
    untrusted_tls = issue(tmp_path / "stranger", "127.0.0.1")
    shown = {
        "plain": None,
        "no certificate": eg.TLS(ca=tls.ca),
        "a stranger's certificate": dataclasses.replace(untrusted_tls, ca=tls.ca),
        "another CA": dataclasses.replace(tls, ca=untrusted_tls.ca),
    }[flaw]
    server, coordinator = serve(tls=tls), keep(eg.Coordinator(tls=tls))
    with pytest.raises(errors.UnavailableError, match=server.address):
        eg.connect(cluster_of(server), tls=shown, timeout=0.3)
    with pytest.raises(errors.UnavailableError, match=coordinator.address):
        eg.Agent(coordinator.address, tls=shown, timeout=0.3)
    with eg.connect(cluster_of(server), tls=tls), eg.Agent(coordinator.address, tls=tls) as agent:
        assert int(xp.asarray(agent.increment("count"), device=W0)) == 1


def test_unusable_tls_files_are_named_in_the_error(tls, serve, tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match=r"Cannot read the TLS file .*absent"):
        serve(tls=dataclasses.replace(tls, key=tmp_path / "absent"))
    with pytest.raises(errors.UnavailableError, match="belong together"):
        serve(tls=dataclasses.replace(tls, key=issue(tmp_path / "other", "127.0.0.1").key))
    tls.ca.write_bytes(b"\x30\x82")
    with pytest.raises(errors.InvalidArgumentError, match=r"ca\.pem is not PEM"):
        serve(tls=tls)


def test_every_method_requires_the_token(serve, keep):
    servers = {worker_pb2: serve(token="sesame"), coordination_pb2: keep(eg.Coordinator(token="sesame"))}
    for protos, server in servers.items():
        (service,) = protos.DESCRIPTOR.services_by_name.values()
        for method in service.methods:
            with channel_to(server) as channel, pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                list(channel.stream_stream(f"/{service.full_name}/{method.name}")(iter([b""])))
