"""A valid file in an unsupported format gets an error that names the format, and is not reported as damaged."""

import gzip
import io
import json
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import eagerly as eg
from tests.checkpoints.bundles import write_bundle
from tests.support.arrays import M, assert_equals

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize 4096\n"


def written_by(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def zip_of(*names):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, bytes(5000))
    return stream.getvalue()


FILES = [
    ("last.ckpt", zip_of("last/data.pkl", "last/data/0"), "PyTorch archive.*weights_only=True"),
    ("scripted.pt", zip_of("scripted/data/0", "scripted/constants.pkl"), "PyTorch archive"),
    ("misnamed.safetensors", zip_of("archive/data.pkl"), "PyTorch archive"),
    ("model.keras", zip_of("metadata.json", "config.json", "model.weights.h5"), "Keras archive"),
    ("model.zip", zip_of("model/model.safetensors"), "zip archive.*Unpack"),
    ("arrays.npz", written_by(lambda stream: np.savez_compressed(stream, M)), r"\.npz archive.*numpy\.load"),
    ("array.npy", written_by(lambda stream: np.save(stream, M)), r"\.npy file.*numpy\.load"),
    *[(f"protocol{number}.pkl", pickle.dumps({"w": [1.0]}, number), "never unpickles") for number in (2, 3, 4, 5)],
    ("weights.h5", b"\x89HDF\r\n\x1a\n" + bytes(100), "HDF5 file.*h5py"),
    ("model.gguf", b"GGUF\3\0\0\0" + bytes(100), "GGUF model"),
    ("model.tflite", b"\x1c\0\0\0TFL3" + bytes(100), "TensorFlow Lite"),
    ("model.onnx", b"\x08\x07\x12\x07pytorch", "ONNX model"),
    ("checkpoint", b"\x81\xa6params\x80", "MessagePack"),
    ("model.safetensors.gz", gzip.compress(bytes(100), mtime=0), "compressed file.*Unpack"),
    ("model.tar", tarfile.TarInfo("model.safetensors").tobuf(), "tar archive"),
    ("model.safetensors", b"\n<!DOCTYPE html><title>Sign in</title>", "HTML.*raw file"),
    ("model.safetensors.index.json", b"<html>Not found</html>", "HTML"),
    ("config.json", b'{"model_type": "gpt2"}', 'without a "weight_map"'),
    ("README.md", b"# A model\n\nIt predicts.\n", "text file"),
    ("ckpt-1.data-00001-of-00002", M.tobytes(), "checkpoint's prefix"),
    ("ckpt-1.meta", b"\n\x10" + bytes(16), "TensorFlow graph"),
    ("saved_model.pb", b"\x08\x01\x12\x10" + bytes(16), "SavedModel.*folder"),
    ("model.ckpt", bytes(100) + (0xDB4775248B80FB57).to_bytes(8, "little"), "V1 format"),
]


@pytest.mark.parametrize(("name", "content", "message"), FILES, ids=[name for name, _, _ in FILES])
def test_the_error_names_the_format_and_what_to_do(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(eg.errors.FailedPreconditionError, match=f"{name}: it is .*{message}"):
        eg.load(tmp_path / name)


def test_a_pickle_that_an_index_names_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    (tmp_path / "part-1.bin").write_bytes(pickle.dumps(MakesAFolder()))
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "part-1.bin"}}))
    with pytest.raises(eg.errors.FailedPreconditionError, match=r"part-1\.bin: it is a Python pickle"):
        eg.load(index)
    assert not (tmp_path / "unpickled").exists()


def test_a_git_lfs_pointer_is_recognised_in_place_of_any_checkpoint_file(tmp_path):
    eg.save(tmp_path / "ours", {"w": M})
    write_bundle(tmp_path / "bundle/ckpt-1", {"w": M})
    (tmp_path / "bundle/checkpoint").write_text('model_checkpoint_path: "ckpt-1"')
    (tmp_path / "hub").mkdir()
    save_file({"w": M}, tmp_path / "hub/part-1.safetensors")
    index = {"metadata": None, "weight_map": {"w": "part-1.safetensors"}}
    (tmp_path / "hub/model.safetensors.index.json").write_text(json.dumps(index))
    paths = list(tmp_path.glob("*/*"))
    assert len(paths) == 7
    for path in paths:
        good = path.read_bytes()
        path.write_text(LFS_POINTER)
        with pytest.raises(eg.errors.FailedPreconditionError, match=f"{path.name}: it is a Git LFS pointer.*lfs pull"):
            eg.load(path.parent)
        path.write_bytes(good)
        assert_equals(eg.load(path.parent)["w"], M)


@pytest.mark.parametrize("start", [b"\x80\x02\x01", b"\x1f\x8b\x08", b"PK\x03\x04"])
def test_a_truncated_safetensors_file_whose_length_resembles_a_magic_number_is_damaged(tmp_path, start):
    (tmp_path / "model.safetensors").write_bytes(start.ljust(8, b"\0") + b'{"w":{"dtype"')
    with pytest.raises(eg.errors.DataLossError, match="header alone"):
        eg.load(tmp_path)


def test_a_folder_without_a_checkpoint_names_the_files_that_look_like_weights(tmp_path):
    for name in ("config.json", "pytorch_model.bin", "adapter_model.safetensors", "shard-1-0123abcd-0.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(eg.errors.NotFoundError, match=r"holds adapter_model\.safetensors, pytorch_model\.bin\. Give"):
        eg.load(tmp_path)


def test_our_index_loads_after_its_line_endings_were_converted(tmp_path):
    eg.save(tmp_path, {"w": M}, metadata={"note": "a\r\nb"})
    index = tmp_path / "eagerly.index.json"
    index.write_bytes(index.read_bytes().replace(b"\n", b"\r\n"))
    assert_equals(eg.load(tmp_path)["w"], M)
    assert eg.CheckpointReader(tmp_path).metadata == {"note": "a\r\nb"}
