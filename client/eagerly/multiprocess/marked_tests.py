"""Runs a pytest test that has the `multiprocess` marker."""

from collections.abc import Callable
from typing import Any

from eagerly.multiprocess.messages import dumps
from eagerly.multiprocess.pool import Pool
from eagerly.multiprocess.runner import DEFAULT_TIMEOUT_S, MultiProcessRunner
from eagerly_core.errors import InvalidTypeError


def run_marked_test(
    test: Callable[..., Any],
    arguments: dict[str, Any],
    task_arguments: list[str],
    options: dict[str, Any],
    pools: dict[str, Pool],
) -> None:
    """Run a test function once for each task, and raise the first failure.

    Args:
        test: The test function.
        arguments: The values of the test's fixtures and parameters, by name.
        task_arguments: The names of the arguments that each process replaces with its own `Task`.
        options: The marker's arguments. All except `timeout`, `env` and `pool` are job sizes.
        pools: The pytest session's process pools, keyed by job sizes and environment. A new pool is added if needed.
    """
    timeout, env, is_pooled = (
        options.pop("timeout", DEFAULT_TIMEOUT_S),
        options.pop("env", None),
        options.pop("pool", False),
    )
    values = {name: value for name, value in arguments.items() if name not in task_arguments}
    for name, value in values.items():
        try:
            dumps(value, test)  # This only checks the value. The test's module is pickled by value, as it is later.
        except Exception as error:
            raise InvalidTypeError(
                f"The argument {name!r} cannot be sent to the test's processes: {error}. Fixtures run in the parent, "
                "so their values must be picklable."
            ) from None

    def call_test(task: Any) -> Any:
        return test(**values, **dict.fromkeys(task_arguments, task))

    # The runner pickles the module of `call_test` by value. Making that the test's module sends the children the
    # asserts that pytest has rewritten, which they would lose by importing the module themselves.
    call_test.__module__ = test.__module__
    if not is_pooled:
        # With `chief_grace=None`, the other tasks are not stopped when the chief task ends.
        with MultiProcessRunner(call_test, options, env=env, chief_grace=None) as runner:
            runner.join(timeout)
        return
    key = repr((options, env))
    if key not in pools or pools[key].is_closed:
        pools[key] = Pool(options, env=env)
    pools[key].run(call_test, timeout=timeout)
