"""A comm's first frame is sent even if another thread is flushing the comm at that moment."""

import asyncio
import contextlib
import socket

from eagerly_core.transport import codec, io_loop
from eagerly_core.transport.socket_comm import SocketComm
from tests.support.waiting import TEST_TIMEOUT_S


def test_a_write_waits_for_a_thread_that_was_preempted_in_a_flush(keep):
    listener = keep(socket.create_server(("127.0.0.1", 0)))
    receiver = keep(socket.create_connection(listener.getsockname(), TEST_TIMEOUT_S))

    async def welcome():
        with contextlib.closing(SocketComm(listener.accept()[0], TEST_TIMEOUT_S, None, is_server=True)) as comm:
            await comm.start()
            comm._write_lock.acquire()  # No public call can pause a thread at this point.
            asyncio.get_running_loop().call_soon(comm._write_lock.release)
            await comm.write(b"welcome")

    io_loop.run(welcome)
    assert receiver.recv(100) == codec.encode(b"welcome")
