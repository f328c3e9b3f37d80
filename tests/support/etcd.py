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
        self.members = [self.start(at) for at in range(size)]
        eventually(lambda: self.control("endpoint", "health").returncode == 0)

    def start(self, at):
        everyone = ",".join(f"m{number}=http://{peer}" for number, peer in enumerate(self._peers))
        client, peer = f"http://{self.addresses[at]}", f"http://{self._peers[at]}"
        return self._processes.start(
            *("etcd", "--name", f"m{at}", "--initial-cluster", everyone, *self._flags),
            *("--listen-client-urls", client, "--advertise-client-urls", client),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
        )

    def url(self, prefix):
        return f"etcd://{','.join(self.addresses)}/{prefix}"

    def control(self, *arguments):
        command = ["etcdctl", "--endpoints", ",".join(self.addresses), *arguments]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)

    def leader(self):
        return next(
            at for at, status in enumerate(self._statuses()) if status["leader"] == status["header"]["member_id"]
        )

    def make_room(self):
        """Follows the advice that a coordinator gives when etcd is full."""
        revision = self._statuses()[0]["header"]["revision"]
        for command in (["compact", "--physical", str(revision)], ["defrag", "--cluster"], ["alarm", "disarm"]):
            result = self.control(*command)
            assert result.returncode == 0, result.stderr

    def _statuses(self):
        return [member["Status"] for member in json.loads(self.control("endpoint", "status", "-w", "json").stdout)]
