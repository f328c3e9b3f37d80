"""Calls to an etcd cluster, which go to its next member when one fails."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import grpc
from google.protobuf.message import Message

from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.network import options
from eagerly_core.network.security import TLS, Credentials
from eagerly_protos import etcd_pb2 as pb

M = TypeVar("M", bound=Message)

ATTEMPT_S = 2.0
RETRY_S = 0.05
PAGE = 32  # Of values of up to 1 MiB.

_SILENCE_S = 24.0  # etcd hangs up on pings that come more often than every 5 s.
_REFUSALS = {
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.UNIMPLEMENTED,
}


class EtcdClient:
    def __init__(self, url: str) -> None:
        location, _, query = url.removeprefix("etcd://").partition("?")
        hosts, _, prefix = location.partition("/")
        files = dict(parse_qsl(query, keep_blank_values=True))
        if not prefix.strip("/") or files.keys() - {"ca", "cert", "key"} or not all(files.values()):
            raise errors.InvalidArgumentError(
                f"state is {url!r}. Write etcd://HOST:PORT,.../PREFIX, and for TLS add ?ca=FILE&cert=FILE&key=FILE."
            )
        self.label, self.prefix = f"etcd://{location}", f"/{prefix.strip('/')}/".encode()
        tls, settings = (
            Credentials(None, TLS(**files) if files else None).for_channel(),
            options.for_standing_channel(_SILENCE_S),
        )
        targets = [f"dns:///{Address.parse(host, 'An address of etcd')}" for host in hosts.split(",")]
        self._channels = [
            grpc.aio.secure_channel(it, tls, settings) if tls else grpc.aio.insecure_channel(it, settings)
            for it in targets
        ]
        self._current = 0

    async def call(
        self, method: str, request: Message, answer: type[M], goes_on: Callable[[], bool], attempt_s: float = ATTEMPT_S
    ) -> M:
        """Tries until it is answered, for as long as `goes_on`. So the request may take effect more than once."""
        is_in_doubt = False
        while True:
            at = self._current
            # A lease's renewal is a stream, of which one message each way looks like any other call.
            stub: Any = self._channels[at].unary_unary(f"/etcdserverpb.{method}")
            try:
                return answer.FromString(await stub(request.SerializeToString(), timeout=attempt_s))
            except grpc.aio.AioRpcError as error:
                trouble = f"{self.label}: {error.details()}"
                if "space exceeded" in trouble and not is_in_doubt:
                    raise errors.ResourceExhaustedError(
                        f"Cannot write to {trouble}. Compact it, and disarm its alarm."
                    ) from None
                if error.code() in _REFUSALS and not is_in_doubt:
                    raise errors.FailedPreconditionError(f"Cannot use {trouble}.") from None
            self._current, is_in_doubt = (at + 1) % len(self._channels), True
            if not goes_on():
                raise errors.UnavailableError(f"Cannot reach {trouble}")
            await asyncio.sleep(RETRY_S)

    async def scan(self, start: bytes, end: bytes, goes_on: Callable[[], bool]) -> AsyncIterator[pb.Pair]:
        while True:
            page = await self.call("KV/Range", pb.Span(key=start, end=end, limit=PAGE), pb.Pairs, goes_on)
            for pair in page.pairs:
                yield pair
            if not page.more:
                return
            start = page.pairs[-1].key + b"\0"

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()
