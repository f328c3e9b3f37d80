"""What must hold of a graph that came from a user's pass, or from a function with branches and loops."""

from eagerly.functions.graph import COND, WHILE, Graph, Node, Symbol
from eagerly.streams.locations import describe_location
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import SCALAR_TYPES, Spec


def check(graph: Graph, outside: frozenset[Symbol] = frozenset()) -> None:
    """Raises InvalidArgumentError, with a phrase that says what is wrong."""
    known = set(outside)
    _define(graph.inputs, known)
    for node in graph.nodes:
        if not isinstance(node, Node):
            raise InvalidArgumentError(f"one of its nodes is {node!r}")
        used = [it for it in (*node.inputs, node.colocate_with or 0) if type(it) not in SCALAR_TYPES]
        if not all(isinstance(it, Symbol) and it in known for it in used):
            location = describe_location(node.location)
            raise InvalidArgumentError(
                f"this {node.op} uses a value that is not made before it, in its own body:\n{location}"
            )
        for body in node.bodies:
            check(body, frozenset(known))
        if _specs(node.outputs) != (given := _result_specs(node)):
            raise InvalidArgumentError(f"a {node.op} would give {', '.join(map(str, given))} for {list(node.outputs)}")
        _define(node.outputs, known)
    if not all(isinstance(it, Symbol) and it in known for it in graph.outputs):
        raise InvalidArgumentError("an output is not a value that it makes")


def _define(symbols: tuple[Symbol, ...], known: set[Symbol]) -> None:
    for symbol in symbols:
        if not isinstance(symbol, Symbol) or symbol in known:
            raise InvalidArgumentError(f"the value {symbol!r} is none of its own, or is listed twice")
        known.add(symbol)


def _specs(symbols: tuple[Symbol | complex, ...]) -> list[Spec | None]:
    return [it.meta.spec if isinstance(it, Symbol) else None for it in symbols]


def _result_specs(node: Node) -> list[Spec | None]:
    operation, ours = node.operation, _specs(node.inputs)
    signatures = [(_specs(body.inputs), _specs(body.outputs)) for body in node.bodies]
    if operation is COND and len(ours) == 1 and ours[0] and signatures == [([], _specs(node.outputs))] * 2:
        return _specs(node.outputs)
    if operation is WHILE and ours and all(ours) and signatures == [(ours[1:], ours)]:
        return ours[1:]
    if operation in (COND, WHILE) or node.bodies or len(node.inputs) not in operation.op.operand_counts:
        raise InvalidArgumentError(f"a {node.op} has inputs or bodies that do not fit it")
    spec = operation.infer(node.inputs)
    return [spec] if operation.op.has_result else []
