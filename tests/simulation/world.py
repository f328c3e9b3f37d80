"""The network, the disk and the clock around the machine, and the two phases of a simulation."""

import functools
import random
from collections import Counter

from grpc import StatusCode

from eagerly_coordination.machine.backlog import Backlog
from eagerly_coordination.machine.effects import Changes
from eagerly_coordination.machine.machine import LENIENT_GRACE_S, Machine
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import state_pb2
from tests.simulation.agents import WATCHED, Agent
from tests.simulation.model import Model, below

GRACE_S = 2.0
STEPS = 600
DISK_FULL = {"code": StatusCode.RESOURCE_EXHAUSTED.value[0]}


def simulate(seed, trace=None):
    """Returns how often each fault and outcome came about."""
    try:
        world = World(random.Random(seed), trace)
        world.suffer()
        world.heal()
    except Exception as error:
        error.add_note(f"Seed {seed}. To see it: python -m tests.simulation --first {seed} --seeds 1 --trace")
        raise
    return world.seen


def _durable_part(records):
    """Returns the records of the runs' state, and those of passed barriers and successful replies, which expire."""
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
        elif kind not in ("agent", "missed"):
            state.add(record)
    return state, successes


class World:
    def __init__(self, chance, trace):
        self.seen = Counter()
        self._random = chance
        self._trace = trace
        self._now = 0.0
        self._tasks = [f"/job:worker/task:{index}" for index in range(chance.randint(1, 4))]
        self._model = Model(self._tasks, self.seen)
        self._agents = {}
        self._current = {}  # By task.
        self._wires = {}
        self._strays = []  # Streams that their agents gave up, with the hello still on its way.
        self._disk = {}
        self._backlog = Backlog()
        self._watch_starts = {}
        self._boot()
        for task in self._tasks:
            self._launch(task)

    def suffer(self):
        """Each seed has its own mix of faults, and lacks some, so that none always hides another."""
        faults = [self._break, self._break, self._repeat, self._kill, self._leave, self._crash, self._fail_commit]
        faults += [self._deliver_stray, self._deliver_stray, self._fail_commit, self._fail_applied_commit]
        weights = [self._random.choice([0, 0.1, 0.5, 1.5]) for _ in faults]
        work = {self._ask: 12, self._carry_up: 25, self._carry_down: 25, self._commit: 12, self._tend: 6, self._wait: 3}
        for step in self._random.choices([*faults, *work], [*weights, *work.values()], k=STEPS):
            step()

    def heal(self):
        for _ in range(2):  # Long enough for every wait to end, and for those who are gone to be found out.
            self._settle()
            self._wait(LENIENT_GRACE_S + 1)
        self._settle()
        agents = list(self._current.values())
        assert self._model.present.keys() == {agent.hello.agent for agent in agents}
        for agent in agents:
            assert all(it.HasField("watch") for it in agent.unanswered.values()), "a request was never answered"
            while agent.held:
                agent.ask(self._now, end=agent.held.pop())
        self._check_progress(agents)
        self._check_watches(agents)
        for agent in agents:
            agent.ask(self._now, leave=pb.Nothing())
        self._settle(relaunch=False)
        assert not {kind for _, kind, _ in self._disk} & {"agent", "reply", "lock", "missed"}, "records were left"

    def _check_progress(self, agents):
        def outcome(agent, **command):
            number = agent.ask(self._now, **command)
            self._settle()
            return number, agent.outcomes.get(number)

        for agent in agents:
            number, reply = outcome(agent, lock=pb.Key(name="lock"))
            assert reply and not reply.error.code, "a free lock was not granted"
            outcome(agent, end=number)
        calls = [(agent, outcome(agent, alive_tasks=pb.Tasks())[0]) for agent in agents]
        for name in "bc":
            for agent in agents:
                # The failures that it is owed come at once, and then its call joins the open round.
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
                assert agent.events == snapshot + [it for it in history[start:] if below(WATCHED, it[0])]
                self.seen["watched event"] += len(agent.events)

    def _settle(self, relaunch=True):
        while True:
            for task, agent in list(self._current.items()):
                if relaunch or not agent.is_over:
                    self._tend(task)
            for wire in list(self._wires.values()):
                while wire.stream in self._wires and (wire.up or wire.is_broken):
                    self._carry_up(wire)
            self._commit()
            is_quiet = not self._uncommitted and not any(wire.down for wire in self._wires.values())
            if is_quiet and all(
                not agent.wire.is_broken or (agent.is_over and not relaunch) for agent in self._current.values()
            ):
                return
            for agent in self._current.values():
                while agent.wire.down:
                    self._carry_down(agent)

    # Agents.

    def _launch(self, task):
        agent = self._current[task] = Agent(f"agent{len(self._agents)}", task, len(self._tasks))
        self._agents[agent.hello.agent] = agent
        agent.ask(self._now, watch=pb.Watch(directory=WATCHED))
        self._dial(agent)

    def _dial(self, agent):
        if self._random.random() < 0.5:
            self._strays.append(agent.dial())
        wire = agent.dial()
        self._wires[wire.stream] = wire

    def _any_agent(self):
        return self._current[self._random.choice(self._tasks)]

    def _ask(self):
        if not (agent := self._any_agent()).is_over:
            agent.ask_anything(self._now, self._random)

    def _tend(self, task=None):
        agent = self._current[task] if task else self._any_agent()
        if agent.is_over:
            self._launch(agent.hello.task)
        elif agent.wire.is_broken and not agent.wire.down:
            self._dial(agent)

    def _kill(self):
        agent = self._any_agent()
        agent.is_over = agent.wire.is_broken = True
        agent.wire.down.clear()
        self._note("killed agent", agent.hello.agent)

    def _leave(self):
        self._any_agent().ask(self._now, leave=pb.Nothing())

    # The network.

    def _break(self):
        wire = self._any_agent().wire
        wire.is_broken = True
        for queue in (wire.up, wire.down):
            for _ in range(self._random.randint(0, len(queue))):
                queue.pop()
        self._note("broken stream", wire.stream)

    def _deliver_stray(self):
        if self._strays:
            wire = self._strays.pop(self._random.randrange(-min(len(self._strays), 4), 0))
            wire.is_broken, self._wires[wire.stream] = True, wire
            self._carry_up(wire)

    def _repeat(self):
        if (wire := self._any_agent().wire).up and wire.machine:
            wire.up.append(self._random.choice(wire.up))
            self._note("repeated message", wire.stream)

    def _carry_down(self, agent=None):
        agent = agent or self._any_agent()
        if agent.wire.down:
            reply = agent.wire.down.popleft()
            if not agent.is_over:
                agent.hear(reply, self._now)
                self.seen["evicted"] += agent.is_over

    def _carry_up(self, wire=None):
        if wire is None:  # A broken wire is slow, so that what is on it can be overtaken by a lot.
            busy = [it for it in self._wires.values() if (self._random.random() < 0.02 if it.is_broken else it.up)]
            if not busy:
                return
            wire = self._random.choice(busy)
        if not wire.up:
            del self._wires[wire.stream]
            self._hang_up(wire)
        elif wire.machine is None:
            wire.machine, hello = self._machine, wire.up.popleft().hello
            self.seen["late hello"] += hello.attempt < self._agents[hello.agent].hello.attempt
            self._input(lambda: self._machine.connect(hello), hello)
        else:
            message = wire.up.popleft()
            self._input(lambda: self._machine.receive(wire.stream, message), message)

    def _hang_up(self, wire):
        if self._attached.get(wire.stream.agent) == wire.stream:
            del self._attached[wire.stream.agent]
            self._away_since[wire.stream.agent] = self._now
        self._input(lambda: self._machine.disconnect(wire.stream), None)

    def _wait(self, seconds=None):
        end = self._now + (seconds or self._random.choice([0.01, 0.1, 0.1, 1]))
        # The model takes one input's replies as simultaneous, so time stops at each thing that falls due.
        while self._now < end:
            self._now = min(end, max(self._now, next(iter(self._machine._clock._alarms), (end,))[0]))
            self._input(lambda: self._machine.advance(self._now), None)

    # The coordinator.

    def _boot(self, farewells=()):
        records = self._backlog.applied_to((*key, data) for key, data in self._disk.items())
        self._machine = Machine(records, self._now, GRACE_S, None)
        self._machine.inherit_farewells(farewells)
        self._leaving = {agent for agent, request in farewells if request.HasField("leave")}
        self._uncommitted = []
        self._attached, self._away_since = {}, dict.fromkeys(self._model.present, self._now)
        for wire in self._wires.values():
            wire.is_broken |= wire.machine is not None

    def _input(self, give, message):
        """Notes what came of one input, for the model to check if it is ever committed."""
        machine = self._machine
        start, before = len(machine._effects.outgoing), set(machine._callers)
        give()
        gone, outgoing = sorted(before - machine._callers.keys()), machine._effects.outgoing[start:]
        for agent in gone if message is None else ():
            assert agent not in self._leaving, "an agent whose leave was not stored was declared dead"
            assert agent not in self._attached, "a connected agent was evicted"
            assert self._now >= self._away_since[agent] + GRACE_S, "an agent was evicted early"
        if isinstance(message, pb.Hello) and message.agent in machine._callers.keys() - before:
            assert not message.welcomed, "an evicted agent was let back in"
        for stream, reply, _ in outgoing:
            if reply.number == 0 and not reply.error.code:
                self._attached[stream.agent] = stream
        if self._trace:
            self._note("input", " ".join(f"{message} -> {outgoing}, gone: {gone}".split()))
        self._uncommitted.append(functools.partial(self._check, gone, outgoing, self._now))

    def _check(self, gone, outgoing, now):
        model, answers = self._model, []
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
            elif request.HasField("watch"):
                if not (is_pushed or request.watch.HasField("after")):  # The last snapshot is the one that arrives.
                    snapshot = [(event.key, event.value) for event in reply.events]
                    assert dict(snapshot) == {key: it for key, it in model.keys.items() if below(WATCHED, key)}
                    self._watch_starts[name] = snapshot, len(model.history)
            elif not request.HasField("leave"):
                answers.append((name, request, reply, now + 1e-9 >= agent.deadlines.get(reply.number, now + 1)))
        model.check(answers)

    def _commit(self):
        effects = self._machine.take_effects()
        self._store(effects.changes)
        self._acknowledge(effects.outgoing)
        if self._machine.has_departures:
            self._note("late departure")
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
        if (wire := self._wires.get(stream)) and not wire.is_broken:
            wire.down.append(pb.Reply.FromString(reply.SerializeToString()))

    def _crash(self):
        if self._random.random() < 0.5:
            self._store(self._machine.take_effects().changes)
            self._acknowledge([])
        self._store(None)  # The guarantees do not cover a backlog that a crash loses, so the model does not either.
        self._note("crash")
        self._boot()

    def _fail_commit(self):
        """Storage is full, and has applied nothing."""
        effects = self._machine.take_effects()
        if effects.is_deferrable:
            if effects.changes:
                assert self._backlog.try_add(effects.changes.snapshot())
                self._check_backlog()
                self._note("deferred commit")
            self._acknowledge(effects.outgoing)
            return
        for stream, number in effects.writers:
            self._reply(stream, pb.Reply(number=number, error=DISK_FULL))
        self._note("failed commit")
        self._boot(effects.farewells + self._machine.take_farewells())

    def _check_backlog(self):
        """A crash may lose the backlog, so it must hold nothing that the guarantee of durability covers."""
        stored = [(*key, data) for key, data in self._disk.items()]
        state, successes = _durable_part(self._backlog.applied_to(stored))
        stored_state, stored_successes = _durable_part(stored)
        assert state == stored_state, "a change to a key, a lock, a member or a revision was deferred"
        assert successes <= stored_successes, "a passed barrier or another success was deferred"

    def _fail_applied_commit(self):
        """Storage applies a commit, and reports an error whose outcome is unknown. Nobody is answered or refused."""
        effects = self._machine.take_effects()
        self._store(effects.changes)
        self._acknowledge([])
        self._note("failed but applied commit")
        self._boot(effects.farewells + self._machine.take_farewells())

    def _note(self, what, *details):
        self.seen[what] += 1
        if self._trace:
            self._trace(" ".join(map(str, [f"{self._now:.2f}", what, *details])))
