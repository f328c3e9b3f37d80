"""The engine: a state machine that runs one client's instructions on one task.

It has no threads, locks, sockets or blocking waits, so a seeded simulation can run it. `eagerly_server.driver` decides
which thread steps it. Start with the theory of operation in `engine.py`.
"""
