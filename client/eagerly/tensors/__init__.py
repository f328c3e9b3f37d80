"""The objects that users hold: tensors, their views, and variables."""
