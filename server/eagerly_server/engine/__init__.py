"""Runs one client's instructions on one task. It knows nothing of the network, so the local task uses it too.

An instruction whose operands are all there runs at once. Any other parks as a job, and holds up only what
depends on it. The engine waits only when what is parked holds too much memory.
"""
