from eagerly_core.execution.programs import RECEIVE
from tests.support.wire import RawClient, batch


def test_too_many_parked_ops_are_refused(serve):
    with RawClient(serve()) as client:
        client.send(batch(RECEIVE, 0, 30, 2, 0, 0), *[batch(*[20, 0, 31, 1, 30] * 50_000, _20="abs")] * 21)
        assert "ops that are waiting" in client.first_error().message
