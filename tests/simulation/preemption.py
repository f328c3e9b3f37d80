"""Simulates members that call `should_stop` while notices arrive, under the same faults as the main simulation."""

import functools
from dataclasses import dataclass, field

from eagerly_coordination.machine.clock import RECOVERY_GRACE_S
from eagerly_protos import coordination_pb2 as pb
from tests.simulation.agents import SimulatedAgent
from tests.simulation.world import World

COMMANDS = ("preempt", "await_notice", "report_step")


class SteppingAgent(SimulatedAgent):
    """A member with a training loop. `step` is the step that it will next ask about, and `passed` the last one."""

    def __init__(self, name, task, size):
        super().__init__(name, task, size)
        self.hello.can_stop = True
        self.step, self.passed, self.stop_step = 0, -1, None
        self._is_started = self._is_enrolled = self._has_notice = False
        self._blocked_on = None

    @property
    def has_stopped(self):
        return self.stop_step is not None and self.step >= self.stop_step

    def try_step(self, now, stride):
        """Call `should_stop`, and advance by `stride` if the answer is False."""
        if self._blocked_on in self.unanswered or self.has_stopped:
            return
        if self.stop_step is not None or (self._is_enrolled and not self._has_notice):
            self.passed, self.step = self.step, self.step + stride
            return
        if not self._is_started:
            self._is_started = True
            self.send_request(now, await_notice=pb.Nothing())
        self._blocked_on = self.send_request(now, report_step=self.passed)

    def _handle_reply(self, request, reply, now):
        super()._handle_reply(request, reply, now)
        if reply.HasField("stop_step"):
            self.stop_step = reply.stop_step
        elif request.number == self._blocked_on:
            self._is_enrolled |= not reply.error.code
        elif request.WhichOneof("command") in ("await_notice", "report_step"):  # The notice, or a refused report.
            self._has_notice = True
            self.send_request(now, report_step=self.passed)


@dataclass(eq=False)
class Notice:
    agents: list = field(default_factory=list)
    is_open: bool = True
    stop_step: int | None = None


class PreemptionModel:
    """Says which notice applies to each agent, and checks the stop steps."""

    def __init__(self, present, seen):
        self.enrolled = set()
        self._present, self._seen = present, seen
        self._notices, self._notice_of, self._answered = [], {}, set()
        self._removed = set()  # A late hello can admit such an agent again, but the steps that it passed are void.

    def remove(self, agent):
        notice = self._notice_of.pop(agent, None)
        if notice and agent in self.enrolled:
            notice.is_open = False
        self.enrolled.discard(agent)
        self._removed.add(agent)

    def admit(self, agent, connected):
        if not self._notices:
            return
        latest = self._notices[-1]
        if any(other.hello.task == agent.hello.task for other in latest.agents):
            latest.is_open = False
            self._seen["restart after a notice"] += 1
        if latest.is_open and any(self._notice_of.get(other) is latest for other in connected):
            self._include(latest, agent)
            self._seen["late joiner"] += 1

    def report(self, agent, agents):
        """Enrol the agent, and extend its open, undecided notice to those that joined while nobody was connected."""
        self.enrolled.add(agent)
        notice = self._notice_of.get(agent)
        if notice and notice is self._notices[-1] and notice.is_open and notice.stop_step is None:
            for newcomer in self._without_notice(agents):
                self._include(notice, newcomer)

    def check(self, agent, request, reply, agents):
        assert not reply.error.code
        if request.HasField("preempt") and (agent, request.number) not in self._answered:
            self._answered.add((agent, request.number))
            is_stopping = request.preempt and agent in self.enrolled and agent in self._notice_of
            newcomers = self._without_notice(agents)
            if newcomers and not is_stopping:
                self._notices.append(Notice())
                for newcomer in newcomers:
                    self._include(self._notices[-1], newcomer)
        elif request.HasField("report_step"):
            self.report(agent, agents)
            assert reply.HasField("stop_step") == (agent in self._notice_of), "the wrong members got a notice"
            if agent in self._notice_of:
                self._check_decision(self._notice_of[agent], reply.stop_step)

    def check_nobody_has_passed_its_stop_step(self):
        for agent, notice in self._notice_of.items():
            if notice.stop_step is not None and agent not in self._removed:
                assert agent.passed < notice.stop_step, "a live member passed the stop step"

    def _without_notice(self, agents):
        return [agents[name] for name in self._present if agents[name] not in self._notice_of]

    def _include(self, notice, agent):
        notice.agents.append(agent)
        self._notice_of[agent] = notice

    def _check_decision(self, notice, stop_step):
        assert notice.stop_step in (None, stop_step), "two members have different stop steps"
        requests = [request for agent in notice.agents for request in agent.requests.values()]
        assert stop_step - 1 in {request.report_step for request in requests if request.HasField("report_step")}
        self._seen["stop step"] += notice.stop_step is None
        notice.stop_step = stop_step


