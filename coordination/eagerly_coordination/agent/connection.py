"""An agent's stream to the coordinator, which is opened again whenever it breaks.

Every request is sent, in order, until it is answered. The coordinator sees to it that a write takes effect once.
"""

import atexit
import contextlib
import itertools
import math
import random
import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from eagerly_coordination import ATTACH
from eagerly_coordination.agent import requests
from eagerly_coordination.agent.requests import Question
from eagerly_core import VERSION, errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.error_wire import decode_error
from eagerly_core.network import forks, options
from eagerly_core.network.links import Link
from eagerly_core.network.outbox import Outbox, Sender
from eagerly_core.network.protocol import PROTOCOL
from eagerly_core.network.security import Credentials
from eagerly_core.network.tls_diagnosis import FAILURES_TO_GIVE_UP, TlsError
from eagerly_core.waiting import Deadline, Latch
from eagerly_protos.coordination_pb2 import Hello, Replies, Reply, Request, Requests

T = TypeVar("T")

Outcome = Reply | errors.EagerlyError

MAX_BACKOFF_S = 0.5
FIRST_ATTEMPT_S = 1.0
FAREWELL_S = 3.0
# The coordinator's own time-out says who is missing, so it gets a head start on ours.
_SLACK_S = 2.0
# The kernel may hand Ctrl-C to one of gRPC's threads, and then a waiting main thread is not woken for it.
_LONGEST_PAUSE_S = 0.5
_END_AGAIN_S = 1.0

_open: set["Connection"] = set()


class Exchange:
    """A request that awaits its reply. `deliver` is called on the connection's thread, and must not block."""

    __slots__ = ("deadline", "deliver", "parts", "request")

    def __init__(self, request: Request, deadline: Deadline | None, deliver: Callable[[Outcome], object]) -> None:
        self.request = request
        self.deadline = deadline
        self.deliver = deliver
        self.parts: Reply | None = None


