"""Transactions and paged lists."""

import asyncio
import random

import pytest

import eagerly as eg
from eagerly import errors
from eagerly_coordination import limits
from tests.coordination.staging import await_waiters
from tests.coordination.test_restarts import lossy  # noqa: F401
from tests.support.waiting import Background


def test_a_transaction_writes_everything_or_nothing(join):
    agent = join()
    assert agent.transaction(write={"a": "1", "a/below": "kept", "empty": ""})
    before = agent.list()
    for expect in ({"a": "2"}, {"a": "1", "absent": "1"}, {"a": None}, {"empty": None}, {"absent": ""}):
        assert agent.transaction(expect=expect, write={"a": None, "b": "1"}) is False
    assert agent.transaction(expect={"a": b"1"}) and agent.transaction()
    assert agent.list() == before
    assert agent.transaction(expect={"/a/": "1", "empty": "", "b": None}, write={"a": None, "b": "", "absent": None})
    assert agent.list() == {"a/below": b"kept", "b": b"", "empty": b""}


def test_gets_and_watches_see_the_writes_together(join):
    agent, reader = join(), join()
    agent.insert("d/old", "")
    with reader.watch("d") as watch:
        start = next(watch).revision
        call = Background(lambda: reader.get("d/first") and reader.list("d"))
        await_waiters(agent, "d/first")
        agent.transaction(write={"d/first": "1", "d/absent": None, "d/old": None, "d/last": "2"})
        assert call.result() == {"d/first": b"1", "d/last": b"2"}
        events = [(event.key, event.value, event.revision - start) for event in (next(watch) for _ in range(3))]
    assert events == [("d/first", b"1", 1), ("d/old", None, 2), ("d/last", b"2", 3)]


def test_concurrent_transfers_keep_the_total(join):
    accounts = [f"account/{index}" for index in range(3)]
    join().transaction(write=dict.fromkeys(accounts, "100"))

    def transfer(agent, rng):
        done = 0
        while done < 20:
            seen, (source, target) = agent.list("account"), rng.sample(accounts, 2)
            assert sum(map(int, seen.values())) == 300
            write = {source: str(int(seen[source]) - 7), target: str(int(seen[target]) + 7)}
            done += agent.transaction(expect={key: seen[key] for key in write}, write=write)

    for call in [Background(transfer, join(), random.Random(seed)) for seed in range(3)]:
        call.result()


def test_a_transaction_whose_reply_is_lost_takes_effect_once(lossy):  # noqa: F811
    agent, other, lose_reply = lossy
    assert lose_reply(
        lambda: agent.transaction(expect={"a": None}, write={"a": "1", "b": "1"}),
        lambda: other.compare_and_swap("b", "1", "later"),
    )
    assert other.list() == {"a": b"1", "b": b"later"}


def test_a_bad_transaction_is_refused_and_writes_nothing(join):
    agent, large = join(), bytes(limits.MAX_TRANSACTION_BYTES // 2)
    for arguments, error_class, message in [
        ({"write": {"a/b": "1", "/a//b": "2"}}, errors.InvalidArgumentError, "`write` has two .* 'a/b'"),
        ({"expect": {"a": None, "a/": ""}}, errors.InvalidArgumentError, "`expect` has two"),
        ({"write": {"a": "1", "/": "1"}}, errors.InvalidArgumentError, "is empty"),
        ({"write": {"a": "1", "b": 2}}, TypeError, "bytes or str"),
        ({"write": [("a", "1")]}, TypeError, "`write` is a dict"),
        ({"write": dict.fromkeys(map(str, range(1001)), "")}, errors.ResourceExhaustedError, "1,000 keys"),
        ({"expect": {"a": large}, "write": {"a": large}}, errors.ResourceExhaustedError, "48 MiB"),
    ]:
        with pytest.raises(error_class, match=message):
            agent.transaction(**arguments)
    assert agent.transaction(write={"same": "1", "/same": b"1"})
    assert agent.list() == {"same": b"1"}


@pytest.mark.parametrize(("limit", "value"), [("MAX_KEYS_PER_RUN", 2), ("MAX_BYTES_PER_RUN", 4)])
def test_a_runs_limits_apply_to_the_end_result(join, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    agent = join()
    agent.transaction(write={"a": "1", "b": "1"})
    with pytest.raises(errors.ResourceExhaustedError, match="at its limit"):
        agent.transaction(write={"a": None, "c": "1", "d": "1"})
    assert agent.transaction(write={"c": "1", "a": None})
    assert agent.list() == {"b": b"1", "c": b"1"}


def test_pages_cover_a_directory_exactly(join):
    agent, rng = join(), random.Random(0)
    keys = {"/".join(rng.choices(["d", "d.", "d0", "é", "\U0001f600"], k=rng.randint(1, 4))) for _ in range(60)}
    agent.transaction(write={key: key for key in keys})
    for directory in ("", "/d/", "d/d", "absent"):
        everything = list(agent.list(directory).items())
        for limit in (1, 7, 10**30):
            listed, after = [], None
            while page := agent.list(directory, limit=limit, after=after):
                assert list(page.items()) == everything[len(listed) : len(listed) + limit]
                listed += page.items()
                after = max(page)
            assert listed == everything
    assert list(agent.list("d", after="/d//e")) == sorted(key for key in keys if "d/e" < key < "d0")


def test_a_bad_page_is_refused(join):
    agent = join()
    for options in ({"limit": 0}, {"limit": -1}, {"limit": 1.5}, {"limit": True}, {"after": "b"}, {"after": "d0/a"}):
        with pytest.raises(errors.InvalidArgumentError, match=f"{next(iter(options))} is"):
            agent.list("d", **options)


def test_the_asyncio_agent_has_transactions_pages_and_ttls(coordinator):
    async def main():
        async with eg.AsyncAgent(coordinator.address) as agent, agent.watch("brief") as watch:
            assert await agent.transaction(expect={"d/a": None}, write={"d/a": "1", "d/b": "2", "d/c": "3"})
            assert await agent.list("d", limit=1, after="d/a") == {"d/b": b"2"}
            await agent.insert("brief/a", "1", ttl=0.01)
            while (await anext(watch)).value is not None:
                pass
            assert await agent.try_get("brief/a") is None

    asyncio.run(main())
