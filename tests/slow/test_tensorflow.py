"""Real TensorFlow reads what we write, and we read what it writes."""

import json

import pytest
import tensorflow as tf
from google.protobuf import json_format, text_format
from tensorflow.python.framework.device_spec import DeviceSpecV2

import eagerly as eg

JOBS = {"ps": ["127.0.0.1:2221"], "worker": {0: "127.0.0.1:2222", 2: "[::1]:2224"}}


def tensorflow_server_def():
    message = tf.train.ServerDef(cluster=tf.train.ClusterSpec(JOBS).as_cluster_def(), protocol="grpc")
    message.job_name, message.task_index = "worker", 2
    return message


def test_tensorflow_parses_what_we_write():
    server_def = eg.ServerDef(JOBS, "worker", 2)
    assert text_format.Parse(server_def.to_text(), tf.train.ServerDef()) == tensorflow_server_def()
    assert tf.train.ServerDef.FromString(server_def.to_bytes()) == tensorflow_server_def()
    assert tf.train.ClusterSpec(server_def.cluster.as_dict()) == tf.train.ClusterSpec(JOBS)


@pytest.mark.parametrize(
    "write",
    [
        lambda message: message.SerializeToString(),
        lambda message: text_format.MessageToString(message).encode(),
        lambda message: json_format.MessageToJson(message).encode(),
    ],
    ids=["binary", "text", "json"],
)
def test_we_read_what_tensorflow_writes_and_keep_the_supported_fields(write):
    message = tensorflow_server_def()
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
def test_we_accept_the_device_names_that_tensorflow_accepts(name):
    device = eg.xp.zeros(1, device=name).device
    assert DeviceSpecV2.from_string(device).make_merged_spec(DeviceSpecV2.from_string(name)).to_string() == device


STOCK = """
import json, tensorflow as tf
from tensorflow.core.protobuf import tensorflow_server_pb2
from tensorflow.python.eager import context
from tensorflow.python.ops import collective_ops
from tensorflow.core.protobuf.config_pb2 import ConfigProto

cluster, index, ctx = json.loads(sys.argv[1]), int(sys.argv[2]), context.context()
jobs = ConfigProto().experimental.coordination_config.coordinated_job_list
jobs.add(name="worker", num_tasks=2)
ctx.configure_coordination_service(
    "standalone", "/job:coordinator/replica:0/task:0", heartbeat_timeout_in_ms=1000, coordinated_jobs=list(jobs)
)
ctx.configure_collective_ops(collective_leader="/job:worker/replica:0/task:0")
ctx.enable_collective_ops(tensorflow_server_pb2.ServerDef(
    cluster=tf.train.ClusterSpec(cluster).as_cluster_def(), job_name="worker", task_index=index, protocol="grpc",
    default_session_config=ctx.config,
))
ctx.ensure_initialized()

def states():
    return [type(state).__name__ for state in ctx.get_task_states([("worker", 2)])]

ctx.set_config_key_value(f"from/{index}", f"hello {index}")
print("key", ctx.get_config_key_value(f"from/{1 - index}"), states())
ctx.wait_at_barrier("read", 60_000)
ctx.delete_config_key_value(f"from/{index}")
print("sum", collective_ops.all_reduce_v2(tf.constant([index + 1.0]), 2, 1, 1).numpy())
ctx.wait_at_barrier("summed", 60_000)
if index == 1:
    if sys.argv[3] == "report":
        ctx.report_error_to_cluster(tf.errors.INVALID_ARGUMENT, "bad batch")
        with eg.Agent(sys.argv[4]) as agent:
            agent.get("seen")
    else:
        time.sleep(1.5)  # This lets the coordinator measure the heartbeat interval.
    os._exit(0)
try:
    ctx.wait_at_barrier("never", 60_000)
except tf.errors.OpError as error:
    print("caught", type(error).__name__, states(), error.message, flush=True)
ctx.set_config_key_value("seen", "yes")
"""


@pytest.mark.parametrize(
    ("fault", "state", "why"), [("report", "InvalidArgument", "bad batch"), ("die", "Unavailable", "no heartbeat")]
)
def test_unmodified_tensorflow_uses_our_coordinator(processes, fault, state, why):
    with eg.Coordinator(stock_listen="127.0.0.1:0", stock_jobs={"worker": 2}, heartbeat_timeout=3) as coordinator:
        cluster = {**eg.ClusterSpec.local({"worker": 2}).as_dict(), "coordinator": [coordinator.stock_address]}
        job = [processes.script(STOCK, json.dumps(cluster), index, fault, coordinator.address) for index in range(2)]
        for index, process in enumerate(job):
            process.expect(rf"key hello {1 - index} \['NoneType', 'NoneType'\]")
            process.expect(r"sum \[3\.\]")
        job[0].expect(rf"caught InternalError \['NoneType', '{state}Error'\].*task:1.*{why}")
        assert [process.finish() for process in job] == [0, 0], job[0].output


TRAIN = """
import tensorflow as tf

eg.tensorflow.use_coordinator(sys.argv[1])
strategy = tf.distribute.MultiWorkerMirroredStrategy()
try:
    eg.tensorflow.use_coordinator(sys.argv[1])
except eg.errors.FailedPreconditionError as error:
    print("too late:", error)
with strategy.scope():
    weight = tf.Variable(0.0)
    optimizer = tf.keras.optimizers.SGD(0.25)

@tf.function
def train_step():
    def on_replica():
        target = 1.0 + 2.0 * tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.float32)
        with tf.GradientTape() as tape:
            loss = (weight - target) ** 2 / strategy.num_replicas_in_sync
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
    strategy.run(on_replica)

for _ in range(3):
    train_step()
print("weight", float(weight.numpy()))
eg.Agent(sys.argv[2]).get("continue")
train_step()
"""


def test_multi_worker_training_ends_when_a_task_is_killed_and_can_be_launched_again(processes):
    jobs = {"chief": 1, "worker": 1}

    def train():
        cluster = eg.ClusterSpec.local(jobs).as_dict()
        configs = [json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}}) for job in jobs]
        tasks = [
            processes.script(TRAIN, coordinator.stock_address, coordinator.address, TF_CONFIG=config)
            for config in configs
        ]
        for task in tasks:
            task.expect("too late: TensorFlow has already started")
        for task in tasks:
            assert task.expect(r"weight (\S+)")[1] == "1.75"  # Each step halves the distance to the mean target, 2.
        return tasks

    with eg.Coordinator(stock_listen="127.0.0.1:0", stock_jobs=jobs, heartbeat_timeout=2) as coordinator:
        chief, worker = train()
        with eg.Agent(coordinator.address) as agent:
            assert [member.state for member in agent.members().values()] == ["alive", "alive"]
            worker.kill()
            worker.finish()
            agent.insert("continue", "yes")
        chief.expect("Collective ops is aborted by: the coordinator ended it.*Lost: /job:worker/task:0")
        assert chief.finish() != 0 and "UnavailableError" in chief.output, chief.output
        assert [task.finish() for task in train()] == [0, 0]
