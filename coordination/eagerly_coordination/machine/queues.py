"""A run's work queues. Each item goes to one taker at a time, until a taker acknowledges it.

A *run* is one namespace of keys, locks, members and barriers, and an *agent* is a client of the coordinator. An item is
either *waiting* in its queue, or *held* by the `take` request that received it. A held item is deleted when its agent
acknowledges it. It waits again if the agent releases it, withdraws the request, departs, or overruns its lease.

Items are numbered by the revision at which they were put, and the waiting item with the lowest number goes out first.
So an item that returns is ahead of all later ones. A queue never has both a waiting item and a waiting taker.

An agent refers to a held item by the number of its `take` request, and never by the item's own number. A late
acknowledgement therefore finds nothing, even if the same agent has taken the item again.

The reply to a `take` is not stored, because that would write the value a second time. A resent `take` finds the item
that it holds instead. If that item's lease has expired meanwhile, the request takes an item anew. That is safe, because
an agent resends only a request whose reply it never saw.
"""

import heapq
import math
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from eagerly_coordination import limits
from eagerly_coordination.checks import checked_name, checked_value
from eagerly_coordination.machine.calls import Call
from eagerly_coordination.machine.clock import Clock
from eagerly_coordination.machine.countdowns import Countdowns
from eagerly_coordination.machine.effects import EffectCollector, RecordKind
from eagerly_coordination.machine.journal import Journal
from eagerly_coordination.machine.quota import Quota
from eagerly_core import errors
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import state_pb2


@dataclass(slots=True, eq=False)
class Item:
    """One item of a queue.

    Attributes:
        number: The revision at which the item was put.
        deliveries: How often the item has been delivered.
        holding: The stored record of who holds the item, or None while the item waits.
    """

    number: int
    queue: str
    value: bytes
    deliveries: int = 0
    holding: state_pb2.Delivery | None = None

    @property
    def size_bytes(self) -> int:
        """How much the item counts towards the run's limit on size."""
        return len(self.queue) + len(self.value)


@dataclass(slots=True)
class QueueItems:
    """The items of one queue.

    Attributes:
        waiting: A heap of the waiting items, each with its number.
        held: The held items by number, in the order in which they were taken.
    """

    waiting: list[tuple[int, Item]] = field(default_factory=list)
    held: dict[int, Item] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.waiting) + len(self.held)


