import logging

import pytest

import eagerly as eg
from tests.support.arrays import cluster_of


@pytest.fixture(scope="package")
def clusters():
    """Yield a cluster of one worker for each backend. The workers are in this process, which has imported torch."""
    definition = eg.ServerDef({"worker": {0: "127.0.0.1:0"}}, "worker", 0)
    with eg.Server(definition) as numpy_worker, eg.Server(definition, backend="torch") as torch_worker:
        yield {"numpy": cluster_of(numpy_worker), "torch": cluster_of(torch_worker)}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """Remove pytest's handlers from torch's trace log, because torch writes that log, slowly, if it has any."""
    logging.getLogger("torch.__trace").handlers.clear()
