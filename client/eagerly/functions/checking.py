"""Validates graphs that may be malformed: those from a user's pass, from stored bytes, or with control flow.

A `Symbol` stands for one value in a graph, and a `Spec` is a value's dtype and shape.
"""

from eagerly.functions.graph import COND, WHILE, Graph, Node, Symbol
from eagerly.streams.locations import describe_location
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import SCALAR_TYPES, Spec


def check_graph(graph: Graph, outer_symbols: frozenset[Symbol] = frozenset()) -> None:
    """Check that every value is defined once, before it is used, and has the dtype and shape that its op produces.

    Args:
        graph: A function's graph, or the body of a branch or a loop.
        outer_symbols: The values of enclosing graphs that a body may use.

    Raises:
        InvalidArgumentError: The graph is malformed. The message is a clause for the caller to put in a sentence.
    """
    defined = set(outer_symbols)
    _define(graph.inputs, defined)
    for node in graph.nodes:
        if not isinstance(node, Node):
            raise InvalidArgumentError(f"one of its nodes is {node!r}")
        # The 0 stands in for an absent `colocate_with`, and is filtered out with the other Python scalars.
        used = [operand for operand in (*node.inputs, node.colocate_with or 0) if type(operand) not in SCALAR_TYPES]
        if not all(isinstance(operand, Symbol) and operand in defined for operand in used):
            location = describe_location(node.location)
            raise InvalidArgumentError(
                f"this {node.op} uses a value that is not made before it, in its own body:\n{location}"
            )
        for body in node.bodies:
            check_graph(body, frozenset(defined))
        if _specs(node.outputs) != (inferred := _result_specs(node)):
            raise InvalidArgumentError(
                f"a {node.op} would give {', '.join(map(str, inferred))} for {list(node.outputs)}"
            )
        _define(node.outputs, defined)
    if not all(isinstance(output, Symbol) and output in defined for output in graph.outputs):
        raise InvalidArgumentError("an output is not a value that the graph defines")


def _define(symbols: tuple[Symbol, ...], defined: set[Symbol]) -> None:
    """Add symbols to the set of defined values, and raise if one is not a symbol or is already defined."""
    for symbol in symbols:
        if not isinstance(symbol, Symbol) or symbol in defined:
            raise InvalidArgumentError(f"the value {symbol!r} is not a symbol, or is defined twice")
        defined.add(symbol)


def _specs(operands: tuple[Symbol | complex, ...]) -> list[Spec | None]:
    """Return the dtype and shape of each operand, or None for a Python scalar."""
    return [operand.meta.spec if isinstance(operand, Symbol) else None for operand in operands]


def _result_specs(node: Node) -> list[Spec | None]:
    """Infer the dtypes and shapes of a node's outputs, and raise if its inputs or bodies do not suit its op."""
    operation, input_specs = node.operation, _specs(node.inputs)
    # A branch takes one condition, and has two bodies that take nothing and return the node's outputs. A loop takes a
    # condition and the state, and has one body that takes the state and returns a condition and the state.
    signatures = [(_specs(body.inputs), _specs(body.outputs)) for body in node.bodies]
    if (
        operation is COND
        and len(input_specs) == 1
        and input_specs[0]
        and signatures == [([], _specs(node.outputs))] * 2
    ):
        return _specs(node.outputs)
    if operation is WHILE and input_specs and all(input_specs) and signatures == [(input_specs[1:], input_specs)]:
        return input_specs[1:]
    if operation in (COND, WHILE) or node.bodies or len(node.inputs) not in operation.op.operand_counts:
        raise InvalidArgumentError(f"a {node.op} has inputs or bodies that do not fit it")
    spec = operation.infer(node.inputs)
    return [spec] if operation.op.has_result else []
