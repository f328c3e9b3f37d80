"""Checkpoints that are saved during crashes, written by TensorFlow, or kept in object stores or on the hub."""

import functools
import http.server
import os
import random
import shutil
import sys
import threading
import time
import urllib.request

import numpy as np
import pytest
from safetensors.numpy import save_file

import eagerly as eg
from eagerly import xp
from examples import generate
from tests.checkpoints.bundles import SNAPPY, write_bundle
from tests.ops.cases import EVERY
from tests.support.arrays import W0, W1, assert_equals
from tests.support.waiting import eventually

SAVER = f"""
with eg.connect(sys.argv[1]) as ctx:
    step = int(eg.CheckpointReader(sys.argv[2]).metadata["step"])
    while True:
        step += 1
        tensors = {{task: eg.xp.full(500_000, step, device=task) for task in ("{W0}", "{W1}", "/job:localhost")}}
        eg.save(sys.argv[2], tensors, metadata={{"step": step}})
        print("saved", step)
"""


def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint(processes, tmp_path):
    rng, url = random.Random(0), tmp_path / "model"
    eg.save(url, {}, metadata={"step": 0})
    with eg.LocalCluster({"worker": 2}) as cluster:
        for victim in ["client", W0, "client", W1] * 4:
            client = processes.script(SAVER, cluster.coordinator_address, url, EAGERLY_TOKEN=cluster.token)
            acknowledged = int(client.expect(r"saved (\d+)")[1])
            time.sleep(rng.uniform(0, 0.1))  # The moment of the kill is this test's random input.
            if victim == "client":
                client.kill()
            else:
                cluster.restart(victim)
                client.kill()
            step, loaded = eg.CheckpointReader(url).metadata["step"], eg.load(url)
            assert step >= acknowledged
            assert [set(np.unique(tensor.numpy())) for tensor in loaded.values()] == [{step}] * 3


TENSORFLOW = f"""
import numpy as np, tensorflow as tf
values = np.arange(24).reshape(2, 3, 4)
variables = {{name: tf.Variable(tf.cast(values, name)) for name in {EVERY}}}
variables |= {{f"many{{index}}" + "x" * 200: tf.Variable(index) for index in range(1500)}}
tf.train.CheckpointManager(tf.train.Checkpoint(**variables, words=tf.Variable("text")), "objects", 1).save()
whole = np.arange(20_000 * 6, dtype=np.float32).reshape(20_000, 6)
slices = {{"0,70:-": whole[:70], "70,19930:0,2": whole[70:, :2], "70,19930:2,4": whole[70:, 2:]}}
for n, (where, part) in enumerate(slices.items()):
    tf.raw_ops.SaveV2(prefix=f"p{{n}}", tensor_names=["big"], shape_and_slices=[f"20000 6 {{where}}"], tensors=[part])
tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=["p0", "p1", "p2"], destination_prefix="sliced")
"""


def test_tensorflow_checkpoints_load_correctly_and_corruption_is_detected(ctx, processes, tmp_path):
    processes.output_of(TENSORFLOW)
    for url in (tmp_path / "objects", tmp_path / "objects/ckpt-1"):
        loaded = {name.partition("/")[0]: tensor for name, tensor in eg.load(url, devices=W0).items()}
        assert len(loaded) == len(EVERY) + 1500 + 1
        assert int(loaded["many1499" + "x" * 200]) == 1499
        for name in EVERY:
            assert_equals(loaded[name], np.arange(24).reshape(2, 3, 4).astype(getattr(xp, name)))
    reader = eg.CheckpointReader(tmp_path / "sliced")
    assert reader.names() == ["big"]
    assert_equals(reader.read("big"), np.arange(20_000 * 6, dtype=np.float32).reshape(20_000, 6))
    for path in tmp_path.glob("sliced.*"):
        good = path.read_bytes()
        offsets = range(len(good)) if path.suffix == ".index" else [0, len(good) - 1]
        for damaged in [
            *(good[:offset] + bytes([good[offset] ^ 1]) + good[offset + 1 :] for offset in offsets),
            good[:-1],
        ]:
            path.write_bytes(damaged)
            with pytest.raises(eg.errors.DataLossError, match=path.name):
                eg.load(tmp_path / "sliced")
        path.write_bytes(good)


OLDER_FORMATS = """
import tensorflow as tf, torch
print("compressed", tf.train.load_variable("snappy", "w").tolist())
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    weight = tf.compat.v1.get_variable("w", initializer=1.0)
    session.run(weight.initializer)
    saver = tf.compat.v1.train.Saver()
    saver.save(session, sys.argv[1] + "/modèle", global_step=1)
    tf.io.gfile.mkdir("v1")
    tf.compat.v1.train.Saver(write_version=1).save(session, "v1/model.ckpt")
torch.save({"w": torch.ones(2)}, "zipped.pt")
torch.save({"w": torch.ones(2)}, "pickled.pt", _use_new_zipfile_serialization=False)
"""


def test_older_tensorflow_checkpoints_and_torch_files_are_read_or_identified(processes, tmp_path):
    write_bundle(tmp_path / "snappy", {"w": np.full(2, 7, np.float32)}, SNAPPY)
    original = tmp_path / "original"
    assert "compressed [7.0, 7.0]" in processes.output_of(OLDER_FORMATS, original)
    shutil.copytree(original, tmp_path / "copy")
    write_bundle(original / "modèle-1", {"w": np.float32(2)})
    assert (float(eg.load(tmp_path / "copy")["w"]), float(eg.load(original)["w"])) == (1, 2)
    for name, message in [
        ("v1", "V1 format"),
        ("v1/model.ckpt", "V1 format"),
        ("copy/modèle-1.meta", "TensorFlow graph"),
        ("zipped.pt", "PyTorch archive"),
        ("pickled.pt", "Python pickle"),
    ]:
        with pytest.raises(eg.errors.FailedPreconditionError, match=message):
            eg.load(tmp_path / name)


