"""An etcd client that moves on to the etcd cluster's next member (server) when a call fails.

Every failure of a connection opens a new gRPC channel, which resolves the member's name again. A long-lived channel
would keep a restarted pod's old address for 30 s, and would back off for up to 2 minutes after a failed look-up.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import grpc
from google.protobuf.message import Message

from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.network import options
from eagerly_core.network.security import Credentials, ReloadingTLS
from eagerly_protos import etcd_pb2 as pb

M = TypeVar("M", bound=Message)

ATTEMPT_S = 2.0
RETRY_S = 0.1
GIVE_UP_S = 30.0
"""A call fails after this long, even if `may_retry` allows more attempts.

Otherwise a leading coordinator that can renew its lease, but cannot read or write, would never make way for a standby.
"""
WARN_EVERY_S = 5.0
MAX_PAGE_KEYS = 32  # Each value is up to 1 MiB, and a page must fit in one gRPC message.
PAGE_TARGET_S = 0.25

_SILENCE_S = 24.0  # This sets the ping interval. etcd closes a connection that pings more often than every 5 s.
_REFUSALS = {
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.UNIMPLEMENTED,
}

_log = logging.getLogger("eagerly.coordinator")


@dataclass
class _MemberChannel:
    """A channel to one member, and the number of calls in flight on it."""

    channel: grpc.aio.Channel
    calls: int = 0


class EtcdClient:
    """A client of one prefix in an etcd cluster. It belongs to the coordinator's event loop.

    Attributes:
        label: The cluster and the prefix, for messages.
        prefix: The start of every key, with a slash at each end.
    """

    def __init__(self, url: str) -> None:
        location, _, query = url.removeprefix("etcd://").partition("?")
        hosts, _, prefix = location.partition("/")
        files = dict(parse_qsl(query, keep_blank_values=True))
        if not prefix.strip("/") or files.keys() - {"ca", "cert", "key"} or not all(files.values()):
            raise errors.InvalidArgumentError(
                f"state is {url!r}. Write etcd://HOST:PORT,.../PREFIX, and for TLS add ?ca=FILE&cert=FILE&key=FILE."
            )
        self.label, self.prefix = f"etcd://{location}", f"/{prefix.strip('/')}/".encode()
        tls = ReloadingTLS(files.get("ca"), files.get("cert"), files.get("key")) if files else None
        self._credentials = Credentials(token=None, tls=tls)
        members = [Address.parse(host, "An address of etcd") for host in hosts.split(",")]
        self._member_count, self._members = len(members), itertools.cycle(members)
        self._connection = self._connect_to_next_member()

    async def call(
        self,
        method: str,
        request: Message,
        response_class: type[M],
        may_retry: Callable[[], bool],
        attempt_s: float = ATTEMPT_S,
    ) -> M:
        """Send a request until etcd answers it. The request may therefore take effect more than once.

        Args:
            method: The service and the method, such as "KV/Range".
            request: The request.
            response_class: The message class of the response.
            may_retry: Called after each failed attempt. The call fails once it returns False.
            attempt_s: The deadline of an attempt. It doubles once every member has missed it, to allow for slow links.

        Raises:
            ResourceExhaustedError: etcd is over its quota. It has finished with the request, but may have applied it.
            FailedPreconditionError: etcd refused the request, and has finished with it.
            UnavailableError: An attempt got no answer, so the request may have taken effect, or may yet do so.
        """
        began = warned_at = time.monotonic()
        has_unanswered_attempt, timeouts = False, 0
        while True:
            connection, timeout_s = self._connection, attempt_s * 2 ** (timeouts // self._member_count)
            connection.calls += 1
            try:
                # Lease renewal is a streaming method, but one message each way looks the same as a unary call.
                stub: Any = connection.channel.unary_unary(f"/etcdserverpb.{method}")
                return response_class.FromString(await stub(request.SerializeToString(), timeout=timeout_s))
            except grpc.aio.AioRpcError as error:
                if refusal := self._as_refusal(error):
                    raise (errors.UnavailableError(str(refusal)) if has_unanswered_attempt else refusal) from None
                failure, has_unanswered_attempt = f"Cannot reach {self.label}: {error.details()}", True
                timeouts += error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                if connection is self._connection:
                    self._connection = self._connect_to_next_member()
            finally:
                connection.calls -= 1
                if connection is not self._connection and not connection.calls:
                    await connection.channel.close()
            now = time.monotonic()
            if not may_retry() or now - began >= GIVE_UP_S:
                raise errors.UnavailableError(failure)
            if now - warned_at >= WARN_EVERY_S:
                warned_at = now
                _log.warning("%s. Still trying %s after %.0f s", failure, method, now - began)
            await asyncio.sleep(RETRY_S)

    async def get(self, key: bytes, may_retry: Callable[[], bool]) -> pb.Pair:
        """Read one key. An absent key gives an empty pair.

        This is a plain range request, because etcd 3.4 refuses even a read-only transaction while over its quota.
        """
        found = await self.call("KV/Range", pb.Span(key=key), pb.Pairs, may_retry)
        return found.pairs[0] if found.pairs else pb.Pair()

    async def scan(self, start: bytes, end: bytes, may_retry: Callable[[], bool]) -> AsyncIterator[pb.Pair]:
        """Read the keys from `start` up to `end`, in pages that are sized to the speed of the link.

        etcd limits a page by keys and not by bytes. So the limit starts at one key, doubles after a quick page, halves
        after a slow one, and returns to one key after a failed attempt.
        """
        request = pb.Span(key=start, end=end, limit=1)

        def retry_with_one_key() -> bool:
            request.limit = 1
            return may_retry()

        while True:
            began = time.monotonic()
            page = await self.call("KV/Range", request, pb.Pairs, retry_with_one_key)
            is_quick = time.monotonic() - began < PAGE_TARGET_S
            for pair in page.pairs:
                yield pair
            if not page.more:
                return
            request.key = page.pairs[-1].key + b"\0"  # The smallest key after the last one that was read.
            request.limit = min(2 * request.limit, MAX_PAGE_KEYS) if is_quick else max(request.limit // 2, 1)

    async def close(self) -> None:
        """Close the connection, which cancels any call that is in flight on it."""
        await self._connection.channel.close()

    def _connect_to_next_member(self) -> _MemberChannel:
        target, settings = f"dns:///{next(self._members)}", options.for_channel(_SILENCE_S)
        if tls := self._credentials.for_channel():
            return _MemberChannel(grpc.aio.secure_channel(target, tls, settings))
        return _MemberChannel(grpc.aio.insecure_channel(target, settings))

    def _as_refusal(self, error: grpc.aio.AioRpcError) -> errors.EagerlyError | None:
        """Translate an answer that no retry would change. Return None for any other failure."""
        if "space exceeded" in (error.details() or ""):
            return errors.ResourceExhaustedError(
                f"Cannot write to {self.label}: {error.details()}. To make room, run "
                "`etcdctl compact --physical REVISION`, `etcdctl defrag --cluster` and `etcdctl alarm disarm`."
            )
        if error.code() in _REFUSALS:
            return errors.FailedPreconditionError(f"Cannot use {self.label}: {error.details()}.")
        return None
