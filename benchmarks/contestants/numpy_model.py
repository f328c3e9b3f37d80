import numpy as np
from safetensors.numpy import load_file

from benchmarks.contestants.models import LENGTH, serve_model, weights_path

weights = {name.removeprefix("transformer."): it.copy() for name, it in load_file(weights_path()).items()}
keys, values = np.zeros((2, 6, 12, LENGTH, 64), np.float32)


def dense(name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def norm(name, x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def step(token, at):
    x = weights["wte.weight"][token] + weights["wpe.weight"][at]
    for layer in range(6):
        projected = dense(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x)).reshape(3, 12, 64)
        query, keys[layer, :, at], values[layer, :, at] = projected
        scores = np.vecdot(keys[layer, :, : at + 1], query[:, None]) / 8
        odds = np.exp(scores - scores.max(1, keepdims=True))
        mixed = (odds / odds.sum(1, keepdims=True))[:, None] @ values[layer, :, : at + 1]
        x = x + dense(f"h.{layer}.attn.c_proj", mixed.ravel())
        h = dense(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))
        x = x + dense(f"h.{layer}.mlp.c_proj", h * 0.5 * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h))))
    return int(np.argmax(weights["wte.weight"] @ norm("ln_f", x)))


def generate(prompt, count):
    tokens = list(prompt)
    for at in range(len(prompt) + count - 1):
        following = step(tokens[at], at)
        if at == len(tokens) - 1:
            tokens.append(following)
    return tokens[len(prompt) :]


serve_model(generate)
