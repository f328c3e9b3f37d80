"""A six-layer transformer encoder of width 384, on a batch of 16 sequences of 64 tokens.

The argument is `eagerly`, for a traced function on a worker with the NumPy backend, or `torch`, for torch's own
`TransformerEncoderLayer` in this process. In inference mode, torch runs each such layer as one fused native call.
"""

import contextlib
import sys

import numpy as np

from benchmarks.contestants.measuring import seconds_each, serve

LAYERS, BATCH, LENGTH, WIDTH, HEADS = 6, 16, 64, 384, 12
# The shape of each weight matrix or scale, keyed by the prefix of its name in torch. Each also has a bias.
SHAPES = {
    "self_attn.in_proj_": (3 * WIDTH, WIDTH),
    "self_attn.out_proj.": (WIDTH, WIDTH),
    "linear1.": (4 * WIDTH, WIDTH),
    "linear2.": (WIDTH, 4 * WIDTH),
    "norm1.": (WIDTH,),
    "norm2.": (WIDTH,),
}


def random_layer(rng):
    weights = {}
    for prefix, shape in SHAPES.items():
        weights[f"{prefix}weight"] = rng.standard_normal(shape, np.float32) * 0.02 + (len(shape) == 1)
        weights[f"{prefix}bias"] = rng.standard_normal(shape[0], np.float32) * 0.02
    return weights


def eagerly_encoder(stack, layers):
    import eagerly as eg
    from eagerly import xp

    stack.enter_context(eg.connect(stack.enter_context(eg.LocalCluster({"worker": 1}))))
    stack.enter_context(eg.device("/job:worker/task:0"))
    layers = [{name: xp.asarray(array) for name, array in weights.items()} for weights in layers]

    def layer(weights, x):
        def dense(prefix, x):
            return x @ weights[f"{prefix}weight"].T + weights[f"{prefix}bias"]

        def norm(prefix, x):
            return eg.nn.layer_norm(x, weights[f"{prefix}weight"], weights[f"{prefix}bias"])

        projected = xp.reshape(dense("self_attn.in_proj_", x), (BATCH, LENGTH, 3, HEADS, -1))
        queries, keys, values = xp.unstack(xp.permute_dims(projected, (2, 0, 3, 1, 4)))
        mixed = eg.nn.softmax(queries @ keys.mT / (WIDTH // HEADS) ** 0.5) @ values
        x = norm("norm1.", x + dense("self_attn.out_proj.", xp.reshape(xp.permute_dims(mixed, (0, 2, 1, 3)), x.shape)))
        return norm("norm2.", x + dense("linear2.", eg.nn.gelu(dense("linear1.", x))))

    @eg.function
    def encode(x):
        for weights in layers:
            x = layer(weights, x)
        return x

    return lambda x: encode(xp.asarray(x)).numpy()


def torch_encoder(stack, layers):
    import torch

    model = torch.nn.Sequential()
    for weights in layers:
        model.append(torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, "gelu", batch_first=True))
        model[-1].load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    model.eval()
    stack.enter_context(torch.inference_mode())
    return lambda x: model(torch.from_numpy(x)).numpy()


def main():
    rng = np.random.default_rng(0)
    layers, x = [random_layer(rng) for _ in range(LAYERS)], rng.standard_normal((BATCH, LENGTH, WIDTH), np.float32)
    with contextlib.ExitStack() as stack:
        encode = {"eagerly": eagerly_encoder, "torch": torch_encoder}[sys.argv[1]](stack, layers)
        serve(last_token=lambda: encode(x)[-1, -1].tolist(), seconds=lambda: seconds_each(lambda: encode(x), 1))


if __name__ == "__main__":
    main()
