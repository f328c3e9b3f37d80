"""Generates random programs for several tasks, together with what NumPy says that they compute.

Every generating method does two things: it appends instructions for the engines, and it appends a step to a sequential
reference program. The reference works on an environment that maps ids to arrays, or to `FAILED`.
"""

import itertools
import operator
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from eagerly_core.execution import programs
from eagerly_core.execution.programs import BRANCH, CALL, CANCEL_SCOPE, CLIENT, LOOP, RECEIVE, SEND, SYNC
from eagerly_protos import worker_pb2 as pb

FAILED = "failed"
LITERALS = list(range(10))
GATE_VALUE = np.array([3, 1, 4, 1], np.int64)
VECTOR = {"shape": [4], "dtype": "int64"}
REDUCTION = {"axis": None, "keepdims": False, "dtype": None}

# Each name maps to an op, its attributes and its NumPy equivalent. Tensors are vectors of four int64 values,
# except for intermediate results.
OPS = {
    "add": ("add", {}, operator.add),
    "subtract": ("subtract", {}, operator.sub),
    "multiply": ("multiply", {}, operator.mul),
    "negative": ("negative", {}, operator.neg),
    "remainder": ("remainder", {}, operator.mod),
    "greater": ("greater", {}, operator.gt),
    "where": ("where", {}, np.where),
    "after": ("after", {}, lambda first, *_: first),
    "sum": ("sum", REDUCTION, np.sum),
    "arange": ("arange", VECTOR, np.arange),
    "full": ("full", VECTOR, lambda value: np.full(4, value)),
    "large": ("full", {**VECTOR, "shape": [500, 4]}, lambda value: np.full((500, 4), value)),
    "take": ("take", {"axis": 0}, None),
    "variable": ("variable", {"name": None, "exist_ok": False}, None),
    "read": ("read", {}, None),
    "assign_add": ("assign_add", {}, None),
    "gate": ("key_get", {**VECTOR, "key": "gate", "wait": True, "timeout": None}, lambda: GATE_VALUE),
    "never": ("key_get", {**VECTOR, "key": "never", "wait": True, "timeout": None}, lambda: FAILED),
    "insert": ("key_insert", {**VECTOR, "key": "log", "overwrite": True}, None),
}
# Each op is defined twice: once normally, and once with permission to overwrite an operand.
CODES = dict(zip(itertools.product(OPS, (False, True)), itertools.count(programs.FIRST_ID)))
DEFINITIONS = {
    code: pb.Definition(id=code, op=OPS[name][0], attributes=programs.pack_attributes(OPS[name][1]), reuses=reuses)
    for (name, reuses), code in CODES.items()
}


def literal(number):
    return -1 - LITERALS.index(number)


@dataclass
class Expected:
    """The results and side effects of the reference program."""

    fetched: dict = field(default_factory=dict)  # Keyed by task and transfer id.
    variables: dict = field(default_factory=dict)  # Keyed by task.
    inserted: dict = field(default_factory=lambda: defaultdict(list))  # Keyed by task, in insertion order.
    failing_kernels: int = 0


@dataclass
class Statement:
    """The instructions that the client issues in one atomic step."""

    words: dict  # Keyed by task.
    next_id: int  # Every id in this statement and the earlier ones is below this.
    token: int  # If not 0, the client cancels this token at some later time.


