"""Saving and loading. The client handles indexes and headers, and each task moves its own tensors' bytes."""
