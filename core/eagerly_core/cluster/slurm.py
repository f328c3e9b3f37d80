"""Reads Slurm's environment variables: which task this process is, and on which node every task runs.

A Slurm job is an allocation of nodes, and a step is one call of srun within it. The job's script is the batch script or
salloc's shell, which runs once and makes those calls.

Slurm tells each task its own number, the step's nodes and how many tasks each node has. It lists the task numbers
only for the task's own node, so those of the other nodes are computed from SLURM_DISTRIBUTION. The computed layout
is then checked against everything that Slurm says about this node.
"""

import itertools
import math
import os
import re

from eagerly_core import environment
from eagerly_core.errors import InvalidArgumentError

MAX_TASKS = 100_000

# Slurm reserves the step numbers from here up for steps that srun did not start, such as salloc's shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_NUMBERS = r"[0-9]{1,10}(?:-[0-9]{1,10})?"
_HOST_PATTERN = rf"(?:[\w.-]|\[{_NUMBERS}(?:,{_NUMBERS})*\])+"
_COUNT = r"([0-9]{1,10})(?:\(x([0-9]{1,10})\))?"
_USE_BLOCKS = "Pass --distribution=block to srun, or start workers with --listen and find them through a coordinator."


def is_present() -> bool:
    """Return whether Slurm started this process or one of its ancestors, as a task or as a job's script."""
    return bool(_variable("PROCID"))


def is_job_script() -> bool:
    """Return whether this process belongs to a batch script or to salloc's shell, and not to a step of srun.

    Slurm sets SLURM_PROCID=0 there too, although the script runs only once however many tasks the job has.
    """
    is_in_step = environment.number("SLURM_STEP_ID", _FIRST_SPECIAL_STEP) < _FIRST_SPECIAL_STEP
    return is_present() and bool(_variable("JOB_ID")) and not is_in_step and task_index() == 0


def started_this_process() -> bool:
    """Return whether Slurm started this very process, so that no launcher can be between the two."""
    return _variable("TASK_PID") == str(os.getpid())


def task_index() -> int:
    """Return this task's number in its step."""
    return environment.number("SLURM_PROCID")


def task_count() -> int | None:
    """Return the number of tasks in the step, or in the job for a job's script. Return None if Slurm does not say."""
    if counts := _step_or_job("TASKS_PER_NODE", "TASKS_PER_NODE"):
        return sum(_expand_counts(counts))
    # SLURM_NTASKS comes last, because `srun --preserve-env` leaves the job's value in it.
    name = "SLURM_STEP_NUM_TASKS" if _variable("STEP_NUM_TASKS") and not is_job_script() else "SLURM_NTASKS"
    return environment.number(name, 0) or None


def run_name() -> str | None:
    """Return a name for the run, which is the namespace that the tasks share in eagerly's coordinator.

    The name differs for each Slurm job, step and restart of a job. Outside a job, the result is None.
    """
    job, step, restarts = _variable("JOB_ID"), _variable("STEP_ID"), _variable("RESTART_COUNT")
    return f"slurm-{job}.{step or 'batch'}.{restarts or 0}" if job else None


def task_addresses() -> dict[int, str]:
    """Return the address of each task by its number. The tasks of one node take consecutive ports.

    Raises:
        InvalidArgumentError: The variables do not determine the layout, or they contradict each other.
    """
    hosts = _expand_hosts(_step_or_job("NODELIST", "JOB_NODELIST") or _variable("NODELIST"))
    if text := _step_or_job("TASKS_PER_NODE", "TASKS_PER_NODE"):
        counts = _expand_counts(text)
    else:
        per_node, remainder = divmod(task_count() or len(hosts), len(hosts))
        counts = [per_node + (node < remainder) for node in range(len(hosts))]
    _check_size(sum(counts))
    if len(counts) != len(hosts):
        raise InvalidArgumentError(
            f"Slurm lists {len(hosts)} nodes, but gives task counts for {len(counts)}. "
            "Check that nothing overwrites the SLURM_ variables."
        )
    layout = _distribute(counts)
    if not is_job_script():
        _check_own_node(hosts, layout)
    port = environment.first_port()
    return {
        task: f"{host}:{port + slot}"
        for host, tasks in zip(hosts, layout, strict=True)
        for slot, task in enumerate(tasks)
    }


