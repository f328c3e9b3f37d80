"""The simulated network, disk and clock around the machine.

A simulation has two phases. The first takes random steps with faults, and checks every committed reply against the
model. The second stops the faults, and checks that every request completes and that no record is leaked.
"""

import functools
import random
from collections import Counter

from grpc import StatusCode

from eagerly_coordination.machine.backlog import Backlog
from eagerly_coordination.machine.clock import RECOVERY_GRACE_S
from eagerly_coordination.machine.effects import Changes
from eagerly_coordination.machine.machine import Machine
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import state_pb2
from tests.simulation import queues
from tests.simulation.agents import WATCHED, SimulatedAgent
from tests.simulation.keys import check_pushed_together, expiring_keys
from tests.simulation.model import Model, below

GRACE_S = 2.0
STEPS = 600
DISK_FULL = {"code": StatusCode.RESOURCE_EXHAUSTED.value[0]}


def simulate(seed, trace=None, world_class=None):
    """Run one seed, and return how often each fault and outcome occurred. `trace` is called with each step."""
    world_class = world_class or World
    try:
        world = world_class(random.Random(seed), trace)
        world.run_with_faults()
        world.run_without_faults()
    except Exception as error:
        flags = f"--world {world_class.__name__} --first {seed} --seeds 1 --trace"
        error.add_note(f"Seed {seed}. To see it: python -m tests.simulation {flags}")
        raise
    return world.seen


def _durable_part(records):
    """Return two sets: the records of the runs' state, and the records of passed barriers and successful replies.

    The second set is separate because its records may be deleted when they expire.
    """
    state, successes = set(), set()
    for record in records:
        run, kind, _, data = record
        if kind == "journal":
            if revision := state_pb2.Journal.FromString(data).revision:
                state.add((run, revision))
        elif kind == "barrier":
            if state_pb2.Barrier.FromString(data).passed:
                successes.add(record)
        elif kind == "reply":
            if not pb.Reply.FromString(data).HasField("error"):
                successes.add(record)
        elif kind not in ("agent", "missed", "history"):
            state.add(record)
    return state, successes


