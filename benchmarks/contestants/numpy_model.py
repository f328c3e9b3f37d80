"""DistilGPT2 in plain NumPy, in one process."""

import numpy as np
from safetensors.numpy import load_file

from benchmarks.contestants.models import LENGTH, serve_model, weights_path

weights = {name.removeprefix("transformer."): array.copy() for name, array in load_file(weights_path()).items()}
keys, values = np.zeros((2, 6, 12, LENGTH, 64), np.float32)


def dense(name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def norm(name, x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def step(token, position):
    x = weights["wte.weight"][token] + weights["wpe.weight"][position]
    for layer in range(6):
        projected = dense(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x)).reshape(3, 12, 64)
        query, keys[layer, :, position], values[layer, :, position] = projected
        scores = np.vecdot(keys[layer, :, : position + 1], query[:, None]) / 8
        exponentials = np.exp(scores - scores.max(1, keepdims=True))
        mixed = (exponentials / exponentials.sum(1, keepdims=True))[:, None] @ values[layer, :, : position + 1]
        x = x + dense(f"h.{layer}.attn.c_proj", mixed.ravel())
        h = dense(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))
        x = x + dense(f"h.{layer}.mlp.c_proj", h * 0.5 * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h))))
    return int(np.argmax(weights["wte.weight"] @ norm("ln_f", x)))


def generate(prompt, count):
    tokens = list(prompt)
    for position in range(len(prompt) + count - 1):
        next_token = step(tokens[position], position)
        if position == len(tokens) - 1:
            tokens.append(next_token)
    return tokens[len(prompt) :]


serve_model(generate)
