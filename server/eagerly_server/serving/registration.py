"""Registers a worker's address with the coordinator, and registers it again whenever that registration is lost.

The *coordinator* is eagerly's server for keys and membership, where clients look up workers. A *run* is one namespace
in it, and a *member* is a process that has registered as a task of a run.
"""

import contextlib
import logging
import threading

from eagerly_coordination.agent import joining, requests
from eagerly_coordination.agent.connection import Connection, find_member_connection
from eagerly_core import errors
from eagerly_core.network.security import Credentials

RETRY_S = 1.0

_log = logging.getLogger("eagerly.worker")


class Registration:
    """A worker's membership of a run. The constructor blocks until the worker is registered.

    A background thread registers the worker again after an eviction, or after the coordinator has lost its state. After
    the constructor, only that thread replaces `_connection`.

    Args:
        coordinator: The coordinator's address, or several addresses separated by commas.
        run: The run to join, or None for the default.
        task: The worker's task.
        address: The address at which clients and other workers reach the worker.
        credentials: The token and TLS settings for the connection.
    """

    def __init__(self, coordinator: str, run: str | None, task: str, address: str, credentials: Credentials) -> None:
        self._coordinators = joining.parse_addresses(coordinator)
        self._run, self._task, self._address = run, task, address
        self._credentials = credentials
        self._closed = threading.Event()
        self._register(joining.UNREACHABLE_TIMEOUT_S)
        threading.Thread(target=self._renew, name="eagerly-registration", daemon=True).start()

    def close(self) -> None:
        """Leave the run. If the membership belongs to an `Agent` in this process, only withdraw the address."""
        self._closed.set()
        if self._connection.hello.address:  # Only a connection that this class opened gave an address in its greeting.
            self._connection.close()
        else:
            with contextlib.suppress(errors.EagerlyError):
                self._connection.ask(requests.advertise(address=""), RETRY_S)

    def _register(self, unreachable_timeout_s: float) -> None:
        """Register the worker, and store the connection that holds its membership.

        If an `Agent`, the user's own client of the coordinator, is already registered as the task in this process, the
        worker advertises its address through that agent's connection. A second registration would evict the agent.
        """
        hello = joining.hello(self._run, self._task, address=self._address)
        if existing := find_member_connection(self._coordinators, hello):
            existing.ask(requests.advertise(self._address))
            self._connection = existing
        else:
            self._connection = joining.wait_until_connected(
                Connection(self._coordinators, hello, self._credentials, unreachable_timeout_s)
            )

    def _renew(self) -> None:
        """Register again each time that the connection ends. Runs on the registration thread until `close`."""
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
        self.close()  # A registration may have completed after `close` was called.

    def _is_replaced(self) -> bool:
        """Return whether another live process has registered as this worker's task."""
        if find_member_connection(self._coordinators, joining.hello(self._run, self._task)):
            return False
        observer = Connection(self._coordinators, joining.hello(self._run), self._credentials, RETRY_S)
        with contextlib.closing(observer):
            member = observer.ask(requests.members()).get(self._task)
        return member is not None and member.state == "alive"
