"""Lowerings of recurrent layers: the LSTM, the GRU and the plain RNN.

torch's decomposition puts every time step in the exported graph, which doubles the time that a conversion takes. These
lowerings keep a layer as one node, and unroll it during the trace. The input's share of the gates is computed for all
time steps at once, so only the product with the hidden state remains in the loop.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

import functools
from collections.abc import Callable, Sequence

from eagerly import nn, xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.promotion import widen
from eagerly.torch.operators.table import lowers

State = Sequence[Tensor]
"""The hidden state, and for an LSTM then the cell state."""

Cell = Callable[[Tensor, Tensor, State], State]
"""Gives the next state from the input's share of the gates, the hidden state's share, and the state."""


def _recurrent(
    cell: Cell,
    x: Tensor,
    initial: Tensor | list[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """Return the last layer's output at every time step, and then each part of the final states of all layers."""
    initial_parts = [widen(part) for part in (initial if isinstance(initial, list) else [initial])]
    direction_count = 2 if bidirectional else 1
    weights_per_cell = len(parameters) // (layer_count * direction_count)
    x = widen(xp.moveaxis(x, 0, 1) if batch_first else x)
    final_states = []
    for layer in range(layer_count):
        if layer > 0 and train and dropout:  # Dropout applies only between layers.
            x = nn.dropout(x, dropout)
        outputs = []
        for direction in range(direction_count):
            cell_number = layer * direction_count + direction
            first_weight = cell_number * weights_per_cell
            weights = list(map(widen, parameters[first_weight : first_weight + weights_per_cell]))
            initial_state = [part[cell_number] for part in initial_parts]
            output, state = _unroll(cell, x, initial_state, weights, has_biases, is_reversed=direction == 1)
            outputs.append(output)
            final_states.append(state)
        x = xp.concat(outputs, axis=-1) if bidirectional else outputs[0]
    return [xp.moveaxis(x, 0, 1) if batch_first else x, *map(xp.stack, zip(*final_states, strict=True))]


def _unroll(
    cell: Cell, x: Tensor, state: State, weights: list[Tensor], has_biases: bool, is_reversed: bool
) -> tuple[Tensor, State]:
    """Run one direction of one layer along the first axis of `x`. Return all hidden states, and the final state."""
    input_weight, hidden_weight, *others = weights
    biases, projections = (others[:2], others[2:]) if has_biases else ([], others)
    from_inputs = x @ input_weight.mT
    if biases:
        from_inputs = from_inputs + biases[0]
    hidden_weight = hidden_weight.mT
    order = slice(None, None, -1 if is_reversed else 1)
    outputs = []
    for from_input in xp.unstack(from_inputs)[order]:
        from_hidden = state[0] @ hidden_weight
        state = cell(from_input, from_hidden + biases[1] if biases else from_hidden, state)
        if projections:  # An LSTM with `proj_size` has one more weight, which projects the hidden state.
            state = [state[0] @ projections[0].mT, *state[1:]]
        outputs.append(state[0])
    return xp.stack(outputs[order]), state


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = xp.split(from_input + from_hidden, 4, axis=-1)
    memory = nn.sigmoid(forget_gate) * state[1] + nn.sigmoid(input_gate) * xp.tanh(candidate)
    return nn.sigmoid(output_gate) * xp.tanh(memory), memory


def _gru_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    # The columns hold the reset gate, the update gate and then the candidate state.
    gates_end = 2 * state[0].shape[-1]
    reset, update = xp.split(nn.sigmoid(from_input[:, :gates_end] + from_hidden[:, :gates_end]), 2, axis=-1)
    candidate = xp.tanh(from_input[:, gates_end:] + reset * from_hidden[:, gates_end:])
    return [candidate + update * (state[0] - candidate)]


def _plain_cell(activation: Callable[[Tensor], Tensor], from_input: Tensor, from_hidden: Tensor, _: State) -> State:
    return [activation(from_input + from_hidden)]


lowers("lstm.input")(functools.partial(_recurrent, _lstm_cell))
lowers("gru.input")(functools.partial(_recurrent, _gru_cell))
lowers("rnn_tanh.input")(functools.partial(_recurrent, functools.partial(_plain_cell, xp.tanh)))
lowers("rnn_relu.input")(functools.partial(_recurrent, functools.partial(_plain_cell, nn.relu)))
