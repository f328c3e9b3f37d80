from tests.coordination.staging import await_waiters
from tests.servers.test_monitoring import metrics
from tests.support.waiting import Background


def test_the_longest_wait_is_exactly_zero_unless_a_request_is_waiting(deploy):
    deployment = deploy(http="127.0.0.1:0")
    agent = deployment.join()
    assert metrics(deployment.coordinator)["longest_wait_seconds"] == 0
    waiting = Background(agent.get, "key")
    await_waiters(agent, "key")
    assert 0 < metrics(deployment.coordinator)["longest_wait_seconds"] < 60
    agent.insert("key", "")
    waiting.result()
    assert metrics(deployment.coordinator)["longest_wait_seconds"] == 0
