"""Transfers over plain TCP sockets into newly allocated arrays, which is the lower bound for a transfer's time.

Each worker operates on the latest array that it made, so a tensor is represented as (worker's socket, element count).
"""

import os
import socket
import struct

import numpy as np

from benchmarks.contestants.ops import TransferOps, serve_ops

REQUEST = struct.Struct("<BI")
ECHO, PUT, GET, SEND, TAKE, DOUBLE, LAST = range(7)
ONE_RESULT = np.full(16, 2, np.float32)


def connected_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pair = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for end in pair:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


def receive(source, count):
    array = np.empty(count, np.float32)
    if source.recv_into(array, array.nbytes, socket.MSG_WAITALL) != array.nbytes:
        raise ConnectionResetError
    return array


def run_worker(client, peer):
    arrays = []  # Old arrays are kept, so that the time to free them is not counted in a transfer.
    while True:
        opcode, count = REQUEST.unpack(client.recv(REQUEST.size, socket.MSG_WAITALL))
        if opcode == ECHO:
            client.sendall(ONE_RESULT)
        elif opcode in (PUT, TAKE):
            arrays.append(receive(client if opcode == PUT else peer, count))
        elif opcode in (GET, SEND):
            (client if opcode == GET else peer).sendall(arrays[-1])
        elif opcode == DOUBLE:
            arrays = [arrays[-1] * 2]
        else:
            client.sendall(arrays[-1][-1:])


def start_worker(peer):
    client_end, worker_end = connected_pair()
    if os.fork() == 0:
        run_worker(worker_end, peer)
    worker_end.close()
    return client_end


def request(opcode, worker, count):
    worker.sendall(REQUEST.pack(opcode, count))
    return worker, count


def put(array):
    request(PUT, first, array.size)
    first.sendall(array)
    return first, array.size


def move(tensor):
    _, count = request(SEND, *tensor)
    return request(TAKE, second, count)


first, second = map(start_worker, connected_pair())
serve_ops(
    add=lambda: receive(*request(ECHO, first, 16)).reshape(4, 4),
    transfer_ops=TransferOps(
        put=put,
        move=move,
        get=lambda tensor: receive(*request(GET, *tensor)),
        double=lambda tensor: request(DOUBLE, *tensor),
        last=lambda tensor: receive(*request(LAST, tensor[0], 1))[0],
    ),
)
