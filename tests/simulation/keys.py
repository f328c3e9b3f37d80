"""Random requests and the reference model for transactions, keys with a ttl, and paged lists."""

from eagerly_coordination.machine.clock import RECOVERY_GRACE_S
from eagerly_protos import coordination_pb2 as pb

ROUNDING_S = 1e-6


def random_key_requests(random, keys):
    """Return one random request of each type, as keyword arguments of `pb.Request`."""

    def entries(most):
        return [
            pb.Transaction.Entry(key=random.choice(["", "/"]) + key, value=random.choice([None, None, b"1", b"2"]))
            for key in random.sample(keys, random.randint(0, most))
        ]

    insert = pb.Insert(key=random.choice(keys), value=b"1", overwrite=True, ephemeral=random.random() < 0.3)
    after = random.choice(["", "a/x", "a/xx", "a/y"])
    return [
        {"transaction": pb.Transaction(expect=entries(2), write=entries(4))},
        {"insert_with_ttl": pb.InsertWithTtl(insert=insert, ttl=random.uniform(0.01, random.choice([1, 1, 100])))},
        {"list_page": pb.ListPage(directory=random.choice(["", "a"]), after=after, limit=random.choice([None, 1, 2]))},
    ]


def expiring_keys(machine):
    """Return the machine's keys that have a countdown, in the order in which equal deadlines are handled."""
    return [key for run in machine.runs.values() for key in run.keys._countdowns._timers]


def check_pushed_together(outgoing):
    """Check the replies to a transaction: each watch must get all of its events in one reply."""
    streams = [stream for stream, reply, is_pushed in outgoing if is_pushed and reply.events]
    assert len(streams) == len(set(streams)), "a watch got a transaction in parts"


class KeyModel:
    """The part of `Model` that checks these requests, and that knows exactly when each key must expire."""

    def __init__(self):
        self.now = 0.0
        self._ttls, self._deadlines = {}, {}

    def restart_countdowns(self, now):
        self._deadlines = {key: now + max(ttl, RECOVERY_GRACE_S) for key, ttl in self._ttls.items()}

    def extend_countdowns(self, seconds):
        self._deadlines = {key: deadline + seconds for key, deadline in self._deadlines.items()}

    def expire(self, now, vanished_keys, gone_agents):
        """Move to the time of an input, during which these keys with a ttl vanished although no request was handled."""
        self.now = now
        for key in vanished_keys:
            if now + ROUNDING_S >= self._deadlines[key]:
                self._set(key, None)
                self._seen["expired key"] += 1
            else:
                assert self.owners[key] in gone_agents, "a key expired early"
        assert now - ROUNDING_S <= min(self._deadlines.values(), default=now), "a key did not expire"

    def _set_ttl(self, key, ttl):
        """Start the key's countdown, or remove it if `ttl` is None."""
        if ttl is None:
            self._ttls.pop(key, None), self._deadlines.pop(key, None)
        else:
            self._ttls[key], self._deadlines[key] = ttl, self.now + ttl

    def _insert_with_ttl(self, command, reply, call):
        if is_written := self._insert(command.insert, reply, call):
            self._set_ttl(command.insert.key, command.ttl)
        return is_written

    def _transaction(self, command, reply, _):
        expect, write = (
            {entry.key.lstrip("/"): entry.value or None for entry in entries}
            for entries in (command.expect, command.write)
        )
        assert not reply.error.code
        assert reply.integer == all(self.keys.get(key) == value for key, value in expect.items())
        if not (reply.integer and write):
            return False
        for key, value in write.items():
            if value is not None or key in self.keys:
                self._set(key, value, self.owners.get(key))
        self._seen["transaction"] += 1
        return True

    def _list_page(self, command, reply, _):
        prefix = command.directory and command.directory + "/"
        rest = sorted(item for item in self.keys.items() if item[0].startswith(prefix) and item[0] > command.after)
        assert not reply.error.code
        assert [(event.key, event.value) for event in reply.events] == rest[: command.limit or None]
