"""Control flow that works both eagerly and in a traced function: `cond` and `while_loop`.

Outside a trace, they are Python's `if` and `while`. In a trace, each becomes one node whose *bodies* are nested graphs,
and the tasks evaluate the condition without asking the client. A body may use values of the enclosing graphs, which are
called its *free* values. During tracing, a tensor holds a `Symbol`, which stands for one value in the graph.

`replay` is the inverse of tracing: it issues a graph's ops again. It is here because it and the control flow functions
call each other. The gradient of a traced `cond` is a second `cond`, which replays the chosen branch under a new tape
and differentiates it. A traced loop has no gradient.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from eagerly.functions.graph import COND, WHILE, Graph, Node, Symbol
from eagerly.functions.tracing import Recorder
from eagerly.gradients.recording import Recording
from eagerly.runtime.cancellation import raise_if_cancelled
from eagerly.runtime.dispatch import dispatch, resolve, unpack_tuple
from eagerly.runtime.handles import HostArray
from eagerly.runtime.limits import MAX_DEPTH
from eagerly.runtime.operations import ALIAS, operation
from eagerly.runtime.scopes import Device, colocate_with, device_at, set_temporarily
from eagerly.runtime.state import CURRENT, TAPES
from eagerly.tensors.structures import Mode, components, flatten, map_tensors
from eagerly.tensors.tensor import Tensor, handle_of, tensor_meta
from eagerly.tensors.variable import Variable
from eagerly.xp.arguments import as_tensor
from eagerly.xp.creation import zeros_like
from eagerly.xp.dtypes import astype
from eagerly.xp.manipulation import reshape
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.specs import DTYPES, SCALAR_TYPES
from eagerly_core.trees import map_leaves, rebuild

T = TypeVar("T")

_READ = operation("read", colocated=True)


def cond(condition: Tensor | bool, if_true: Callable[..., T], if_false: Callable[..., T], /, *operands: Any) -> T:
    """Call one of two functions, depending on a condition that may be a traced tensor.

    In a traced function, both branches are traced and only the chosen one runs. They must then return the same
    structure, dtypes and shapes.

    Args:
        condition: A bool, or a tensor with one element. On a `ParallelDevice`, the first component decides.
        if_true: The function to call if the condition is true.
        if_false: The function to call if the condition is false.
        *operands: The arguments to pass to the chosen function.

    Returns:
        The result of the chosen function.

    Raises:
        InvalidArgumentError: In a trace, the branches return different structures, dtypes or shapes.
        InvalidTypeError: In a trace, the condition does not have exactly one element.

    Example:
        ```python
        @eg.function
        def magnitude(x):
            return eg.cond(x < 0, lambda: -x, lambda: x)

        assert int(magnitude(xp.asarray(-3))) == 3
        ```
    """
    scope = CURRENT.get()
    if not isinstance(scope.trace, Recorder) or not isinstance(condition, Tensor):
        return (if_true if _is_true(condition) else if_false)(*operands)
    predicate = _condition_symbol(condition)
    (true_body, structure), (false_body, false_structure) = (
        _trace_body(scope.trace, initial_state=(), fn=functools.partial(branch, *operands))
        for branch in (if_true, if_false)
    )
    _require_same_specs("The branches of cond give", structure, true_body.outputs, false_structure, false_body.outputs)
    outputs = [scope.trace.new_symbol(output.meta.spec) for output in true_body.outputs]
    _record_control_flow(scope.trace, COND, [predicate], outputs, true_body, false_body)
    return cast(T, rebuild(structure, map(Tensor, outputs)))


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], state: T, /) -> T:
    """Replace `state` with `body(state)` for as long as `condition(state)` is true.

    In a traced function, the body is traced once and the loop runs on the tasks. The body must then preserve the
    state's structure, dtypes and shapes.

    Args:
        condition: A function of the state that returns a bool or a tensor with one element.
        body: A function of the state that returns the next state.
        state: The initial state: a tensor, a number or a nested structure of them. Numbers become tensors. A tuple or a
            list is passed to `condition` and `body` as separate arguments.

    Returns:
        The first state for which the condition is false.

    Raises:
        InvalidArgumentError: In a trace, the body changes the state's structure, dtypes or shapes.
        InvalidTypeError: In a trace, the condition does not have exactly one element.

    Example:
        ```python
        steps, x = eg.while_loop(lambda steps, x: x > 1, lambda steps, x: (steps + 1, x / 2), (0, 100.0))
        assert int(steps) == 7
        ```
    """
    recorder, is_unpacked = CURRENT.get().trace, type(state) in (tuple, list)

    def test(current: Any) -> Any:
        return condition(*current) if is_unpacked else condition(current)

    def advance(current: Any) -> Any:
        updated = body(*current) if is_unpacked else body(current)
        return type(current)(updated if isinstance(updated, tuple | list) else [updated]) if is_unpacked else updated

    if not isinstance(recorder, Recorder):
        state = map_tensors(_scalars_to_tensors(state), _alias)
        while _is_true(test(state)):
            raise_if_cancelled()
            state = _scalars_to_tensors(advance(state))
        return state
    structure, initial_state = _flatten_to_symbols(state)
    first_condition = _condition_symbol(test(rebuild(structure, map(Tensor, initial_state))))

    def iteration(*inputs: Tensor) -> list[Tensor]:
        updated, symbols = _flatten_to_symbols(advance(rebuild(structure, iter(inputs))))
        _require_same_specs("The state of while_loop is", structure, initial_state, updated, symbols)
        return list(map(Tensor, [_condition_symbol(test(rebuild(structure, map(Tensor, symbols)))), *symbols]))

    outputs = [recorder.new_symbol(symbol.meta.spec) for symbol in initial_state]
    body_graph, _ = _trace_body(recorder, initial_state, iteration)
    _record_control_flow(recorder, WHILE, [first_condition, *initial_state], outputs, body_graph)
    return cast(T, rebuild(structure, map(Tensor, outputs)))


def replay(graph: Graph, values: dict[Symbol, Any]) -> list[Tensor]:
    """Issue a graph's ops one by one, so that a tape or another trace sees them, and return the graph's outputs.

    Args:
        graph: The graph to run.
        values: The tensor to use for each input or free symbol. A symbol without an entry is used as it is, which is
            valid within its own trace. The result of each op is added to this dict.
    """

    def value_of(operand: Any) -> Any:
        return (values[operand] if operand in values else Tensor(operand)) if isinstance(operand, Symbol) else operand

    for node in graph.nodes:
        with _scope_of(node, value_of):
            results = _replay_node(node, list(map(value_of, node.inputs)), values)
        values.update(zip(node.outputs, results, strict=False))
    return [Tensor(dispatch(ALIAS, value_of(output))) for output in graph.outputs]


def _replay_node(node: Node, inputs: list[Any], values: dict[Symbol, Any]) -> Sequence[Tensor]:
    def run(body: Graph, *state: Tensor) -> list[Tensor]:
        return replay(body, {**values, **dict(zip(body.inputs, state, strict=True))})

    if node.operation is COND:
        return cond(inputs[0], *[functools.partial(run, body) for body in node.bodies])
    if node.operation is WHILE:
        # The condition is carried as the first state value, and is dropped from the result.
        return while_loop(
            lambda should_continue, *_: should_continue, lambda _, *state: run(node.bodies[0], *state), inputs
        )[1:]
    if node.op == "read" and not tensor_meta(inputs[0]).is_resource:  # The input is already the variable's value.
        if not node.attributes:
            return inputs
        return [Tensor(dispatch(operation("gather", **node.attributes), *inputs))]  # The read has an index.
    result = dispatch(node.operation, *inputs)
    if TAPES.get() and node.outputs and node.outputs[0].meta.spec.parts:
        unpack_tuple(result)  # The op's gradient rule needs all of its results, and the graph takes only the used ones.
    return [Tensor(result)]


def _scope_of(node: Node, value_of: Callable[[Any], Any]) -> Any:
    """Return a context manager that restores the device scope in which a node was traced."""
    if node.colocate_with:
        return colocate_with(resolve(value_of(node.colocate_with), CURRENT.get()))
    # `request` is the requested device name. It has a topology only if it named one device of a particular context.
    return device_at(node.topology.candidates(node.request)[0]) if node.topology else Device(node.request)


def _is_true(condition: Any) -> bool:
    """Read a condition's value. On a parallel device, the first component decides for all components."""
    return bool(components(_alias(condition))[0] if isinstance(condition, Tensor) else condition)


