"""One ordered stream of instructions for each task, and the transfers between tasks.

Why nothing hangs:

- Whatever touches several tasks enters all of their streams at once, under one lock, so they agree on the order
  and every receive has its send.
- Entering a stream wakes its sender, so nothing that is awaited is left unsent.
- The wait for room comes before the lock is taken, never under it.
- A stream that is lost fails its waiters, and has every other task fail its receives from it.
"""
