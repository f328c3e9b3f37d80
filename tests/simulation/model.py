"""A reference model that checks the coordinator's replies. It uses plain dicts, and shares no code with the machine.

The model sees the replies to each input of the machine, but only once they are committed. It has no streams, storage or
remembered replies: a request takes effect the first time that it is answered. The machine decides when a silent agent
is dead and when a wait times out. The model checks that each decision is allowed, and checks its consequences.
"""

from collections import defaultdict

from grpc import StatusCode

from eagerly_protos import coordination_pb2 as pb
from tests.simulation.keys import KeyModel

ALREADY_EXISTS, DEADLINE_EXCEEDED = StatusCode.ALREADY_EXISTS.value[0], StatusCode.DEADLINE_EXCEEDED.value[0]


def below(directory, key):
    return key.startswith(directory + "/")


def tasks_in(absences):
    spans = [(absence.job, span) for absence in absences for span in absence.tasks]
    return {f"/job:{job}/task:{index}" for job, span in spans for index in range(span.first, span.last + 1)}


class Model(KeyModel):
    """The expected state of one run. `seen` counts the outcomes that were checked."""

    def __init__(self, tasks, seen):
        super().__init__()
        self.tasks = set(tasks)
        self.keys, self.owners = {}, {}
        self.history = []  # Every change of a key, in order.
        self.present = {}  # The task of each agent in the run, by the agent's id.
        self.holder = None  # The agent and the request number that hold the simulation's one lock.
        self._seen = seen
        self._settled = {}  # By agent and request: the reply of a request that must not take effect again.
        self._fence = 0
        self._incarnations = defaultdict(int)

    def admit(self, agent, task, incarnation):
        if agent in self.present:
            assert incarnation == self._incarnations[task], "an agent that came back has another incarnation"
            return
        assert task not in self.present.values(), "a task has two agents"
        self.present[agent] = task
        self._incarnations[task] += 1
        assert incarnation == self._incarnations[task]

    def remove(self, agent):
        del self.present[agent]
        for key in sorted(key for key, owner in self.owners.items() if owner == agent):
            self._set(key, None)
        if self.holder and self.holder[0] == agent:
            self.holder = None

    def release(self, agent, number):
        if self.holder == (agent, number):
            self.holder = None

    def check(self, answers):
        """Check all replies to one input, each given as (agent, request, reply, whether its deadline has passed)."""
        group_replies = defaultdict(list)
        # A write wakes a get, and their replies come in either order, so gets are checked last.
        for agent, request, reply, is_late in sorted(answers, key=lambda answer: answer[1].HasField("get")):
            command = request.WhichOneof("command")
            assert agent in self.present, "an agent that is gone was answered"
            if (agent, request.number) in self._settled:
                self._seen["answered again"] += 1
                assert reply == self._settled[agent, request.number], "a request has two outcomes"
            elif command in ("barrier", "alive_tasks"):
                group_replies[command, request.barrier.name].append((self.present[agent], reply))
                if command == "barrier" or not reply.error.code:
                    self._settled[agent, request.number] = reply
            elif reply.error.code == DEADLINE_EXCEEDED:
                assert is_late, "a wait ended early"
                assert request.get.name not in self.keys if command == "get" else self.holder, "it need not have waited"
            elif getattr(self, f"_{command}")(getattr(request, command), reply, (agent, request.number)):
                self._settled[agent, request.number] = reply
        for (command, _), replies in group_replies.items():
            getattr(self, f"_{command}")(replies)

    def _set(self, key, value, owner=None):
        self.history.append((key, value))
        self._set_ttl(key, None if value is None else self._ttls.get(key))
        if value is None:
            del self.keys[key], self.owners[key]
        else:
            self.keys[key], self.owners[key] = value, owner

    # `check` finds these methods by command name. Each checks a reply, and returns whether the request changed the
    # state. `_barrier` and `_alive_tasks` check all replies of a round together.

    def _insert(self, command, reply, call):
        is_taken = command.key in self.keys and not command.overwrite
        assert reply.error.code == (ALREADY_EXISTS if is_taken else 0)
        if not is_taken:
            self._set(command.key, command.value, call[0] if command.ephemeral else None)
            self._set_ttl(command.key, None)
        return not is_taken

    def _increment(self, command, reply, _):
        assert reply.integer == int(self.keys.get(command.key, 0)) + command.by
        self._set(command.key, b"%d" % reply.integer, self.owners.get(command.key))
        return True

    def _compare_and_swap(self, command, reply, _):
        assert reply.integer == (self.keys.get(command.key) == (command.expected or None))
        if reply.integer:
            self._set(command.key, command.value, self.owners.get(command.key))
        return reply.integer

    def _delete(self, command, reply, _):
        deleted_keys = [key for key in sorted(self.keys) if key == command.name or below(command.name, key)]
        assert reply.integer == len(deleted_keys)
        for key in deleted_keys:
            self._set(key, None)
        return True

    def _get(self, command, reply, _):
        assert reply.value == self.keys[command.name]

    def _try_get(self, command, reply, _):
        assert (reply.value or None) == self.keys.get(command.name)

    def _list(self, command, reply, _):
        found = [(event.key, event.value) for event in reply.events]
        assert found == sorted(item for item in self.keys.items() if below(command.name, item[0]))

    def _members(self, _, reply, __):
        alive = {event.member.task for event in reply.events if event.member.state == pb.Member.ALIVE}
        assert alive == set(self.present.values())
        assert {event.member.task: event.member.incarnation for event in reply.events} == self._incarnations

    def _lock(self, _, reply, call):
        assert self.holder is None, "a lock has two holders"
        assert reply.integer > self._fence, "a fence did not rise"
        self.holder, self._fence = call, reply.integer
        self._seen["lock"] += 1
        return True

    def _barrier(self, replies):
        tasks = {task for task, _ in replies}
        if not any(reply.error.code for _, reply in replies):
            assert tasks == self.tasks, "a barrier opened with somebody absent"
            self._seen["barrier"] += 1
            return
        assert all(reply.error.code and reply.error.missing for _, reply in replies), "a failure names nobody"
        self._seen["failed barrier"] += 1
        assert all(tasks_in(reply.error.missing) <= self.tasks for _, reply in replies)

    def _alive_tasks(self, replies):
        alive = set(self.present.values())
        if agreed := [(task, reply) for task, reply in replies if not reply.error.code]:
            assert {task for task, _ in agreed} == alive, "a live task was left out of a round"
            assert all(tasks_in(reply.tasks) == alive for _, reply in agreed)
            self._seen["alive_tasks"] += 1
