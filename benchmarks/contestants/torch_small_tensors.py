"""Training steps of a tiny net in local torch, on one thread."""

import sys

import torch
from torch.nn import functional

from benchmarks.contestants.measuring import serve
from benchmarks.contestants.small_tensors import LEARNING_RATE, problem, seconds_per_step

torch.set_num_threads(1)
x, y, *parameters = map(torch.from_numpy, problem())
w1, b1, w2, b2 = (parameter.requires_grad_() for parameter in parameters)


def fused_step():
    """Take a step with fused ops, and update by hand, which at this size is faster than `torch.optim.SGD`."""
    loss = functional.mse_loss(torch.addmm(b2, torch.tanh(torch.addmm(b1, x, w1)), w2), y)
    gradients = torch.autograd.grad(loss, parameters)
    with torch.no_grad():
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.sub_(gradient, alpha=LEARNING_RATE)
    return loss.detach()


def plain_step():
    """Take a step with the same ops as eagerly's contestant."""
    error = torch.tanh(x @ w1 + b1) @ w2 + b2 - y
    loss = torch.mean(error * error)
    gradients = torch.autograd.grad(loss, parameters)
    with torch.no_grad():
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.sub_(LEARNING_RATE * gradient)
    return loss.detach()


chosen_step = {"fused": fused_step, "plain": plain_step}[sys.argv[1]]
serve(training=lambda steps, read_every: seconds_per_step(chosen_step, steps, read_every))
