"""The `Task` object that a multi-process function receives, and the code that calls the function with it."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from eagerly.multiprocess.runner_proxy import RunnerProxy
from eagerly_coordination.agent.blocking import Agent
from eagerly_core.cluster.names import TaskName
from eagerly_core.cluster.spec import ClusterSpec
from eagerly_core.errors import InvalidTypeError


@dataclass(frozen=True)
class Task:
    """Describes the task that the current process runs. It is the first argument of a multi-process function.

    Attributes:
        name: The task's full name, such as "/job:worker/task:0".
        job: The name of the task's job, such as "worker".
        index: The task's index in its job.
        incarnation: 1 in the task's first process, and higher after each restart.
        agent: A client of the coordinator, registered as this task. All the tasks share its keys and barriers.
        cluster: A free address for each task. TF_CONFIG holds the same cluster. The addresses are on loopback, unless
            the tasks were started with `isolate_network=True`.
        runner: Kills, pauses, restarts and partitions tasks, including this one.
    """

    name: str
    job: str
    index: int
    incarnation: int
    agent: Agent
    cluster: ClusterSpec
    runner: RunnerProxy = field(default_factory=RunnerProxy, repr=False, compare=False)

    @property
    def jax_options(self) -> dict[str, Any]:
        """The arguments that connect JAX to the other tasks: `jax.distributed.initialize(**task.jax_options)`."""
        return {
            "coordinator_address": os.environ["JAX_COORDINATOR_ADDRESS"],
            "coordinator_bind_address": os.environ["JAX_COORDINATOR_BIND_ADDRESS"],
            "num_processes": int(os.environ["WORLD_SIZE"]),
            "process_id": int(os.environ["RANK"]),
            "cluster_detection_method": "deactivate",
        }


def run_as_task(function: Callable[[Task], Any], agent: Agent, runner: RunnerProxy) -> Any:
    """Call a function with the `Task` that the agent is registered as, and return its result."""
    name = TaskName.parse(str(agent.task))
    task = Task(str(name), name.job, name.number, agent.incarnation or 0, agent, ClusterSpec.from_env(), runner)
    return call_with_task(function, task)


def call_with_task(function: Callable[[Task], Any], task: Task) -> Any:
    """Call a function with a task, and return its result. Await a coroutine, and refuse a generator."""
    value = function(task)
    if inspect.iscoroutine(value):
        import asyncio

        return asyncio.run(value)
    if inspect.isgenerator(value) or inspect.isasyncgen(value):
        raise InvalidTypeError("The function is a generator, so its body never ran. Take out the `yield`.")
    return value
