"""Validates the manifests, and runs their commands as local processes in namespaces that resolve their host names."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.support.certificates import issue

DEPLOY = Path(__file__).parent.parent.parent / "deploy"
HOSTS = "localhost node n0 n1 n2 coordinator worker-0 worker-1 worker-1.worker " + " ".join(
    f"{name}-{index}.{name}" for name in ("coordinator", "etcd") for index in range(3)
)
ALONE = f"""
set -e
mount -t tmpfs none /run; mount -t tmpfs none /mnt; mkdir -p /mnt/state /run/secrets
echo "127.0.0.1 {HOSTS}" > hosts; mount --bind hosts /etc/hosts
hostname node; ip link set lo up
export PATH={os.path.dirname(sys.executable)}:$PATH
"""
CLIENT = """
import eagerly as eg, os, sys
tls = eg.TLS("/run/secrets/tls/ca.crt") if os.path.exists("/run/secrets/tls") else None
with eg.connect(wait_for={"worker": int(sys.argv[1])}, tls=tls) as ctx:
    workers = ctx.devices()[1:]
    print("ran on", *[float((eg.xp.ones(1, device=name) + 1).to_device(workers[0])) for name in workers])
"""


def run_alone(processes, script):
    (processes.folder / "client.py").write_text(CLIENT)
    process = processes.start(
        "unshare", "--mount", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-c", ALONE + script
    )
    assert process.finish() == 0, process.output
    return process.output


def in_background(arguments, environment):
    return shlex.join(["env", *map("=".join, environment.items()), "eagerly", *arguments]) + " &\n"


@pytest.mark.parametrize("variant", ["base", "etcd"])
def test_the_kubernetes_manifests_are_valid_and_their_commands_make_a_cluster(processes, tmp_path, variant):
    built = list(yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", DEPLOY / "kubernetes" / variant])))
    for resource in built:
        kubernetes_validate.validate(resource, "1.32", strict=True)
    tls = issue(tmp_path, *HOSTS.split())
    script = f"""
        mkdir /run/secrets/token /run/secrets/tls; echo secret > /run/secrets/token/token
        cp {tls.ca} /run/secrets/tls/ca.crt; cp {tls.cert} /run/secrets/tls/tls.crt
        cp {tls.key} /run/secrets/tls/tls.key
        etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 2> etcd.log &
    """
    probes = ""
    for resource in (manifest for manifest in built if manifest["kind"] == "StatefulSet"):
        (container,) = resource["spec"]["template"]["spec"]["containers"]
        pod = {"coordinator": "coordinator-0", "worker": "worker-1"}[resource["metadata"]["name"]]
        environment = {variable["name"]: variable.get("value", pod) for variable in container.get("env", [])}
        arguments = [argument.replace("$(POD_NAME)", pod) for argument in container["args"]]
        script += in_background(arguments, {**environment, "HOSTNAME": pod, "KUBERNETES_SERVICE_HOST": "set"})
        probe = container["livenessProbe"]["httpGet"]
        (port,) = [entry["containerPort"] for entry in container["ports"] if entry["name"] == probe["port"]]
        probes += f"curl -sSfk --noproxy '*' {probe['scheme']}://127.0.0.1:{port}{probe['path']}\n"
    client = f"EAGERLY_TOKEN=secret EAGERLY_COORDINATOR={environment['EAGERLY_COORDINATOR']} python client.py 1\n"
    assert {"ran on 2.0", "leading", "serving"} <= set(run_alone(processes, script + client + probes).splitlines())


def test_the_compose_file_is_valid_and_its_commands_make_a_cluster(processes):
    command = ["docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env={**os.environ, "EAGERLY_TOKEN": "secret"}))["services"]
    script = "".join(in_background(service["command"], service["environment"]) for service in services.values())
    client = "EAGERLY_TOKEN=secret EAGERLY_COORDINATOR=coordinator:7411 python client.py 2"
    assert "ran on 2.0 2.0" in run_alone(processes, script + client)


SLURM = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=node NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=node Default=YES State=UP
"""


def test_the_slurm_script_runs_a_job_on_a_real_slurm(processes, tmp_path):
    (tmp_path / "slurm.conf").write_text(SLURM)
    output = run_alone(
        processes,
        f"""
        ip address add 10.77.0.1/32 dev lo  # Slurm resolves no name on a host whose only address is 127.0.0.1.
        export SLURM_CONF=$PWD/slurm.conf; mkdir /run/state /run/spool; (umask 077; head -c 64 /dev/urandom > /run/key)
        munged --force --key-file /run/key --socket /run/munge.socket --pid-file /run/pid \
            --log-file /run/log --seed-file /run/seed
        slurmctld -D 2> controller.log & slurmd -D 2> node.log &
        until sinfo -h -o %t 2> /dev/null | grep -q idle; do sleep 0.2; done
        sbatch --wait --ntasks-per-node=2 --output job.log {DEPLOY}/slurm.sbatch python client.py 2 || echo failed
        cat job.log
        """,
    )
    assert "ran on 2.0 2.0" in output and "\nfailed" not in output, output
