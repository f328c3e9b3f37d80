"""The agent's side of the protocol, with no threads: number each request, and send it until it is answered."""

from collections import deque
from dataclasses import dataclass, field

from grpc import StatusCode

from eagerly_coordination.machine.effects import StreamId
from eagerly_protos import coordination_pb2 as pb

KEYS = ["a", "a/x", "a/y", "a/y/z", "a0"]
WATCHED = "a"


@dataclass(eq=False)
class Wire:
    """One stream. It keeps order, as TCP does, and each end learns of a break in its own time."""

    stream: StreamId
    up: deque = field(default_factory=deque)
    down: deque = field(default_factory=deque)
    is_broken: bool = False
    machine: object = None  # The one that heard its hello.


class Agent:
    def __init__(self, name, task, size):
        self.hello = pb.Hello(agent=name, run="run", task=task, jobs={"worker": size})
        self.wire = None
        self.is_welcomed = False
        self.is_over = False
        self.requests = {}
        self.deadlines = {}
        self.unanswered = {}
        self.outcomes = {}
        self.held = []
        self.events = []
        self._received = []

    def dial(self):
        self.hello.attempt += 1
        self.hello.issued = len(self.requests)
        self.hello.unanswered[:] = self.unanswered
        self.wire, self.is_welcomed = Wire(StreamId(self.hello.agent, self.hello.attempt)), False
        self.wire.up.append(pb.Requests(hello=self.hello))
        return self.wire

    def ask(self, now, timeout=None, **command):
        number = len(self.requests) + 1
        self.requests[number] = self.unanswered[number] = pb.Request(number=number, **command)
        if timeout is not None:
            self.deadlines[number] = now + timeout
        if "end" in command:
            self.unanswered.pop(command["end"], None)
        self._send(number, now)
        return number

    def ask_anything(self, now, random):
        key, value = random.choice(KEYS), b"%d" % random.randint(1, 3)
        timeout, flip = random.uniform(0.1, 5), lambda: random.random() < 0.5
        waits = [number for number in self.unanswered if number in self.deadlines]
        if self.held and flip():
            return self.ask(now, end=self.held.pop())
        if waits and random.random() < 0.05:
            return self.ask(now, end=random.choice(waits))
        choices = [
            {"insert": pb.Insert(key=key, value=value, overwrite=flip(), ephemeral=flip())},
            {"increment": pb.Increment(key=key, by=1)},
            {"increment": pb.Increment(key="total", by=random.randint(1, 9))},
            {"compare_and_swap": pb.CompareAndSwap(key=key, expected=random.choice([None, b"1", b"2"]), value=value)},
            {"delete": pb.Key(name=key)},
            {"try_get": pb.Key(name=key)},
            {"list": pb.Key(name=key)},
            {"members": pb.Nothing()},
            {"get": pb.Key(name=key), "timeout": timeout},
            {"lock": pb.Key(name="lock"), "timeout": timeout},
            {"barrier": pb.Arrival(name="b"), "timeout": timeout},
            {"barrier": pb.Arrival(name=random.choice("bc")), "timeout": timeout},
            {"alive_tasks": pb.Tasks(), "timeout": timeout},
        ]
        return self.ask(now, **random.choice(choices))

    def hear(self, reply, now):
        if reply.number == 0 and reply.error.code:
            self.wire.is_broken = True
            self.is_over = reply.error.code != StatusCode.UNAVAILABLE.value[0]
        elif reply.number == 0:
            self.is_welcomed, self.hello.welcomed = True, self.hello.welcomed or self.hello.attempt
            for number in self.unanswered:
                self._send(number, now)
        elif request := self.unanswered.get(reply.number):
            self._take(request, reply, now)

    def _take(self, request, reply, now):
        if request.HasField("watch") and not reply.error.code:
            request.watch.after = reply.integer
            self.events += [(event.key, event.value or None) for event in reply.events]
            return
        del self.unanswered[reply.number]
        self.outcomes[reply.number] = reply
        if reply.remembered:
            self._received.append(reply.number)
        if request.HasField("lock") and not reply.error.code:
            self.held.append(reply.number)
        if request.end and reply.error.code:
            self.ask(now, end=request.end)

    def _send(self, number, now):
        if self.is_welcomed and not self.wire.is_broken:
            message = pb.Requests(requests=[self.requests[number]], received=self._received)
            if number in self.deadlines:
                message.requests[0].timeout = max(self.deadlines[number] - now, 0)
            self.wire.up.append(message)
            self._received = []
