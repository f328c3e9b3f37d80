"""Recurrent layers give torch's values and gradients."""

from torch import nn

from tests.slow.torch_models.operators import check_operators, floats, in_groups, sample


def sample_of(layer, *state_shapes):
    """Return the arguments with which a layer in evaluation mode calls its operator."""
    states, parameters = (
        [floats(*shape) for shape in state_shapes],
        [floats(*each.shape) for each in layer.parameters()],
    )
    options = layer.bias, layer.num_layers, layer.dropout, False, layer.bidirectional, layer.batch_first
    return sample(floats(2, 3, 4), states if isinstance(layer, nn.LSTM) else states[0], parameters, *options)


SAMPLES = {
    "lstm.input": [
        sample_of(nn.LSTM(4, 3, 2, dropout=0.5, bidirectional=True, batch_first=True), (4, 2, 3), (4, 2, 3)),
        sample_of(nn.LSTM(4, 3, bias=False, proj_size=2), (1, 3, 2), (1, 3, 3)),
    ],
    "gru.input": [sample_of(nn.GRU(4, 3), (1, 3, 3))],
    "rnn_tanh.input": [sample_of(nn.RNN(4, 3, bias=False, bidirectional=True), (2, 3, 3))],
    "rnn_relu.input": [sample_of(nn.RNN(4, 3), (1, 3, 3))],
}


@in_groups(SAMPLES)
def test_an_operator_agrees_with_torch(samples, clusters):
    check_operators(samples, clusters)
