"""Our task and TensorFlow read each other's checkpoints, and fail in the same ways."""

import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.eager import context

import eagerly as eg
from tests.slow.tensorflow_ops.comparing import OURS, THEIRS, as_array, assert_same, compare, raises
from tests.slow.tensorflow_ops.test_basics import DTYPES

TESTED = ["SaveV2", "RestoreV2", "MergeV2Checkpoints", "ShardedFilename", "StringJoin", "StaticRegexFullMatch"]

TABLE = np.arange(70 * 6, dtype=np.float32).reshape(70, 6)
WORDS = np.array([[b"", b"\0\xff", b"x" * 200], [b"a", b"b\0", b"c"]], object)


@pytest.fixture
def folder(data_root, tmp_path):
    path = data_root / tmp_path.name
    path.mkdir()
    return path


def save(device, prefix, *tensors):
    """Save tensors, each of which is a name, a shape and slice, and an array."""
    names, slices, arrays = map(list, zip(*tensors, strict=True))
    with tf.device(device):
        tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=names, shape_and_slices=slices, tensors=arrays)
    context.async_wait()


def merge(device, prefixes, target, **options):
    with tf.device(device):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=list(map(str, prefixes)), destination_prefix=str(target), **options
        )
    context.async_wait()


def restore(device, prefix, names, dtypes):
    with tf.device(device):
        return list(map(as_array, tf.raw_ops.RestoreV2(**restoring(prefix, names, [""] * len(names), dtypes))))


def restoring(prefix, names, slices, dtypes):
    return {"prefix": str(prefix), "tensor_names": names, "shape_and_slices": slices, "dtypes": dtypes}


def compare_restore(prefix, name, part="", dtype=tf.float32):
    return compare("RestoreV2", is_exact=True, **restoring(prefix, [name], [part], [dtype]))


def sharded(array, count):
    return ShardedVariable([tf.Variable(part) for part in np.array_split(array, count)])


def test_every_dtype_is_written_as_tensorflow_writes_it(folder):
    numbers = np.random.default_rng(0).integers(0, 100, (2, 3))
    wholes = {dtype: numbers.astype(dtype) for dtype in DTYPES.split()} | {"string": WORDS}
    arrays = {
        f"{dtype}/{form}": array
        for dtype, whole in wholes.items()
        for form, array in {"matrix": whole, "empty": whole[:0], "scalar": whole[0, 1, ...]}.items()
    }
    dtypes = [tf.as_dtype(name.partition("/")[0]) for name in arrays]
    for writer, reader, prefix in [(OURS, THEIRS, folder / "ours"), (THEIRS, OURS, folder / "theirs")]:
        save(writer, prefix, *[(name, "", array) for name, array in arrays.items()])
        for actual, (name, array) in zip(restore(reader, prefix, list(arrays), dtypes), arrays.items(), strict=True):
            assert_same(actual, array, name, is_exact=True)
    assert len({(folder / f"{name}.data-00000-of-00001").read_bytes() for name in ("ours", "theirs")}) == 1
    loaded = eg.load(folder / "ours")
    assert set(loaded) == {name for name in arrays if not name.startswith("string")}
    for name, tensor in loaded.items():
        assert_same(tensor.numpy(), arrays[name], name, is_exact=True)


def test_an_index_of_several_blocks(folder):
    names = [f"{number:03}{'n' * 4000}" for number in np.random.default_rng(0).permutation(200)]
    for writer, reader in [(THEIRS, OURS), (OURS, THEIRS)]:
        save(writer, folder / "model", *[(name, "", np.int32(name[:3])) for name in names])
        assert (folder / "model.index").stat().st_size > 3 * (256 << 10)
        assert restore(reader, folder / "model", names, [tf.int32] * 200) == [int(name[:3]) for name in names]
    assert {name: int(value) for name, value in eg.load(folder / "model").items()} == {n: int(n[:3]) for n in names}


