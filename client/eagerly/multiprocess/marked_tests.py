"""Runs a pytest test that has the `multiprocess` marker, which pickles the test's body and its fixtures' values."""

import inspect
from collections.abc import Callable
from typing import Any

from eagerly.multiprocess import warning_filters
from eagerly.multiprocess.marker_options import MarkerOptions
from eagerly.multiprocess.messages import dumps
from eagerly.multiprocess.pool import Pool
from eagerly_core.errors import InvalidTypeError


def run_marked_test(
    test: Callable[..., Any],
    arguments: dict[str, Any],
    task_arguments: list[str],
    options: MarkerOptions,
    pools: dict[str, Pool],
) -> None:
    """Run a test function once for each task, and raise the first failure.

    Args:
        test: The test function.
        arguments: The values of the test's fixtures and parameters, by name.
        task_arguments: The names of the arguments that each process replaces with its own `Task`.
        options: The marker's arguments.
        pools: The pytest session's process pools, keyed by `MarkerOptions.pool_key`. A new pool is added if needed.
    """
    values = {name: value for name, value in arguments.items() if name not in task_arguments}
    for name, value in values.items():
        try:
            dumps(value, test)  # This only checks the value. The test's module is pickled by value, as it is later.
        except Exception as error:
            raise InvalidTypeError(
                f"The argument {name!r} cannot be sent to the test's processes: {error}. Fixtures run in the parent, "
                "so their values must be picklable. With the `eagerly` marker, they run in each process instead."
            ) from None
    filters = warning_filters.current_filters()

    def call_test(task: Any) -> Any:
        with warning_filters.applied(filters):
            result = test(**values, **dict.fromkeys(task_arguments, task))
            if inspect.iscoroutine(result):  # The runner would await it only after the filters have been removed.
                import asyncio

                return asyncio.run(result)
            return result

    # The runner pickles the module of `call_test` by value. Making that the test's module sends the children the
    # asserts that pytest has rewritten, which they would lose by importing the module themselves.
    call_test.__module__ = test.__module__
    if not options.is_pooled:
        options.run_in_new_processes(call_test)
        return
    key = options.pool_key
    if key not in pools or pools[key].is_closed:
        pools[key] = options.new_pool()
    pools[key].run(call_test, timeout=options.timeout)
