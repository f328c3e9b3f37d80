"""TensorFlow's bundles and `checkpoint` files. The slow tests check that TensorFlow reads these bundles too."""

import shutil

import numpy as np
import pytest

import eagerly as eg
from tests.checkpoints.bundles import SNAPPY, varint, write_bundle
from tests.support.arrays import assert_equals

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LAYERS = {f"layer_{number:02}/kernel": np.full((2, 3), number, np.float32) for number in range(20)}


def write_weight(prefix, value):
    write_bundle(prefix, {"w": np.float32(value)})


def write_state(folder, prefix):
    folder.mkdir(exist_ok=True)
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{prefix}"\n', "utf-8")


def test_an_index_with_snappy_blocks_loads(tmp_path):
    write_bundle(tmp_path / "model", LAYERS, SNAPPY)
    loaded = eg.load(tmp_path / "model")
    assert list(loaded) == list(LAYERS)
    for name, array in LAYERS.items():
        assert_equals(loaded[name], array)


def test_any_flipped_byte_of_a_compressed_index_is_data_loss(tmp_path):
    write_bundle(tmp_path / "model", {"w": np.zeros(2, np.float32)}, SNAPPY)
    index = tmp_path / "model.index"
    good = index.read_bytes()
    for position in range(len(good)):
        index.write_bytes(good[:position] + bytes([good[position] ^ 1]) + good[position + 1 :])
        with pytest.raises(eg.errors.DataLossError, match=r"model\.index"):
            eg.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("compression", "error", "message"),
    [
        ((1, lambda block: varint(1 << 30) + block), eg.errors.DataLossError, "limit of 256 MiB"),
        ((1, lambda block: varint(100) + b"\xff"), eg.errors.DataLossError, "cannot be decompressed"),
        ((2, bytes), eg.errors.UnimplementedError, "compression type 2"),
    ],
)
def test_a_block_that_cannot_be_decompressed_is_explained(tmp_path, compression, error, message):
    write_bundle(tmp_path / "model", LAYERS, compression)
    with pytest.raises(error, match=message):
        eg.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("recorded", "actual"),
    [
        ("{original}/ckpt-3", "ckpt-3"),
        ("file://{original}/ckpt-3", "ckpt-3"),
        ("{original}/best/ckpt-3", "best/ckpt-3"),
        ("../original/ckpt-3", "ckpt-3"),
        ("./runs/original/ckpt-3", "ckpt-3"),
        ("nonesuch://bucket/original/ckpt-3", "ckpt-3"),
        (r"D:\\training\\ckpt-3", "ckpt-3"),
        (r"best\\ckpt-3", "best/ckpt-3"),
        (r"{original}/mod\303\250le \"a\"-3", 'modèle "a"-3'),
        ("模型-3", "模型-3"),
    ],
)
def test_a_copied_folder_loads_its_own_weights(tmp_path, recorded, actual):
    original = tmp_path / "original"
    write_weight(original / actual, 1)
    write_state(original, recorded.format(original=original))
    shutil.copytree(original, tmp_path / "copy")
    write_weight(original / actual, 2)
    assert (float(eg.load(tmp_path / "copy")["w"]), float(eg.load(original)["w"])) == (1, 2)


@pytest.mark.parametrize(
    "text",
    [
        '\ufeffmodel_checkpoint_path: "new"\r\nall_model_checkpoint_paths: "old"\r\n',
        "# model_checkpoint_path: \"old\"\n  model_checkpoint_path : 'new'  # The best so far.",
        'all_model_checkpoint_timestamps: 1.7e9 last_preserved_timestamp: 12.5 model_checkpoint_path:"new"',
        'model_checkpoint_path: "old"\nmodel_checkpoint_path: "new"\n',
    ],
)
def test_the_checkpoint_file_is_read_as_protobuf_text(tmp_path, text):
    write_weight(tmp_path / "old", 1)
    write_weight(tmp_path / "new", 2)
    (tmp_path / "checkpoint").write_bytes(text.encode())
    assert float(eg.load(tmp_path)["w"]) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no model_checkpoint_path"),
        ('model_checkpoint_path: "ckpt\n', "text format: 1:"),
        ('model_checkpoint_path: "/gone/ckpt-9"', r"ckpt-9\.index is missing"),
    ],
)
def test_a_checkpoint_file_that_names_no_existing_bundle_is_data_loss(tmp_path, text, message):
    (tmp_path / "checkpoint").write_text(text)
    with pytest.raises(eg.errors.DataLossError, match=message):
        eg.load(tmp_path)


def test_weights_from_outside_the_folder_come_with_a_warning(tmp_path):
    write_weight(tmp_path / "elsewhere/ckpt-3", 5)
    write_state(tmp_path / "pointer", tmp_path / "elsewhere/ckpt-3")
    with pytest.warns(UserWarning, match="the weights come from .*elsewhere/ckpt-3"):
        assert float(eg.load(tmp_path / "pointer")["w"]) == 5


def test_same_named_checkpoints_are_distinguished_in_place_and_refused_in_a_copied_folder(tmp_path):
    original = tmp_path / "original"
    write_weight(original / "ckpt-3", 1)
    write_weight(original / "best/ckpt-3", 2)
    write_state(original, original / "best/ckpt-3")
    assert float(eg.load(original)["w"]) == 2
    with pytest.raises(eg.errors.FailedPreconditionError, match=r"copy/best/ckpt-3 or .*copy/ckpt-3"):
        eg.load(shutil.copytree(original, tmp_path / "copy"))
