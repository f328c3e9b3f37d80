"""Saving, loading and restoring. The client handles indexes, and each task moves its own tensors' bytes."""