@pytest.mark.parametrize(("writer", "merger"), [(OURS, OURS), (OURS, THEIRS), (THEIRS, OURS)])
def test_any_part_is_restored_from_merged_slices(folder, writer, merger):
    parts, odd_name = [folder / "model_temp" / f"part-{number}" for number in range(2)], "odd\0name"
    save(
        writer,
        parts[0],
        ("table", "70 6 0,65:-", TABLE[:65]),
        (odd_name, "2 0,1", TABLE[0, :1]),
        ("words", "2 3 -:0,1", WORDS[:, :1]),
    )
    save(
        writer,
        parts[1],
        ("table", "70 6 65,5:0,2", TABLE[65:, :2]),
        ("table", "70 6 65,5:2,4", TABLE[65:, 2:]),
        (odd_name, "2 1,1", TABLE[0, 1:2]),
        ("words", "2 3 -:1,2", WORDS[:, 1:]),
        ("whole", "70 6 0,70:-", TABLE),
    )
    merge(merger, parts, folder / "model")
    assert sorted(os.listdir(folder)) == ["model.data-00000-of-00002", "model.data-00001-of-00002", "model.index"]
    random, slices = np.random.default_rng(0), ["", "70 6 -:-", "70 6 65,5:0,2"]
    for _ in range(20):
        bounds = [sorted(random.choice(limit + 1, 2, replace=False)) for limit in TABLE.shape]
        slices.append("70 6 " + ":".join(f"{start},{stop - start}" for start, stop in bounds))
    for name in ("table", "whole"):
        arguments = restoring(folder / "model", [name] * len(slices), slices, [tf.float32] * len(slices))
        assert compare("RestoreV2", is_exact=True, **arguments)
    assert compare_restore(folder / "model", odd_name)
    # TensorFlow restores a slice of strings only as it was saved.
    assert compare_restore(folder / "model", "words", "2 3 -:1,2", tf.string)
    assert_same(restore(OURS, folder / "model", ["words"], [tf.string])[0], WORDS)
    assert_same(eg.load(folder / "model")["table"].numpy(), TABLE, is_exact=True)


def test_restoring_fails_as_in_tensorflow(folder):
    prefix = folder / "model"
    save(OURS, prefix, ("table", "", TABLE), ("half", "140 6 0,70:-", TABLE), ("words", "", WORDS))
    assert compare_restore(prefix, "half", "140 6 3,4:-")
    assert not compare_restore(folder / "absent", "table")
    assert not compare_restore(prefix, "absent")
    assert not compare_restore(prefix, "table", dtype=tf.int32)
    assert not compare_restore(prefix, "table", "71 6 0,1:-")
    assert not compare_restore(prefix, "table", "nonsense")
    assert not compare_restore(prefix, "half", "140 6 69,2:-")
    data, index = folder / "model.data-00000-of-00001", folder / "model.index"
    for file, position, name, dtype in [
        (data, 0, "table", tf.float32),
        (data, -1, "words", tf.string),
        (data, 2 * TABLE.nbytes + 8, "words", tf.string),
        (index, 20, "table", tf.float32),
        (index, -1, "table", tf.float32),
    ]:
        good = file.read_bytes()
        damaged = bytearray(good)
        damaged[position] ^= 1
        file.write_bytes(damaged)
        with raises(tf.errors.DataLossError, match=file.name):
            restore(OURS, prefix, [name], [dtype])
        assert not compare_restore(prefix, name, dtype=dtype)
        file.write_bytes(good)
    data.unlink()
    assert not compare_restore(prefix, "table")


@pytest.mark.parametrize("device", [OURS, THEIRS])
def test_saving_and_merging_fail_as_in_tensorflow(folder, device):
    for tensors in [[("a", "", TABLE)] * 2, [("a", "70 6 0,3:-", TABLE)], [("a", "70", TABLE)]]:
        with raises(tf.errors.InvalidArgumentError):
            save(device, folder / "bad", *tensors)
    one, two, absent = (folder / "parts" / name for name in ("one", "two", "absent"))
    save(device, one, ("a", "", TABLE))
    save(device, two, ("a", "", TABLE))
    for prefixes, allow_missing in [([one, two], False), ([one, absent], False), ([absent], True)]:
        with raises(tf.errors.InvalidArgumentError):
            merge(device, prefixes, folder / "model", allow_missing_files=allow_missing)
    merge(device, [one, absent], folder / "model", allow_missing_files=True)
    assert compare_restore(folder / "model", "a")
    assert sorted(os.listdir(folder / "parts")) == ["two.data-00000-of-00001", "two.index"]


