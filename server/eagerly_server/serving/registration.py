"""Keeps a worker's address in the registry, also after an eviction or a coordinator that lost its state."""

import contextlib
import logging
import threading

from eagerly_coordination.agent import joining, requests
from eagerly_coordination.agent.connection import Connection, own_member
from eagerly_core import errors
from eagerly_core.network.security import Credentials

RETRY_S = 1.0

_log = logging.getLogger("eagerly.worker")


class Registration:
    def __init__(self, coordinator: str, run: str | None, task: str, address: str, credentials: Credentials) -> None:
        """Returns once registered."""
        self._coordinators = joining.parse_addresses(coordinator)
        self._run, self._task, self._address = run, task, address
        self._credentials = credentials
        self._closed = threading.Event()
        self._register(joining.UNREACHABLE_TIMEOUT_S)
        threading.Thread(target=self._renew, name="eagerly-registration", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._connection.hello.address:
            self._connection.close()
        else:
            with contextlib.suppress(errors.EagerlyError):
                self._connection.ask(requests.advertise(""), RETRY_S)

    def _register(self, unreachable_timeout_s: float) -> None:
        """An Agent of this process that is already the task lends its membership, which a second one would end."""
        hello = joining.hello(self._run, self._task, address=self._address)
        if existing := own_member(self._coordinators, hello):
            existing.ask(requests.advertise(self._address))
            self._connection = existing
        else:
            self._connection = joining.await_welcome(
                Connection(self._coordinators, hello, self._credentials, unreachable_timeout_s)
            )

    def _renew(self) -> None:
        while not self._closed.is_set():
            self._connection.join()
            if self._closed.is_set():
                return
            try:
                if self._is_replaced():
                    _log.warning("Another process has registered as %s, so this one stays out.", self._task)
                    return
                self._register(RETRY_S)
            except errors.EagerlyError as error:
                _log.info("%s cannot register again yet: %s", self._task, error)
                self._closed.wait(RETRY_S)
        self.close()  # What it may have just registered.

    def _is_replaced(self) -> bool:
        if own_member(self._coordinators, joining.hello(self._run, self._task)):
            return False
        observer = Connection(self._coordinators, joining.hello(self._run), self._credentials, RETRY_S)
        with contextlib.closing(observer):
            member = observer.ask(requests.members()).get(self._task)
        return member is not None and member.state == "alive"
