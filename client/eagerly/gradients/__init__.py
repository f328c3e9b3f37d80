"""Reverse-mode differentiation: the gradient tape, a gradient rule for each op, and a numerical check of both."""

from eagerly.gradients import rules  # noqa: F401  Importing it fills the registry.
