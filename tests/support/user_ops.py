"""A module of a user's own ops, for workers to import."""

import os

import numpy as np

import eagerly as eg


@eg.op
def softplus(x, *, sharpness=1.0):
    return np.logaddexp(0, x * sharpness) / sharpness


@eg.op(shape=lambda x, k: [(*x[:-1], k)] * 2, dtype=lambda x: [x, np.int64])
def top(x, *, k):
    order = np.argsort(-x)[..., :k]
    return np.take_along_axis(x, order, -1), order


@eg.op(shape=lambda x: (None,))
def positives(x):
    return x[x > 0]


@eg.op(shape=lambda: (), dtype=np.int64)
def process_id():
    return os.getpid()


@eg.op
def misbehave(x, *, how):
    if how == "writes":
        x += 1
    return x[:1] if how == "lies" else 1 / 0