@pytest.fixture
def website(tmp_path):
    """Serve the test's folder with Python's own web server, which ignores Range headers, and yield the URL."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_web_server_that_ignores_ranges_serves_files_and_folders_up_to_the_limit(website, tmp_path):
    weights = np.arange(1_100_000)
    eg.save(tmp_path / "ours", {"w": weights})
    save_file({"w": weights}, tmp_path / "model.safetensors")
    for path in ("/ours", "/model.safetensors", "/"):
        assert_equals(eg.load(website + path)["w"], weights)
    save_file({"w": np.zeros(64 << 20, np.uint8)}, tmp_path / "large.safetensors")
    with pytest.raises(eg.errors.FailedPreconditionError, match=r"ignores Range.*Download"):
        eg.load(f"{website}/large.safetensors")
    with pytest.raises(eg.errors.NotFoundError):
        eg.load(f"{website}/absent")


def test_a_file_that_changes_on_a_web_server_is_read_afresh(website, tmp_path):
    for step in (1, 2):
        save_file({"w": np.full(3, step)}, tmp_path / "model.safetensors")
        os.utime(tmp_path / "model.safetensors", (step * 1000, step * 1000))
        assert_equals(eg.load(f"{website}/model.safetensors")["w"], np.full(3, step))


def test_a_web_server_that_is_down_is_unavailable(fixed_address):
    with pytest.raises(eg.errors.UnavailableError, match=fixed_address):
        eg.load(f"http://{fixed_address}/model.safetensors")


ROUND_TRIP = f"""
import fsspec, numpy as np
from safetensors.numpy import save
root = sys.argv[1]
system = fsspec.core.url_to_fs(root)[0]
with eg.LocalCluster({{"worker": 2}}, data_roots=[root]) as cluster, eg.connect(cluster) as ctx:
    for step in (1, 2):
        tensors = {{"large": eg.xp.arange(3e6, device="{W0}") * step, "small": eg.xp.full(3, step, device="{W1}")}}
        eg.save(root + "/run/model", tensors)
        loaded = eg.load(root + "/run/model", devices={{"large": "{W1}", "small": "{W0}"}})
        assert all(eg.xp.all(loaded[name] == tensors[name]) for name in tensors)
        system.pipe_file(root + "/plain.safetensors", save({{"x": np.full(3, step)}}))
        assert eg.load(root + "/plain.safetensors", devices="{W0}")["x"].numpy().tolist() == [step] * 3
    assert ctx.stats()["/job:localhost"].bytes_received < 10_000
    system.invalidate_cache()
    names = system.find(root + "/run/model")
    assert len(names) == 3, names
    system.pipe_file(max(names), system.cat_file(max(names))[:-1] + b"x")
    for url, error in [("/run/model", eg.errors.DataLossError), ("/absent", eg.errors.NotFoundError)]:
        try:
            eg.load(root + url, devices="{W0}")
        except error as caught:
            print(type(caught).__name__)
"""

# This is what a task does with the files when a TensorFlow client saves and restores.
BUNDLE_ROUND_TRIP = """
from eagerly_core.bundles.index import Region
from eagerly_core.files.urls import Roots
from eagerly_server.tensorflow import bundle_files
roots, parts = Roots(root), [root + "/tf_temp/part-0", root + "/tf_temp/part-1"]
for step in (1, 2):
    for start, part in enumerate(parts):
        piece = bundle_files.SavedTensor(b"x", Region((2,), (start,), (1,)), np.array([start + step]))
        bundle_files.write_bundle(roots, part, [piece])
    bundle_files.merge_bundles(roots, parts, root + "/tf", allow_missing=False)
    bundle_files.remove_empty_folders(roots, parts)
    assert bundle_files.BundleReader(roots, root + "/tf").read(b"x", np.dtype(int), None).tolist() == [step, step + 1]
assert not system.find(root + "/tf_temp")
"""


def try_open(request):
    try:
        return urllib.request.urlopen(request, timeout=5)
    except OSError:
        return None


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_an_object_store_holds_checkpoints_and_a_changed_object_is_read_afresh(processes, fixed_address, scheme):
    endpoint, (host, port), programs = (
        f"http://{fixed_address}",
        fixed_address.split(":"),
        os.path.dirname(sys.executable),
    )
    if scheme == "s3":
        processes.start(f"{programs}/moto_server", "-H", host, "-p", port)
        eventually(lambda: try_open(urllib.request.Request(f"{endpoint}/bucket", method="PUT")))
    else:
        processes.start(
            f"{programs}/gcp-storage-emulator", "start", "-H", host, "--port", port, "-M", "--default-bucket", "bucket"
        )
        eventually(lambda: try_open(endpoint))
    only_that_server = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "FSSPEC_GS_TOKEN": "anon",
        "STORAGE_EMULATOR_HOST": endpoint,
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    output = processes.output_of(ROUND_TRIP + BUNDLE_ROUND_TRIP, f"{scheme}://bucket", **only_that_server)
    assert output.endswith("DataLossError\nNotFoundError\n")


def test_the_example_generates_the_tokens_that_transformers_does(processes, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    text = "A coordinator holds keys, and"
    expected = processes.output_of(
        f"""
        from transformers import AutoModelForCausalLM, AutoTokenizer
        inputs = AutoTokenizer.from_pretrained("{generate.MODEL}")("{text}", return_tensors="pt")
        model = AutoModelForCausalLM.from_pretrained("{generate.MODEL}")
        print("tokens", model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, -30:].tolist())
        """
    )
    assert f"tokens {generate.main(text, 30)}" in expected
