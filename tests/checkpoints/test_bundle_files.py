"""The files behind TensorFlow's checkpoint ops stay inside the roots and the memory limit."""

import contextlib

import numpy as np
import pytest

import eagerly as eg
from eagerly_core.bundles.index import Region
from eagerly_core.bundles.tables import decode_table, encode_table
from eagerly_core.files import access
from eagerly_core.files.urls import Roots
from eagerly_server.backends.base import Backend
from eagerly_server.engine.budgets import Budget
from eagerly_server.tensorflow.bundle_files import (
    BundleReader,
    SavedTensor,
    merge_bundles,
    remove_empty_folders,
    write_bundle,
)
from eagerly_server.tensorflow.memory import ALLOWANCE, Allowance

ROW = np.arange(1000.0)
DATA = "data-00000-of-00001"


def save(roots, prefix, *names):
    write_bundle(roots, str(prefix), [SavedTensor(name, Region.whole(ROW.shape), ROW) for name in names or [b"a"]])


def restore(roots, prefix, name=b"a"):
    return BundleReader(roots, str(prefix)).read(name, ROW.dtype, None)


def merge(roots, source, target):
    merge_bundles(roots, [str(source)], str(target), allow_missing=False)
    remove_empty_folders(roots, [str(source)])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.mark.parametrize("seed", range(5))
def test_a_table_decodes_to_its_sorted_records(seed):
    random = np.random.default_rng(seed)
    records = {random.bytes(random.integers(9)): random.bytes(random.integers(20_000)) for _ in range(seed * 30)}
    assert list(decode_table(encode_table(records), "table")) == sorted(records.items())


@pytest.mark.parametrize("linked", ["folder", "index", DATA])
def test_no_op_follows_a_link_out_of_the_roots(tmp_path, root, linked):
    roots, outside, prefix = Roots(root), tmp_path / "outside", root / "folder/model"
    save(Roots(outside), outside / "model")
    save(roots, root / "good")
    if linked == "folder":
        prefix.parent.symlink_to(outside)
    else:
        save(roots, prefix)
        prefix.with_suffix(f".{linked}").unlink()
        prefix.with_suffix(f".{linked}").symlink_to(outside / f"model.{linked}")
    before = contents(tmp_path)
    for attempt in [
        lambda: save(roots, prefix, b"b"),
        lambda: restore(roots, prefix),
        lambda: merge(roots, prefix, root / "merged"),
        lambda: merge(roots, root / "good", prefix),
    ]:
        with pytest.raises(eg.errors.PermissionDeniedError):
            attempt()
    assert contents(tmp_path) == before


def test_a_link_that_lies_outside_the_roots_is_not_moved_or_replaced(tmp_path, root):
    roots = Roots(root)
    save(roots, root / "model")
    for suffix in ("index", DATA):
        (tmp_path / f"link.{suffix}").symlink_to(root / f"model.{suffix}")
    for attempt in [lambda: save(roots, tmp_path / "link"), lambda: merge(roots, tmp_path / "link", root / "merged")]:
        with pytest.raises(eg.errors.PermissionDeniedError):
            attempt()


@pytest.mark.parametrize("suffix", ["", "/../model"])
def test_a_prefix_whose_files_would_lie_beside_the_root_is_refused(root, suffix):
    with pytest.raises(eg.errors.PermissionDeniedError):
        save(Roots(root), f"{root}{suffix}")


def test_a_merge_does_not_delete_a_root(tmp_path, root):
    roots = Roots([root, tmp_path / "other"])
    save(roots, root / "part")
    merge(roots, root / "part", tmp_path / "other/model")
    assert list(root.iterdir()) == []


def test_a_failed_save_keeps_the_old_checkpoint_and_leaves_no_draft(root):
    save(Roots(root), root / "model")
    before = contents(root)
    with pytest.raises(eg.errors.InvalidArgumentError, match="two tensors"):
        save(Roots(root), root / "model", b"b", b"b")
    assert contents(root) == before


def test_the_memory_limit_counts_every_tensor_of_one_restore(root):
    save(Roots(root), root / "model")
    with contextlib.ExitStack() as stack:
        budget = Budget(int(2.5 * ROW.nbytes), Backend())
        stack.callback(ALLOWANCE.reset, ALLOWANCE.set(Allowance(budget, is_inline=False)))
        reader = BundleReader(Roots(root), str(root / "model"))
        for _ in range(2):
            np.testing.assert_array_equal(reader.read(b"a", ROW.dtype, None), ROW)
        with pytest.raises(eg.errors.ResourceExhaustedError):
            reader.read(b"a", ROW.dtype, None)


def test_a_store_that_is_not_local(root):
    store = f"memory://{root.parent.name}"
    roots = Roots([store, root])
    save(roots, f"{store}/model_temp/part")
    with pytest.raises(eg.errors.InvalidArgumentError, match="another file system"):
        merge(roots, f"{store}/model_temp/part", root / "model")
    merge(roots, f"{store}/model_temp/part", f"{store}/model")
    assert sorted(access.list_names(store)) == [f"model.{DATA}", "model.index"]
    np.testing.assert_array_equal(restore(roots, f"{store}/model"), ROW)
