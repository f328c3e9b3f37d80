import json

import numpy as np
import pytest

import eagerly as eg
from tests.support.arrays import W0, W1, W2, assert_equals, cpu


def small_arrays(count):
    shapes, dtypes = [(), (3,), (2, 5), (0, 2), (1, 1, 4)], ["float32", "float32", "int32", "float32", "complex128"]
    random = np.random.default_rng(0)
    return {
        f"t{number}": np.asarray(random.uniform(0, 1000, shapes[number % 5]), dtypes[number // 7 % 5])
        for number in range(count)
    }


def test_many_small_tensors_keep_their_values_and_devices(ctx, tmp_path):
    arrays = small_arrays(2200) | {"t100": np.arange(1 << 16, dtype=np.float32)}
    eg.save(tmp_path, arrays)
    shard = next(tmp_path.glob("*.safetensors"))  # Read by itself, a shard has no checksums.
    some = {name: [W0, W0, W1][number % 3] for number, name in enumerate(list(arrays)[:150]) if number % 10}
    for url, devices in [(tmp_path, some), (shard, {name: W1 for name in some if arrays[name].dtype.kind != "c"})]:
        loaded = eg.load(url, names=devices, devices=devices)
        assert list(loaded) == list(devices)
        for name, tensor in loaded.items():
            assert tensor.device == cpu(devices[name])
            assert_equals(tensor, arrays[name])
    for name, tensor in eg.load(tmp_path).items():
        assert_equals(tensor, arrays[name])


def test_small_tensors_load_onto_a_parallel_device(ctx, tmp_path):
    eg.save(tmp_path, arrays := small_arrays(6))
    pair = eg.ParallelDevice([W1, W2])
    for name, tensor in eg.load(tmp_path, devices=pair).items():
        for component in pair.unpack(tensor):
            assert_equals(component, arrays[name])


def test_damage_to_one_small_tensor_is_reported_with_its_name_and_only_once(ctx, tmp_path):
    eg.save(tmp_path, small_arrays(7))
    entry = json.loads((tmp_path / "eagerly.index.json").read_text())["tensors"]["t2"]
    data = bytearray((shard := tmp_path / entry["shard"]).read_bytes())
    data[entry["offset"]] ^= 1
    shard.write_bytes(data)
    with pytest.raises(eg.errors.DataLossError, match="'t2' fails its checksum"):
        eg.load(tmp_path, devices=W0)
    ctx.sync()
    assert list(eg.load(tmp_path, names=["t1", "t4"], devices=W0)) == ["t1", "t4"]