class PreemptionWorld(World):
    """A simulation in which the agents' only work is to step and to give notices."""

    def __init__(self, rng, trace):
        super().__init__(rng, trace)
        self._preemption = PreemptionModel(self._model.present, self.seen)
        self._notice_rate = rng.choice([0.02, 0.1, 0.3])
        self._connected = set()

    def run_without_faults(self):
        """Check that one more notice stops every member, and that its records are deleted once all have left."""
        for _ in range(2):
            self._settle()
            self._wait(RECOVERY_GRACE_S + 1)
        self._any_agent().send_request(self._now, preempt="")
        agents = list(self._current.values())
        for _ in range(3 + max(agent.step for agent in self._agents.values())):
            self._settle()
            for agent in agents:
                agent.try_step(self._now, stride=1)
        assert all(agent.has_stopped for agent in agents), "a member did not stop"
        super().run_without_faults()
        assert not {kind for _, kind, _ in self._disk} & {"notice", "participant"}, "records were left"

    def _launch(self, task):
        agent = self._current[task] = SteppingAgent(f"agent{len(self._agents)}", task, len(self._tasks))
        self._agents[agent.hello.agent] = agent
        agent.send_request(self._now, end=0)  # The main simulation expects request 1 to be a watch, or to be answered.
        self._connect(agent)

    def _send_random_request(self):
        if (agent := self._any_agent()).has_ended:
            return
        if self._random.random() < self._notice_rate:
            agent.send_request(self._now, preempt=self._random.choice(["", agent.hello.task]))
        else:
            agent.try_step(self._now, stride=self._random.randint(1, 3))

    def _input(self, apply_input, message):
        """Also tell the model what no reply reveals: who is connected, and whose report the machine is holding."""
        known = self._machine._lifecycle.agents
        connected = {self._agents[name] for name, remote in known.items() if remote.stream}
        self._uncommitted.append(functools.partial(setattr, self, "_connected", connected))
        super()._input(apply_input, message)
        calls = [call for remote in known.values() for call in remote.waits.values()]
        reporting = {self._agents[call.agent.id] for call in calls if call.command == "report_step"}
        self._uncommitted.append(functools.partial(self._after_input, reporting))

    def _after_input(self, reporting):
        for agent in reporting:
            self._preemption.report(agent, self._agents)
        self._preemption.check_nobody_has_passed_its_stop_step()

    def _check(self, gone, outgoing, now):
        present_before, own, others = set(self._model.present), [], []
        for item in outgoing:
            (name, _), reply, _ = item
            request = self._agents[name].requests.get(reply.number, pb.Request())
            if request.WhichOneof("command") in COMMANDS:
                own.append((self._agents[name], request, reply))
            else:
                others.append(item)
        super()._check(gone, others, now)
        for name in gone:
            self._preemption.remove(self._agents[name])
        for name in self._model.present.keys() - present_before:
            self._preemption.admit(self._agents[name], self._connected)
        for agent, request, reply in own:
            self._preemption.check(agent, request, reply, self._agents)
