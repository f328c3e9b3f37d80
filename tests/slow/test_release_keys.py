"""The released coordinator does not know transactions, ttls or pages, and a current agent says so."""

import pytest

import eagerly as eg
from eagerly import errors
from tests.slow.test_release import TOKEN, Revision, released_tree  # noqa: F401


def test_the_released_coordinator_refuses_new_key_requests_and_changes_nothing(released_tree, processes):  # noqa: F811
    flags = "--listen", "127.0.0.1:0", "--state", "memory"
    coordinator = Revision(released_tree, direct=True).server(processes, "coordinator", *flags)
    with eg.Agent(coordinator.address, token=TOKEN) as agent:
        agent.insert("a", "1", ttl=None)
        for feature, call in [
            ("transactions", lambda: agent.transaction(write={"a": None})),
            ("keys with a ttl", lambda: agent.insert("b", "1", ttl=5)),
            ("listing keys with `limit`", lambda: agent.list(limit=1)),
            ("listing keys with `limit` or `after`", lambda: agent.list(after="a")),
        ]:
            with pytest.raises(errors.UnimplementedError, match=f"does not support {feature}.*Upgrade"):
                call()
        assert agent.list() == {"a": b"1"}
