"""The data and model of the training examples: scikit-learn's digits, and a network with one hidden layer."""

import numpy as np
from sklearn.datasets import load_digits

import eagerly as eg
from eagerly import xp

RATE, STEPS = 0.5, 400


def load():
    """Return (pixels, labels) for training and for testing. Every fifth digit is held out for testing.

    One training digit is dropped, so that the rest can be split evenly between two workers.
    """
    pixels, labels = load_digits(return_X_y=True)
    pixels, held_out = (pixels / 16).astype(np.float32), np.arange(len(labels)) % 5 == 0
    return (pixels[~held_out][1:], labels[~held_out][1:]), (pixels[held_out], labels[held_out])


def layer(inputs, outputs, name=None):
    """Create a dense layer's weight and bias variables on the current device. Named variables are shared by clients."""
    weights = eg.random.normal((inputs, outputs), std=inputs**-0.5, seed=outputs, dtype=xp.float32)
    return [
        eg.Variable(value, name=name and f"{name}/{part}", exist_ok=True)
        for part, value in [("weights", weights), ("bias", xp.zeros(outputs, dtype=xp.float32))]
    ]


def scores(variables, pixels):
    first, first_bias, second, second_bias = variables
    return eg.nn.relu(pixels @ first + first_bias) @ second + second_bias


def report(variables, pixels, labels):
    accuracy = np.mean(np.argmax(scores(variables, pixels).numpy(), axis=1) == labels)
    print(f"Accuracy on {len(labels)} held-out digits: {accuracy:.1%}")