def _alias(value: Any) -> Any:
    """Return a new tensor with the same value, so that a loop that changes it in place leaves the original intact."""
    return Tensor(dispatch(ALIAS, value)) if isinstance(value, Tensor) else value


def _scalars_to_tensors(value: T) -> T:
    return cast(T, map_leaves(value, lambda leaf: as_tensor(leaf) if type(leaf) in SCALAR_TYPES else leaf))


def _flatten_to_symbols(value: Any) -> tuple[Any, list[Symbol]]:
    """Return the structure of a nested value, and the symbol of each tensor or number in it.

    A number becomes a constant with no device, so it does not influence where the branch or loop is placed. A custom
    device must wrap every value itself, so in its scope a number becomes a tensor on that device.
    """
    leaves, scope = list[Any](), CURRENT.get()
    as_operand: Callable[[Any], Any] = as_tensor if scope.custom_device else lambda leaf: Tensor(HostArray(leaf))
    structure = flatten(
        map_leaves(value, lambda leaf: as_operand(leaf) if type(leaf) in SCALAR_TYPES else leaf), leaves, Mode.READ
    )
    return structure, [resolve(leaf, scope) for leaf in leaves]


def _condition_symbol(value: Any) -> Symbol:
    """Return the symbol of a condition, after converting the condition to a scalar of dtype bool if necessary."""
    tensor = components(value.read() if isinstance(value, Variable) else as_tensor(value))[0]
    if tensor.size != 1:
        raise InvalidTypeError(
            f"A condition must be one value, but this has the shape {tensor.shape}. Reduce it with xp.all."
        )
    symbol: Symbol = resolve(tensor, CURRENT.get())
    if symbol.meta.spec.dtype == DTYPES["bool"] and not symbol.shape:
        return symbol
    with colocate_with(symbol):
        return _condition_symbol(reshape(astype(tensor, DTYPES["bool"]), ()))


