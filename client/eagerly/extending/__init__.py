"""Users' own code on a task: ops from a module that the worker imports, and calls of any function."""
