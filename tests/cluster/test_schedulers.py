"""Identities from Slurm, a StatefulSet and TF_CONFIG. The layouts are those that Slurm 22.05 produced."""

import json

import pytest

import eagerly as eg
from tests.cluster.environments import slurm_step


@pytest.mark.parametrize(
    ("nodes", "tasks", "expected"),
    [
        ("a", "2", ["a:2222", "a:2223"]),
        ("n[08-10,7],login", "1(x4),2", ["n08:2222", "n09:2222", "n10:2222", "n7:2222", "login:2222", "login:2223"]),
        ("r[1-2]n[1-2].ib", "1(x4)", [f"r{rack}n{node}.ib:2222" for rack in (1, 2) for node in (1, 2)]),
    ],
)
def test_slurm_ranges_are_expanded(environ, nodes, tasks, expected):
    environ(SLURM_PROCID=1, SLURM_STEP_NODELIST=nodes, SLURM_STEP_TASKS_PER_NODE=tasks, SLURM_JOB_NODELIST="other")
    assert eg.ServerDef.from_env() == eg.ServerDef({"worker": expected}, "worker", 1)


@pytest.mark.parametrize(
    "fault",
    [
        {"SLURM_JOB_NODELIST": "n[1-"},
        {"SLURM_TASKS_PER_NODE": "2"},
        {"SLURM_NODEID": 1},
        {"SLURM_JOB_NODELIST": "n[1-999999999]"},
    ],
)
def test_inconsistent_slurm_variables_are_refused(environ, fault):
    environ(**{"SLURM_PROCID": 1, "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "2(x2)", **fault})
    with pytest.raises(eg.errors.InvalidArgumentError, match="Slurm"):
        eg.ClusterSpec.from_env()


def test_a_pods_ordinal_is_its_task_index_and_other_hosts_have_no_task(environ):
    environ(HOSTNAME="my-worker-12")
    with pytest.raises(eg.errors.NotFoundError):
        eg.ServerDef.from_env()
    environ(KUBERNETES_SERVICE_HOST="set by the cluster")
    assert eg.ServerDef.from_env() == eg.ServerDef({"worker": {12: "my-worker-12:2222"}}, "worker", 12)


def test_a_worker_with_no_flags_joins_the_run_of_its_step(processes, coordinator, fixed_address, environ):
    environ(SLURM_PROCID=0, SLURM_JOB_NODELIST="127.0.0.1", SLURM_JOB_ID=7, SLURM_STEP_ID=2, SLURM_RESTART_COUNT=1)
    environ(EAGERLY_PORT=fixed_address.split(":")[1], EAGERLY_COORDINATOR=coordinator.address)
    processes.server("worker")
    with eg.Agent(run="slurm-7.2.1") as agent:
        assert agent.members()["/job:worker/task:0"].address == fixed_address


def test_a_flag_overrules_the_index_in_the_environment(processes, coordinator, environ):
    environ(EAGERLY_TASK="/job:ps/task:0", EAGERLY_COORDINATOR=coordinator.address)
    assert "Worker /job:ps/task:3 " in processes.server("worker", "--task", "3").output


@pytest.mark.parametrize(
    ("distribution", "layout"),
    [
        ("block", [[0, 1], [2, 3], [4]]),
        ("block:cyclic,pack", [[0, 1, 2], [3]]),
        ("cyclic", [[0, 3, 6], [1, 4], [2, 5]]),
        ("cyclic:block", [[0, 2, 3], [1]]),
        ("plane", [[0, 1, 6], [2, 3], [4, 5]]),
        ("plane", [[0, 1, 3, 4], [2]]),
        ("arbitrary", [[0, 1]]),
    ],
)
def test_every_task_computes_the_same_cluster(environ, distribution, layout):
    cluster = {task: f"n{node}:{2222 + slot}" for node, tasks in enumerate(layout) for slot, task in enumerate(tasks)}
    for task in cluster:
        environ(**slurm_step(layout, task), SLURM_DISTRIBUTION=distribution, SLURM_DIST_PLANESIZE=2)
        assert eg.ServerDef.from_env() == eg.ServerDef({"worker": cluster}, "worker", task)


@pytest.mark.parametrize("distribution", ["arbitrary", "plane", "unknown", ""])
@pytest.mark.parametrize("task", range(4))
def test_an_unknown_layout_is_refused_but_the_task_is_known(environ, joined, distribution, task):
    environ(**slurm_step([[0, 3], [1, 2]], task), SLURM_DISTRIBUTION=distribution)
    with pytest.raises(eg.errors.InvalidArgumentError, match="--distribution=block"):
        eg.ClusterSpec.from_env()
    assert joined() == (f"/job:worker/task:{task}", "slurm-7.2.0", 4)


def test_a_batch_script_sees_the_cluster_but_is_not_a_task(environ, joined):
    environ(SLURM_JOB_ID=7, SLURM_PROCID=0, SLURM_GTIDS=0, SLURM_JOB_NODELIST="a", SLURM_TASKS_PER_NODE=2)
    assert eg.ClusterSpec.from_env() == eg.ClusterSpec({"worker": ["a:2222", "a:2223"]})
    for read in (eg.ServerDef.from_env, eg.Agent.from_env):
        with pytest.raises(eg.errors.FailedPreconditionError, match="Start it with srun"):
            read()
    assert joined(task="/job:chief/task:0") == ("/job:chief/task:0", "slurm-7.batch.0", 1)
    environ(SLURM_JOB_ID=8, SLURM_TASKS_PER_NODE=1)
    assert joined() == ("/job:worker/task:0", "slurm-8.batch.0", 1)


def test_arguments_take_precedence_over_the_step(environ, joined):
    environ(**slurm_step([[0, 1]], 1))
    assert joined(run="a", jobs=None) == ("/job:worker/task:1", "a", 1)
    assert joined(run="b", jobs={"worker": 2, "ps": 1}) == ("/job:worker/task:1", "b", 3)


def test_a_process_does_not_get_two_identities(environ):
    environ(**slurm_step([[0, 1]], 1), EAGERLY_TASK="/job:ps/task:0")
    with pytest.raises(eg.errors.FailedPreconditionError, match="EAGERLY_TASK names /job:ps/task:0"):
        eg.ServerDef.from_env()


def test_a_node_that_is_named_after_its_address_is_not_a_pod_of_a_stateful_set(environ):
    environ(HOSTNAME="ip-10-0-1-23", KUBERNETES_SERVICE_HOST="set by the cluster")
    with pytest.raises(eg.errors.NotFoundError):
        eg.ServerDef.from_env()


def test_a_job_flag_alone_does_not_make_every_process_task_0(processes, environ):
    environ(**slurm_step([[0, 1]], 1))
    result = processes.eagerly("worker", "--job", "ps")
    assert result.returncode != 0 and b"--task 1" in result.stderr


def tf_config(cluster, job, index=0):
    return json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})


