"""Encodes one task's partition of a function as the `Partition` message that the task runs.

A *partition* is the list of steps that one task runs, and a `Symbol` stands for one value in it. A *stream* is the
client's queue of instructions to one task, and its number identifies that task in a send or a receive.
`eagerly_core/execution/programs.py` defines the instruction format.
"""

from collections.abc import Sequence

from eagerly.functions.graph import COND, Symbol, assumed_spec
from eagerly.functions.splitting import Compute, ControlFlow, Receive, Send, TaskPartition
from eagerly.runtime import limits
from eagerly.runtime.topology import Topology
from eagerly.streams.buffer import next_id
from eagerly.streams.stream import OpDefinition
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution import programs
from eagerly_core.ops.specs import Scalar
from eagerly_protos import worker_pb2 as pb


class Encoder:
    """Encodes one partition. The constructor does all the work, and leaves the results in the attributes.

    Args:
        partition: The steps that one task runs.
        topology: The devices and options of the caller's connection to the cluster.
        depth: The number of branches and loops that enclose the partition.

    Attributes:
        message: The encoded partition, with the bodies of its branches and loops nested in it.
        cost: What one call counts against the stream's limit on unfinished work, measured in instruction words. Each
            receive adds an extra amount for the value that it transfers.
    """

    def __init__(self, partition: TaskPartition, topology: Topology, depth: int = 0) -> None:
        limits.check_depth(depth)
        self._depth = depth
        self.message = pb.Partition(id=next_id(), inputs=_ids(partition.inputs), outputs=_ids(partition.outputs))
        self.cost = 0
        self._topology = topology
        self._stream = partition.device.stream
        self._instructions: list[list[int]] = []
        self._last_uses: dict[Symbol, int] = {}  # The index of the last instruction that uses each value.
        self._definitions: dict[OpDefinition, int] = {}  # The id by which instructions name each distinct op.
        self._literals: list[Scalar] = []
        for step in partition.steps:
            if isinstance(step, Compute):
                self._encode_compute(step)
            elif isinstance(step, Send):
                self._encode_send(step)
            elif isinstance(step, Receive):
                self._encode_receive(step)
            else:
                self._encode_control_flow(step)
        self._finish(set(partition.outputs))

    def _encode_compute(self, step: Compute) -> None:
        """Encode one op. A Python scalar is stored as a literal, which the instruction names by a negative number."""
        node, operands = step.node, []
        for operand in node.inputs:
            if not isinstance(operand, Symbol):
                self._literals.append(programs.checked_literal(operand))
            operands.append(operand.id if isinstance(operand, Symbol) else -len(self._literals))
        spec = node.outputs[0].meta.spec if node.outputs else node.operation.infer(node.inputs)
        code = self._definitions.setdefault(
            node.operation.definition(node.inputs, assumed_spec(spec), step.device, self._topology), next_id()
        )
        result_id = node.outputs[0].id if node.outputs else 0
        self._append_instruction(code, node.location, result_id, operands, [*node.used_symbols, *node.outputs])

    def _encode_send(self, step: Send) -> None:
        target = step.target.device.stream
        if not self._stream.reaches(target):
            raise InvalidArgumentError(
                f"This function needs a value from {self._stream.label} on {target.label}, but device filters "
                "hide them from each other, or they are in different contexts. Call it on a task that sees both."
            )
        # `value` is this task's symbol for the value, and `transfer` is the symbol under which the target receives it.
        self._append_instruction(
            programs.SEND,
            location=0,
            result=step.transfer.id,
            operands=[target.number, step.value.id],
            symbols=[step.value],
        )

    def _encode_receive(self, step: Receive) -> None:
        cost = programs.transfer_cost(assumed_spec(step.transfer.meta.spec))
        self.cost += cost
        self._append_instruction(
            programs.RECEIVE,
            location=0,
            result=step.transfer.id,
            operands=[step.source.device.stream.number, cost],
            symbols=[step.transfer],
        )

    def _encode_control_flow(self, step: ControlFlow) -> None:
        """Encode a branch or a loop as one instruction that refers to separately encoded bodies."""
        bodies = [Encoder(body, self._topology, self._depth + 1) for body in step.bodies]
        symbols = step.inputs + step.outputs
        self.message.bodies.extend(body.message for body in bodies)
        self.cost += max(body.cost for body in bodies)
        code = programs.BRANCH if step.node.operation is COND else programs.LOOP
        self._append_instruction(
            code, step.node.location, step.number, [*(body.message.id for body in bodies), *_ids(symbols)], symbols
        )

    def _append_instruction(
        self, code: int, location: int, result: int, operands: list[int], symbols: list[Symbol]
    ) -> None:
        """Append an instruction, and record it as the latest use of each of `symbols`.

        `location` encodes the source line that issued it, or is 0. `result` is the id of its value or, for a transfer,
        a branch or a loop, the id that names that on every task.
        """
        self._last_uses.update(dict.fromkeys(symbols, len(self._instructions)))
        self._instructions.append([code, location, result, len(operands), *operands])
        self.cost += programs.HEADER_WORDS + len(operands)

    def _finish(self, outputs: set[Symbol]) -> None:
        """Release each value that is not an output after its last use, and pack the program into the message."""
        for symbol, index in self._last_uses.items():
            if symbol not in outputs:
                self._instructions[index].append(-symbol.id)  # A negative word after an instruction releases that id.
        for definition, code in self._definitions.items():
            self.message.program.definitions.add(id=code, **definition._asdict())
        programs.pack(self.message.program, [word for words in self._instructions for word in words], self._literals)


def _ids(symbols: Sequence[Symbol]) -> list[int]:
    return [symbol.id for symbol in symbols]
