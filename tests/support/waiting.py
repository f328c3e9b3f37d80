import threading
import time
from concurrent.futures import Future

TEST_TIMEOUT_S = 60


def eventually(condition):
    """Poll `condition` until it returns a true value, and return that value.

    Use this for changes in another process that have no event to wait on.
    """
    deadline = time.monotonic() + TEST_TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)
    return value


class Background(Future):
    """A future that calls a function on a new thread. Waiting for it times out after `TEST_TIMEOUT_S` by default."""

    def __init__(self, function, *args, **kwargs):
        super().__init__()
        threading.Thread(target=self._run, args=(function, args, kwargs), daemon=True).start()

    def result(self, timeout=TEST_TIMEOUT_S):
        return super().result(timeout)

    def exception(self, timeout=TEST_TIMEOUT_S):
        return super().exception(timeout)

    def _run(self, function, args, kwargs):
        try:
            self.set_result(function(*args, **kwargs))
        except BaseException as error:
            self.set_exception(error)
