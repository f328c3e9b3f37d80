"""The process's one event loop for coordinators. With several loops, grpc.aio floods the log."""

import asyncio
import functools
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from eagerly_core.network import forks

T = TypeVar("T")

_starting = threading.Lock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="eagerly-coordinator", daemon=True).start()
    return loop


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on the loop, from any other thread, and waits for it."""
    try:
        forks.claim_grpc()
    except BaseException:
        coroutine.close()
        raise
    with _starting:
        loop = _loop()
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()
