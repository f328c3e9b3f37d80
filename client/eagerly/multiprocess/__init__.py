"""Runs a function in one process for each task, and reports the root cause of a failure.

`eagerly.testing` and the pytest plugin are the public interface. In the parent process, a `MultiProcessRunner` or a
`Pool` owns a `TaskProcess` for each task, and sends it the pickled function over a pipe (see `messages`). The child
runs `task_main`, which registers with the coordinator, calls the function and sends back its return value or exception.
When one task fails, others usually fail as a consequence, so `results` picks the first cause and `reports` formats it.
"""
