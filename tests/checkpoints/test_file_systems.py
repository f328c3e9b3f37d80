"""Saving on file systems that cache lookups, fail part of the way, or treat some characters specially."""

import errno
import os
import threading
import time

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0, M, assert_equals, cluster_of


def mount(file_system, folder):
    """Register a subclass of the local file system, and return the URL of a folder in it."""
    file_system._strip_protocol = classmethod(lambda cls, path: path.removeprefix("mounted://"))
    fsspec.register_implementation("mounted", file_system, clobber=True)
    return f"mounted://{folder}"


def test_a_save_to_a_new_folder_works_where_the_client_caches_missing_paths(serve, tmp_path):
    client, missing = threading.current_thread(), set()

    class CachesMissingPaths(LocalFileSystem):
        """Like an NFS client, reports a path as missing to the test's thread until that thread creates the path."""

        def info(self, path, **options):
            if threading.current_thread() is client:
                if any(f"{path}/".startswith(f"{cached}/") for cached in missing):
                    raise FileNotFoundError(path)
                if not os.path.exists(path):
                    missing.add(path)
            return super().info(path, **options)

        def makedirs(self, path, exist_ok=False):
            if threading.current_thread() is client:
                missing.discard(path)
            super().makedirs(path, exist_ok)

    url = mount(CachesMissingPaths, tmp_path / "new")
    with eg.connect(cluster_of(serve(data_roots=["*"]))):
        eg.save(url, {"x": xp.asarray(M, device=W0)})
    assert_equals(eg.load(tmp_path / "new")["x"], M)


@pytest.mark.parametrize("step", ["write", "rename"])
def test_a_failed_write_of_the_index_leaves_only_the_earlier_checkpoint(tmp_path, step):
    class FillsUp(LocalFileSystem):
        def _open(self, path, mode="rb", **options):
            stream = super()._open(path, mode, **options)
            if step == "write" and path.endswith(".draft"):
                stream.close()
                raise OSError(errno.ENOSPC, "No space left on device")
            return stream

        def mv(self, source, target):
            raise OSError(errno.ENOSPC, "No space left on device")

    eg.save(tmp_path, {"x": M})
    before = set(os.listdir(tmp_path))
    with pytest.raises(eg.errors.ResourceExhaustedError):
        eg.save(mount(FillsUp, tmp_path), {"x": M + 1})
    assert set(os.listdir(tmp_path)) == before
    assert_equals(eg.load(tmp_path)["x"], M)


def test_a_rename_that_was_applied_but_reported_as_failed_keeps_its_shards(tmp_path):
    class FailsAfterwards(LocalFileSystem):
        def mv(self, source, target):
            super().mv(source, target)
            raise FileNotFoundError(source)  # NFS answers a retransmitted rename like this.

    with pytest.raises(eg.errors.NotFoundError):
        eg.save(mount(FailsAfterwards, tmp_path), {"x": M})
    assert_equals(eg.load(tmp_path)["x"], M)


def test_a_rename_that_is_applied_after_its_timeout_finds_its_shards(tmp_path):
    delayed = {}

    class TimesOut(LocalFileSystem):
        def mv(self, source, target):
            delayed[target] = self.cat_file(source)
            raise TimeoutError

    with pytest.raises(eg.errors.UnavailableError):
        eg.save(mount(TimesOut, tmp_path), {"x": M})
    LocalFileSystem().pipe(delayed)
    assert_equals(eg.load(tmp_path)["x"], M)


@pytest.mark.parametrize("operation", ["load", "save"])
def test_a_load_succeeds_if_a_shorter_index_replaces_the_one_being_read(tmp_path, operation):
    concurrent_saves = [lambda: eg.save(tmp_path, {"x": 2})]

    class IsOvertaken(LocalFileSystem):
        def cat_file(self, path, **span):
            if concurrent_saves:
                concurrent_saves.pop()()
            return super().cat_file(path, **span)

    eg.save(tmp_path, {"x": 1}, metadata={"padding": "." * 2000})
    url = mount(IsOvertaken, tmp_path)
    if operation == "save":
        eg.save(url, {"x": 3})
    assert int(eg.load(url)["x"]) == {"load": 2, "save": 3}[operation]


def test_a_save_deletes_temporary_files_that_crashes_left_over_a_day_ago(tmp_path):
    recent, old = (tmp_path / f"eagerly.index.json.{int(began)}-0123abcd.draft" for began in (time.time(), 1000))
    recent.touch()
    old.touch()
    eg.save(tmp_path, {"x": M})
    assert list(tmp_path.glob("*.draft")) == [recent]


@pytest.mark.parametrize("scheme", ["memory", "file"])
@pytest.mark.parametrize("name", ["run[1]", "run*", "run?", "**", "run #1 100%"])
def test_a_folder_name_is_not_treated_as_a_glob_pattern(tmp_path, scheme, name):
    root = f"{scheme}://{tmp_path}"
    eg.save(f"{root}/run1", {"x": 0})
    for step in (1, 2):
        eg.save(f"{root}/{name}", {"x": step})
        assert (int(eg.load(f"{root}/{name}")["x"]), int(eg.load(f"{root}/run1")["x"])) == (step, 0)
    assert len(fsspec.filesystem(scheme).ls(f"{root}/{name}")) == 2


def test_a_store_that_ignores_ranges_is_read_correctly_across_blocks(tmp_path):
    class IgnoresRanges(MemoryFileSystem):
        def cat_file(self, path, start=None, end=None):
            return super().cat_file(path)

    fsspec.register_implementation("whole", IgnoresRanges, clobber=True)
    arrays = {"large": np.arange(1_100_000), "small": M}
    eg.save(f"whole://{tmp_path}", arrays)
    loaded = eg.load(f"whole://{tmp_path}")
    for name, array in arrays.items():
        assert_equals(loaded[name], array)
