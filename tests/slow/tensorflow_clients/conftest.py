"""Runs the body of each test that uses the fixture `client` in that client's process."""

import inspect
import multiprocessing.forkserver

import pytest

from tests.slow.tensorflow_clients.clusters import Cluster, connect

WORKERS = {
    "eagerly": ({"worker": 2}, {}),
    "tensorflow": ({}, {"worker": 2}),
    "mixed": ({"worker": 1}, {"worker": 1}),
}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "client" not in pyfuncitem.funcargs:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
    pyfuncitem.funcargs["client"].run(pyfuncitem.function, **arguments)
    return True


@pytest.fixture(scope="session", autouse=True)
def onednn():
    """Make the clients use oneDNN on every processor, so that the functions they send contain its ops."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
        multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """Return the only folder in which our tasks may read and write. It contains every `tmp_path`."""
    return tmp_path_factory.getbasetemp()


@pytest.fixture(scope="session", params=WORKERS)
def client_of_workers(request, data_root):
    """Yield a client that is connected to two workers: ours, TensorFlow's, or one of each."""
    with Cluster(*WORKERS[request.param], data_roots=[data_root]) as cluster:
        cluster.client.run(connect, cluster.jobs)
        yield cluster.client


@pytest.fixture
def client(client_of_workers):
    return client_of_workers
