"""Tests of the block cache, using a fake store that records its fetches."""

import threading

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eagerly as eg
from eagerly_core.files.blocks import BlockCache
from tests.support.arrays import assert_equals
from tests.support.waiting import TEST_TIMEOUT_S, Background, eventually

CONTENT = bytes(range(256)) * 16


class Store:
    def __init__(self, content=CONTENT, on_fetch=lambda: None):
        self.content, self.fetches, self._on_fetch = content, [], on_fetch

    def __call__(self, url, offset, length):
        self.fetches.append((url, offset, length))
        self._on_fetch()
        return self.content[offset : offset + length]


@pytest.mark.parametrize(("block", "capacity"), [(0, 0), (16, 0), (0, 32), (16, 16)])
def test_a_disabled_or_too_small_cache_passes_reads_to_the_file(block, capacity):
    cache = BlockCache(store := Store(), block, capacity)
    assert [cache.read("a", 3, length) for length in (20, 0, 20)] == [CONTENT[3:23], b"", CONTENT[3:23]]
    assert store.fetches == [("a", 3, 20)] * 2


@given(st.lists(st.tuples(st.integers(0, 4095), st.integers(0, 100))))
def test_reads_are_exact_and_each_aligned_block_is_fetched_once(reads):
    cache = BlockCache(store := Store(), 16, 257 * 16)
    for offset, length in [*reads, (0, 4096), (0, 4096)]:
        assert cache.read("a", offset, length) == CONTENT[offset : offset + length]
    assert sorted(fetch for fetch in store.fetches if fetch[1] < 4096) == [
        ("a", offset, 16) for offset in range(0, 4096, 16)
    ]


def test_reads_at_the_end_of_a_file():
    cache = BlockCache(store := Store(CONTENT[:24]), 16, 64)
    with pytest.raises(eg.errors.OutOfRangeError):
        cache.read("a", 28, 4)
    assert (cache.read("a", 16, 16), len(store.fetches)) == (CONTENT[16:24], 1)
    store.content = CONTENT[:8]
    with pytest.raises(eg.errors.InternalError):
        cache.read("a", 0, 16)


def test_the_least_recently_used_block_is_evicted_first():
    cache = BlockCache(store := Store(), 16, 32)
    for block in (0, 1, 2, 0, 2, 1, 0):
        cache.read("a", block * 16, 1)
    assert [offset // 16 for _, offset, _ in store.fetches] == [0, 1, 2, 0, 1, 0]


@pytest.mark.parametrize(("max_age_s", "fetches"), [(2, 4), (0, 1)])
def test_a_stale_block_is_fetched_again(max_age_s, fetches):
    now = [0]
    cache = BlockCache(store := Store(), 16, 32, max_age_s, lambda: now[0])
    for now[0] in range(10):
        cache.read("a", 0, 1)
    assert len(store.fetches) == fetches


def test_pruning_drops_every_block_of_a_stale_file_and_keeps_a_fresh_file():
    now = [0]
    cache = BlockCache(Store(), 16, 64, 0.2, lambda: now[0])
    for now[0], url, offset in [(0, "a", 0), (0.15, "a", 16), (0.15, "b", 0)]:
        cache.read(url, offset, 1)
    now[0] = 0.3
    eventually(lambda: cache.size_bytes == 16)
    now[0] = 1
    eventually(lambda: cache.size_bytes == 0)


def test_a_changed_signature_a_removal_and_a_flush_each_drop_cached_blocks():
    cache = BlockCache(Store(), 16, 64)
    for drop, left in [(lambda: None, 32), (lambda: cache.remove("b"), 16), (cache.flush, 0)]:
        assert cache.validate("a", "1")
        cache.read("a", 0, 1), cache.read("b", 0, 1)
        drop()
        assert cache.size_bytes == left
    cache.read("a", 0, 1), cache.read("b", 0, 1)
    assert (cache.validate("a", "2"), cache.validate("a", "2"), cache.size_bytes) == (False, True, 16)


def test_different_blocks_are_fetched_concurrently():
    barrier = threading.Barrier(4, timeout=TEST_TIMEOUT_S)
    cache = BlockCache(Store(on_fetch=barrier.wait), 16, 64)
    readers = [Background(cache.read, "a", index * 16, 1) for index in range(4)]
    assert [reader.result() for reader in readers] == [CONTENT[index * 16 :][:1] for index in range(4)]


def test_readers_of_one_block_share_a_fetch():
    may_finish = threading.Event()
    cache = BlockCache(store := Store(on_fetch=lambda: may_finish.wait(TEST_TIMEOUT_S)), 16, 64)
    readers = [Background(cache.read, "a", offset, 8) for offset in (0, 8)]
    with pytest.raises(TimeoutError):
        readers[1].result(timeout=0.1)
    may_finish.set()
    assert (b"".join(reader.result() for reader in readers), len(store.fetches)) == (CONTENT[:16], 1)


def test_an_fsspec_file_is_read_in_blocks_and_a_failed_or_short_fetch_is_not_cached():
    faults, fetches = [], []

    class Counting(fsspec.get_filesystem_class("memory")):
        def cat_file(self, path, start=None, end=None):
            data = super().cat_file(path, start, end)
            if end < 1 << 20:
                return data
            fetches.append(start)
            return faults.pop()(data) if faults else data

    def hang_up(_):
        raise ConnectionResetError

    fsspec.register_implementation("counting", Counting, clobber=True)
    arrays = {f"t{index}": np.full(100, index) for index in range(50)}
    eg.save("counting://bucket/model", arrays)
    for fault, error in [(hang_up, eg.errors.UnavailableError), (lambda data: data[:-9], eg.errors.InternalError)]:
        faults.append(fault)
        with pytest.raises(error, match="counting://bucket/model"):
            eg.load("counting://bucket/model", names=["t49"])
    for name, tensor in eg.load("counting://bucket/model").items():
        assert_equals(tensor, arrays[name])
    assert fetches == [0, 0, 0]
