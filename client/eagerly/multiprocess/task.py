"""Task: what a function gets to know of the process that it runs in."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from eagerly_coordination.agent.blocking import Agent
from eagerly_core.cluster.names import TaskName
from eagerly_core.cluster.spec import ClusterSpec
from eagerly_core.errors import InvalidTypeError


@dataclass(frozen=True)
class Task:
    """`agent` is this task's member of the run. `cluster` has a free port for each task, as in TF_CONFIG."""

    name: str
    job: str
    index: int
    incarnation: int
    agent: Agent
    cluster: ClusterSpec

    @property
    def jax_options(self) -> dict[str, Any]:
        """For `jax.distributed.initialize(**task.jax_options)`."""
        return {
            "coordinator_address": os.environ["JAX_COORDINATOR_ADDRESS"],
            "coordinator_bind_address": os.environ["JAX_COORDINATOR_BIND_ADDRESS"],
            "num_processes": int(os.environ["WORLD_SIZE"]),
            "process_id": int(os.environ["RANK"]),
            "cluster_detection_method": "deactivate",
        }


def run_as_task(function: Callable[[Task], Any], agent: Agent) -> Any:
    name = TaskName.parse(str(agent.task))
    value = function(Task(str(name), *name, agent.incarnation or 0, agent, ClusterSpec.from_env()))
    if inspect.iscoroutine(value):
        import asyncio

        return asyncio.run(value)
    if inspect.isgenerator(value) or inspect.isasyncgen(value):
        raise InvalidTypeError("The function is a generator, so its body never ran. Take out the `yield`.")
    return value
