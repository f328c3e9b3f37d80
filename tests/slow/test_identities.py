"""Slurm with three nodes, torchrun, Open MPI and MPICH start real processes, which report their task identities.

Everything runs in one set of namespaces, since Slurm takes seconds to start.
"""

import json

import pytest

from tests.slow.test_deploying import run_alone
from tests.support.processes import Processes

SLURM = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool/%n
SlurmdPidFile=/run/%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=n[0-2] NodeHostname=node NodeAddr=127.0.0.1 Port=[7001-7003] CPUs=4
PartitionName=all Nodes=n[0-2] Default=YES State=UP
"""
START = """
ip link add inner type veth peer name outer; ip link set inner up; ip link set outer up
ip address add 10.77.0.1/24 dev inner  # Neither Slurm nor Open MPI works on a host that has only loopback.
export SLURM_CONF=$PWD/slurm.conf OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none
mkdir -p /run/state /run/spool/n{0,1,2}; (umask 077; head -c 64 /dev/urandom > /run/key)
munged --force --key-file /run/key --socket /run/munge.socket --pid-file /run/pid \
    --log-file /run/log --seed-file /run/seed
slurmctld -D 2> controller.log &
for node in n0 n1 n2; do slurmd -D -N $node 2> $node.log & done
eagerly coordinator --state memory > coordinator.log 2>&1 &
until [ "$(sinfo -h -o %t 2> /dev/null)" = idle ]; do sleep 0.2; done
"""
REPORT = """
import json, os, sys
import eagerly as eg

with eg.Agent.from_env() as agent:
    agent.barrier("all", timeout=30)
    report = {"task": agent.task, "run": agent.run, "members": len(agent.members())}
try:
    report["cluster"] = eg.ServerDef.from_env().cluster.as_dict()["worker"]
except eg.errors.InvalidArgumentError:
    report["cluster"] = None
report |= {"rank": int(os.environ[sys.argv[1]]), "node": os.environ.get("SLURMD_NODENAME")}
with open("reports", "a") as file:
    file.write(json.dumps(report) + "\\n")
"""
TASK, TORCH = "python report.py SLURM_PROCID", "--nproc-per-node 2 report.py RANK"
OPEN_MPI, MPICH = "python report.py OMPI_COMM_WORLD_RANK", "python report.py PMI_RANK"
TWO_NODES = "--nnodes 2 --node-rank $SLURM_PROCID --master-addr 127.0.0.1"


def launch(folder, *commands, in_job=True):
    """Run the commands in sequence, and return each command's reports in order of rank."""
    (folder / "slurm.conf").write_text(SLURM)
    (folder / "report.py").write_text(REPORT)
    steps = "".join(f"{command} < /dev/null\nmv reports reports{number}\n" for number, command in enumerate(commands))
    (folder / "job").write_text(f"set -e\n{steps}")
    with Processes(folder) as processes:
        run_alone(processes, START + ("salloc -N3 -n12 bash job" if in_job else "bash job"))
    files = [(folder / f"reports{number}").read_text().splitlines() for number in range(len(commands))]
    return [sorted(map(json.loads, lines), key=lambda report: report["rank"]) for lines in files]


def check_tasks(reports, size):
    assert [report["task"] for report in reports] == [f"/job:worker/task:{rank}" for rank in range(size)]
    assert {(report["run"], report["members"]) for report in reports} == {(reports[0]["run"], size)}


def test_tasks_are_identified_under_every_slurm_distribution(tmp_path):
    flags = ["-n4 -m block", "-n5 -m cyclic", "-n7 -m plane=2", "-n3 --mpi=pmi2", "-n3 -m arbitrary -w n1,n0,n1"]
    *regular, arbitrary = launch(tmp_path, *(f"srun {flag} {TASK}" for flag in flags))
    for reports, size in zip(regular, [4, 5, 7, 3], strict=True):
        check_tasks(reports, size)
        for report in reports:
            assert [address.split(":")[0] for address in report["cluster"]] == [other["node"] for other in reports]
    check_tasks(arbitrary, 3)
    assert [report["cluster"] for report in arbitrary] == [None] * 3


def test_tasks_are_identified_under_each_launcher(tmp_path):
    commands = f"torchrun --standalone {TORCH}", f"mpirun.openmpi -n 2 {OPEN_MPI}", f"mpirun.mpich -n 2 {MPICH}"
    for reports in launch(tmp_path, *commands, in_job=False):
        check_tasks(reports, 2)
        assert [report["cluster"] for report in reports] == [["127.0.0.1:2222", "127.0.0.1:2223"]] * 2


@pytest.mark.parametrize(
    "sizes",
    [
        {f"srun -N1 -n1 torchrun --standalone {TORCH}": 2, f"srun -N2 -n2 sh -c 'torchrun {TWO_NODES} {TORCH}'": 4},
        {
            f"mpirun.openmpi -n 5 --map-by node {OPEN_MPI}": 5,
            f"mpirun.mpich -n 4 -ppn 2 {MPICH}": 4,
            f"srun -N1 -n1 mpirun.openmpi --mca ras ^slurm --mca plm isolated -n 2 {OPEN_MPI}": 2,
            f"srun -N1 -n1 mpirun.mpich -launcher fork -hosts localhost -n 2 {MPICH}": 2,
        },
    ],
    ids=["torchrun", "mpirun"],
)
def test_tasks_are_identified_under_launchers_inside_slurm(tmp_path, sizes):
    for reports, size in zip(launch(tmp_path, *sizes), sizes.values(), strict=True):
        check_tasks(reports, size)
