"""An agent's stream, as a gRPC call or on the direct link."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from eagerly_coordination import ATTACH
from eagerly_coordination.machine.effects import Stream
from eagerly_coordination.serving.outlet import Outlet
from eagerly_coordination.serving.service import Service
from eagerly_core import errors
from eagerly_core.cluster.addresses import Address
from eagerly_core.network import tcp
from eagerly_core.network.links import INTRODUCTIONS_S, LAST_WORDS_S
from eagerly_core.network.options import MAX_MESSAGE_BYTES
from eagerly_core.network.security import Credentials
from eagerly_core.network.tickets import BACKLOG, TICKET_BYTES, Tickets
from eagerly_core.network.vigils import Vigil
from eagerly_core.network.wires import LENGTHS
from eagerly_protos.coordination_pb2 import Requests
from eagerly_protos.link_pb2 import Ask

Context = grpc.aio.ServicerContext[bytes, bytes]

_READ_BYTES = 1 << 16


class _Attachment:
    def __init__(self, service: Service, on_news: Callable[[], object]) -> None:
        self.outlet = Outlet(on_news)
        self._service = service
        self._stream: Stream | None = None

    def receive(self, data: bytes) -> None:
        try:
            message = Requests.FromString(data)
            self._stream = self._stream or self._service.connect(message.hello, self.outlet)
            self._service.receive(self._stream, message)
        except DecodeError:
            self.outlet.hang_up(errors.InvalidArgumentError("The coordinator cannot decode this agent's message."))
        except errors.EagerlyError as error:
            self.outlet.hang_up(error)

    def close(self) -> None:
        self.outlet.close()
        if self._stream is not None:
            self._service.disconnect(self._stream)


async def attach(service: Service, _: object, context: Context) -> None:
    news, emptied = asyncio.Event(), asyncio.Event()
    attachment = _Attachment(service, news.set)
    outlet = attachment.outlet

    async def read() -> None:
        try:
            while not outlet.has_ended and isinstance(data := await context.read(), bytes):
                attachment.receive(data)
                while outlet.is_crowded:
                    emptied.clear()
                    await emptied.wait()
        except grpc.aio.BaseError:
            pass  # The agent went away during a read.
        finally:
            attachment.close()

    reader = asyncio.create_task(read())
    try:
        while (message := outlet.take()) or not outlet.has_ended:
            emptied.set()
            news.clear()
            await (context.write(message) if message else news.wait())
    except grpc.aio.InternalError:
        pass  # The agent went away during a write.
    finally:
        reader.cancel()


@dataclass
class _Negotiation:
    transport: asyncio.Transport | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class DirectPort:
    """A connection lives as long as the gRPC call that negotiated it."""

    def __init__(self, service: Service, address: Address, silence_s: float) -> None:
        self.service = service
        self.silence_s = silence_s
        self.tickets = Tickets[_Negotiation](address)
        self.buffer = memoryview(bytearray(_READ_BYTES))  # For all connections, since each read is used at once.
        self._vigil, self._is_polling = Vigil(), False

    def note_arrival(self) -> None:
        self._vigil.note_arrival()
        if not self._is_polling:
            self._poll()

    def _poll(self) -> None:
        """A loop that has something to do only polls its sockets."""
        self._is_polling = self._vigil.goes_on()
        if self._is_polling:
            asyncio.get_running_loop().call_soon(self._poll)

    @contextlib.asynccontextmanager
    async def listening(self, credentials: Credentials) -> AsyncIterator[None]:
        loop, listener = asyncio.get_running_loop(), self.tickets.listener
        tls = credentials.for_ssl_server(ssl.CERT_REQUIRED)
        server = await loop.create_server(lambda: _Connection(self), sock=listener, backlog=BACKLOG, ssl=tls)
        try:
            yield
        finally:
            # asyncio takes a turn to adopt a socket that it has accepted. Closed in between, it leaves that open.
            loop.remove_reader(listener)
            await asyncio.sleep(0)
            server.close()

    async def negotiate(self, request: bytes, context: Context) -> None:
        if Ask.FromString(request).method != ATTACH or not self.tickets.has_room():
            return
        offer = self.tickets.issue(negotiation := _Negotiation())
        try:
            await context.write(offer.SerializeToString())
            await negotiation.ended.wait()
        except grpc.aio.InternalError:
            pass  # The agent went away during the write.
        finally:
            self.tickets.redeem(offer.ticket)
            if negotiation.transport is not None:
                negotiation.transport.abort()


class _Connection(asyncio.BufferedProtocol):
    _transport: asyncio.Transport
    _negotiation: _Negotiation

    def __init__(self, port: DirectPort) -> None:
        self._port = port
        self._attachment: _Attachment | None = None
        self._unread = bytearray()
        self._is_paused = False

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        tcp.tune(transport.get_extra_info("socket"), self._port.silence_s)
        self._impatience = asyncio.get_running_loop().call_later(INTRODUCTIONS_S, transport.abort)

    def get_buffer(self, _: int) -> memoryview:
        return self._port.buffer

    def buffer_updated(self, count: int) -> None:
        unread = self._unread
        unread += self._port.buffer[:count]
        while len(unread) >= LENGTHS.size and not self._transport.is_closing():
            size, payload_size = LENGTHS.unpack_from(unread)
            if payload_size or size > (MAX_MESSAGE_BYTES if self._attachment else TICKET_BYTES):
                self._transport.abort()
            if len(unread) < LENGTHS.size + size or self._transport.is_closing():
                return
            frame = bytes(unread[LENGTHS.size : LENGTHS.size + size])
            del unread[: LENGTHS.size + size]
            self._attachment.receive(frame) if self._attachment else self._admit(frame)
            self._port.note_arrival()

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._transport.resume_reading()
        asyncio.get_running_loop().call_soon(self._flush)  # A transport that is closed from here ends twice.

    def connection_lost(self, _: Exception | None) -> None:
        self._impatience.cancel()
        if self._attachment is not None:
            self._attachment.close()
            asyncio.get_running_loop().call_later(LAST_WORDS_S, self._negotiation.ended.set)

    def _admit(self, ticket: bytes) -> None:
        redeemed = self._port.tickets.redeem(ticket)
        if redeemed is None:
            self._transport.abort()
            return
        self._impatience.cancel()
        countersign, self._negotiation = redeemed
        self._negotiation.transport = self._transport
        self._attachment = _Attachment(self._port.service, self._flush)
        self._write(countersign)
        self._check_for_answers()

    def _check_for_answers(self) -> None:
        self._impatience = asyncio.get_running_loop().call_later(self._port.silence_s, self._check_for_answers)
        if tcp.is_unanswered(self._transport.get_extra_info("socket"), self._port.silence_s):
            self._transport.abort()

    def _flush(self) -> None:
        if self._attachment is None or self._transport.is_closing():
            return
        outlet = self._attachment.outlet
        while not self._is_paused and (message := outlet.take()):
            self._write(message)
        if outlet.is_crowded:
            self._transport.pause_reading()
        if outlet.has_ended and not self._is_paused:
            self._transport.close()

    def _write(self, frame: bytes) -> None:
        self._transport.write(LENGTHS.pack(len(frame), 0) + frame)
