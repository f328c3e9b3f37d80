"""Reads the environment variables that torchrun and mpirun give to the processes that they start."""

import os
import socket
from dataclasses import dataclass

from eagerly_core import environment
from eagerly_core.cluster import slurm
from eagerly_core.errors import InvalidArgumentError

TORCHRUN = "torchrun"
MPIRUN = "mpirun"


@dataclass(frozen=True)
class LauncherRank:
    """What one launcher says about this process.

    Attributes:
        launcher: `TORCHRUN` or `MPIRUN`.
        rank: This process's number among all processes of the launch.
        size: The number of processes in the launch.
        local_size: The number of them on this node.
        nodes: The number of nodes, or None if the launcher does not say.
        name: A string that all ranks share and that differs between concurrent launches, if the launcher offers one.
        restarts: How often the launcher has restarted the ranks. It is 0 unless all ranks are sure to agree on it.
    """

    launcher: str
    rank: int
    size: int
    local_size: int
    nodes: int | None
    name: str | None
    restarts: int = 0


def launches() -> list[LauncherRank]:
    """Return the launches that this process belongs to, from the outermost to the innermost.

    The variables do not record the order. It is common for mpirun to start one torchrun on each node, and the
    reverse has no use, so torchrun counts as the inner one.

    Raises:
        InvalidArgumentError: A launcher's variables are incomplete or contradict each other.
    """
    # If Slurm started this process directly, any launcher's variables only leaked from the shell that submitted it.
    if slurm.started_this_process():
        return []
    return [launch for launch in (_open_mpi() or _mpich(), _torchrun()) if launch]


def _torchrun() -> LauncherRank | None:
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    if not run_id:
        return None
    rank, size = _rank_and_size("RANK", "WORLD_SIZE")
    local_size = environment.number("LOCAL_WORLD_SIZE", size)
    # The run id is "none" unless the user sets it, so the master's address is needed to tell launches apart.
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if local_size >= size:
        name = f"torchrun-{run_id}-{socket.gethostname()}-{port}"
        restarts = environment.number("TORCHELASTIC_RESTART_COUNT", 0)
        return LauncherRank(TORCHRUN, rank, size, local_size=size, nodes=1, name=name, restarts=restarts)
    # Each node counts only the restarts that its own ranks caused, so that count cannot be part of a shared name.
    nodes = environment.number("GROUP_WORLD_SIZE", 0) or None
    return LauncherRank(TORCHRUN, rank, size, local_size, nodes, f"torchrun-{run_id}-{host}-{port}-of-{size}")


def _open_mpi() -> LauncherRank | None:
    if not os.environ.get("OMPI_COMM_WORLD_RANK"):
        return None
    rank, size = _rank_and_size("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    local_size = environment.number("OMPI_COMM_WORLD_LOCAL_SIZE", size)
    namespace = os.environ.get("PMIX_NAMESPACE")
    name = f"mpirun-{namespace}" if namespace else None
    return LauncherRank(MPIRUN, rank, size, local_size, nodes=1 if local_size == size else None, name=name)


def _mpich() -> LauncherRank | None:
    """Read the variables of Hydra, which is the mpirun of MPICH and of the libraries derived from it."""
    if not (os.environ.get("PMI_RANK") or os.environ.get("MPI_LOCALNRANKS")):
        return None
    rank, size = _rank_and_size("PMI_RANK", "PMI_SIZE")
    local_size = environment.number("MPI_LOCALNRANKS", 0)
    if not local_size and slurm.is_present() and (rank, size) == (slurm.task_index(), slurm.task_count()):
        return None  # `srun --mpi=pmi2` sets PMI_RANK and PMI_SIZE itself.
    return LauncherRank(MPIRUN, rank, size, local_size or 1, nodes=1 if local_size == size else None, name=None)


def _rank_and_size(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = environment.number(rank_name), environment.number(size_name)
    if not rank < size <= slurm.MAX_TASKS:
        raise InvalidArgumentError(
            f"{rank_name} is {rank} and {size_name} is {size}. "
            f"The rank must be less than the size, and the size at most {slurm.MAX_TASKS:,}."
        )
    return rank, size
