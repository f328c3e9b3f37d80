import pytest

import eagerly as eg
from eagerly import errors
from tests.coordination.staging import await_waiters, together, waiters
from tests.support.waiting import Background


def test_agents_read_each_others_keys_and_cannot_insert_over_them(join):
    agents = [join(index) for index in range(3)]
    for index, agent in enumerate(agents):
        agent.insert(f"key{index}", f"value{index}")
    for index, agent in enumerate(agents):
        neighbour = (index + 1) % 3
        with pytest.raises(errors.AlreadyExistsError, match=f"key{neighbour}"):
            agent.insert(f"key{neighbour}", "mine")
        assert agent.get(f"key{neighbour}") == b"value%d" % neighbour
    assert [agent.delete(f"key{index}") for index, agent in enumerate(agents)] == [1, 1, 1]
    assert agents[0].list() == {}


def test_overwrite_inserts_or_replaces(join):
    agent = join()
    for value in ("1", "2"):
        agent.insert("a", value, overwrite=True)
        assert agent.get("a") == value.encode()


@pytest.mark.parametrize("was_there", [False, True], ids=["absent", "deleted"])
def test_a_get_waits_until_the_key_is_inserted(join, was_there):
    reader, writer = join(), join()
    if was_there:
        writer.insert("a", "old")
        writer.delete("a")
    assert reader.try_get("a") is None
    call = Background(reader.get, "a")
    await_waiters(writer, "a")
    writer.insert("a", "new")
    assert call.result() == b"new"


def test_a_get_times_out_naming_its_key_and_run(join):
    agent = join(run="mine")
    with pytest.raises(errors.DeadlineExceededError, match=r"'a/b'.*'mine'"):
        agent.get("a/b", timeout=0.05)
    assert waiters(agent, "a/b") == []


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "1"])
def test_a_timeout_must_be_a_number_above_zero(join, timeout):
    with pytest.raises(errors.InvalidArgumentError, match="timeout"):
        join().get("a", timeout=timeout)


def test_extra_slashes_in_keys_are_ignored(join):
    agent = join()
    agent.insert("/a/b/", "1")
    assert agent.get("a//b") == b"1"
    assert agent.list("//a/") == agent.list("/") == {"a/b": b"1"}


def test_list_and_delete_cover_descendants_but_not_siblings(join):
    agent = join()
    siblings = ["dir.", "dir0/x", "dir_key", "other/dir/x"]
    for key in ["dir", "dir/z", "dir/a/deep", "dir/\U0010ffff", *siblings]:
        agent.insert(key, "")
    assert list(agent.list("dir")) == ["dir/a/deep", "dir/z", "dir/\U0010ffff"]
    assert agent.list("nothing") == {}
    assert agent.delete("dir") == 4
    assert agent.delete("dir") == 0
    assert list(agent.list()) == siblings


def test_keys_and_values_may_hold_any_bytes_and_need_no_membership(durable):
    entries = {"empty": b"", "every byte": bytes(range(256)), "nul\0a": b"a", "nul\0b": b"b"}
    agent = durable.join()
    for key, value in entries.items():
        agent.insert(key, value)
    durable.restart()
    assert agent.list() == entries
    assert agent.try_get("empty") == b""
    assert agent.members() == {}


@pytest.mark.parametrize(("key", "value"), [("", ""), ("//", ""), (1, ""), ("\ud800", ""), ("a", 1), ("a", None)])
def test_a_bad_key_or_value_is_refused(join, key, value):
    with pytest.raises(errors.InvalidArgumentError):
        join().insert(key, value)


def test_concurrent_increments_return_distinct_numbers(join):
    def count(agent):
        return [agent.increment("n") for _ in range(50)]

    calls = [Background(count, agent) for agent in [join(), join()] * 3]
    assert sorted(number for call in calls for number in call.result()) == list(range(1, 301))


def test_an_increment_needs_a_decimal_integer_that_stays_within_64_bits(join):
    agent = join()
    agent.insert("text", "1.5")
    with pytest.raises(errors.FailedPreconditionError, match=r"1\.5"):
        agent.increment("text")
    assert agent.increment("n", -3) == -3
    assert agent.increment("n", 2**63 - 1) == 2**63 - 4
    with pytest.raises(errors.OutOfRangeError):
        agent.increment("n", 4)
    for by in (1.0, 2**63):
        with pytest.raises(errors.InvalidArgumentError, match="whole number"):
            agent.increment("n", by)
    assert agent.get("n") == b"%d" % (2**63 - 4)


def test_compare_and_swap_distinguishes_an_absent_key_from_an_empty_one(join):
    agent = join()
    assert not agent.compare_and_swap("a", "", "x")
    assert agent.compare_and_swap("a", None, "")
    assert not agent.compare_and_swap("a", None, "x")
    assert agent.compare_and_swap("a", "", "y")
    assert agent.get("a") == b"y"


def test_exactly_one_concurrent_compare_and_swap_succeeds(join):
    assert sum(together([join() for _ in range(5)], "compare_and_swap", "leader", None, "me")) == 1


def test_an_ephemeral_key_is_deleted_when_its_last_writer_leaves(join):
    owner, other = join(), join()
    for key in ("goes", "counted", "taken over"):
        owner.insert(key, "1", ephemeral=True)
    owner.insert("goes/child", "stays")
    other.increment("counted")
    other.insert("taken over", "2", overwrite=True)
    owner.close()
    assert other.list() == {"goes/child": b"stays", "taken over": b"2"}


def test_runs_share_nothing(join):
    first, second = join(0, run="first"), join(0, run="second")
    first.insert("a", "1")
    assert second.try_get("a") is None
    assert first.incarnation == second.incarnation == 1


def test_closing_cancels_pending_calls_and_refuses_new_ones(join):
    agent = join()
    call = Background(agent.get, "never")
    await_waiters(agent, "never")
    agent.close()
    assert isinstance(call.exception(), errors.CancelledError)
    with pytest.raises(errors.CancelledError, match="closed"):
        agent.try_get("a")


def test_the_environment_supplies_omitted_arguments(coordinator, monkeypatch):
    monkeypatch.setenv("EAGERLY_COORDINATOR", coordinator.address)
    monkeypatch.setenv("EAGERLY_RUN", "named")
    with pytest.raises(errors.FailedPreconditionError, match="EAGERLY_TASK"):
        eg.Agent.from_env()
    monkeypatch.setenv("EAGERLY_TASK", "/job:worker/replica:0/task:3")
    with eg.Agent.from_env() as member, eg.Agent() as observer:
        assert (member.run, member.task, observer.task) == ("named", "/job:worker/task:3", None)
        assert observer.members()[member.task].state == "alive"