class Program:
    """A random program. With `has_faults` it never reads a variable, because a fault may skip an assignment."""

    def __init__(self, random, tasks, has_faults, cancels):
        self.random, self.tasks, self.has_faults = random, tasks, has_faults
        self.new_id = itertools.count(max(DEFINITIONS) + 1).__next__
        self.expected, self.features = Expected(), Counter()
        self.parts = {task: [] for task in tasks}
        self.syncs = {}  # For each sync's id, the keys in `expected.fetched` that must be delivered before its answer.
        self.statements = []
        self._functions, self._fetches = [], []
        self._top = top = Block(self, depth=0)
        for task in tasks:
            top.values[task] = [top.op(task, "arange", literal(task), literal(task + 4), literal(1))]
            top.variables[task] = top.emit(task, "variable", top.values[task][0])
            self.expected.variables[task] = np.arange(task, task + 4)
        for _ in range(random.randrange(5, 40)):
            self._end_statement(self._add_statement(self.new_id() if cancels and random.random() < 0.3 else 0))
        for task in tasks:
            for value in top.values[task] + ([] if has_faults else [top.read(task)]):
                self._fetch(task, value)
            top.words[task] += [-number for number in top.live[task]]
            top.words[task] += [-number for number in (*DEFINITIONS, *(part.id for part in self.parts[task]))]
            self._sync(task)
        self._end_statement(0)
        top.evaluate([], [])

    def _add_statement(self, token):
        """Add one statement. Return the token if the statement was issued under it, and otherwise 0."""
        top, task, roll = self._top, self.random.choice(self.tasks), self.random.random()
        if roll < 0.25:
            self._call(token)
            return token
        if token:
            top.instruction(task, CANCEL_SCOPE, 0, token)
            top.values[task].append(top.op(task, self.random.choice(["gate", "never"])))
        elif roll < 0.35:
            self._fetch(task, top.pick(task))
        elif roll < 0.4:
            self._sync(task)
        else:
            top.add_random_step()
        return token

    def _end_statement(self, token):
        words, self._top.words = self._top.words, {task: [] for task in self.tasks}
        self.statements.append(Statement(words, self.new_id(), token))

    def _fetch(self, task, value):
        number = self.new_id()
        self._top.instruction(task, SEND, number, CLIENT, value)
        self._fetches.append((task, number))
        self._top.steps.append(lambda env: self.expected.fetched.update({(task, number): env[value]}))

    def _sync(self, task):
        number = self.new_id()
        self._top.instruction(task, SYNC, number, programs.NOTHING_MORE)
        self.syncs[task, number] = [key for key in self._fetches if key[0] == task]

    def _call(self, token):
        top = self._top
        if self._functions and self.random.random() < 0.3:
            function, parts = self.random.choice(self._functions)
        else:
            function = Block(self, depth=1)
            function.take_inputs()
            function.add_random_steps()
            if is_endless := token and self.random.random() < 0.5:
                function.add_loop(is_endless=True)
            function.choose_outputs()
            parts = {task: function.part(task) for task in self.tasks}
            for task in self.tasks:
                self.parts[task].append(parts[task])
            if not is_endless:
                self._functions.append((function, parts))
        inputs = {task: [top.pick(task), top.variables[task]] for task in self.tasks}
        number, outputs = self.new_id(), {task: [top.new_value(task)] for task in self.tasks}
        for task in self.tasks:
            if token:
                top.instruction(task, CANCEL_SCOPE, 0, token)
            top.instruction(task, CALL, number, parts[task].id, *inputs[task], *outputs[task])
            top.values[task] += outputs[task]
        top.steps.append(lambda env: env.update(zip(flat(outputs), function.call(env, flat(inputs)), strict=True)))
        self.features["call"] += 1


def flat(by_task):
    return [number for numbers in by_task.values() for number in numbers]


