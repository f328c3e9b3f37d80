"""The program of a standby process, which imports modules, waits to be given a task, and then runs the user's program.

Its arguments are the modules, separated by commas, and then `SCRIPT ...` or `-m MODULE ...`. It runs in the user's
interpreter, where eagerly may not be installed, so it uses only the standard library. See `standby.py`.
"""

import importlib
import json
import os
import runpy
import sys


def main() -> None:
    """Import the modules, read the task's environment variables from the launcher, and run the program."""
    modules, *arguments = sys.argv[1:]
    is_module = arguments[0] == "-m"
    sys.argv = arguments[1:] if is_module else arguments
    # Python put this file's folder first on the path. Replace it with the folder that the user's command would have.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(sys.argv[0]))
    with open(int(os.environ.pop("EAGERLY_STANDBY_FD"))) as pipe:
        for module in modules.split(","):
            # Preloading only saves time. If the program needs a module that is broken, its own import will fail.
            try:
                importlib.import_module(module)
            except Exception as error:
                print(f"eagerly: --preload cannot import {module}, and skips it: {error!r}", file=sys.stderr)
        os.environ.update(json.load(pipe))
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


if __name__ == "__main__":
    main()
