"""The agent's side of the protocol, with no threads: number each request, and send it until it is answered."""

from collections import deque
from dataclasses import dataclass, field

from grpc import StatusCode

from eagerly_coordination.machine.effects import StreamId
from eagerly_protos import coordination_pb2 as pb
from tests.simulation.keys import random_key_requests

KEYS = ["a", "a/x", "a/y", "a/y/z", "a0"]
WATCHED = "a"


@dataclass(eq=False)
class SimulatedConnection:
    """One stream. It keeps messages in order, as TCP does, and each end learns of a break at a different time."""

    stream: StreamId
    to_coordinator: deque = field(default_factory=deque)
    to_agent: deque = field(default_factory=deque)
    is_broken: bool = False
    machine: object = None  # The machine that received this connection's hello.


class SimulatedAgent:
    """A member that makes random requests. Requests, deadlines and outcomes are keyed by request number."""

    def __init__(self, name, task, size):
        self.hello = pb.Hello(agent=name, run="run", task=task, jobs={"worker": size})
        self.connection = None
        self.is_welcomed = False
        self.has_ended = False
        self.requests = {}
        self.deadlines = {}
        self.unanswered = {}
        self.outcomes = {}
        self.held_locks = []
        self.events = []
        self._received = []

    def connect(self):
        """Open a new connection with a hello queued on it, and return the connection."""
        self.hello.attempt += 1
        self.hello.issued = len(self.requests)
        self.hello.unanswered[:] = self.unanswered
        self.connection, self.is_welcomed = SimulatedConnection(StreamId(self.hello.agent, self.hello.attempt)), False
        self.connection.to_coordinator.append(pb.Requests(hello=self.hello))
        return self.connection

    def send_request(self, now, timeout=None, **command):
        """Issue a request and return its number. It is sent as soon as a connection has been accepted."""
        number = len(self.requests) + 1
        self.requests[number] = self.unanswered[number] = pb.Request(number=number, **command)
        if timeout is not None:
            self.deadlines[number] = now + timeout
        if "end" in command:
            self.unanswered.pop(command["end"], None)
        self._send(number, now)
        return number

    def send_random_request(self, now, random):
        key, value = random.choice(KEYS), b"%d" % random.randint(1, 3)
        timeout, flip = random.uniform(0.1, 5), lambda: random.random() < 0.5
        waits = [number for number in self.unanswered if number in self.deadlines]
        if self.held_locks and flip():
            return self.send_request(now, end=self.held_locks.pop())
        if waits and random.random() < 0.05:
            return self.send_request(now, end=random.choice(waits))
        choices = [
            {"insert": pb.Insert(key=key, value=value, overwrite=flip(), ephemeral=flip())},
            {"increment": pb.Increment(key=key, by=1)},
            {"increment": pb.Increment(key="total", by=random.randint(1, 9))},
            {"compare_and_swap": pb.CompareAndSwap(key=key, expected=random.choice([None, b"1", b"2"]), value=value)},
            {"delete": pb.Key(name=key)},
            {"try_get": pb.Key(name=key)},
            {"list": pb.Key(name=key)},
            *random_key_requests(random, KEYS),
            {"members": pb.Nothing()},
            {"get": pb.Key(name=key), "timeout": timeout},
            {"lock": pb.Key(name="lock"), "timeout": timeout},
            {"barrier": pb.Arrival(name="b"), "timeout": timeout},
            {"barrier": pb.Arrival(name=random.choice("bc")), "timeout": timeout},
            {"alive_tasks": pb.Tasks(), "timeout": timeout},
        ]
        return self.send_request(now, **random.choice(choices))

    def receive(self, reply, now):
        """Handle a reply. The number 0 marks the answer to a hello, or an error that ends the stream."""
        if reply.number == 0 and reply.error.code:
            self.connection.is_broken = True
            self.has_ended = reply.error.code != StatusCode.UNAVAILABLE.value[0]
        elif reply.number == 0:
            self.is_welcomed, self.hello.welcomed = True, self.hello.welcomed or self.hello.attempt
            for number in self.unanswered:
                self._send(number, now)
        elif request := self.unanswered.get(reply.number):
            self._handle_reply(request, reply, now)

    def _handle_reply(self, request, reply, now):
        if request.HasField("watch") and not reply.error.code:
            request.watch.after = reply.integer
            self.events += [(event.key, event.value or None) for event in reply.events]
            return
        del self.unanswered[reply.number]
        self.outcomes[reply.number] = reply
        if reply.remembered:
            self._received.append(reply.number)
        if request.HasField("lock") and not reply.error.code:
            self.held_locks.append(reply.number)
        if request.end and reply.error.code:
            self.send_request(now, end=request.end)

    def _send(self, number, now):
        if self.is_welcomed and not self.connection.is_broken:
            message = pb.Requests(requests=[self.requests[number]], received=self._received)
            if number in self.deadlines:
                message.requests[0].timeout = max(self.deadlines[number] - now, 0)
            self.connection.to_coordinator.append(message)
            self._received = []
