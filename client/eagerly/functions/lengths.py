"""Works out, for one call, the lengths that an `input_signature` left unknown in a trace.

The tasks need no shapes in advance, so one registered function serves every length. The client does need the shapes of
the results. Asking the tasks for them would make every call wait, so the client applies the ops' shape rules to the
actual shapes of the arguments instead. That also finds lengths that disagree, before anything has run.

A length that depends on data stays unknown here, and the call fetches it as usual.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from eagerly.functions.graph import COND, WHILE, Graph, Node, Symbol
from eagerly.functions.tracing import Trace
from eagerly.streams.locations import describe_location
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops import shapes as rules
from eagerly_core.ops.indexing import EMPTY_ELLIPSIS, MASK, WHOLE_AXIS, Pattern
from eagerly_core.ops.op import Attributes
from eagerly_core.ops.specs import UNKNOWN, Shape, Spec

_CORE_AXES: dict[Any, int] = {
    rules.broadcast: 0,
    rules.take_along: 0,
    rules.vecdot: 1,
    rules.matmul: 2,
    rules.solution: 2,
}
"""The shape rules that broadcast their operands, each with the number of trailing axes that take no part in that."""


class CallShapes(NamedTuple):
    """What the shapes of a call's arguments imply.

    Attributes:
        outputs: The dtype and shape of each output of the graph. It is empty if `needs_exact_trace` is true.
        needs_exact_trace: Whether the trace's gradients would be wrong for these shapes. A gradient is summed over each
            axis that was broadcast, and a trace takes it that an unknown length is not a 1 that gets broadcast.
    """

    outputs: list[Spec]
    needs_exact_trace: bool


def infer_call(trace: Trace, arguments: tuple[Spec, ...]) -> CallShapes:
    """Infer the shapes in a trace from the actual dtypes and shapes of its tensor arguments.

    Raises:
        InvalidArgumentError: An op does not accept these shapes.
    """
    graph, inference = trace.graph, _Inference()
    inference.specs.update(zip(graph.inputs, arguments, strict=False))
    try:
        outputs = inference.infer_graph(graph)
    except InvalidArgumentError:
        # A gradient that lacks its sum has the wrong shape, so the error may be the trace's and not the caller's.
        if not (trace.used_tape and inference.broadcasts_unknown_length):
            raise
    if trace.used_tape and inference.broadcasts_unknown_length:
        return CallShapes([], needs_exact_trace=True)
    for index, changed in zip(reversed(trace.changed_arguments), reversed(outputs), strict=False):
        if changed.is_known and changed != arguments[index]:
            raise InvalidArgumentError(
                f"An in-place operator in {graph.name} cannot turn {arguments[index]} into {changed}. "
                "Write `x = x + y` for `x += y`."
            )
    return CallShapes(outputs, needs_exact_trace=False)


class _Inference:
    """One pass over a graph.

    Attributes:
        specs: The dtype and shape of each value so far. A value without an entry has the spec that it was traced with.
        broadcasts_unknown_length: Whether an op broadcasts a length of 1 that was unknown during tracing.
    """

    def __init__(self) -> None:
        self.specs: dict[Symbol, Spec] = {}
        self.broadcasts_unknown_length = False

    def infer_graph(self, graph: Graph) -> list[Spec]:
        """Infer every value of a graph whose inputs have been entered in `specs`, and return the outputs' specs."""
        for node in graph.nodes:
            if node.operation is COND:
                results = list(map(_common, *map(self._infer_body, node.bodies)))
            elif node.operation is WHILE:
                results = self._infer_loop(node)
            elif all(symbol.meta.spec.is_known for symbol in node.used_symbols):
                continue
            else:
                results = self._infer_op(node)
            self.specs.update(zip(node.outputs, results, strict=True))
        return list(map(self._spec_of, graph.outputs))

    def _spec_of(self, operand: Any) -> Any:
        """Return the spec of a symbol, or the type of a Python scalar."""
        return self.specs.get(operand, operand.meta.spec) if isinstance(operand, Symbol) else type(operand)

    def _infer_body(self, body: Graph) -> list[Spec]:
        """Infer a branch or a loop's body. It may never run, so shapes that it does not accept are no error here."""
        try:
            return self.infer_graph(body)
        except InvalidArgumentError:
            return [output.meta.spec for output in body.outputs]

    def _infer_loop(self, node: Node) -> list[Spec]:
        """Return the specs of a loop's state, in which a length that an iteration can change is unknown."""
        (body,) = node.bodies
        state = list(map(self._spec_of, node.inputs[1:]))  # The first input and the first output are conditions.
        while True:  # Each round but the last makes one more length unknown, so this ends.
            self.specs.update(zip(body.inputs, state, strict=True))
            merged = list(map(_common, state, self._infer_body(body)[1:]))
            if merged == state:
                return state
            state = merged

    def _infer_op(self, node: Node) -> list[Spec]:
        op, attributes = node.operation.op, node.operation.attributes
        operands = list(map(self._spec_of, node.inputs))
        if op.name == "pick":
            return [operands[0].parts[attributes["at"]]]
        shapes = [operand.shape if isinstance(operand, Spec) else () for operand in operands]
        if attributes.get("pattern"):
            attributes = {**attributes, "pattern": _with_lengths(attributes["pattern"], shapes)}
        try:
            inferred = op.shape_rule(*shapes, **attributes)
        except (TypeError, ValueError) as error:
            reraise_if_from_signal_handler(error)
            raise InvalidArgumentError(
                f"Cannot run {op.name} on the shapes {', '.join(map(str, shapes[:8]))} that it would get in this call: "
                f"{str(error).rstrip('.')}.\nThe op was traced here:\n{describe_location(node.location)}"
            ) from None
        for operand, shape, target in zip(
            node.inputs, shapes, _broadcast_targets(node, shapes, attributes), strict=False
        ):
            lengths = zip(reversed(getattr(operand, "shape", ())), reversed(shape), reversed(target), strict=False)
            if any(traced is UNKNOWN and actual == 1 != wanted for traced, actual, wanted in lengths):
                self.broadcasts_unknown_length = True
        return [_refined(output.meta.spec, inferred) for output in node.outputs]


