"""The variables that schedulers and launchers set. tests/slow/test_identities.py runs the real programs."""


def slurm_step(layout, task):
    """Return the variables of one task in step 2 of Slurm job 7. `layout` lists the tasks of each node."""
    node = next(node for node, tasks in enumerate(layout) if task in tasks)
    return {
        "SLURM_JOB_ID": 7,
        "SLURM_STEP_ID": 2,
        "SLURM_STEP_NODELIST": f"n[0-{len(layout) - 1}]",
        "SLURM_STEP_TASKS_PER_NODE": ",".join(str(len(tasks)) for tasks in layout),
        "SLURM_PROCID": task,
        "SLURM_NODEID": node,
        "SLURM_LOCALID": layout[node].index(task),
        "SLURM_GTIDS": ",".join(map(str, layout[node])),
        "SLURMD_NODENAME": f"n{node}",
    }


def torchrun(rank, size, nodes=1):
    return {
        "TORCHELASTIC_RUN_ID": "none",
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": rank % (size // nodes),
        "LOCAL_WORLD_SIZE": size // nodes,
        "GROUP_WORLD_SIZE": nodes,
        "MASTER_ADDR": "n0",
        "MASTER_PORT": 29500,
    }


def open_mpi(rank, size, nodes=1):
    return {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": size,
        "OMPI_COMM_WORLD_LOCAL_SIZE": size // nodes,
        "PMIX_NAMESPACE": 1234,
    }


def mpich(rank, size, nodes=1):
    return {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALNRANKS": size // nodes}
