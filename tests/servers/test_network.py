"""Ports, proxies, forks, tokens and stopping."""

import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import eagerly as eg
from eagerly import xp
from tests.support.arrays import MM, W0, M, assert_equals


def worker(address="127.0.0.1:0", **options):
    return eg.Server(eg.ServerDef({"worker": [address]}, "worker"), **options)


def use_worker(address, **options):
    with eg.connect({"worker": [address]}, **options), eg.device(W0):
        assert_equals(xp.asarray(M) @ M, MM)


def use_coordinator(address, **options):
    with eg.Agent(address, **options) as agent:
        assert agent.increment("count") > 0


either_server = pytest.mark.parametrize(
    ("make", "use"), [(worker, use_worker), (eg.Coordinator, use_coordinator)], ids=["worker", "coordinator"]
)


@either_server
def test_a_port_in_use_raises_and_names_the_address(make, use):
    with make() as first:
        with pytest.raises(eg.errors.UnavailableError, match=f"{first.address}: Address already in use"):
            make(first.address).start()
        use(first.address)


@either_server
def test_servers_listen_on_ipv6(make, use):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        with pytest.raises(eg.errors.UnavailableError, match=r"Cannot listen on \[::1\]:0"):
            make("[::1]:0").start()
        return
    with make("[::1]:0") as server:
        assert server.address.startswith("[::1]:")
        use(server.address)


@either_server
def test_the_token_is_required(make, use, monkeypatch):
    with make(token="sesame") as server:
        for token in (None, "barley"):
            with pytest.raises(eg.errors.UnauthenticatedError, match=f"{server.address}.*EAGERLY_TOKEN"):
                use(server.address, token=token)
        monkeypatch.setenv("EAGERLY_TOKEN", "sesame")
        use(server.address)


@pytest.mark.parametrize("make", [worker, eg.Coordinator])
@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "example.invalid:2222"])
def test_listening_beyond_loopback_needs_protection(make, address):
    with pytest.raises(eg.errors.InvalidArgumentError, match=r"Refusing to listen.*--insecure"):
        make(address, token="a-token-alone-travels-in-the-clear")
    assert make(address, insecure=True).address == address


@pytest.mark.parametrize(
    ("make", "service"), [(worker, "eagerly.worker.Worker"), (eg.Coordinator, "eagerly.coordination.Coordinator")]
)
def test_health_is_open_and_reflection_needs_the_token(make, service):
    with (
        make(token="sesame") as server,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        for name in ("", service):
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            assert answer.status == answer.SERVING
        reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        questions = [
            reflection_pb2.ServerReflectionRequest(list_services=""),
            reflection_pb2.ServerReflectionRequest(file_containing_symbol=service),
        ]
        listed, described = reflect(iter(questions), metadata=[("authorization", "Bearer sesame")])
        assert service in [entry.name for entry in listed.list_services_response.service]
        assert described.file_descriptor_response.file_descriptor_proto
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            list(reflect(iter(questions)))


def test_a_worker_registers_the_address_that_it_advertises(coordinator, join):
    with worker(coordinator=coordinator.address, advertise="localhost") as server:
        assert join().members()[W0].address == server.address.replace("127.0.0.1", "localhost")
        assert not server.join(0)
    assert server.join() and join().members()[W0].state == "left"


def test_proxy_variables_are_ignored(processes):
    with socket.create_server(("127.0.0.1", 0)) as black_hole:
        proxy = f"http://127.0.0.1:{black_hole.getsockname()[1]}"
        output = processes.output_of(
            """
            with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
                print(int(eg.xp.asarray(7, device="/job:worker/task:0").to_device("/job:worker/task:1")))
            """,
            **dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], proxy),
            **dict.fromkeys(["no_proxy", "no_grpc_proxy"], ""),
        )
    assert output == "7\n"


def test_importing_starts_nothing_so_a_child_forked_before_any_use_works(processes):
    output = processes.output_of(
        """
        import threading, psutil
        from eagerly import *
        print(threading.active_count(), psutil.Process().net_connections())
        if os.fork() == 0:
            with Coordinator() as coordinator, Agent(coordinator.address) as agent:
                print(agent.increment("a"), int(xp.asarray(2)))
            os._exit(0)
        os.wait()
        """,
        OMP_NUM_THREADS="1",
    )
    assert output == "1 []\n1 2\n"


def test_a_forked_child_raises_at_once_and_leaves_its_parent_unharmed(cluster, processes):
    output = processes.output_of(
        f"""
        ctx = eg.connect("{cluster.coordinator_address}")
        agent, x = ctx.agent, eg.xp.ones(1, device="{W0}")
        x + x
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # Python 3.12 and later warn.
        if os.fork() == 0:
            for use in (x.numpy, lambda: x + x, ctx.sync, lambda: agent.try_get("a"), eg.Agent, eg.connect):
                try:
                    use()
                except eg.errors.FailedPreconditionError as error:
                    print("refused:", "spawn" in str(error))
            os._exit(0)
        os.wait()
        print("parent:", float(x + x), agent.try_get("a"))
        """,
        EAGERLY_TOKEN=cluster.token,
    )
    assert output == "refused: True\n" * 6 + "parent: 2.0 None\n"


def test_fifty_starts_and_stops_on_one_port_leak_no_resources(processes):
    processes.output_of(
        f"""
        import gc, threading, psutil
        spec = eg.ClusterSpec.local({{"worker": 1, "coordinator": 1}}).as_dict()
        address = spec.pop("coordinator")[0]

        def cycle():
            with eg.Coordinator(address), eg.Server(eg.ServerDef(spec, "worker"), coordinator=address):
                with eg.connect(address):
                    assert int(eg.xp.asarray(1, device="{W0}")) == 1

        def usage():
            return threading.active_count(), psutil.Process().num_fds()

        gc.disable()  # The collector would close leaked descriptors at unpredictable moments.
        with eg.Coordinator():  # This keeps gRPC's own descriptors open, so that their number is constant.
            for _ in range(3): cycle()
            threads, descriptors = usage()
            for _ in range(50): cycle()
            deadline = time.monotonic() + 30
            while usage()[0] > threads or usage()[1] > descriptors:
                assert time.monotonic() < deadline, (threads, descriptors, usage(), threading.enumerate())
                time.sleep(0.05)
        """
    )
