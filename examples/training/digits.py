"""What the training examples share: scikit-learn's images of digits, and a way to create a layer's variables."""

import numpy as np
from sklearn.datasets import load_digits

import eagerly as eg
from eagerly import xp

# Each image has one channel of 8 by 8 pixels, from 0 to 1. Every fifth digit is held out for testing.
IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = (IMAGES / 16).astype(np.float32).reshape(-1, 1, 8, 8)
HELD_OUT = np.arange(len(LABELS)) % 5 == 0


def batch(seed, size=64):
    """Return random training images and their labels."""
    rows = np.random.default_rng(seed).choice(np.flatnonzero(~HELD_OUT), size)
    return IMAGES[rows], LABELS[rows]


def weights(*shape):
    """Create a variable of small random numbers on the current device. The fixed seed makes mirrored copies equal."""
    return eg.Variable(eg.random.normal(shape, std=0.1, seed=0, dtype=xp.float32))


def report(predict):
    accuracy = np.mean(predict(IMAGES[HELD_OUT]).numpy().argmax(axis=1) == LABELS[HELD_OUT])
    print(f"Accuracy on {HELD_OUT.sum()} held-out digits: {accuracy:.1%}")
