"""Identities from torchrun and mpirun, alone and inside a scheduler's task."""

import json
import os
import socket

import pytest

import eagerly as eg
from eagerly.errors import FailedPreconditionError, InvalidArgumentError
from tests.cluster.environments import mpich, open_mpi, slurm_step, torchrun

HOST = socket.gethostname()
POD = {"HOSTNAME": "trainer-1", "KUBERNETES_SERVICE_HOST": "set by the cluster"}
SCRIPT = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 4}
ONLY_TASK, SECOND_NODE = slurm_step([[0]], 0), slurm_step([[0], [1]], 1)
each_launcher = pytest.mark.parametrize("launcher", [torchrun, open_mpi, mpich])


@pytest.mark.parametrize(
    ("variables", "run"),
    [
        (torchrun(3, 4), f"torchrun-none-{HOST}-29500"),
        (torchrun(3, 4) | {"TORCHELASTIC_RESTART_COUNT": 1}, f"torchrun-none-{HOST}-29500-restart1"),
        (torchrun(3, 4, nodes=2) | {"TORCHELASTIC_RESTART_COUNT": 1}, "torchrun-none-n0-29500-of-4"),
        (open_mpi(3, 4), "mpirun-1234"),
        (mpich(3, 4), "default"),
        (ONLY_TASK | torchrun(3, 4), "slurm-7.2.0"),
        (ONLY_TASK | open_mpi(3, 4), "slurm-7.2.0"),
        (ONLY_TASK | mpich(3, 4), "slurm-7.2.0"),
        (SECOND_NODE | torchrun(3, 4, nodes=2), "slurm-7.2.0"),
        (SECOND_NODE | mpich(3, 4, nodes=2), "slurm-7.2.0"),
        # The nodes of these launches may be in different Slurm steps, or outside any step.
        (ONLY_TASK | torchrun(3, 4, nodes=2), "torchrun-none-n0-29500-of-4"),
        (SECOND_NODE | open_mpi(3, 4, nodes=2), "mpirun-1234"),
        (SCRIPT | open_mpi(3, 4, nodes=2), "mpirun-1234"),
        (SCRIPT | torchrun(3, 4), f"slurm-7.batch.0-torchrun-none-{HOST}-29500"),
        (SECOND_NODE | mpich(3, 4), "slurm-7.2.0-task1"),
        (SECOND_NODE | open_mpi(1, 2, nodes=2) | torchrun(3, 4, nodes=2), "mpirun-1234"),
        (POD | torchrun(3, 4, nodes=2), "default"),
    ],
)
def test_the_innermost_launcher_numbers_the_tasks(environ, joined, variables, run):
    environ(**variables)
    assert joined() == ("/job:worker/task:3", run, 4)


@pytest.mark.parametrize(
    "variables",
    [
        torchrun(0, 1),
        {"PMI_RANK": 1, "PMI_SIZE": 2},
        {"RANK": 1, "LOCAL_RANK": 0, "WORLD_SIZE": 2},
        torchrun(3, 4) | {"SLURM_TASK_PID": os.getpid()},
    ],
    ids=["one rank", "pmi2", "exported by the script", "inherited from the submitter"],
)
def test_slurm_numbers_the_tasks_if_no_launcher_runs_several_per_slurm_task(environ, joined, variables):
    environ(**SECOND_NODE, **variables)
    assert joined() == ("/job:worker/task:1", "slurm-7.2.0", 2)


@each_launcher
@pytest.mark.parametrize("outer", [{}, ONLY_TASK], ids=["alone", "slurm"])
def test_a_launch_on_one_node_is_a_cluster_on_loopback(environ, launcher, outer):
    environ(**outer, **launcher(1, 2), EAGERLY_PORT=5000)
    assert eg.ServerDef.from_env() == eg.ServerDef({"worker": ["127.0.0.1:5000", "127.0.0.1:5001"]}, "worker", 1)


@each_launcher
def test_a_launch_on_several_nodes_has_a_cluster_only_if_it_matches_slurms(environ, launcher):
    environ(**SECOND_NODE, **launcher(1, 2, nodes=2))
    assert eg.ServerDef.from_env() == eg.ServerDef({"worker": ["n0:2222", "n1:2222"]}, "worker", 1)
    environ(**launcher(1, 4, nodes=2))
    for read in (eg.ServerDef.from_env, eg.ClusterSpec.from_env):
        with pytest.raises(InvalidArgumentError, match="--listen"):
            read()


def test_a_worker_with_an_address_registers_as_its_rank(environ, processes, coordinator, join):
    environ(**SECOND_NODE, **torchrun(3, 4, nodes=2), EAGERLY_COORDINATOR=coordinator.address)
    worker = processes.server("worker", "--listen", "127.0.0.1:0")
    assert join(run="slurm-7.2.0").members()["/job:worker/task:3"].address == worker.address


@each_launcher
def test_separate_launches_cannot_inherit_one_run(environ, joined, launcher):
    environ(**SECOND_NODE, **launcher(1, 2), EAGERLY_RUN="shared")
    with pytest.raises(FailedPreconditionError, match="claim the same tasks"):
        eg.Agent.from_env()
    assert joined(run="second") == ("/job:worker/task:1", "second", 2)


@pytest.mark.parametrize("outer", [ONLY_TASK | {"LOCAL_RANK": 0}, POD], ids=["slurm", "pod"])
def test_an_unknown_launcher_is_refused(environ, outer):
    environ(**outer, RANK=0, WORLD_SIZE=2)
    with pytest.raises(FailedPreconditionError, match="rank 0 of 2"):
        eg.Agent.from_env()


def tf_config(job, index):
    return json.dumps({"cluster": {"chief": ["a:1"], "worker": ["b:1", "c:1"]}, "task": {"type": job, "index": index}})


@each_launcher
def test_a_tf_config_that_ranks_inherited_is_refused(environ, launcher):
    environ(**launcher(1, 6, nodes=3), TF_CONFIG=tf_config("worker", 0))
    for read in (eg.Agent.from_env, eg.ServerDef.from_env):
        with pytest.raises(FailedPreconditionError, match="Unset TF_CONFIG"):
            read()


@each_launcher
def test_a_tf_config_for_each_rank_is_accepted(environ, launcher):
    for rank, task in enumerate([("chief", 0), ("worker", 0), ("worker", 1), ("evaluator", 0)]):
        environ(**launcher(rank, 4), TF_CONFIG=tf_config(*task))
        server_def = eg.ServerDef.from_env()
        assert (server_def.job_name, server_def.task_index) == task


def test_a_tasks_name_must_agree_with_torchruns_rank(environ, joined):
    environ(**torchrun(1, 2), EAGERLY_TASK="/job:trainer/task:0")
    with pytest.raises(FailedPreconditionError, match="Unset EAGERLY_TASK"):
        eg.Agent.from_env()
    environ(EAGERLY_TASK="/job:trainer/task:1")
    assert joined() == ("/job:trainer/task:1", "default", 1)


@each_launcher
def test_a_rank_beyond_the_size_is_refused(environ, launcher):
    environ(**launcher(2, 2))
    with pytest.raises(InvalidArgumentError, match="less than the size"):
        eg.Agent.from_env()
