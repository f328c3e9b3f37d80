"""The `parent_fixture` decorator. `eagerly.testing` imports this module, so it does not import pytest until used."""

from collections.abc import Callable
from typing import Any

_ATTRIBUTE = "eagerly_parent_fixture"


def parent_fixture(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Declare a pytest fixture that is set up once, in the parent process, for all the tasks of a test.

    Under `@pytest.mark.eagerly`, each task sets up ordinary fixtures for itself. Use this decorator in place of
    `@pytest.fixture` for something that the tasks share, such as a server or a data set. Each task gets a pickled copy
    of the value, and the teardown runs in the parent after the tasks' own. The fixtures that this one requests are set
    up in the parent too, so it cannot request `task`. In a test without the marker, it is an ordinary fixture.

    ```python
    import secrets

    import eagerly as eg


    @eg.testing.parent_fixture(scope="session")
    def password():
        return secrets.token_hex()
    ```

    Args:
        function: The fixture's function, if the decorator is used without parentheses.
        **options: The arguments of `pytest.fixture`, such as `scope`, `params`, `autouse` and `name`.

    Returns:
        The fixture, or a decorator that makes one if `function` is None.
    """
    import pytest

    def declare(function: Callable[..., Any]) -> Any:
        setattr(function, _ATTRIBUTE, True)
        return pytest.fixture(function, **options)

    return declare if function is None else declare(function)


def is_parent_fixture(function: object) -> bool:
    """Return whether a fixture's function was declared with `parent_fixture`."""
    return getattr(function, _ATTRIBUTE, False) is True
