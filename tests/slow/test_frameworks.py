"""JAX and torch code needs only the marker."""

import pytest


@pytest.mark.multiprocess(worker=3)
def test_torch_joins_from_the_environment(task):
    import os

    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    total = torch.tensor(task.index + 1)
    dist.all_reduce(total)
    assert total.item() == 6
    dist.destroy_process_group()


@pytest.mark.multiprocess(worker=2, env={"JAX_PLATFORMS": "cpu"})
def test_jax_joins_at_the_first_tasks_address(task):
    import jax

    address = task.cluster.as_dict()["worker"][0]
    jax.distributed.initialize(
        address, 2, task.index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    assert (jax.process_count(), jax.process_index()) == (2, task.index)
