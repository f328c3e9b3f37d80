"""Hugging Face's `BertModel` in the shape of MiniLM, with random weights.

The argument is `torch` or `numpy`, for the converted model on workers with that backend, or `local`, for the module
itself in this process. Every result is compared with the module's, after the clock has stopped.
"""

import contextlib
import functools
import sys

import numpy as np
import torch
from transformers import BertConfig, BertModel

from benchmarks.contestants.measuring import require, serve, timed

CONFIG = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
FIRST, SECOND = "/job:worker/task:0", "/job:worker/task:1"
SECOND_HALF = ["encoder.layer.3", "encoder.layer.4", "encoder.layer.5", "pooler"]
DEVICES = {1: FIRST, 2: {"": FIRST, **dict.fromkeys(SECOND_HALF, SECOND)}}
"""The placement for each number of stages."""


@functools.cache
def example(module, batch, length):
    """Return the module's keyword arguments for a batch without padding, and its last hidden state for them."""
    tokens = torch.randint(CONFIG.vocab_size, (batch, length))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    with torch.inference_mode():
        return inputs, module(**inputs).last_hidden_state.numpy()


def converter(stack, module, backend):
    """Start workers, and return a function that gives the converted model for a number of stages and a shape."""
    import eagerly as eg

    cluster = stack.enter_context(eg.LocalCluster({"worker": 2}, backend=backend))
    stack.enter_context(eg.connect(cluster))

    @functools.cache
    def convert(stages, batch, length):
        inputs, _ = example(module, batch, length)
        model = eg.torch.convert(module, devices=DEVICES[stages], example_kwargs=inputs)
        model(**inputs).last_hidden_state.numpy()  # The first call traces the model, and waits for its weights.
        return model

    return convert


def main():
    torch.manual_seed(0)
    module = BertModel(CONFIG).eval()

    with contextlib.ExitStack() as stack:
        model_for = (lambda *_: module) if sys.argv[1] == "local" else converter(stack, module, sys.argv[1])

        def seconds_for_each(run, stages, batch, length, calls):
            model, (inputs, expected) = model_for(stages, batch, length), example(module, batch, length)
            with torch.inference_mode():
                seconds, results = timed(run, lambda: model(**inputs).last_hidden_state, calls)
            require(all(np.allclose(result, expected, atol=1e-4) for result in results), "the encodings differ")
            return seconds / calls

        model_for(1, 16, 64)  # The contestants start together, so converting now saves time.
        serve(
            latency_s=functools.partial(seconds_for_each, one_at_a_time, 1),
            in_flight_s=functools.partial(seconds_for_each, all_in_flight),
        )


def one_at_a_time(encode, calls):
    return [encode().numpy() for _ in range(calls)]


def all_in_flight(encode, calls):
    pending = [encode() for _ in range(calls)]
    return [result.numpy() for result in pending]


if __name__ == "__main__":
    main()
