"""Generate text with DistilGPT2 on two workers, each of which loads half of the layers from the Hugging Face Hub."""

import re
import sys

import numpy as np
from tokenizers import Tokenizer

import eagerly as eg
from eagerly import xp

MODEL = "distilbert/distilgpt2"
WEIGHTS = f"hf://{MODEL}/model.safetensors"
FIRST, SECOND = "/job:worker/task:0", "/job:worker/task:1"
LAYERS, HEADS, HEAD_WIDTH = 6, 12, 64


def device_of(name):
    """Return the worker that holds the weight with this name."""
    layer = re.search(r"\.h\.(\d+)\.", name)
    return SECOND if "ln_f" in name or (layer and int(layer[1]) >= LAYERS // 2) else FIRST


class Model:
    """GPT-2 with a key-value cache for up to `length` tokens, split across two workers."""

    def __init__(self, url, length):
        # The tensors named .attn.bias are causal masks, which `attention` computes instead.
        names = [name for name in eg.CheckpointReader(url) if not name.endswith(".attn.bias")]
        loaded = eg.load(url, names=names, devices=device_of)
        self.weights = {name.removeprefix("transformer."): tensor for name, tensor in loaded.items()}
        # Scoring the vocabulary is half of the work of a step, so each worker scores half of it.
        embeddings = self.weights["wte.weight"]
        self.embedding_shards = {
            FIRST: embeddings[: len(embeddings) // 2],
            SECOND: embeddings[len(embeddings) // 2 :].to_device(SECOND),
        }
        self.positions, self.caches = xp.arange(length), []
        for layer in range(LAYERS):
            with eg.device(device_of(f".h.{layer}.")):
                self.caches.append([eg.Variable(xp.zeros((HEADS, length, HEAD_WIDTH), dtype=xp.float32)) for _ in "kv"])

    @eg.function
    def step(self, token, position):
        """Process the token at this position, and return the most likely next token."""
        with eg.device(FIRST):
            x = self.weights["wte.weight"][token] + self.weights["wpe.weight"][position]
        for layer in range(LAYERS):
            with eg.device(device_of(f".h.{layer}.")):
                x = x + self.attention(layer, self.norm(f"h.{layer}.ln_1", x), position)
                hidden = self.dense(f"h.{layer}.mlp.c_fc", self.norm(f"h.{layer}.ln_2", x))
                x = x + self.dense(f"h.{layer}.mlp.c_proj", eg.nn.gelu(hidden, approximate=True))
        with eg.device(SECOND):
            x = self.norm("ln_f", x)
        scores = []
        for worker, embeddings in self.embedding_shards.items():
            with eg.device(worker):
                scores.append(embeddings @ x)
        with eg.device(FIRST):
            return xp.argmax(xp.concat(scores))

    def attention(self, layer, x, position):
        """Store this position's key and value in the layer's cache, and apply causal self-attention."""
        keys, values = self.caches[layer]
        projected = xp.reshape(self.dense(f"h.{layer}.attn.c_attn", x), (3, HEADS, HEAD_WIDTH))
        query, keys[:, position], values[:, position] = xp.unstack(projected)
        scores = xp.where(self.positions <= position, xp.vecdot(keys, query[:, None]) / HEAD_WIDTH**0.5, -xp.inf)
        return self.dense(f"h.{layer}.attn.c_proj", xp.reshape(eg.nn.softmax(scores)[:, None] @ values, -1))

    def dense(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        return eg.nn.layer_norm(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def generate(self, prompt, count):
        """Return an iterator over `count` tokens that follow the prompt.

        All steps are queued without waiting, because each step takes the previous token as a tensor that stays on the
        worker.
        """
        tokens = [xp.asarray(token, device=FIRST) for token in prompt]
        for position in range(len(prompt) + count - 1):
            next_token = self.step(tokens[position], np.asarray(position))
            if position == len(tokens) - 1:
                tokens.append(next_token)
        return map(int, tokens[len(prompt) :])


def main(text="The quickest way to train a large model is", count=40):
    tokenizer = Tokenizer.from_pretrained(MODEL)
    prompt, generated = tokenizer.encode(text).ids, []
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
        model = Model(WEIGHTS, len(prompt) + count)
        print(text, end="")
        for token in model.generate(prompt, count):
            generated.append(token)
            print(tokenizer.decode([token]), end="", flush=True)
    print()
    return generated


if __name__ == "__main__":
    main(*sys.argv[1:2])
