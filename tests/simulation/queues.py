"""Random requests on work queues, and a reference model that checks their committed replies.

The model predicts exactly when each lease expires. It learns of a delivery only from the reply, and checks that the
reply has the item that was due, with the right delivery count.
"""

import math
from dataclasses import dataclass

from eagerly_coordination.machine.clock import RECOVERY_GRACE_S
from eagerly_protos import coordination_pb2 as pb
from tests.simulation.keys import ROUNDING_S
from tests.simulation.model import DEADLINE_EXCEEDED

NAMES = ["q", "r"]
COMMANDS = {"put", "take", "settle", "queue_length"}
OUTCOMES = {"acknowledged item", "redelivered item", "expired lease", "late settlement", "withdrawn delivery"}
OUTCOMES |= {"resent take", "item of a departed agent"}


def unsettled_takes(agent):
    """Return the numbers of the takes whose items the agent has received and must still settle."""
    succeeded = {number for number, reply in agent.outcomes.items() if not reply.error.code}
    settled = {agent.requests[number].settle.take for number in [*succeeded, *agent.unanswered]}
    return sorted(number for number in succeeded - settled if agent.requests[number].HasField("take"))


def send_random_request(agent, now, random):
    name, takes = random.choices(NAMES, [4, 1])[0], unsettled_takes(agent)
    if takes and random.random() < 0.4:
        agent.send_request(now, settle=pb.Settle(take=random.choice(takes), acknowledge=random.random() < 0.6))
    elif (choice := random.random()) < 0.35:
        value = f"{agent.hello.agent}/{len(agent.requests)}".encode()
        agent.send_request(now, put=pb.Put(queue=name, value=value))
    elif choice < 0.9:
        lease = random.choice([None, random.uniform(0.01, 3)])
        agent.send_request(now, random.uniform(0.1, 5), take=pb.Take(queue=name, lease=lease))
    else:
        agent.send_request(now, queue_length=pb.Key(name=name))


def drain(agents, outcome):
    """Finish every item. `outcome` sends an agent's request, and returns its number and its reply."""
    for agent in agents:
        for number in unsettled_takes(agent):
            outcome(agent, settle=pb.Settle(take=number, acknowledge=True))
    for name in NAMES:
        for _ in range(outcome(agents[0], queue_length=pb.Key(name=name))[1].integer):
            number, reply = outcome(agents[0], take=pb.Take(queue=name))
            assert reply, "an item is held by nobody who knows of it"
            outcome(agents[0], settle=pb.Settle(take=number, acknowledge=True))


@dataclass(eq=False)
class ModelItem:
    queue: str
    value: bytes
    deliveries: int = 0
    holder: tuple | None = None  # The agent and the number of its request.
    lease: float = math.inf
    expires: float = math.inf


class QueueModel:
    """The expected items of all queues, in the order in which they were put."""

    def __init__(self, seen):
        self.items = []
        self._seen = seen
        self._settled = {}  # By agent and request: the reply of a request that must not take effect again.
        self._now = 0.0
        self._is_order_known = True

    def restart(self, now):
        for item in self.items:
            if item.holder:
                item.expires = now + max(item.lease, RECOVERY_GRACE_S)

    def extend_leases(self, seconds):
        for item in self.items:
            item.expires += seconds

    def begin_input(self, now, gone):
        """Return the items of expired leases and of the agents that the input removed."""
        expired = [item for item in self.items if item.holder and item.expires <= now + ROUNDING_S]
        abandoned = [item for item in self.items if item.holder and item.holder[0] in gone]
        for what, items in [("expired lease", expired), ("item of a departed agent", abandoned)]:
            for item in items:
                item.holder = None
                self._seen[what] += 1
        # Timers that are due at the same moment may fire in any order, and each one's items go out at once.
        self._now, self._is_order_known = now, len(expired) + len(gone) <= 1

    def withdraw(self, call):
        if item := self._held_by(call):
            item.holder, item.deliveries = None, item.deliveries - 1
            self._seen["withdrawn delivery"] += 1

    def check(self, agent, request, reply, is_late):
        call, command = (agent, request.number), request.WhichOneof("command")
        if call in self._settled:
            assert reply == self._settled[call], "a request has two outcomes"
        elif reply.error.code:
            assert (command, reply.error.code, is_late) == ("take", DEADLINE_EXCEEDED, True)
            assert not self._held_by(call), "a take that holds an item timed out"
            assert not self._waiting(request.take.queue), "a take need not have waited"
        elif command == "take":
            self._take(request.take, reply, call)
        elif command == "queue_length":
            assert reply.integer == sum(item.queue == request.queue_length.name for item in self.items)
        elif command == "put":
            self.items.append(ModelItem(request.put.queue, request.put.value))
            self._settled[call] = reply
        else:
            self._settle(request.settle, reply, agent)
            self._settled[call] = reply

    def _held_by(self, call):
        return next((item for item in self.items if item.holder == call), None)

    def _waiting(self, queue):
        return [item for item in self.items if item.queue == queue and not item.holder]

    def _take(self, command, reply, call):
        if item := self._held_by(call):
            self._seen["resent take"] += 1
        else:
            due = self._waiting(command.queue)[: 1 if self._is_order_known else None]
            item = next((item for item in due if item.value == reply.value), None)
            assert item, "an item went out of order, to two holders, or after its acknowledgement"
            item.holder, item.deliveries, item.lease = call, item.deliveries + 1, command.lease or math.inf
            self._seen["redelivered item"] += item.deliveries > 1
        assert (reply.value, reply.integer) == (item.value, item.deliveries)
        item.expires = self._now + item.lease

    def _settle(self, command, reply, agent):
        item = self._held_by((agent, command.take))
        assert reply.integer == (item is not None), "a holder was misinformed about its lease"
        if item is None:
            self._seen["late settlement"] += 1
        elif command.acknowledge:
            self.items.remove(item)
            self._seen["acknowledged item"] += 1
        else:
            item.holder = None
