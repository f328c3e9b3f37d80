"""`isolate_network=True` and partitions. These tests need iproute2, util-linux and user namespaces."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import eagerly as eg
from eagerly.testing import MultiProcessRunner, Pool
from tests.support.arrays import W0, W1, W2
from tests.support.waiting import eventually

MANUAL = Path(__file__).parents[2] / "docs/faults.md"

# Inside this user namespace, a process has an ordinary user's id and no privileges.
AS_ORDINARY_USER = ["unshare", "--map-user=1234", "--map-group=1234"]
# The limit applies only inside the new user namespace.
NO_NAMESPACES = ["unshare", "--map-root-user", "sh", "-c", 'echo 0 >/proc/sys/user/max_net_namespaces; exec "$@"', "-"]


def machine_network():
    """Describe the interfaces, routes, rules and named namespaces of the machine's own network."""
    commands = "link show\nroute show table all\nrule show\nnetns list"
    return subprocess.run(["ip", "-batch", "-"], input=commands, text=True, capture_output=True, check=True).stdout


def test_each_kind_of_partition_cuts_exactly_its_links_and_ends_with_the_pools_call():
    def delivered_datagrams(task, arguments, options):
        """Return the tasks whose datagram arrives here during a partition. A later one marks the end of each sender."""
        addresses = [(host, int(port)) for host, port in (a.split(":") for a in task.cluster.as_dict()["worker"])]
        assert socket.gethostbyname(socket.gethostname()) == addresses[task.index][0]
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.bind(addresses[task.index])

            def send_to_all(message):
                for address in addresses:
                    udp.sendto(message, address)

            for sender in range(3):
                task.agent.barrier("turn")
                if sender == task.index:
                    for call in arguments:
                        task.runner.partition(*call, **options)
                    send_to_all(b"%d" % sender)
                    task.runner.heal()
                    send_to_all(b"end")
            received = []
            while received.count(b"end") < 3:
                received.append(udp.recv(16))
        return "".join(sorted(message.decode() for message in received if message != b"end"))

    def reaches_the_coordinator(task):
        """Return whether each of the coordinator's two ports accepts a connection while this task is cut off."""

        def accepts(variable, timeout):
            host, port = os.environ[variable].split(":")
            try:
                socket.create_connection((host, int(port)), timeout).close()
            except TimeoutError:
                return False
            return True

        if task.index != 0:
            return None
        variables = ["EAGERLY_COORDINATOR", "JAX_COORDINATOR_ADDRESS"]
        task.runner.partition(W0, keep_coordinator=True)
        kept = [accepts(variable, timeout=30) for variable in variables]
        task.runner.partition(W0, [])  # The pool heals this partition, or the next call could not start.
        return kept, [accepts(variable, timeout=0.3) for variable in variables]

    def misuse(task):
        for arguments, message in [([[]], "is empty"), ([W0, [W0]], "both sides"), (["/job:ps/task:0"], "not one of")]:
            with pytest.raises(eg.errors.InvalidArgumentError, match=message):
                task.runner.partition(*arguments)
        with pytest.raises(TypeError, match="named by a string"):
            task.runner.partition([0])

    with Pool({"worker": 3}, isolate_network=True) as pool:

        def senders(*arguments, **options):
            return list(pool.run(delivered_datagrams, args=[arguments, options]).values())

        assert pool.run(reaches_the_coordinator)[W0] == ([True, True], [False, False])
        assert senders() == ["012", "012", "012"]
        assert senders([W0]) == ["0", "12", "12"]
        assert senders([[W0, W1], [W2]]) == ["01", "01", "2"]
        assert senders([W0, W1], keep_coordinator=True) == ["02", "12", "012"]
        assert senders([W0, W1], [W1, W0], [W1, W2]) == ["02", "1", "02"]
        pool.run(misuse)


def test_a_task_keeps_its_address_across_a_restart_and_the_runner_releases_its_namespaces():
    def report_address(task):
        task.agent.insert(f"address/{task.incarnation}", socket.gethostname())
        task.agent.get("stop")

    def namespace_descriptors():
        links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        return [link for link in links if re.search(r"(net|uts|user):\[", link)]

    with MultiProcessRunner(report_address, {"worker": 1}, isolate_network=True) as runner:
        first = runner.agent.get("address/1")
        runner.partition(W0)
        runner.restart(W0)
        runner.heal()
        assert runner.agent.get("address/2") == first == b"198.18.0.1"
        assert namespace_descriptors()
        with pytest.raises(eg.errors.FailedPreconditionError, match="run_in_parent cannot be used"):
            runner.run_in_parent(W0)
        runner.agent.insert("stop", "")
        runner.join()
        with pytest.raises(eg.errors.FailedPreconditionError, match="already been joined"):
            runner.partition(W0)
    assert not namespace_descriptors()