class Connection:
    def __init__(
        self, addresses: Sequence[Address], hello: Hello, credentials: Credentials, patience_s: float | None
    ) -> None:
        forks.claim_grpc()
        credentials.for_channel()  # Unreadable TLS files are the caller's to hear of.
        hello.protocol, hello.version, hello.agent = PROTOCOL, VERSION, secrets.token_hex(16)
        self.hello = hello
        self.incarnation = 0
        self.abandoned = deque[Exchange]()  # For finalizers, which may take no lock.
        self._addresses = addresses
        self.credentials = credentials
        self._patience_s = Deadline(patience_s).timeout
        self._lock = threading.Lock()
        self._issued = 0
        self._unanswered: dict[int, Exchange] = {}
        self._received: list[int] = []
        self._link: Link | None = None
        self._outbox: Outbox | None = None  # Set while welcomed.
        self._lost_at = time.monotonic()
        self._trouble = "no answer"
        self._tls_trouble = ""  # Describes each address at which the last attempt failed because of TLS.
        self._final: errors.EagerlyError | None = None
        self._is_leaving = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._stay_connected, name="eagerly-agent", daemon=True)
        _open.add(self)
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return self._final is not None

    def ask(self, question: Question[T], patience_s: float | None = None) -> T:
        """Blocks this thread until the answer comes. `patience_s` replaces the connection's own."""
        outcome: Latch[Outcome] = Latch()
        exchange = Exchange(question.request, question.deadline, outcome.set)
        try:
            self.submit(exchange)
            return question.read(outcome.wait(self.pauses(question.subject, question.deadline, patience_s)))
        finally:
            if not outcome.was_read:
                self.withdraw(exchange)

    def submit(self, exchange: Exchange) -> None:
        forks.claim_grpc()
        self._withdraw_abandoned()
        with self._lock:
            if self._final:
                raise errors.copy(self._final)
            exchange.request.number = self._issued = self._issued + 1
            self._unanswered[self._issued] = exchange
            self._send(exchange)

    def withdraw(self, exchange: Exchange) -> None:
        """Gives up on a request, and undoes at the coordinator any wait, watch or lock that it began."""
        number = exchange.request.number
        # An `end` is never given up, or a lock whose release was interrupted would stay held.
        if number and not exchange.request.HasField("end") and not forks.is_forked():
            with self._lock:
                self._unanswered.pop(number, None)
            self._submit_end(number)

    def pauses(self, subject: str, deadline: Deadline | None, patience_s: float | None = None) -> Iterator[float]:
        """Lengths of time to wait for an answer, one after another. Raises when it is time to give up.

        `deadline` is None for a request that the coordinator answers at once.
        """
        began, patience_s = time.monotonic(), patience_s or self._patience_s
        limit, slack_s = (deadline, _SLACK_S) if deadline else (Deadline(patience_s), 0.0)
        longest_s = _LONGEST_PAUSE_S if threading.current_thread() is threading.main_thread() else math.inf
        for length in limit.slices(lambda: subject + self._whereabouts(), slack_s):
            end = time.monotonic() + length
            while (now := time.monotonic()) < end:
                unreachable_s = 0.0 if self._outbox else now - max(self._lost_at, began)
                if unreachable_s >= patience_s:
                    raise self._gave_up(errors.UnavailableError, subject, now - began)
                yield min(end - now, patience_s - unreachable_s, longest_s)
        error_class = errors.DeadlineExceededError if deadline else errors.UnavailableError
        raise self._gave_up(error_class, subject, time.monotonic() - began)

    def close(self, failure: BaseException | None = None) -> None:
        """Leaves the run, having first told it of a member's failure."""
        if forks.is_forked():
            return
        try:
            if self.hello.welcomed and not self._final:
                self._say_farewell(failure)
        finally:
            self._end(_closed())
            self._thread.join(FAREWELL_S)

    def join(self) -> None:
        """Waits until it is closed or evicted."""
        self._thread.join()

    def _say_farewell(self, failure: BaseException | None) -> None:
        with contextlib.suppress(errors.EagerlyError):
            is_clean = failure is None or (isinstance(failure, SystemExit) and not failure.code)
            if failure is not None and not is_clean and self.hello.task:
                self.submit(Exchange(requests.report_error(failure).request, None, lambda _: None))
            self._is_leaving = True
            self.submit(Exchange(requests.leave(), None, lambda _: self._ended.set()))
            # A coordinator that has been away for long is not worth waiting for.
            away_s = 0.0 if self._outbox else time.monotonic() - self._lost_at
            self._ended.wait(max(min(FAREWELL_S, self._patience_s) - away_s, 0.0))

    def _submit_end(self, number: int) -> None:
        with contextlib.suppress(errors.EagerlyError):
            self.submit(Exchange(Request(end=number), None, lambda _: None))

    def _send(self, exchange: Exchange) -> None:
        if self._outbox is not None:
            if exchange.deadline is not None and exchange.deadline.is_finite:
                exchange.request.timeout = exchange.deadline.remaining
            received, self._received = self._received, []
            frame = Requests(requests=[exchange.request], received=received).SerializeToString()
            self._outbox.put(frame, self._outbox.hurry)

    def _stay_connected(self) -> None:
        backoff_s, consecutive_tls_failures = 0.0, 0
        tls_errors: dict[Address, TlsError] = {}
        for address in itertools.cycle(self._addresses):
            tls_errors.pop(address, None)
            try:
                self._attend(address)
            except errors.UnavailableError as error:
                self._trouble = str(error)
                if isinstance(error, TlsError):
                    tls_errors[address] = error
            except errors.EagerlyError as error:
                self._end(error)
            self._tls_trouble = " ".join(f"At {failed}, {cause}." for failed, cause in sorted(tls_errors.items()))
            consecutive_tls_failures = consecutive_tls_failures + 1 if address in tls_errors else 0
            # After a connection that worked, a TLS failure may pass: the server may be restarting with new files.
            if consecutive_tls_failures >= FAILURES_TO_GIVE_UP * len(self._addresses) and not self.hello.welcomed:
                self._end(errors.UnavailableError(f"Cannot connect to the coordinator. {self._tls_trouble}"))
            was_welcomed = time.monotonic() - self._lost_at < 0.01
            backoff_s = 0.01 if was_welcomed else min(2 * backoff_s + 0.01, MAX_BACKOFF_S)
            if self._ended.wait(backoff_s * random.uniform(0.5, 1.0)):
                return

    def _attend(self, address: Address) -> None:
        """Opens one stream, and reads it until it breaks."""
        outbox, has_choice = Outbox(), len(self._addresses) > 1
        silence_s = options.LEADER_SILENCE_S if has_choice else options.COORDINATOR_SILENCE_S

        def on_frame(frame: bytes, _: object) -> None:
            for reply in Replies.FromString(frame).replies:
                if reply.number:
                    self._receive(reply)
                elif reply.HasField("error"):
                    raise decode_error(reply.error)
                else:
                    self._resume(reply, outbox)

        with self._lock:
            if self._final:
                return
            self.hello.attempt += 1
            self.hello.issued = self._issued
            self.hello.unanswered[:] = self._unanswered
            outbox.put(Requests(hello=self.hello).SerializeToString())
            link = self._link = Link(
                address, ATTACH, Sender(outbox, outbox.take), on_frame, self.credentials, silence_s
            )
        if has_choice:  # A frozen coordinator still takes connections, and pings begin only after its first answer.
            patience_s = FIRST_ATTEMPT_S + (time.monotonic() - self._lost_at) / 10
            watchdog = threading.Timer(patience_s, lambda: None if self._outbox else link.close())
            watchdog.daemon = True
            watchdog.start()
        try:
            link.run()
        except errors.UnimplementedError:
            raise errors.InvalidArgumentError(
                f"The server at {address} is not a coordinator. Give the address that `eagerly coordinator` prints."
            ) from None
        except errors.UnauthenticatedError as error:
            raise errors.UnauthenticatedError(f"The coordinator at {address} refused us. {error}.") from None
        finally:
            with self._lock:
                if self._outbox is not None:
                    self._outbox, self._lost_at = None, time.monotonic()
            outbox.close()

    def _resume(self, welcome: Reply, outbox: Outbox) -> None:
        with self._lock:
            self.hello.welcomed = self.hello.welcomed or self.hello.attempt
            self.incarnation, self._outbox, self._tls_trouble = welcome.integer, outbox, ""
            for exchange in self._unanswered.values():
                exchange.parts = None
                self._send(exchange)

    def _receive(self, reply: Reply) -> None:
        self._withdraw_abandoned()
        with self._lock:
            exchange = self._unanswered.get(reply.number)
            if exchange is None:
                return
            if exchange.parts is not None:
                exchange.parts.events.extend(reply.events)
                exchange.parts.partial, exchange.parts.integer = reply.partial, reply.integer
                reply = exchange.parts
            exchange.parts = reply if reply.partial else None
            if reply.partial:
                return
            failed = reply.HasField("error")
            if exchange.request.HasField("watch") and not failed:
                exchange.request.watch.after = reply.integer
            else:
                del self._unanswered[reply.number]
            if reply.remembered:
                self._received.append(reply.number)
        if failed and exchange.request.end:  # The coordinator could not store a lock's release.
            again = threading.Timer(_END_AGAIN_S, self._submit_end, [exchange.request.end])
            again.daemon = True
            again.start()
        exchange.deliver(decode_error(reply.error) if failed else reply)

    def _withdraw_abandoned(self) -> None:
        while self.abandoned:
            with contextlib.suppress(IndexError):
                self.withdraw(self.abandoned.popleft())

    def _end(self, error: errors.EagerlyError) -> None:
        error = _closed() if self._is_leaving else error  # The dismissal that follows a farewell is no eviction.
        with self._lock:
            self._final = self._final or error
            unanswered, self._unanswered = self._unanswered, {}
        if self._link is not None:
            self._link.close()
        _open.discard(self)
        self._ended.set()
        for exchange in unanswered.values():
            exchange.deliver(errors.copy(error))

    def _whereabouts(self) -> str:
        return "" if self._outbox else f", and cannot reach the coordinator at {self._where()} ({self._trouble})"

    def _where(self) -> str:
        return ",".join(map(str, self._addresses))

    def _gave_up(self, error_class: type[errors.EagerlyError], subject: str, waited_s: float) -> errors.EagerlyError:
        gave_up = f"Gave up after {waited_s:.1f} s of waiting for {subject}: the coordinator at {self._where()}"
        if not self._outbox and (tls_trouble := self._tls_trouble):
            return error_class(f"{gave_up} cannot be reached. {tls_trouble}")
        why = "does not answer" if self._outbox else f"cannot be reached ({self._trouble})"
        return error_class(f"{gave_up} {why}. Check that it is running, and its address.")


def _closed() -> errors.EagerlyError:
    return errors.CancelledError("This agent is closed. Create a new one.")


def own_member(addresses: Sequence[Address], hello: Hello) -> Connection | None:
    """The connection of an Agent in this process that is that task of that run."""
    wanted = addresses, hello.run, hello.task, ""
    found = [it for it in list(_open) if (it._addresses, it.hello.run, it.hello.task, it.hello.address) == wanted]
    return max(found, key=lambda it: it.incarnation or math.inf, default=None)


@atexit.register
def _close_all() -> None:
    """A program that ends without closing its agents has left or, if it ends with a traceback, has failed."""
    failure = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for connection in list(_open):
        connection.close(failure)
