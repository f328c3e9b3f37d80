import contextlib
import os
import signal
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import eagerly as eg
from eagerly_core.cluster.ports import PortReservation
from tests.support.arrays import W0
from tests.support.processes import Processes

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The tests run many processes on few cores, where the idle threads of each process's BLAS would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

IDENTITY_PREFIXES = ("EAGERLY_", "TF_CONFIG", "SLURM", "KUBERNETES_", "TORCHELASTIC_", "OMPI_COMM_", "PMI", "MPI_LOCAL")
for name in [name for name in os.environ if name.startswith(IDENTITY_PREFIXES)]:
    if name != "EAGERLY_COMPILED":  # This chooses which form of the modules is under test.
        del os.environ[name]

# A shell starts its background jobs with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--backend", default="numpy", help="the backend of the shared cluster's workers")
    parser.addoption("--no-direct", action="store_true", help="use gRPC for every link")


def pytest_configure(config):
    if config.option.no_direct:
        os.environ["EAGERLY_DIRECT"] = "0"


@pytest.fixture(scope="session")
def cluster(pytestconfig):
    """Yield a cluster that all tests share, so no test may kill or change its workers. Each context starts empty."""
    with eg.LocalCluster({"worker": 3}, backend=pytestconfig.option.backend) as started:
        yield started


@pytest.fixture
def ctx(cluster):
    with eg.connect(cluster) as context:
        yield context


@pytest.fixture
def on_a_worker(ctx):
    with eg.device(W0), np.errstate(all="ignore"):
        yield


@pytest.fixture
def either_mode(cluster, sync):
    """Yield a context, once in asynchronous mode and once in sync mode."""
    with eg.connect(cluster, sync=sync) as context:
        yield context


@pytest.fixture(params=[False, True], ids=["async", "sync"])
def sync(request):
    return request.param


@pytest.fixture
def fixed_address():
    """Reserve an address for a server that must restart on the same port."""
    with contextlib.closing(PortReservation()) as reservation:
        yield reservation.address


@pytest.fixture
def keep():
    """Yield a function that enters a context manager and keeps it open until the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def serve(keep):
    """Return a function that starts a worker in this process, which is much faster than starting a process."""

    def start(index=0, job="worker", address="127.0.0.1:0", **options):
        return keep(eg.Server(eg.ServerDef({job: {index: address}}, job, index), **options))

    return start


@pytest.fixture
def coordinator():
    with eg.Coordinator() as started:
        yield started


@pytest.fixture
def join(coordinator):
    """Yield a function that creates agents, which are closed when the test ends.

    An `index` makes the agent that task of the job 'worker'.
    """
    agents, lock = [], threading.Lock()

    def make(index=None, address=coordinator.address, **options):
        agent = eg.Agent(address, task=None if index is None else f"/job:worker/task:{index}", **options)
        with lock:
            agents.append(agent)
        return agent

    yield make
    for agent in agents:
        agent.close()


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started
