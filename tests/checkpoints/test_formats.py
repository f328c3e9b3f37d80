import json
import shutil
from pathlib import Path

import google_crc32c
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0, M, assert_equals

ARRAYS = {"matrix": M, "flags": np.array([True, False]), "count": np.asarray(3, np.uint16), "none": np.zeros((0, 2))}
FORMAT_1 = Path(__file__).parent / "format_1"


def assert_holds(loaded, arrays):
    assert set(loaded) == set(arrays)
    for name, array in arrays.items():
        assert_equals(loaded[name], array)


def test_a_checkpoint_of_format_version_1_loads():
    assert_holds(eg.load(FORMAT_1), {**ARRAYS, "wide": np.array([1 + 2j])})
    assert eg.CheckpointReader(FORMAT_1).metadata == {"step": 5}


def test_a_newer_format_is_refused_and_not_saved_over(tmp_path):
    index = Path(shutil.copytree(FORMAT_1, tmp_path / "newer"), "eagerly.index.json")
    rest = index.read_bytes().partition(b"\n")[2].replace(b'"version": 1', b'"version": 2')
    index.write_bytes(b'{"crc32c": "%08x",\n' % google_crc32c.value(rest) + rest)
    for use in (eg.load, lambda url: eg.save(url, ARRAYS)):
        with pytest.raises(eg.errors.FailedPreconditionError, match=r"version 2.*Upgrade"):
            use(index.parent)


def test_the_safetensors_library_reads_our_shards(tmp_path):
    eg.save(tmp_path, {**ARRAYS, "wide": np.array([1 + 2j])})
    found = load_file(*tmp_path.glob("*.safetensors"))
    assert_holds({name: xp.asarray(array) for name, array in found.items()}, {**ARRAYS, "wide": np.array([[1.0, 2.0]])})


def test_a_plain_safetensors_file_loads_and_corruption_or_modification_is_detected(ctx, tmp_path):
    path, arrays = tmp_path / "weights.st", {**ARRAYS, "half": M.astype(xp.bfloat16)}
    save_file(arrays, path, metadata={"format": "np"})
    reader, good = eg.CheckpointReader(path), path.read_bytes()
    assert_holds(eg.load(path, devices=W0), arrays)
    assert reader.metadata == {"format": "np"}
    for damaged in (good[:-1], good[:20], b"", b"version https://git-lfs", good.replace(b"[2,2]", b"[2,3]")):
        path.write_bytes(damaged)
        with pytest.raises(eg.errors.DataLossError, match=r"weights\.st"):
            eg.load(path)
    save_file({"other": np.ones(100)}, path)
    with pytest.raises(eg.errors.AbortedError, match="has changed"):
        reader.read("matrix")


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_json_that_is_nested_too_deeply_is_explained(tmp_path, name):
    text = b'{"__metadata__":' + b"[" * 1_000_000 + b"]" * 1_000_000 + b"}"
    (tmp_path / name).write_bytes(text if name.endswith(".json") else len(text).to_bytes(8, "little") + text)
    with pytest.raises(eg.errors.DataLossError, match="nested too deeply"):
        eg.load(tmp_path)


def test_a_tensor_of_an_unsupported_dtype_can_be_skipped(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"small": np.zeros(2, np.uint8), "matrix": M}, path)
    path.write_bytes(path.read_bytes().replace(b'"U8"', b'"F4"'))
    with pytest.raises(NotImplementedError, match="names="):
        eg.load(tmp_path)
    assert_holds(eg.load(tmp_path, names=["matrix"]), {"matrix": M})


def test_a_sharded_hugging_face_model_loads_from_its_folder_or_its_index(ctx, tmp_path):
    shard_of = {name: f"model-0000{position % 2 + 1}-of-00002.safetensors" for position, name in enumerate(ARRAYS)}
    for shard in set(shard_of.values()):
        save_file(
            {name: array for name, array in ARRAYS.items() if shard_of[name] == shard}, tmp_path / f"{shard}.blob"
        )
        (tmp_path / shard).symlink_to(f"{shard}.blob")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 20}, "weight_map": shard_of}), "utf-8-sig", newline="\r\n")
    for url in (tmp_path, index):
        assert_holds(eg.load(url, devices=W0), ARRAYS)
    (tmp_path / shard_of["matrix"]).unlink()
    with pytest.raises(eg.errors.DataLossError, match=shard_of["matrix"]):
        eg.load(tmp_path)