def _distribute(counts: list[int]) -> list[list[int]]:
    """Return each node's task numbers. Slurm visits the nodes in turn, and gives each a group of consecutive tasks."""
    group_size = MAX_TASKS if len(counts) == 1 else _group_size()
    layout: list[list[int]] = [[] for _ in counts]
    numbers = itertools.count()
    unfilled = list(range(len(counts)))
    while unfilled:
        for node in unfilled:
            layout[node].extend(itertools.islice(numbers, min(group_size, counts[node] - len(layout[node]))))
        unfilled = [node for node in unfilled if len(layout[node]) < counts[node]]
    return layout


def _group_size() -> int:
    """Return how many consecutive tasks a node gets in one turn, under the step's distribution."""
    # In a value such as "block:cyclic,pack", only the first word concerns nodes. The rest is about sockets and cores.
    method = re.split("[:,]", _variable("DISTRIBUTION").lower())[0]
    if method in ("", "*", "block"):
        return MAX_TASKS
    if method == "cyclic":
        return 1
    if method == "plane" and (size := environment.number("SLURM_DIST_PLANESIZE", 0)):
        return size
    raise InvalidArgumentError(
        f"Slurm's distribution is {method!r}, and its variables do not say where the other tasks run. {_USE_BLOCKS}"
    )


def _check_own_node(hosts: list[str], layout: list[list[int]]) -> None:
    """Raise InvalidArgumentError unless the layout agrees with what Slurm says about this task and its node."""
    index = task_index()
    node = next((node for node, tasks in enumerate(layout) if index in tasks), None)
    if node is None:
        raise InvalidArgumentError(f"SLURM_PROCID is {index}, but Slurm lists only {sum(map(len, layout))} tasks.")
    computed = {
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(layout[node].index(index)),
        "SLURM_GTIDS": ",".join(map(str, layout[node])),
        "SLURMD_NODENAME": hosts[node],
    }
    for name, value in computed.items():
        if (actual := os.environ.get(name)) and actual != value:
            raise InvalidArgumentError(
                f"Slurm's distribution implies {name}={value} for task {index}, but it is {actual}. {_USE_BLOCKS}"
            )


def _variable(name: str) -> str:
    return os.environ.get(f"SLURM_{name}", "")


def _step_or_job(step_name: str, job_name: str) -> str:
    """Return SLURM_STEP_<step_name>, or else SLURM_<job_name>.

    A job's script always gets the second, because its step variables describe the script and not the job's tasks.
    """
    return ("" if is_job_script() else _variable(f"STEP_{step_name}")) or _variable(job_name)


def _check_size(size: int) -> None:
    if size > MAX_TASKS:
        raise InvalidArgumentError(f"Slurm lists more nodes or tasks than the limit of {MAX_TASKS:,}.")


def _expand_hosts(text: str) -> list[str]:
    """Expand a host list such as `login,gpu[01-03,7]-rack[1-2]`."""
    if not re.fullmatch(f"{_HOST_PATTERN}(?:,{_HOST_PATTERN})*", text):
        raise InvalidArgumentError(f"Slurm's list of nodes is {text!r}, which is not like 'node[01-04,7],other'.")
    hosts: list[str] = []
    for pattern in re.findall(_HOST_PATTERN, text):
        pieces = re.split(r"[][]", pattern)  # Every second piece was inside brackets.
        choices = [_expand_numbers(piece) if position % 2 else [piece] for position, piece in enumerate(pieces)]
        _check_size(len(hosts) + math.prod(map(len, choices)))
        hosts.extend(map("".join, itertools.product(*choices)))
    return hosts


def _expand_numbers(text: str) -> list[str]:
    """Expand ranges such as `01-03,7`, and keep their leading zeros."""
    numbers: list[str] = []
    for span in text.split(","):
        first, last = span.partition("-")[0], span.rpartition("-")[2]
        if int(last) < int(first):
            raise InvalidArgumentError(f"Slurm's list of nodes has the range {span!r}, which ends before it starts.")
        _check_size(len(numbers) + int(last) - int(first) + 1)
        numbers.extend(str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
    return numbers


def _expand_counts(text: str) -> list[int]:
    """Expand task counts such as `2(x3),1` to one count for each node."""
    if not re.fullmatch(f"{_COUNT}(?:,{_COUNT})*", text):
        raise InvalidArgumentError(f"Slurm's list of task counts is {text!r}, which is not like '2(x3),1'.")
    counts: list[int] = []
    for count, repeats in re.findall(_COUNT, text):
        _check_size(len(counts) + int(repeats or 1))
        counts += [int(count)] * int(repeats or 1)
    return counts
