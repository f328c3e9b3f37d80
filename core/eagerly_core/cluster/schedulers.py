"""The cluster and the task that Slurm, or a Kubernetes StatefulSet, describes in the environment."""

import itertools
import os
import re
from collections.abc import Iterator

from eagerly_core import environment
from eagerly_core.errors import InvalidArgumentError

JOB = "worker"
PORT = "EAGERLY_PORT"
DEFAULT_PORT = 2222
MAX_TASKS = 100_000


def task() -> str | None:
    index = _own_index()
    return None if index is None else f"/job:{JOB}/task:{index}"


def run_name(given: str | None) -> str:
    """Under Slurm, each step and each restart of a job is a run of its own, unless one is named."""
    job, step, restarts = (os.environ.get(f"SLURM_{it}") for it in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    is_named = given or os.environ.get(environment.RUN)
    return f"slurm-{job}.{step or 'batch'}.{restarts or 0}" if job and not is_named else environment.run(given)


def read() -> tuple[dict[int, str], int] | None:
    """The addresses of the job's tasks, and this one's index. A pod knows only itself."""
    index, port = _own_index(), _number(PORT, DEFAULT_PORT)
    if index is None:
        return None
    if "SLURM_PROCID" not in os.environ:
        return {index: f"{os.environ['HOSTNAME']}:{port}"}, index
    hosts = list(itertools.islice(_expand_hosts(_slurm("STEP_NODELIST", "JOB_NODELIST", "NODELIST")), MAX_TASKS))
    counts = _expand_counts(_slurm("STEP_TASKS_PER_NODE", "TASKS_PER_NODE"), len(hosts))
    if len(counts) != len(hosts) or sum(counts) > MAX_TASKS:
        raise InvalidArgumentError(f"Slurm's lists of nodes and of their tasks disagree, or have over {MAX_TASKS:,}.")
    places = [(node, slot) for node, count in enumerate(counts) for slot in range(count)]
    if index < len(places) and places[index][0] != _number("SLURM_NODEID", places[index][0]):
        raise InvalidArgumentError("Slurm did not fill one node after another. Pass --distribution=block to srun.")
    return {at: f"{hosts[node]}:{port + slot}" for at, (node, slot) in enumerate(places)}, index


def _own_index() -> int | None:
    if "SLURM_PROCID" in os.environ:
        return _number("SLURM_PROCID", 0)
    pod = re.fullmatch(r".+-([0-9]{1,4})", os.environ.get("HOSTNAME", ""))  # A Deployment's suffix has five characters.
    return int(pod[1]) if pod and "KUBERNETES_SERVICE_HOST" in os.environ else None


def _number(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise InvalidArgumentError(f"{name} is {text!r}. Set it to a number.")
    return int(text)


def _slurm(*names: str) -> str:
    return next(filter(None, (os.environ.get(f"SLURM_{name}") for name in names)), "")


def _expand_hosts(text: str) -> Iterator[str]:
    """Such as `login,gpu[01-03,7]-rack[1-2]`."""
    pattern = r"(?:[\w.-]|\[[0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*\])+"
    if not re.fullmatch(f"{pattern}(?:,{pattern})*", text):
        raise InvalidArgumentError(f"Slurm's list of nodes is {text!r}, which is not like 'node[01-04,7],other'.")
    for host in re.findall(pattern, text):
        pieces = re.split(r"[][]", host)
        choices = [_expand_numbers(it) if at % 2 else [it] for at, it in enumerate(pieces)]
        yield from map("".join, itertools.product(*choices))


def _expand_numbers(text: str) -> list[str]:
    spans = [(it.partition("-")[0], it.rpartition("-")[2]) for it in text.split(",")]
    return [str(it).zfill(len(first)) for first, last in spans for it in range(int(first), int(last) + 1)[:MAX_TASKS]]


def _expand_counts(text: str, nodes: int) -> list[int]:
    """Such as `2(x3),1`. With none, the tasks are spread evenly."""
    if not text:
        each, more = divmod(_number("SLURM_NTASKS", nodes), nodes or 1)
        return [each + (node < more) for node in range(nodes)]
    groups = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", text)
    return [int(count) for count, times in groups for _ in range(min(int(times or 1), MAX_TASKS))]
