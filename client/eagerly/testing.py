"""Runs a function in several processes, as one test. The pytest plugin is built on these."""

from eagerly.multiprocess.pool import Pool
from eagerly.multiprocess.results import Result
from eagerly.multiprocess.runner import MultiProcessRunner, run
from eagerly.multiprocess.task import Task

__all__ = ["MultiProcessRunner", "Pool", "Result", "Task", "run"]
