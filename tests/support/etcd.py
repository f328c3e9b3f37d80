"""A real etcd cluster on loopback."""

import json
import subprocess

import eagerly as eg
from tests.support.waiting import eventually


class Etcd:
    def __init__(self, processes, size=3, *flags):
        self._processes, self._flags = processes, flags
        self._spec = eg.ClusterSpec.local({"clients": size, "peers": size})
        self.addresses, self._peers = self._spec.as_dict().values()
        self.members = [self.start(index) for index in range(size)]
        eventually(lambda: self.control("endpoint", "health").returncode == 0)

    def start(self, index):
        initial_cluster = ",".join(f"m{number}=http://{peer}" for number, peer in enumerate(self._peers))
        client, peer = f"http://{self.addresses[index]}", f"http://{self._peers[index]}"
        return self._processes.start(
            *("etcd", "--name", f"m{index}", "--initial-cluster", initial_cluster, *self._flags),
            *("--listen-client-urls", client, "--advertise-client-urls", client),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
        )

    def url(self, prefix):
        return f"etcd://{','.join(self.addresses)}/{prefix}"

    def control(self, *arguments):
        """Run an `etcdctl` command against the cluster, and return its CompletedProcess."""
        command = ["etcdctl", "--endpoints", ",".join(self.addresses), *arguments]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)

    def leader(self):
        return next(
            index for index, status in enumerate(self._statuses()) if status["leader"] == status["header"]["member_id"]
        )

    def free_space(self):
        """Compact, defragment and disarm the alarm, as a coordinator advises when etcd is full."""
        revision = self._statuses()[0]["header"]["revision"]
        for command in (["compact", "--physical", str(revision)], ["defrag", "--cluster"], ["alarm", "disarm"]):
            result = self.control(*command)
            assert result.returncode == 0, result.stderr

    def _statuses(self):
        return [member["Status"] for member in json.loads(self.control("endpoint", "status", "-w", "json").stdout)]
