import contextlib

import pytest

import eagerly as eg
from tests.coordination.staging import task
from tests.support.relay import Relay


@pytest.fixture
def relay(coordinator):
    with Relay(coordinator.address) as started:
        yield started


class Deployment:
    """A coordinator with test-specific options, and its agents. The agents are closed before the coordinator stops."""

    def __init__(self, stack, address, options):
        self._stack = stack
        self.coordinator = stack.enter_context(eg.Coordinator(address, **options))
        self.address = self.coordinator.address

    def join(self, index=None, address=None, **options):
        agent = eg.Agent(address or self.address, task=None if index is None else task(index), **options)
        self._stack.callback(agent.close)
        return agent

    def restart(self):
        self.coordinator.stop()
        self.coordinator.start()


@pytest.fixture
def deploy(fixed_address):
    """Yield a function that starts a `Deployment` with the given coordinator options."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: Deployment(stack, fixed_address, options)


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state.db"


@pytest.fixture
def store(state):
    """Return the storage of the `durable` coordinator. tests/slow/test_etcd.py overrides this fixture to use etcd."""
    return state


@pytest.fixture
def durable(deploy, store):
    """Return a `Deployment` whose coordinator keeps its state across restarts."""
    return deploy(state=store)