def _broadcast_targets(node: Node, shapes: list[Shape], attributes: Attributes) -> list[Shape]:
    """Return the shape to which an op broadcasts each of its leading operands. The rest are not broadcast."""
    rule = node.operation.op.shape_rule
    if rule is rules.update and node.colocate_with:  # A gradient rule wrote one value for each selected element.
        return []
    if rule is rules.update:  # The second operand is written to the first, or to the selected part of it.
        pattern = attributes.get("pattern")
        return [shapes[0], shapes[0] if pattern is None else rules.selection(shapes[0], *shapes[2:], pattern=pattern)]
    if rule is rules.broadcast_to:
        return [attributes["shape"]]
    if node.op == "contract":  # Axes with the same label broadcast.
        labels = attributes["left"], attributes["right"]
        pairs = zip(labels[0] + labels[1], shapes[0] + shapes[1], strict=True)
        lengths = {label: length for label, length in pairs if length != 1}
        return [tuple([lengths.get(label, 1) for label in operand_labels]) for operand_labels in labels]
    if (core := _CORE_AXES.get(rule)) is not None:
        stack = rules.broadcast(*[shape[: -core or None] for shape in shapes])
        return [stack + (1,) * core] * len(shapes)
    return []


def _with_lengths(pattern: Pattern, shapes: Sequence[Shape]) -> Pattern:
    """Give each `:` of an unknown length its actual length. `shapes` start with the tensor and end with the index."""
    operand_count = sum(entry not in (None, EMPTY_ELLIPSIS) for entry in pattern)
    index_shapes = iter(shapes[len(shapes) - operand_count :])
    entries, axis = [], 0
    for entry in pattern:
        is_resolved = entry == (WHOLE_AXIS, 1) and shapes[0][axis] is not UNKNOWN
        entries.append((shapes[0][axis], 1) if is_resolved else entry)
        if entry not in (None, EMPTY_ELLIPSIS):
            index_rank = len(next(index_shapes))
            axis += index_rank if entry == MASK else 1
    return tuple(entries)


def _refined(traced: Spec, inferred: Any) -> Spec:
    """Fill in a traced spec's unknown lengths from a shape rule's result, which is a list for several results."""
    if traced.parts:
        return traced._replace(parts=tuple(map(_refined, traced.parts, inferred)))
    pairs = zip(traced.shape, inferred, strict=True)
    return Spec(traced.dtype, tuple([actual if length is UNKNOWN else length for length, actual in pairs]))


def _common(first: Spec, second: Spec) -> Spec:
    """Return the spec of a value that may have either of two specs."""
    pairs = zip(first.shape, second.shape, strict=True)
    return Spec(first.dtype, tuple([length if length == other else UNKNOWN for length, other in pairs]))
