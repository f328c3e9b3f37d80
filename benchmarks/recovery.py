"""Compare the time from the kill of one rank of a DDP job to its next training step with torchrun."""

import contextlib
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from queue import Empty, SimpleQueue

import psutil

import eagerly as eg
from benchmarks.harness import IDLE_SAMPLE_S, MAX_IDLE_CORES, OFFLINE_ENVIRONMENT, OURS
from benchmarks.report import best_modes, faster, millis, row
from eagerly.processes.children import Child, python_environment
from eagerly.processes.node_launcher import STANDBY_DELAY_S
from eagerly_core.cluster.ports import PortReservation

SCRIPT = str(Path(__file__).parent / "contestants/ddp_training.py")
START_TIMEOUT_S = 90
RESTART_TIMEOUT_S = 15
EAGERLY = f"{sys.executable} -m eagerly run --max-restarts 99"
TORCHRUN_FLAGS = "--nnodes 2 --local-addr 127.0.0.1 --max-restarts 99 --monitor-interval 0.01"


class Job:
    """A running job of two ranks, with one launcher for each command. Leaving the `with` block stops it."""

    def __init__(self, commands):
        self._folder, self._steps, self._pids = tempfile.TemporaryDirectory(), SimpleQueue(), {}
        # Without the last variable, torchrun's restarted ranks read the addresses of their predecessors and fail.
        env = {**python_environment(), **OFFLINE_ENVIRONMENT, "OMP_NUM_THREADS": "1", "TMPDIR": self._folder.name}
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        program = [SCRIPT, f"{self._folder.name}/checkpoint"]
        self._launchers = [Child([*line.split(), *program], env, self._on_line, lambda _: None) for line in commands]

    def wait_for_new_ranks(self, timeout_s):
        """Wait until a new process of each rank has made a step, and return the time of the later step."""
        pids, times = {}, {}
        while len(pids) < 2:
            try:
                rank, pid, step_time, gradient = self._steps.get(timeout=timeout_s)
            except Empty:
                raise TimeoutError("\n".join(launcher.output for launcher in self._launchers)) from None
            if float(gradient) != 1.5:
                raise RuntimeError(f"Wrong result: the mean gradient is {gradient}.")
            if pid != self._pids.get(rank) and pid != pids.get(rank):
                pids[rank], times[rank] = pid, float(step_time)
        self._pids, self._started_at = pids, time.monotonic()
        return max(times.values())

    def recover_s(self):
        """Kill rank 1, and return the seconds until both ranks have made a step again."""
        time.sleep(max(self._started_at + STANDBY_DELAY_S - time.monotonic(), 0))
        _wait_until_idle()
        killed_at = time.monotonic()
        os.kill(int(self._pids["1"]), signal.SIGKILL)
        return self.wait_for_new_ranks(RESTART_TIMEOUT_S) - killed_at

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def stop(self):
        # torchrun's ranks are in process groups of their own, so killing the launcher's group would miss them.
        while self._launchers:
            launcher = self._launchers.pop()
            with contextlib.suppress(psutil.NoSuchProcess):
                descendants = psutil.Process(launcher.pid).children(recursive=True)
                launcher.kill()
                for process in descendants:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()

    def _on_line(self, line):
        if match := re.search(r"step: (\d) (\d+) (\S+) (\S+)", line):
            self._steps.put(match.groups())


def _wait_until_idle():
    """Wait until the benchmark's processes are idle, which means that any standby processes have imported torch."""

    def cpu_s():
        total = 0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:2])
        return total

    for _ in range(120):
        before = cpu_s()
        time.sleep(IDLE_SAMPLE_S)
        if cpu_s() - before < MAX_IDLE_CORES * IDLE_SAMPLE_S:
            return
    raise RuntimeError("The jobs never became idle.")


def _measure(modes, rounds):
    """Start a job for each mode, and return each system's median time to recover in its best mode.

    With the static rendezvous, a restarted rank may read its peer's old address and hang. A mode of torchrun that hangs
    is not measured further, and keeps the samples that it has completed.
    """
    samples = defaultdict(list)
    with contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(Job(commands)) for name, commands in modes.items()}
        for job in jobs.values():
            job.wait_for_new_ranks(START_TIMEOUT_S)
        for _ in range(rounds):
            for name, job in list(jobs.items()):
                try:
                    samples[name].append(job.recover_s())
                except TimeoutError:
                    if name == OURS:
                        raise
                    print(f"{name} hung after a restart.", flush=True)
                    jobs.pop(name).stop()
    for name, seconds in samples.items():
        print(f"{name}: {', '.join(map(millis, seconds))}", flush=True)
    return best_modes({name: statistics.median(seconds) for name, seconds in samples.items() if seconds})


def _torchrun_modes(module_and_flags, ports):
    """Return the commands of two nodes for each of torchrun's two rendezvous back ends."""
    base = f"{sys.executable} -m {module_and_flags} {TORCHRUN_FLAGS}"
    ports += [static := PortReservation(), c10d := PortReservation()]
    return {
        "torchrun/static": [f"{base} --rdzv-endpoint {static.address} --node-rank {rank}" for rank in range(2)],
        "torchrun/c10d": [f"{base} --rdzv-backend c10d --rdzv-endpoint {c10d.address} --rdzv-id job"] * 2,
    }


def recovery():
    ports = []  # The ports stay reserved for as long as this list exists.
    with eg.Coordinator() as coordinator:
        ours = f"{EAGERLY} --nnodes 2 -n 1 --coordinator {coordinator.address}"
        spawning = _torchrun_modes("torch.distributed.run", ports)
        seconds = _measure({OURS: [f"{ours} --run plain {sys.executable}"] * 2, **spawning}, rounds=3)
        yield row("a kill to the next step, in new processes", seconds, millis, faster(1, seconds, "torchrun"))

        preloading = f"{ours} --run preloading --preload torch,torch._dynamo {sys.executable}"
        forking = _torchrun_modes("benchmarks.contestants.preloaded_torchrun --run-path --start-method fork", ports)
        seconds = _measure({OURS: [preloading] * 2, **forking}, rounds=5)
        yield row("the same, with torch imported beforehand", seconds, millis, faster(1, seconds, "torchrun"))


TABLES = [recovery]
