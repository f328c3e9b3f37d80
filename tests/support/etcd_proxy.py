"""A gRPC proxy in front of a real etcd, which can fail writes in each of the ways that etcd and a network can."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import grpc

FULL = grpc.StatusCode.RESOURCE_EXHAUSTED, "etcdserver: mvcc: database space exceeded"
TIMED_OUT = grpc.StatusCode.UNAVAILABLE, "etcdserver: request timed out"
TXN = "/etcdserverpb.KV/Txn"


class EtcdProxy(grpc.GenericRpcHandler):
    """Each write to the log takes the next of `faults`, if there is one.

    The faults are "none", "refused", "applied and refused", "applied and unanswered" and "delayed". A delayed write
    times out, and is sent to etcd by the next "late delivery", just before the write that takes that fault.
    """

    def __init__(self, address):
        self.faults = deque()
        self.bytes_per_s = float("inf")
        self.fails_log_reads = False
        self._delayed = []
        self._channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        self._server = grpc.server(ThreadPoolExecutor(16), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._channel.close()

    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(lambda *call: self._handle(details.method, *call))

    def _handle(self, method, request, context):
        is_for_log, forward = b"/log/" in request, self._channel.unary_unary(method)
        if is_for_log and method != TXN and self.fails_log_reads:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "etcdserver: permission denied")
        fault = self.faults.popleft() if is_for_log and method == TXN and self.faults else "none"
        if fault == "refused":
            context.abort(*FULL)
        if fault == "delayed":
            self._delayed.append(request)
            context.abort(*TIMED_OUT)
        while fault == "late delivery" and self._delayed:
            forward(self._delayed.pop(), timeout=30)
        answer = forward(request, timeout=30)
        if fault.startswith("applied"):
            context.abort(*(FULL if fault == "applied and refused" else TIMED_OUT))
        time.sleep(len(answer) / self.bytes_per_s)
        return answer
