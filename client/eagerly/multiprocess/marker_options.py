"""The arguments that both pytest markers take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import pytest

from eagerly.multiprocess.pool import Pool
from eagerly.multiprocess.runner import DEFAULT_TIMEOUT_S, MultiProcessRunner


@dataclass(frozen=True)
class MarkerOptions:
    """The arguments of an `eagerly` or `multiprocess` marker. docs/testing.md describes them."""

    jobs: Mapping[str, int]
    timeout: float | None
    env: Mapping[str, str] | None
    is_pooled: bool
    isolate_network: bool

    @classmethod
    def parse(cls, marker: pytest.Mark) -> Self:
        """Read a marker's arguments. All that are not options are job sizes, given as keywords or as a dict."""
        # Any other positional argument leaves no jobs, which the runner reports as an error.
        is_valid = all(isinstance(argument, dict) for argument in marker.args)
        arguments = dict(*marker.args, **marker.kwargs) if is_valid else {}
        return cls(
            timeout=arguments.pop("timeout", DEFAULT_TIMEOUT_S),
            env=arguments.pop("env", None),
            is_pooled=arguments.pop("pool", False),
            isolate_network=arguments.pop("isolate_network", False),
            jobs=arguments,
        )

    @property
    def pool_key(self) -> str:
        """A string that is equal for tests that can share a pool."""
        return repr((self.jobs, self.env, self.isolate_network))

    def new_pool(self) -> Pool:
        """Create a pool for tests with these options."""
        return Pool(self.jobs, env=self.env, isolate_network=self.isolate_network)

    def run_in_new_processes(self, function: Callable[..., Any]) -> None:
        """Call a function in a new process for each task, and raise the first failure."""
        # With `chief_grace=None`, the other tasks are not stopped when the chief task ends.
        with MultiProcessRunner(
            function, self.jobs, env=self.env, chief_grace=None, isolate_network=self.isolate_network
        ) as runner:
            runner.join(self.timeout)