class Queues:
    """The work queues of one run, and the calls that wait for their items.

    Attributes:
        by_name: The queues that have items.
        takers: By queue, the calls that wait for an item, in order of arrival, each with the lease that it asks for.
        leases: The countdowns of the held items that have a lease.
        size_bytes: The size of all items.
    """

    def __init__(self, run: str, effects: EffectCollector, clock: Clock, journal: Journal, quota: Quota) -> None:
        self._run = run
        self._effects = effects
        self._clock = clock
        self._journal = journal
        self._quota = quota
        # The held items, keyed by their holder's id and then by the number of the request that took them.
        self._held_by_agent = defaultdict[str, dict[int, Item]](dict)
        self.by_name: dict[str, QueueItems] = {}
        self.takers: dict[str, OrderedDict[Call, float | None]] = {}
        self.leases = Countdowns[Item](clock, on_expiry=lambda item: self._requeue([item]))
        self.size_bytes = 0

    def restore(self, items: Mapping[str, bytes], deliveries: Mapping[str, bytes]) -> None:
        """Load the stored items and the records of their deliveries. Both are keyed by the item's number."""
        held = []
        for name, data in items.items():
            record = state_pb2.Item.FromString(data)
            delivery = state_pb2.Delivery.FromString(deliveries.get(name, b""))
            item = Item(int(name), record.queue, record.value, delivery.count)
            self._add(item)
            if delivery.agent:
                held.append((item, delivery))
            else:
                self._enqueue(item)
        for item, delivery in sorted(held, key=lambda pair: pair[1].since):
            self._hold(item, delivery)
            if delivery.HasField("lease"):
                self.leases.restore(item, delivery.lease)

    def put(self, call: Call, command: pb.Put) -> None:
        """Handle a `put` request: add an item to the back of its queue."""
        name = checked_name(command.queue, "queue's name")
        value = checked_value(command.value)
        self._check_limits(name, value)
        revision = self._journal.record(pb.Event())  # The empty event serves only to allocate a revision.
        item = Item(revision, name, value)
        self._add(item)
        self._enqueue(item)
        self._effects.store(self._run, RecordKind.ITEM, str(item.number), state_pb2.Item(queue=name, value=value))
        call.answer(pb.Reply(), remember=True)
        self._dispatch(name)

    def take(self, call: Call, command: pb.Take) -> None:
        """Handle a `take` request: deliver the first waiting item, or hold the call until there is one."""
        name = checked_name(command.queue, "queue's name")
        lease_s = command.lease if command.HasField("lease") else None
        if lease_s is not None and not 0 < lease_s < math.inf:  # This form also refuses NaN.
            raise errors.InvalidArgumentError(f"lease is {lease_s}. Give a number of seconds above 0.")
        held = self._held_by_agent[call.agent.id]
        if call.number in held:  # The reply was lost, and the agent has sent the request again.
            self._send(held[call.number], call)
        elif len(held) + len(call.agent.waits) >= limits.MAX_WAITS_PER_AGENT:
            raise errors.ResourceExhaustedError(
                f"This agent already has {limits.MAX_WAITS_PER_AGENT:,} held items, waits and watches, which is the "
                "limit. Finish some items before taking more."
            )
        elif name in self.by_name and self.by_name[name].waiting:
            self._deliver(name, call, lease_s)
        else:
            activity = f"waiting for an item of the queue {name!r}"
            call.hold(activity, lambda: self._remove_taker(name, call), lambda: call.fail(self._timeout_error(name)))
            self.takers.setdefault(name, OrderedDict())[call] = lease_s

    def settle(self, call: Call, command: pb.Settle) -> None:
        """Handle a `settle` request: delete or return a held item, and reply with whether the agent still held it."""
        item = self._held_by_agent[call.agent.id].get(command.take)
        call.answer(pb.Reply(integer=int(item is not None)), remember=item is not None)
        if item is None:
            return
        if command.acknowledge:
            self._delete(item)
        else:
            self._requeue([item])

    def length(self, call: Call, command: pb.Key) -> None:
        """Handle a `queue_length` request: reply with the number of waiting and held items."""
        call.answer(pb.Reply(integer=len(self.by_name.get(checked_name(command.name, "queue's name"), ()))))

    def withdraw(self, agent_id: str, request: int) -> None:
        """Requeue the item that this request holds, if any. No consumer saw it, so the delivery does not count."""
        if item := self._held_by_agent.get(agent_id, {}).get(request):
            item.deliveries -= 1
            self._requeue([item])

    def release_all(self, agent_id: str) -> None:
        """Requeue every item that the agent holds."""
        if agent_id in self._held_by_agent:
            self._requeue(list(self._held_by_agent[agent_id].values()))
            del self._held_by_agent[agent_id]

    def cancel_timers(self) -> None:
        """Stop all leases from expiring. Call this when the run is removed."""
        self.leases.cancel_all()

    def _check_limits(self, name: str, value: bytes) -> None:
        if len(self.by_name.get(name, ())) >= limits.MAX_ITEMS_PER_QUEUE:
            raise errors.ResourceExhaustedError(
                f"The queue {name!r} is at its limit of {limits.MAX_ITEMS_PER_QUEUE:,} items. "
                "Put more once its consumers have finished some."
            )
        if name not in self.by_name and len(self.by_name) >= limits.MAX_QUEUES_PER_RUN:
            raise errors.ResourceExhaustedError(
                f"The run {self._run!r} is at its limit of {limits.MAX_QUEUES_PER_RUN:,} queues that have items. "
                "Use fewer queues, or empty some of them."
            )
        self._quota.check(count=1, size_bytes=len(name) + len(value))

    def _add(self, item: Item) -> None:
        """Count a new item. The caller must then enqueue it or hold it."""
        self.by_name.setdefault(item.queue, QueueItems())
        self._quota.add(1, item.size_bytes)
        self.size_bytes += item.size_bytes

    def _delete(self, item: Item) -> None:
        """Delete a held item, and its queue if that has no other item."""
        self._unhold(item)
        if not self.by_name[item.queue]:
            del self.by_name[item.queue]
        self._quota.add(-1, -item.size_bytes)
        self.size_bytes -= item.size_bytes
        self._effects.store(self._run, RecordKind.ITEM, str(item.number), record=None)
        self._effects.store(self._run, RecordKind.DELIVERY, str(item.number), record=None)

    def _enqueue(self, item: Item) -> None:
        heapq.heappush(self.by_name[item.queue].waiting, (item.number, item))

    def _requeue(self, items: list[Item]) -> None:
        """Return held items to their queues. All return before any goes out again, so that they go out in order."""
        for item in items:
            self._unhold(item)
            self._enqueue(item)
            record = state_pb2.Delivery(count=item.deliveries)
            self._effects.store(self._run, RecordKind.DELIVERY, str(item.number), record)
        for item in items:
            self._dispatch(item.queue)

    def _dispatch(self, name: str) -> None:
        """Deliver the queue's waiting items to its waiting takers, until either runs out."""
        while name in self.takers and self.by_name[name].waiting:
            call, lease_s = next(iter(self.takers[name].items()))
            self._deliver(name, call, lease_s)

    def _remove_taker(self, name: str, call: Call) -> None:
        del self.takers[name][call]
        if not self.takers[name]:
            del self.takers[name]

    def _deliver(self, name: str, call: Call, lease_s: float | None) -> None:
        """Give the queue's first waiting item to the call."""
        _, item = heapq.heappop(self.by_name[name].waiting)
        item.deliveries += 1
        delivery = state_pb2.Delivery(
            count=item.deliveries, agent=call.agent.id, request=call.number, lease=lease_s, since=self._clock.now
        )
        self._hold(item, delivery)
        self._effects.store(self._run, RecordKind.DELIVERY, str(item.number), delivery)
        self._send(item, call)

    def _send(self, item: Item, call: Call) -> None:
        """Answer the call that holds the item. The lease starts now, because the consumer has not seen the item yet."""
        assert item.holding is not None
        if item.holding.HasField("lease"):
            self.leases.start(item, item.holding.lease)
        call.answer(pb.Reply(value=item.value, integer=item.deliveries))

    def _hold(self, item: Item, delivery: state_pb2.Delivery) -> None:
        item.holding = delivery
        self.by_name[item.queue].held[item.number] = item
        self._held_by_agent[delivery.agent][delivery.request] = item

    def _unhold(self, item: Item) -> None:
        assert item.holding is not None
        del self.by_name[item.queue].held[item.number]
        del self._held_by_agent[item.holding.agent][item.holding.request]
        self.leases.cancel(item)
        item.holding = None

    def _timeout_error(self, name: str) -> errors.EagerlyError:
        held_count = len(self.by_name.get(name, ()))  # A queue that has a waiting taker has no waiting items.
        reason = f"consumers hold its {held_count:,} item(s)" if held_count else f"it is empty in the run {self._run!r}"
        return errors.DeadlineExceededError(f"Timed out waiting for an item of the queue {name!r}: {reason}.")
