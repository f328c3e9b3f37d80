"""Limits the number of `get` calls that one JAX or TensorFlow process has open.

JAX and TensorFlow time a get out in the client. The call has no deadline and is never cancelled, so it stays open here
until its key appears, and a process that polls opens calls without end. Nothing on the wire distinguishes an abandoned
call from one that a thread still waits for, so at a limit the order of arrival decides. The newest calls are probably
live. The oldest include those of background threads that wait for the whole life of the process. The call in the middle
is therefore dropped.
"""

import asyncio
import itertools

from eagerly_coordination import limits
from eagerly_coordination.agent import requests
from eagerly_coordination.serving.in_process import InProcessAgent
from eagerly_core import errors

MAX_OPEN_GETS = limits.MAX_WAITS_PER_AGENT - 1000  # The rest of the limit is reserved for barriers.
MAX_OPEN_GETS_PER_KEY = 256


class OpenGets:
    """The open gets of one process. Only the coordinator's event loop may use it.

    Args:
        agent: The client of the coordinator's state machine that makes the requests for the process.
    """

    def __init__(self, agent: InProcessAgent) -> None:
        self._agent = agent
        # Both dicts are in order of arrival. A get is identified by the `asyncio.Timeout` that can cancel it.
        self._keys: dict[asyncio.Timeout, str] = {}
        self._by_key: dict[str, dict[asyncio.Timeout, str]] = {}

    async def get(self, key: str) -> bytes:
        """Wait until the key exists, and return its value.

        Raises:
            DeadlineExceededError: This call was dropped to make room for a later one.
        """
        if len(self._by_key.get(key, ())) >= MAX_OPEN_GETS_PER_KEY:
            self._drop_middle(self._by_key[key])
        elif len(self._keys) >= MAX_OPEN_GETS:
            self._drop_middle(self._keys)
        scope = asyncio.timeout(delay=None)
        self._keys[scope] = self._by_key.setdefault(key, {})[scope] = key
        try:
            async with scope:
                return await self._agent.ask(requests.get(key, timeout=None))
        except TimeoutError:
            if not scope.expired():
                raise
            raise errors.DeadlineExceededError(
                f"The coordinator dropped this wait for the key {key!r}, because a process may have only "
                f"{MAX_OPEN_GETS:,} gets open, and {MAX_OPEN_GETS_PER_KEY} for one key. A get that timed out in the "
                "client stays open, so poll with a try-get instead."
            ) from None
        finally:
            self._forget(scope)

    def _drop_middle(self, gets: dict[asyncio.Timeout, str]) -> None:
        scope = next(itertools.islice(gets, len(gets) // 2, None))
        self._forget(scope)
        scope.reschedule(0)  # A deadline in the past makes that get time out at once.

    def _forget(self, scope: asyncio.Timeout) -> None:
        key = self._keys.pop(scope, None)
        if key is not None:
            del self._by_key[key][scope]
            if not self._by_key[key]:
                del self._by_key[key]
