"""Real TensorFlow reads what we write, and we read what it writes."""

import pytest
import tensorflow as tf
from google.protobuf import json_format, text_format
from tensorflow.python.framework.device_spec import DeviceSpecV2

import eagerly as eg

JOBS = {"ps": ["127.0.0.1:2221"], "worker": {0: "127.0.0.1:2222", 2: "[::1]:2224"}}


def theirs():
    message = tf.train.ServerDef(cluster=tf.train.ClusterSpec(JOBS).as_cluster_def(), protocol="grpc")
    message.job_name, message.task_index = "worker", 2
    return message


def test_tensorflow_parses_what_we_write():
    ours = eg.ServerDef(JOBS, "worker", 2)
    assert text_format.Parse(ours.to_text(), tf.train.ServerDef()) == theirs()
    assert tf.train.ServerDef.FromString(ours.to_bytes()) == theirs()
    assert tf.train.ClusterSpec(ours.cluster.as_dict()) == tf.train.ClusterSpec(JOBS)


@pytest.mark.parametrize(
    "write",
    [
        lambda message: message.SerializeToString(),
        lambda message: text_format.MessageToString(message).encode(),
        lambda message: json_format.MessageToJson(message).encode(),
    ],
    ids=["binary", "text", "json"],
)
def test_we_read_what_tensorflow_writes_and_keep_what_we_honour(write):
    message = theirs()
    message.port = 9999
    message.cluster_device_filters.jobs.add(name="ps").tasks[0].device_filters.append("/job:worker")
    config = message.default_session_config
    config.device_count["CPU"] = 2
    config.intra_op_parallelism_threads, config.operation_timeout_in_ms = 3, 500
    config.allow_soft_placement = config.log_device_placement = True
    honoured = tf.train.ServerDef.FromString(message.SerializeToString())
    config.gpu_options.allow_growth = True
    config.experimental.collective_group_leader = "/job:worker/task:0"
    assert tf.train.ServerDef.FromString(eg.ServerDef.from_bytes(write(message)).to_bytes()) == honoured


@pytest.mark.parametrize(
    "name", ["", "/", "cpu:0", "/CPU:0", "/device:cpu:0", "/device:CPU:*", "/job:localhost/task:0"]
)
def test_we_take_the_device_names_that_tensorflow_takes(name):
    ours = eg.xp.zeros(1, device=name).device
    assert DeviceSpecV2.from_string(ours).make_merged_spec(DeviceSpecV2.from_string(name)).to_string() == ours
