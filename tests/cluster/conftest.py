import pytest

import eagerly as eg


@pytest.fixture
def environ(monkeypatch):
    """Return a function that sets environment variables until the test ends."""
    return lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


@pytest.fixture
def joined():
    """Return a function that joins a new coordinator using the environment's identity.

    The function returns the task, the run and the number of tasks that a barrier waits for.
    """

    def join(**options):
        with eg.Coordinator() as coordinator, eg.Agent.from_env(address=coordinator.address, **options) as agent:
            try:
                agent.barrier("count", timeout=0.02)
            except eg.errors.DeadlineExceededError as error:
                return agent.task, agent.run, 1 + len(error.missing)
            return agent.task, agent.run, 1

    return join