PARTITIONED_FOREVER = """
import os, signal
import eagerly as eg

def body(task):
    task.runner.partition(task.name)
    print("task", os.getpid(), os.getuid(), os.getgid(), os.readlink("/proc/self/ns/net"))
    signal.pause()

eg.testing.run(body, {"worker": 1}, isolate_network=True)
"""


def test_an_ordinary_user_can_partition_and_a_killed_parent_leaves_nothing(processes, tmp_path_factory):
    before, temporary = machine_network(), tmp_path_factory.mktemp("t")
    parent = processes.start(*AS_ORDINARY_USER, sys.executable, "-c", PARTITIONED_FOREVER, TMPDIR=str(temporary))
    pid, user, group, namespace = parent.expect(r"task (\d+) (\d+) (\d+) (\S+)").groups()
    assert (user, group) == ("1234", "1234") and namespace != os.readlink("/proc/self/ns/net")
    assert machine_network() == before
    descendants = psutil.Process(parent.pid).children(recursive=True)
    assert int(pid) in [process.pid for process in descendants]

    parent.kill()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(has_ended, descendants)))
    assert machine_network() == before
    assert namespace not in Path("/proc/self/mountinfo").read_text()
    assert not list(temporary.iterdir())


def test_a_system_without_namespaces_and_a_network_that_is_too_large_get_clear_errors(processes):
    parent = processes.start(*NO_NAMESPACES, sys.executable, "-c", PARTITIONED_FOREVER)
    parent.expect("FailedPreconditionError: This system does not allow the network namespaces.*unshare.*--privileged")
    with pytest.raises(eg.errors.ResourceExhaustedError, match="at most 250 tasks"):
        eg.testing.run(print, {"worker": 251}, isolate_network=True)


def test_a_partition_stalls_gloo_until_it_heals():
    def body(task):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
        task.agent.barrier("connected")
        if task.index == 0:
            task.runner.partition(W0, W1, keep_coordinator=True)
        task.agent.barrier("cut")
        total = torch.tensor([task.index + 1])
        work = dist.all_reduce(total, async_op=True)
        task.agent.barrier("sent")
        with pytest.raises(TimeoutError):
            task.agent.get("never", timeout=1)
        assert not work.is_completed()
        task.agent.barrier("checked")
        task.runner.heal()
        work.wait()
        dist.barrier()
        return int(total)

    assert eg.testing.run(body, {"worker": 2}, isolate_network=True) == {W0: 3, W1: 3}


def test_jax_runs_a_collective_between_isolated_tasks():
    def body(task):
        import jax
        from jax.experimental import multihost_utils

        jax.distributed.initialize(**task.jax_options)
        return multihost_utils.process_allgather(jax.numpy.asarray(task.index)).tolist()

    assert eg.testing.run(body, {"worker": 2}, isolate_network=True) == {W0: [0, 1], W1: [0, 1]}


MARKED_TESTS = """
import os, psutil, socket

W1 = "/job:worker/task:1"

def pause_partition_and_kill(task):
    if task.index == 1:
        task.agent.insert("pid", str(os.getpid()))
        task.agent.get("never")
    other = psutil.Process(int(task.agent.get("pid")))
    address = ("198.18.0.2", 9)  # Nothing listens there, so the host refuses a connection that reaches it.
    task.runner.pause(W1)
    assert other.status() == psutil.STATUS_STOPPED
    task.runner.resume(W1)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    task.runner.partition(W1)
    with pytest.raises(TimeoutError):
        socket.create_connection(address, timeout=0.2)
    task.runner.kill(W1)
    assert not other.is_running()

@pytest.mark.eagerly(worker=2, isolate_network=True)
def test_in_new_processes(task):
    pause_partition_and_kill(task)

@pytest.mark.multiprocess(worker=2, isolate_network=True)
def test_under_the_other_marker(task):
    pause_partition_and_kill(task)

@pytest.mark.eagerly(worker=2, isolate_network=True, pool=True)
class TestInAPool:
    def test_a_restart(self, task):
        if task.index == 1 and task.incarnation == 1:
            task.runner.restart(task.name)
        assert task.incarnation == task.index + 1

    def test_a_kill(self, task):
        pause_partition_and_kill(task)

    def test_nothing_remains(self, task):
        task.agent.barrier("both")
"""


def test_the_manuals_examples_pass_and_so_do_faults_under_both_markers(processes):
    *tests, script = re.findall(r"```py\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (processes.folder / "test_manual.py").write_text("\n".join([*tests, MARKED_TESTS]))
    # Every task would otherwise import all the installed plugins.
    command = [sys.executable, "-m", "pytest", "-v", "-p", "eagerly.pytest_plugin", "test_manual.py"]
    suite = processes.start(*command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    suite.expect(r" 8 passed")
    assert suite.finish() == 0, suite.output
    processes.output_of(script)