TRAINERS = {"chief": ["a:1"], "worker": ["b:1", "c:1"]}


def test_an_agent_reads_tf_config_before_slurm_and_after_its_own_variable(environ, joined):
    environ(**slurm_step([[0, 1, 2, 3, 4]], 4), TF_CONFIG=tf_config(TRAINERS, "worker", 1))
    assert joined() == ("/job:worker/task:1", "default", 3)
    environ(EAGERLY_TASK="/job:ps/task:5")
    assert joined(run="named") == ("/job:ps/task:5", "named", 1)


@pytest.mark.parametrize("text", ["{}", json.dumps({"cluster": TRAINERS})])
def test_a_tf_config_without_a_task_leaves_the_task_to_slurm(environ, joined, text):
    environ(**slurm_step([[0, 1]], 1), TF_CONFIG=text)
    assert joined() == ("/job:worker/task:1", "slurm-7.2.0", 2)


def test_tasks_with_sparse_clusters_share_a_run(environ, coordinator, keep):
    for index in range(2):
        environ(TF_CONFIG=tf_config({"worker": {index: "a:1"}, "ps": ["b:1"]}, "worker", index))
        agent = keep(eg.Agent.from_env(address=coordinator.address))
    assert set(agent.members()) == {"/job:worker/task:0", "/job:worker/task:1"}


@pytest.mark.parametrize("listed_by", [(), ("evaluator",), ("evaluator", "worker")], ids=str)
@pytest.mark.parametrize("order", [("worker", "evaluator"), ("evaluator", "worker")], ids=str)
def test_an_evaluator_joins_and_is_not_waited_for(environ, coordinator, keep, listed_by, order):
    agents = {}
    for job in order:
        environ(TF_CONFIG=tf_config({"worker": ["a:1"], **({"evaluator": ["b:1"]} if job in listed_by else {})}, job))
        agents[job] = keep(eg.Agent.from_env(address=coordinator.address))
    assert agents["evaluator"].task == "/job:evaluator/task:0"
    agents["worker"].barrier("step", timeout=5)


def test_an_unlisted_evaluator_can_be_a_worker(processes, coordinator, join):
    config = tf_config({"worker": ["127.0.0.1:1"]}, "evaluator")
    worker = processes.server("worker", TF_CONFIG=config, EAGERLY_COORDINATOR=coordinator.address)
    assert join().members()["/job:evaluator/task:0"].address == worker.address


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({"TF_CONFIG": '{"task": {"index": ' + "9" * 5000 + "}}"}, "5,000 digits"),
        ({"TF_CONFIG": '{"cluster": ' + "[" * 100_000}, "nested too deeply"),
        ({"SLURM_PROCID": "9" * 5000}, "SLURM_PROCID is '999"),
        ({"SLURM_PROCID": 2, "SLURM_NTASKS": 2}, "only 2 tasks"),
        ({"SLURM_PROCID": 0, "SLURM_TASKS_PER_NODE": "2(x"}, "task counts"),
        ({"SLURM_PROCID": 0, "SLURM_NODELIST": "n[2-1]"}, "ends before it starts"),
        ({"SLURM_PROCID": 0, "SLURM_NODELIST": "n[1-999]r[1-999]"}, "limit of 100,000"),
    ],
    ids=range(7),
)
def test_malformed_variables_are_named_in_the_error(environ, variables, expected_message):
    environ(**variables)
    with pytest.raises(eg.errors.InvalidArgumentError, match=expected_message):
        eg.ServerDef.from_env()
