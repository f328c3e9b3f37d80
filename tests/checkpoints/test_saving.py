import json
import os
import pty
import resource
import subprocess
import sys
import time

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.ops.cases import EVERY
from tests.support.arrays import LOCAL, W0, W1, W2, M, assert_equals, cluster_of, cpu
from tests.support.waiting import Background


def test_every_dtype_and_layout_round_trips_to_a_differently_shaped_cluster(ctx, serve, tmp_path):
    arrays = {name: (M * 3).astype(getattr(xp, name)) for name in EVERY}
    arrays |= {"scalar/é": np.asarray(7), "empty": np.zeros((2, 0)), "turned": M.T[::-1]}
    tensors = {
        name: xp.asarray(array, device=[W0, W1, W2][index % 3]) for index, (name, array) in enumerate(arrays.items())
    }
    tensors |= {
        "turned": xp.asarray(M, device=W0).T[::-1],
        "empty": arrays["empty"],
        "int8": eg.Variable(tensors["int8"]),
    }
    eg.save(tmp_path / "a" / "b", tensors, metadata={"step": 3, "tags": ["x"]})
    with eg.connect(cluster_of(serve(job="ps", data_roots=[tmp_path]), job="ps")):
        loaded = eg.load(f"file://{tmp_path}//a/./c/../b/", devices="/job:ps")
        assert list(loaded) == sorted(arrays)
        for name, tensor in loaded.items():
            assert tensor.device == cpu("/job:ps/task:0")
            assert_equals(tensor, arrays[name])
    assert eg.CheckpointReader(tmp_path / "a/b").metadata == {"step": 3, "tags": ["x"]}


def test_no_bytes_pass_through_the_client_and_devices_are_chosen_by_name(ctx, tmp_path):
    eg.save(tmp_path, {task: xp.ones(1 << 18, device=task) for task in (W0, W1)})
    by_function, by_dict = eg.load(tmp_path, devices=lambda name: name), eg.load(tmp_path, devices={W0: W2}, names=[W0])
    assert [tensor.device for tensor in (*by_function.values(), *by_dict.values())] == [cpu(W0), cpu(W1), cpu(W2)]
    assert all(stats.bytes_sent + stats.bytes_received < 2000 for stats in ctx.stats().values())
    assert eg.load(tmp_path, devices={W0: W2})[W1].device == cpu(LOCAL)
    pair = eg.ParallelDevice([W1, W2])
    assert [float(component[-1]) for component in pair.unpack(eg.load(tmp_path, devices=pair)[W0])] == [1, 1]


def test_a_checkpoint_reader_lists_and_reads_tensors(tmp_path):
    eg.save(tmp_path, {"b": M, "a": 1})
    reader = eg.CheckpointReader(tmp_path)
    assert (len(reader), reader.names(), "a" in reader, "c" in reader) == (2, ["a", "b"], True, False)
    assert (reader.shape("b"), reader.dtype("b")) == ((2, 2), xp.float32)
    assert_equals(reader.read("b"), M)
    for absent in (lambda: reader.read("c"), lambda: reader.shape("c"), lambda: eg.CheckpointReader(tmp_path / "c")):
        with pytest.raises(eg.errors.NotFoundError):
            absent()


def test_saving_again_deletes_only_replaced_and_stale_shards(tmp_path):
    recent, old = (f"shard-{int(seconds)}-0123abcd-0.safetensors" for seconds in (time.time(), 1000))
    eg.save(tmp_path, {"first": M})
    for name in ("notes.txt", recent, old):
        (tmp_path / name).touch()
    eg.save(tmp_path, {"second": M})
    assert list(eg.load(tmp_path)) == ["second"]
    (current,) = json.loads((tmp_path / "eagerly.index.json").read_text())["shards"]
    assert set(os.listdir(tmp_path)) == {"notes.txt", recent, current, "eagerly.index.json"}


def test_any_flipped_byte_or_truncation_is_data_loss_that_names_the_file(ctx, tmp_path):
    eg.save(tmp_path, {"a": xp.asarray(M, device=W0), "b": xp.arange(3, device=W0)})
    for path in tmp_path.iterdir():
        good = path.read_bytes()
        flips = [good[:offset] + bytes([good[offset] ^ 2]) + good[offset + 1 :] for offset in range(len(good))]
        for damaged in (*flips, good[:-1], good[:9], b"", good + b"\0"):
            path.write_bytes(damaged)
            with pytest.raises(eg.errors.DataLossError, match=path.name):
                eg.load(tmp_path, devices=W1)
        path.write_bytes(good)
    ctx.sync()
    next(tmp_path.glob("shard*")).unlink()
    with pytest.raises(eg.errors.DataLossError, match=r"shard.* is missing"):
        eg.load(tmp_path)


def test_saving_a_failed_tensor_raises_once_and_keeps_the_earlier_checkpoint(ctx, tmp_path):
    eg.save(tmp_path, {"x": M})
    before = set(os.listdir(tmp_path))
    with pytest.raises(IndexError):
        eg.save(tmp_path, {"bad": xp.take(xp.ones(1, device=W0), [5]), "x": xp.ones(1, device=W0), "y": M})
    ctx.sync()
    assert before <= set(os.listdir(tmp_path))
    assert_equals(eg.load(tmp_path)["x"], M)


