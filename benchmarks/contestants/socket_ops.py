"""The floor of a transfer: TCP sockets that receive into a fresh array. A worker's tensor is the last that it made."""

import os
import socket
import struct

import numpy as np

from benchmarks.contestants.ops import Moves, serve_ops

ORDER = struct.Struct("<BI")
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


def work(client, peer):
    held = []  # So that freeing the old array is no part of a transfer.
    while True:
        verb, count = ORDER.unpack(client.recv(ORDER.size, socket.MSG_WAITALL))
        if verb == ECHO:
            client.sendall(ONE_RESULT)
        elif verb in (PUT, TAKE):
            held.append(receive(client if verb == PUT else peer, count))
        elif verb in (GET, SEND):
            (client if verb == GET else peer).sendall(held[-1])
        elif verb == DOUBLE:
            held = [held[-1] * 2]
        else:
            client.sendall(held[-1][-1:])


def start_worker(peer):
    near, far = connected_pair()
    if os.fork() == 0:
        work(far, peer)
    far.close()
    return near


def order(verb, worker, count):
    worker.sendall(ORDER.pack(verb, count))
    return worker, count


def put(array):
    order(PUT, first, array.size)
    first.sendall(array)
    return first, array.size


def move(tensor):
    _, count = order(SEND, *tensor)
    return order(TAKE, second, count)


first, second = map(start_worker, connected_pair())
serve_ops(
    add=lambda: receive(*order(ECHO, first, 16)).reshape(4, 4),
    moves=Moves(
        put=put,
        move=move,
        get=lambda tensor: receive(*order(GET, *tensor)),
        double=lambda tensor: order(DOUBLE, *tensor),
        last=lambda tensor: receive(*order(LAST, tensor[0], 1))[0],
    ),
)