@pytest.mark.parametrize(("writer", "reader"), [(OURS, THEIRS), (THEIRS, OURS)])
def test_a_checkpoint_is_restored_into_another_number_of_shards(folder, writer, reader):
    with tf.device(writer):
        saved = tf.train.Checkpoint(table=sharded(TABLE, 3), words=tf.Variable(WORDS))
    manager = tf.train.CheckpointManager(saved, folder, max_to_keep=1)
    manager.save()
    manager.save()
    assert {name.partition(".")[0] for name in os.listdir(folder)} == {"checkpoint", "ckpt-2"}
    with tf.device(reader):
        restored = tf.train.Checkpoint(table=sharded(0 * TABLE, 4), words=tf.Variable(np.full_like(WORDS, b"")))
    restored.restore(manager.latest_checkpoint).assert_consumed()
    assert_same(np.concatenate(list(map(as_array, restored.table.variables))), TABLE, is_exact=True)
    assert_same(as_array(restored.words), WORDS)
    assert_same(eg.load(folder)["table/.ATTRIBUTES/VARIABLE_VALUE"].numpy(), TABLE, is_exact=True)


@pytest.mark.parametrize("way", ["device scope", "io device", "function"])
def test_a_whole_save_can_run_on_our_task(folder, way):
    with tf.device(OURS):
        remote = tf.Variable(TABLE)
    # In our task's device scope, a save of the client's variables too would be a function that the task must split.
    with tf.device(OURS if way == "device scope" else THEIRS):
        checkpoint, prefix = tf.train.Checkpoint(remote=remote, other=tf.Variable(2.0)), str(folder / "model")
    options = tf.train.CheckpointOptions(experimental_io_device=OURS if way == "io device" else None)
    with tf.device(OURS if way == "device scope" else None):
        if way == "function":
            tf.function(lambda: checkpoint.write(prefix), autograph=False)()
        else:
            checkpoint.write(prefix, options)
        remote.assign(0 * TABLE)
        checkpoint.read(prefix, options).assert_consumed()
    assert_same(as_array(remote), TABLE, is_exact=True)
    assert tf.train.load_variable(prefix, "other/.ATTRIBUTES/VARIABLE_VALUE") == 2
    assert not (folder / "model_temp").exists()


def test_a_path_outside_the_roots_is_refused_with_advice(folder, tmp_path):
    save(THEIRS, tmp_path / "model", ("a", "", TABLE))
    shutil.copy(tmp_path / "model.index", folder)
    (folder / "model.data-00000-of-00001").symlink_to(tmp_path / "model.data-00000-of-00001")
    for attempt in [
        lambda: save(OURS, tmp_path / "new", ("a", "", TABLE)),
        lambda: restore(OURS, folder / "model", ["a"], [tf.float32]),
        lambda: merge(OURS, [tmp_path / "model"], folder / "merged"),
    ]:
        with raises(tf.errors.PermissionDeniedError, match=r"--data-root.*data_roots=.*LocalCluster"):
            attempt()


def test_string_ops():
    assert compare("ShardedFilename", basename=b"a/\xff", shard=3, num_shards=123456)
    assert not compare("ShardedFilename", basename=["a"], shard=3, num_shards=4)
    assert compare("StringJoin", inputs=["a", "b\0"])
    assert compare("StringJoin", inputs=[WORDS, "-", WORDS], separator="é")
    assert compare("StringJoin", inputs=[WORDS[:0], "-"])
    assert not compare("StringJoin", inputs=[WORDS, WORDS[0]])
    texts = np.array(
        [b"", b"s3://", b"s3://b/k", b"s3://\n", b"s3://\xff", b"/s3://", b"a", b"a.a", "aéa".encode()], object
    )
    for pattern in ["^s3://.*", "", ".*", "a.*a$", r"a\.a", "aé.*"]:
        assert compare("StaticRegexFullMatch", input=texts, pattern=pattern)
    assert compare("StaticRegexFullMatch", input=texts[:0], pattern="a")
    with tf.device(OURS), raises(tf.errors.UnimplementedError, match="only literal text"):
        tf.strings.regex_full_match("a" * 100, "(a*)*b").numpy()