def test_a_full_disk_is_resource_exhausted_and_loses_nothing(tmp_path):
    with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster):
        eg.save(tmp_path, {"x": xp.asarray(M, device=W0)})
        resource.prlimit(cluster.pid(W0), resource.RLIMIT_FSIZE, (4096, 4096))
        with pytest.raises(eg.errors.ResourceExhaustedError, match=str(tmp_path)):
            eg.save(tmp_path, {"x": xp.ones(10_000, device=W0)})
    assert_equals(eg.load(tmp_path)["x"], M)
    assert len(os.listdir(tmp_path)) == 2


def test_concurrent_loads_and_saves_see_consistent_checkpoints_and_variables(ctx, tmp_path):
    variable = eg.Variable(xp.zeros(50_000, device=W0))

    def train():
        for _ in range(15):
            variable.assign_add(1)
            eg.save(tmp_path, {"v": variable, "copy": variable.to_device(W1)})

    eg.save(tmp_path, {"v": variable, "copy": variable})
    trainer = Background(train)
    while not trainer.done():
        loaded = eg.load(tmp_path)
        assert len({*loaded["v"].numpy(), *loaded["copy"].numpy()}) == 1
    trainer.result()


@pytest.mark.parametrize(
    ("where", "error"),
    [
        ("{tmp}/file", eg.errors.FailedPreconditionError),
        ("{tmp}/file/below", eg.errors.FailedPreconditionError),
        ("nonesuch://bucket/x", eg.errors.InvalidArgumentError),
        ("s3:///x", eg.errors.InvalidArgumentError),
        ("simplecache::{tmp}/x", eg.errors.InvalidArgumentError),
        ("", eg.errors.InvalidArgumentError),
    ],
)
def test_an_unusable_destination_is_refused(tmp_path, where, error):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(error):
        eg.save(where.format(tmp=tmp_path), {"x": M})
    assert (os.listdir(tmp_path), (tmp_path / "file").read_text()) == (["file"], "mine")


@pytest.mark.parametrize(("tensors", "metadata"), [([M], None), ({1: M}, None), ({"x": "text"}, None), ({}, {"x": M})])
def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path, tensors, metadata):
    with pytest.raises(eg.errors.InvalidArgumentError):
        eg.save(tmp_path / "new", tensors, metadata=metadata)
    assert not os.listdir(tmp_path)


def test_metadata_may_be_nested_up_to_its_limit(tmp_path):
    def nested(depth):
        return {"x": nested(depth - 1)} if depth else 1

    eg.save(tmp_path, {}, metadata=nested(256))
    far_too_deep, circular = [], []
    for _ in range(100_000):
        far_too_deep = [far_too_deep]
    circular += [circular, circular]
    for metadata in (nested(257), {"x": far_too_deep}, {"x": circular}):
        with pytest.raises(eg.errors.InvalidArgumentError, match="more than 256 levels"):
            eg.save(tmp_path, {}, metadata=metadata)
    assert eg.CheckpointReader(tmp_path).metadata == nested(256)


def test_a_worker_accesses_only_paths_under_its_data_roots(serve, tmp_path):
    inside, outside = tmp_path / "data", tmp_path / "data2"
    eg.save(outside, {"x": M})
    inside.mkdir()
    (inside / "link").symlink_to(outside)
    with eg.connect(cluster_of(serve(data_roots=[inside, "memory://allowed"]), serve(1))):
        for allowed in (inside / "ok", "memory://allowed/ok"):
            eg.save(allowed, {"x": xp.asarray(M, device=W0)})
            assert_equals(eg.load(allowed, devices=W0)["x"], M)
        for url in (outside, inside / "link", f"{inside}/../data2", "memory://allowed2", "memory://allowed/%2e%2e/x"):
            with pytest.raises(PermissionError, match="data_roots"):
                eg.save(url, {"x": xp.zeros(1, device=W0)})
        for url, task in [(outside, W0), (inside / "link", W0), (inside / "ok", W1)]:
            with pytest.raises(PermissionError, match="--data-root"):
                eg.load(url, devices=task)
    assert_equals(eg.load(outside)["x"], M)


def test_a_long_load_shows_a_progress_bar_only_in_a_terminal(tmp_path):
    script = """
import fsspec, time, eagerly as eg
class Slow(fsspec.get_filesystem_class("memory")):
    def cat_file(self, *args, **kwargs):
        time.sleep(0.7 * (kwargs["end"] > 10_000))
        return super().cat_file(*args, **kwargs)
fsspec.register_implementation("slow", Slow)
eg.save("slow://x", {"x": [1, 2]})
assert eg.load("slow://x")["x"].shape == (2,)
"""
    primary_fd, secondary_fd = pty.openpty()
    subprocess.run([sys.executable, "-c", script], stderr=secondary_fd, env={**os.environ, "TERM": "xterm"}, check=True)
    os.close(secondary_fd)
    with open(primary_fd, "rb", buffering=0) as terminal:
        assert b"Loading" in terminal.read(1 << 16)
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""
