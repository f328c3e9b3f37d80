"""Multi-process tests of JAX and torch code need only a marker."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.processes import EAGERLY


def test_the_manuals_fixtures_connect_torch_and_jax(processes):
    page = (Path(__file__).parents[2] / "docs/testing.md").read_text()
    (processes.folder / "test_manual.py").write_text(re.search(r"(?s)```py\n(.*?)```", page)[1])
    run = processes.start(sys.executable, "-m", "pytest", GLOO_SOCKET_IFNAME="lo", JAX_PLATFORMS="cpu")
    assert run.finish() == 0 and "3 passed" in run.output, run.output


@pytest.mark.multiprocess(worker=2, env={"JAX_PLATFORMS": "cpu"})
def test_jax_joins_from_the_tasks_options(task):
    import jax

    jax.distributed.initialize(**task.jax_options)
    assert (jax.process_count(), jax.process_index()) == (2, task.index)
    task.agent.barrier("its own agent is still a member")


def test_the_launcher_starts_a_jax_job(processes):
    code = """
import os, jax
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
jax.distributed.initialize(num_processes=size, process_id=rank, cluster_detection_method="deactivate")
print("devices", jax.device_count())
"""
    job = processes.start(*EAGERLY, "run", "-n", 2, "--", sys.executable, "-c", code, JAX_PLATFORMS="cpu")
    assert (job.finish(), job.output.count("devices 2")) == (0, 2), job.output


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("name", ["jax.numpy", "tensorflow", "torch"])
def test_eagerly_and_a_framework_can_be_imported_in_either_order(processes, name, is_first):
    framework_code = f"import {name} as theirs; print('theirs', float(theirs.ones(2)[0]))"
    eagerly_code = """
with eg.Coordinator(stock_listen="127.0.0.1:0", stock_jobs={"worker": 1}) as coordinator:
    with eg.Server(eg.ServerDef({"worker": ["127.0.0.1:0"]}, "worker"), coordinator=coordinator.address):
        with eg.connect(coordinator.address) as ctx:
            print("ours", float(eg.xp.ones(2, dtype=eg.xp.bfloat16, device="/job:worker")[0]), ctx.agent.increment("a"))
"""
    output = processes.output_of(
        "\n".join([framework_code, eagerly_code] if is_first else [eagerly_code, framework_code, eagerly_code]),
        JAX_PLATFORMS="cpu",
    )
    assert "theirs 1.0" in output and output.endswith("ours 1.0 1\n")