def _trace_body(recorder: Recorder, initial_state: Sequence[Symbol], fn: Callable[..., Any]) -> tuple[Graph, Any]:
    """Trace `fn` as a nested graph, and return that graph and the structure of the result.

    The graph has one input for each symbol of `initial_state`, which is empty for a branch. Open tapes do not see the
    body's ops, because they record the whole branch or loop as one entry.
    """
    if recorder.depth >= MAX_DEPTH:
        raise RecursionError  # `trace` catches this and explains it, as it does for Python's own recursion limit.
    outer = recorder.nodes, recorder.body, recorder.depth
    # The new object identifies this body, so that a symbol from another body can be recognised.
    recorder.nodes, recorder.body, recorder.depth = [], object(), recorder.depth + 1
    try:
        inputs = tuple(map(recorder.add_loop_variable, initial_state))
        with set_temporarily(TAPES, ()):
            structure, outputs = _flatten_to_symbols(fn(*map(Tensor, inputs)))
        return Graph(inputs, tuple(recorder.nodes), tuple(outputs)), structure
    finally:
        recorder.nodes, recorder.body, recorder.depth = outer


def _require_same_specs(
    subject: str,
    first_structure: Any,
    first_symbols: Sequence[Symbol],
    second_structure: Any,
    second_symbols: Sequence[Symbol],
) -> None:
    """Raise unless two flattened values have the same structure, dtypes and shapes. `subject` begins the message."""
    if first_structure != second_structure or [symbol.meta.spec for symbol in first_symbols] != [
        symbol.meta.spec for symbol in second_symbols
    ]:
        first, second = rebuild(first_structure, iter(first_symbols)), rebuild(second_structure, iter(second_symbols))
        raise InvalidArgumentError(
            f"{subject} {first} and then {second}. Both must share one structure, dtype and shape."
        )


def _record_control_flow(
    recorder: Recorder, control: Any, inputs: list[Symbol], outputs: list[Symbol], *bodies: Graph
) -> None:
    """Add a `COND` or `WHILE` node to the trace, and record it on each open tape."""
    tapes, free_symbols = TAPES.get(), dict.fromkeys(symbol for body in bodies for symbol in body.free)
    # The backward pass runs the branch again, so it needs each variable's value from before the branch ran.
    values = (
        {symbol: Tensor(dispatch(_READ, symbol) if symbol.meta.is_resource else symbol) for symbol in free_symbols}
        if tapes
        else {}
    )
    node = recorder.add(control, inputs, outputs, CURRENT.get(), *bodies)
    rule = functools.partial(_branch_gradient, node, values) if control is COND and not node.has_effects else None
    for tape in tapes:
        # The name appears in the error that is raised if a gradient is requested and `rule` is None.
        name = node.op if control is WHILE else "a cond with side effects or unseeded draws"
        tape.record_control_flow(name, [*(handle_of(value) for value in values.values()), *inputs], outputs, rule)


def _branch_gradient(
    node: Node, values: dict[Symbol, Tensor], seeds: Sequence[Tensor], *_: Any, needed: list[bool]
) -> list[Any]:
    """Return the gradient for each free value of a `cond`, by replaying and differentiating the chosen branch.

    Args:
        node: The `COND` node.
        values: The value that each free symbol had in the forward pass.
        seeds: The gradients of the node's outputs.
        *_: The node's results and inputs, which every gradient rule is given.
        needed: For each free value, and then for the condition, whether its gradient is wanted.
    """
    sources = list(itertools.compress(values.values(), needed))

    def backward(body: Graph) -> list[Tensor]:
        recording = Recording(is_persistent=False)
        with set_temporarily(TAPES, (*TAPES.get(), recording)):
            for source in components(sources):
                recording.watch(source)
            outputs = replay(body, dict(values))
        gradients = recording.backpropagate(outputs, list(seeds), sources)
        return [
            zeros_like(source) if gradient is None else gradient
            for gradient, source in zip(gradients, sources, strict=True)
        ]

    branches = [functools.partial(backward, body) for body in node.bodies]
    gradients = iter(cond(Tensor(node.inputs[0]), *branches))
    return [next(gradients) if is_needed else None for is_needed in needed]
