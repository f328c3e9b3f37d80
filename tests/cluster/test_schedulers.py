import pytest

import eagerly as eg


@pytest.fixture
def environ(monkeypatch):
    return lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


@pytest.mark.parametrize(
    ("nodes", "tasks", "expected"),
    [
        ("a", "2", ["a:2222", "a:2223"]),
        ("n[08-10,7],login", "1(x4),2", ["n08:2222", "n09:2222", "n10:2222", "n7:2222", "login:2222", "login:2223"]),
        ("r[1-2]n[1-2].ib", "1(x4)", [f"r{rack}n{node}.ib:2222" for rack in (1, 2) for node in (1, 2)]),
    ],
)
def test_slurms_ranges_are_spread_out(environ, nodes, tasks, expected):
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
def test_what_does_not_add_up_is_refused(environ, fault):
    environ(**{"SLURM_PROCID": 1, "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "2(x2)", **fault})
    with pytest.raises(eg.errors.InvalidArgumentError, match="Slurm"):
        eg.ClusterSpec.from_env()


def test_a_pod_is_the_task_of_its_ordinal_and_another_host_is_none(environ):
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