class Block:
    """The top level of a program, a function, or a branch or loop body. It has one partition for each task."""

    def __init__(self, program, depth, is_pure=False):
        self.program, self.random, self.tasks = program, program.random, program.tasks
        self.depth, self.is_pure = depth, is_pure
        self.words, self.live, self.values, self.inputs, self.outputs, self.bodies = (
            {task: [] for task in self.tasks} for _ in range(6)
        )
        self.codes = {task: set() for task in self.tasks}
        self.variables, self.steps = {}, []

    def evaluate(self, input_ids, arguments):
        env = {literal(number): number for number in LITERALS} | dict(zip(input_ids, arguments, strict=True))
        for step in self.steps:
            step(env)
        return [env[number] for number in flat(self.outputs)]

    def call(self, env, argument_ids):
        return self.evaluate(flat(self.inputs), [env.get(number) for number in argument_ids])

    def part(self, task):
        part = pb.Partition(id=self.program.new_id(), inputs=self.inputs[task], outputs=self.outputs[task])
        part.bodies.extend(self.bodies[task])
        part.program.definitions.extend(DEFINITIONS[code] for code in sorted(self.codes[task]))
        programs.pack(part.program, self.words[task], LITERALS)
        return part

    def new_value(self, task):
        self.live[task].append(self.program.new_id())
        return self.live[task][-1]

    def take_inputs(self):
        """Give each task's partition a vector and that task's variable as its last inputs."""
        for task in self.tasks:
            self.values[task], self.variables[task] = [self.new_value(task)], self.new_value(task)
            self.inputs[task] += [*self.values[task], self.variables[task]]

    def choose_outputs(self):
        for task in self.tasks:
            self.outputs[task].append(self.values[task][-1])

    def instruction(self, task, code, result, *operands):
        self.words[task] += [code, 0, result, len(operands), *operands]

    def emit(self, task, name, *operands, has_result=True):
        result, code = self.new_value(task) if has_result else 0, CODES[name, self.random.random() < 0.3]
        self.codes[task].add(code)
        self.instruction(task, code, result, *operands)
        return result

    def op(self, task, name, *operands):
        result = self.emit(task, name, *operands)

        def step(env):
            arguments = [env[operand] for operand in operands]
            env[result] = FAILED if any(value is FAILED for value in arguments) else OPS[name][2](*arguments)

        self.steps.append(step)
        return result

    def copy(self, source, value, target):
        if source == target:
            return value
        result = self.new_value(target)
        self.instruction(source, SEND, result, target, value)
        self.instruction(target, RECEIVE, result, source, 0)
        self.steps.append(lambda env: env.update({result: env[value]}))
        return result

    def pick(self, task):
        """Return a vector on the task, which may be a copy of one on another task."""
        source = self.random.choice([task, *self.tasks])
        return self.copy(source, self.random.choice(self.values[source][-3:]), task)

    def read(self, task):
        result = self.emit(task, "read", self.variables[task])
        self.steps.append(lambda env: env.update({result: self.program.expected.variables[task]}))
        return result

    def small_number(self, task):
        """Return a scalar from 0 to 3 that depends on data."""
        return self.op(task, "remainder", self.op(task, "sum", self.pick(task)), literal(4))

    def add_random_steps(self):
        for _ in range(self.random.randrange(1, 10 - 2 * self.depth)):
            self.add_random_step()

    def add_random_step(self):
        weights = {self.add_arithmetic: 12, self.add_large_op: 1}
        if not self.is_pure:
            weights |= {self.add_gate: 2, self.add_effect: 4, self.add_failure: 0.2}
        task = self.random.choice(self.tasks)
        if 0 < self.depth < 3 and self.random.random() < 0.2:
            self.random.choice([self.add_branch, self.add_loop])()
        else:
            self.random.choices(list(weights), list(weights.values()))[0](task)

    def add_arithmetic(self, task):
        name, count = self.random.choice([("add", 2), ("subtract", 2), ("multiply", 2), ("negative", 1), ("where", 3)])
        operands = [self.pick(task) for _ in range(count)]
        self.values[task].append(self.op(task, name, *operands))
        if self.random.random() < 0.5:
            self.words[task].append(-operands[0])
            self.live[task].remove(operands[0])
            self.values[task] = [value for value in self.values[task] if value != operands[0]]

    def add_large_op(self, task):
        total = self.op(task, "sum", self.op(task, "large", self.pick(task)))
        self.values[task].append(self.op(task, "full", total))

    def add_gate(self, task):
        self.values[task].append(self.op(task, "gate"))

    def add_failure(self, task):
        operand = self.pick(task)
        result = self.emit(task, "take", operand, literal(9))

        def step(env):
            self.program.expected.failing_kernels += env[operand] is not FAILED
            env[result] = FAILED

        self.steps.append(step)
        self.values[task].append(result)

    def add_effect(self, task):
        name, expected = self.random.choice(["assign_add", "insert", "read"]), self.program.expected
        if name == "read":
            self.values[task] += [] if self.program.has_faults else [self.read(task)]
            return
        value = self.pick(task)
        self.emit(task, name, *([self.variables[task]] if name == "assign_add" else []), value, has_result=False)

        def step(env):
            if env[value] is not FAILED and name == "insert":
                expected.inserted[task].append(env[value].tobytes())
            elif env[value] is not FAILED:
                expected.variables[task] = expected.variables[task] + env[value]

        self.steps.append(step)

    def add_branch(self):
        leader, bodies = (
            self.random.choice(self.tasks),
            [Block(self.program, self.depth + 1, self.is_pure) for _ in "ab"],
        )
        condition = self.op(leader, "greater", self.small_number(leader), literal(1))
        for body in bodies:
            body.take_inputs()
            body.add_random_steps()
            body.choose_outputs()
        conditions = {task: [self.copy(leader, condition, task)] for task in self.tasks}
        inputs = {task: [self.pick(task), self.variables[task]] for task in self.tasks}
        outputs = {task: [self.new_value(task)] for task in self.tasks}
        self._add_construct(BRANCH, bodies, {task: conditions[task] + inputs[task] for task in self.tasks}, outputs)

        def step(env):
            if env[condition] is FAILED:
                env.update(dict.fromkeys(flat(outputs), FAILED))
            else:
                env.update(zip(flat(outputs), bodies[not env[condition]].call(env, flat(inputs)), strict=True))

        self.steps.append(step)
        self.program.features["branch"] += 1

    def add_loop(self, is_endless=False):
        """Add a loop whose state on each task is the condition, a counter and a vector. Only the leader counts."""
        leader, body = self.random.choice(self.tasks), Block(self.program, self.depth + 1, self.is_pure or is_endless)
        for task in self.tasks:
            body.inputs[task] = [body.new_value(task), body.new_value(task)]
        body.take_inputs()
        body.add_random_steps()
        counter = body.op(leader, "subtract", body.inputs[leader][1], literal(0 if is_endless else 1))
        # As in the real client's loops, every task acknowledges each iteration to the leader, so none runs ahead.
        answers = [body.copy(task, body.inputs[task][0], leader) for task in self.tasks]
        next_condition = body.op(leader, "after", body.op(leader, "greater", counter, literal(0)), *answers)
        for task in self.tasks:
            body.outputs[task] = [
                body.copy(leader, next_condition, task),
                counter if task == leader else body.inputs[task][1],
            ]
        body.choose_outputs()

        count = self.op(leader, "add", self.small_number(leader), literal(1 if is_endless else 0))
        condition = self.op(leader, "greater", count, literal(0))
        inputs = {
            task: [
                *(self.copy(leader, value, task) for value in (condition, count)),
                self.pick(task),
                self.variables[task],
            ]
            for task in self.tasks
        }
        outputs = {task: [self.new_value(task), self.new_value(task)] for task in self.tasks}
        self._add_construct(LOOP, [body], inputs, outputs)

        def step(env):
            states = [[env[number] for number in inputs[task][:3]] for task in self.tasks]
            while not is_endless and states[0][0] is not FAILED and states[0][0]:
                results = body.evaluate(flat(body.inputs), [value for state in states for value in (*state, None)])
                states = [results[start : start + 3] for start in range(0, len(results), 3)]
            for task, state in zip(self.tasks, states, strict=True):
                env[outputs[task][-1]] = FAILED if is_endless or state[0] is FAILED else state[2]

        self.steps.append(step)
        self.program.features["endless loop" if is_endless else "loop"] += 1

    def _add_construct(self, code, bodies, operands, outputs):
        number = self.program.new_id()
        for task in self.tasks:
            parts = [body.part(task) for body in bodies]
            self.bodies[task] += parts
            self.instruction(task, code, number, *(part.id for part in parts), *operands[task], *outputs[task])
            self.values[task].append(outputs[task][-1])