class World:
    """One simulation. It drives the machine in the way that `CoordinatorService` does."""

    def __init__(self, rng, trace):
        self.seen = Counter()
        self._random = rng
        self._trace = trace
        self._now = 0.0
        self._tasks = [f"/job:worker/task:{index}" for index in range(rng.randint(1, 4))]
        self._model = Model(self._tasks, self.seen)
        self._queues = queues.QueueModel(self.seen)
        self._agents = {}
        self._current = {}  # The latest agent of each task.
        self._connections = {}
        self._abandoned = []  # Connections that their agents abandoned while the hello was still in transit.
        self._disk = {}
        self._backlog = Backlog()
        self._watch_starts = {}
        self._boot()
        for task in self._tasks:
            self._launch(task)

    def run_with_faults(self):
        """Take random steps. Each seed omits some types of fault, so that no fault always masks another."""
        faults = [self._break, self._break, self._repeat, self._kill, self._leave, self._crash, self._fail_commit]
        faults += [self._deliver_late_hello, self._deliver_late_hello, self._fail_commit, self._fail_applied_commit]
        faults += [self._pause]
        weights = [self._random.choice([0, 0.1, 0.5, 1.5]) for _ in faults]
        work = {
            self._send_random_request: 12,
            self._send_queue_request: self._random.choice([0, 2, 10]),
            self._deliver_to_coordinator: 25,
            self._deliver_to_agent: 25,
            self._commit: 12,
            self._reconnect_or_relaunch: 6,
            self._wait: 3,
        }
        for step in self._random.choices([*faults, *work], [*weights, *work.values()], k=STEPS):
            step()

    def run_without_faults(self):
        """Stop injecting faults, and check that the agents make progress, see every event and leave cleanly."""
        for _ in range(2):  # This is long enough for every wait to end, and for every dead agent to be evicted.
            self._settle()
            self._wait(RECOVERY_GRACE_S + 1)
        self._settle()
        agents = list(self._current.values())
        assert self._model.present.keys() == {agent.hello.agent for agent in agents}
        for agent in agents:
            assert all(request.HasField("watch") for request in agent.unanswered.values()), (
                "a request was never answered"
            )
            while agent.held_locks:
                agent.send_request(self._now, end=agent.held_locks.pop())
        self._check_progress(agents)
        self._check_watches(agents)
        for agent in agents:
            agent.send_request(self._now, leave=pb.Nothing())
        self._settle(relaunch=False)
        assert not {kind for _, kind, _ in self._disk} & {"agent", "reply", "lock", "missed"}, "records were left"

    def _check_progress(self, agents):
        def outcome(agent, **command):
            number = agent.send_request(self._now, **command)
            self._settle()
            return number, agent.outcomes.get(number)

        for agent in agents:
            number, reply = outcome(agent, lock=pb.Key(name="lock"))
            assert reply and not reply.error.code, "a free lock was not granted"
            outcome(agent, end=number)
        queues.drain(agents, outcome)
        assert not self._queues.items and not {kind for _, kind, _ in self._disk} & {"item", "delivery"}
        calls = [(agent, outcome(agent, alive_tasks=pb.Tasks())[0]) for agent in agents]
        for name in "bc":
            for agent in agents:
                # The agent first receives the failures of the rounds that it missed, and then joins the open round.
                for _ in range(STEPS):
                    number, reply = outcome(agent, barrier=pb.Arrival(name=name))
                    if not (reply and reply.error.code):
                        break
                calls.append((agent, number))
        assert not any(agent.outcomes[number].error.code for agent, number in calls)
        self._crash()
        assert outcome(agents[0], list=pb.Key(name="a"))[1] and outcome(agents[0], members=pb.Nothing())[1]

    def _check_watches(self, agents):
        history = self._model.history
        for agent in agents:
            if 1 in agent.unanswered:
                snapshot, start = self._watch_starts[agent.hello.agent]
                assert agent.events == snapshot + [change for change in history[start:] if below(WATCHED, change[0])]
                self.seen["watched event"] += len(agent.events)

    def _settle(self, relaunch=True):
        """Reconnect agents, deliver messages and commit until nothing is in transit."""
        while True:
            for task, agent in list(self._current.items()):
                if relaunch or not agent.has_ended:
                    self._reconnect_or_relaunch(task)
            for connection in list(self._connections.values()):
                while connection.stream in self._connections and (connection.to_coordinator or connection.is_broken):
                    self._deliver_to_coordinator(connection)
            self._commit()
            is_quiet = not self._uncommitted and not any(
                connection.to_agent for connection in self._connections.values()
            )
            if is_quiet and all(
                not agent.connection.is_broken or (agent.has_ended and not relaunch) for agent in self._current.values()
            ):
                return
            for agent in self._current.values():
                while agent.connection.to_agent:
                    self._deliver_to_agent(agent)

    # Agents.

    def _launch(self, task):
        agent = self._current[task] = SimulatedAgent(f"agent{len(self._agents)}", task, len(self._tasks))
        self._agents[agent.hello.agent] = agent
        agent.send_request(self._now, watch=pb.Watch(directory=WATCHED))
        self._connect(agent)

    def _connect(self, agent):
        if self._random.random() < 0.5:
            self._abandoned.append(agent.connect())
        connection = agent.connect()
        self._connections[connection.stream] = connection

    def _any_agent(self):
        return self._current[self._random.choice(self._tasks)]

    def _send_random_request(self):
        if not (agent := self._any_agent()).has_ended:
            agent.send_random_request(self._now, self._random)

    def _send_queue_request(self):
        if not (agent := self._any_agent()).has_ended:
            queues.send_random_request(agent, self._now, self._random)

    def _reconnect_or_relaunch(self, task=None):
        agent = self._current[task] if task else self._any_agent()
        if agent.has_ended:
            self._launch(agent.hello.task)
        elif agent.connection.is_broken and not agent.connection.to_agent:
            self._connect(agent)

    def _kill(self):
        agent = self._any_agent()
        agent.has_ended = agent.connection.is_broken = True
        agent.connection.to_agent.clear()
        self._record("killed agent", agent.hello.agent)

    def _leave(self):
        self._any_agent().send_request(self._now, leave=pb.Nothing())

    # The network.

    def _break(self):
        connection = self._any_agent().connection
        connection.is_broken = True
        for queue in (connection.to_coordinator, connection.to_agent):
            for _ in range(self._random.randint(0, len(queue))):
                queue.pop()
        self._record("broken stream", connection.stream)

    def _deliver_late_hello(self):
        if self._abandoned:
            connection = self._abandoned.pop(self._random.randrange(-min(len(self._abandoned), 4), 0))
            connection.is_broken, self._connections[connection.stream] = True, connection
            self._deliver_to_coordinator(connection)

    def _repeat(self):
        if (connection := self._any_agent().connection).to_coordinator and connection.machine:
            connection.to_coordinator.append(self._random.choice(connection.to_coordinator))
            self._record("repeated message", connection.stream)

    def _deliver_to_agent(self, agent=None):
        agent = agent or self._any_agent()
        if agent.connection.to_agent:
            reply = agent.connection.to_agent.popleft()
            if not agent.has_ended:
                agent.receive(reply, self._now)
                self.seen["evicted"] += agent.has_ended

    def _deliver_to_coordinator(self, connection=None):
        # A broken connection is rarely chosen, so that many later messages can overtake its messages.
        if connection is None:
            busy = [
                candidate
                for candidate in self._connections.values()
                if (self._random.random() < 0.02 if candidate.is_broken else candidate.to_coordinator)
            ]
            if not busy:
                return
            connection = self._random.choice(busy)
        if not connection.to_coordinator:
            del self._connections[connection.stream]
            self._disconnect(connection)
        elif connection.machine is None:
            connection.machine, hello = self._machine, connection.to_coordinator.popleft().hello
            self.seen["late hello"] += hello.attempt < self._agents[hello.agent].hello.attempt
            self._input(lambda: self._machine.connect(hello), hello)
        else:
            message = connection.to_coordinator.popleft()
            self._input(lambda: self._machine.receive(connection.stream, message), message)

    def _disconnect(self, connection):
        if self._attached.get(connection.stream.agent) == connection.stream:
            del self._attached[connection.stream.agent]
            self._away_since[connection.stream.agent] = self._now
        self._input(lambda: self._machine.disconnect(connection.stream), None)

    def _wait(self, seconds=None, **pause):
        end = self._now + (seconds or self._random.choice([0.01, 0.1, 0.1, 1]))
        # The model treats one input's replies as simultaneous, so time stops at each of the machine's timers.
        while self._now < end:
            began = self._now
            self._now = min(end, max(self._now, next(iter(self._machine._clock._timers), (end,))[0]))
            if pause:  # After a stall, agents have as long again to reconnect.
                extension_s = (self._now - began) * (2 if pause["after_stall"] else 1)
                self._uncommitted.append(functools.partial(self._model.extend_countdowns, extension_s))
                self._uncommitted.append(functools.partial(self._queues.extend_leases, extension_s))
            self._input(lambda: self._machine.advance(self._now, **pause), None)

    def _pause(self):
        self._record("pause")
        self._wait(self._random.uniform(0.1, 1), after_pause=True, after_stall=self._random.random() < 0.3)

    # The coordinator.

    def _boot(self, final_requests=()):
        """Build a new machine from the disk and the backlog, and break the connections to the old machine."""
        records = self._backlog.applied_to((*key, data) for key, data in self._disk.items())
        self._machine = Machine(records, self._now, GRACE_S, None)
        self._machine.inherit_final_requests(final_requests)
        self._leaving = {agent for agent, request in final_requests if request.HasField("leave")}
        self._model.restart_countdowns(self._now)
        self._queues.restart(self._now)
        self._uncommitted = []
        self._attached, self._away_since = {}, dict.fromkeys(self._model.present, self._now)
        for connection in self._connections.values():
            connection.is_broken |= connection.machine is not None

    def _input(self, apply_input, message):
        """Apply one input to the machine, and save its replies for the model to check if they are committed."""
        machine = self._machine
        start, before = len(machine._effects.outgoing), set(machine._lifecycle.agents)
        expiring = expiring_keys(machine) if message is None else []
        apply_input()
        vanished = [key for key in expiring if key not in expiring_keys(machine)]
        gone, outgoing = sorted(before - machine._lifecycle.agents.keys()), machine._effects.outgoing[start:]
        for agent in gone if message is None else ():
            assert agent not in self._leaving, "an agent whose leave was not stored was declared dead"
            assert agent not in self._attached, "a connected agent was evicted"
            assert self._now >= self._away_since[agent] + GRACE_S, "an agent was evicted early"
        if isinstance(message, pb.Hello) and message.agent in machine._lifecycle.agents.keys() - before:
            assert not message.welcomed, "an evicted agent was let back in"
        for stream, reply, _ in outgoing:
            if reply.number == 0 and not reply.error.code:
                self._attached[stream.agent] = stream
        if self._trace:
            self._record("input", " ".join(f"{message} -> {outgoing}, gone: {gone}".split()))
        self._uncommitted.append(functools.partial(self._model.expire, self._now, vanished, gone))
        self._uncommitted.append(functools.partial(self._check, gone, outgoing, self._now))

    def _check(self, gone, outgoing, now):
        model, answers, queue_answers = self._model, [], []
        self._queues.begin_input(now, gone)
        for agent in gone:
            model.remove(agent)
        for (name, _), reply, is_pushed in outgoing:
            agent = self._agents[name]
            request = agent.requests.get(reply.number)
            if request is None:
                if not reply.error.code:
                    model.admit(name, agent.hello.task, reply.integer)
            elif request.HasField("end"):
                model.release(name, request.end)
                self._queues.withdraw((name, request.end))
            elif request.WhichOneof("command") in queues.COMMANDS:
                queue_answers.append((name, request, reply, now + 1e-9 >= agent.deadlines.get(reply.number, now + 1)))
            elif request.HasField("watch"):
                # If a watch is sent again, the agent receives only the last snapshot.
                if not (is_pushed or request.watch.HasField("after")):
                    snapshot = [(event.key, event.value) for event in reply.events]
                    assert dict(snapshot) == {key: value for key, value in model.keys.items() if below(WATCHED, key)}
                    self._watch_starts[name] = snapshot, len(model.history)
            elif not request.HasField("leave"):
                answers.append((name, request, reply, now + 1e-9 >= agent.deadlines.get(reply.number, now + 1)))
        if any(request.HasField("transaction") for _, request, *_ in answers):
            check_pushed_together(outgoing)
        model.check(answers)
        for answer in queue_answers:
            self._queues.check(*answer)

    def _commit(self):
        effects = self._machine.take_effects()
        self._store(effects.changes)
        self._acknowledge(effects.outgoing)
        if self._machine.has_departures:
            self._record("late departure")
            self._input(self._machine.complete_departures, "departures")

    def _store(self, changes):
        changes, self._backlog = self._backlog.followed_by(changes or Changes()), Backlog()
        self._disk = {key: data for key, data in self._disk.items() if key[0] not in changes.dropped_runs}
        for key, record in changes.records.items():
            if record is None:
                self._disk.pop(key, None)
            else:
                self._disk[key] = record.SerializeToString()

    def _acknowledge(self, outgoing):
        for check in self._uncommitted:
            check()
        self._uncommitted = []
        for stream, reply, _ in outgoing:
            self._reply(stream, reply)

    def _reply(self, stream, reply):
        if (connection := self._connections.get(stream)) and not connection.is_broken:
            connection.to_agent.append(pb.Reply.FromString(reply.SerializeToString()))

    def _crash(self):
        """Restart the coordinator. Half of the time, its last commit reaches the disk, but no reply is sent."""
        if self._random.random() < 0.5:
            self._store(self._machine.take_effects().changes)
            self._acknowledge([])
        self._store(None)  # The guarantees do not cover a backlog that a crash loses, so the model does not either.
        self._record("crash")
        self._boot()

    def _fail_commit(self):
        """Simulate a commit that full storage refuses without applying anything."""
        effects = self._machine.take_effects()
        if effects.is_deferrable:
            if effects.changes:
                assert self._backlog.try_add(effects.changes.snapshot())
                self._check_backlog()
                self._record("deferred commit")
            self._acknowledge(effects.outgoing)
            return
        for stream, number in effects.writers:
            self._reply(stream, pb.Reply(number=number, error=DISK_FULL))
        self._record("failed commit")
        self._boot(effects.final_requests + self._machine.take_final_requests())

    def _check_backlog(self):
        """Check that the backlog, which a crash may lose, holds nothing that is guaranteed to be durable."""
        stored = [(*key, data) for key, data in self._disk.items()]
        state, successes = _durable_part(self._backlog.applied_to(stored))
        stored_state, stored_successes = _durable_part(stored)
        assert state == stored_state, "a change to a key, a lock, a member or a revision was deferred"
        assert successes <= stored_successes, "a passed barrier or another success was deferred"

    def _fail_applied_commit(self):
        """Simulate a commit that is applied but reports an unknown outcome. No request is answered or refused."""
        effects = self._machine.take_effects()
        self._store(effects.changes)
        self._acknowledge([])
        self._record("failed but applied commit")
        self._boot(effects.final_requests + self._machine.take_final_requests())

    def _record(self, what, *details):
        self.seen[what] += 1
        if self._trace:
            self._trace(" ".join(map(str, [f"{self._now:.2f}", what, *details])))
