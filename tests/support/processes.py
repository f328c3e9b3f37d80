"""Real processes for tests: Python scripts and the `eagerly` command."""

import itertools
import os
import re
import subprocess
import sys
import textwrap
from queue import Empty, SimpleQueue

from eagerly.processes.children import Child
from tests.support.waiting import TEST_TIMEOUT_S

EAGERLY = [sys.executable, "-m", "eagerly"]


class Process(Child):
    def __init__(self, command, env):
        self._unread = SimpleQueue()
        super().__init__(command, env, self._unread.put, lambda _: self._unread.put(None))

    def expect(self, pattern):
        """Read output until a line matches the pattern, and return the match."""
        try:
            for line in iter(lambda: self._unread.get(timeout=TEST_TIMEOUT_S), None):
                if match := re.search(pattern, line):
                    return match
        except Empty:
            pass
        raise AssertionError(f"No line matched {pattern!r}:\n{self.output}")

    def finish(self):
        """Wait for the process to exit, and return its exit code."""
        assert self.wait(TEST_TIMEOUT_S), f"The process did not exit:\n{self.output}"
        return self.exit_code


class Processes:
    """Starts processes in one working folder, and kills them all when its `with` block ends."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []
        self._numbers = itertools.count()

    def start(self, *command, **env):
        in_folder = ["/bin/sh", "-c", 'cd "$0" && exec "$@"', str(self.folder), *map(str, command)]
        self._started.append(Process(in_folder, {**os.environ, "PYTHONUNBUFFERED": "1", **env}))
        return self._started[-1]

    def script(self, source, *arguments, **env):
        path = self.folder / f"script{next(self._numbers)}.py"
        path.write_text("import os, signal, sys, time\nimport eagerly as eg\n" + textwrap.dedent(source))
        return self.start(sys.executable, path, *arguments, **env)

    def output_of(self, source, *arguments, **env):
        """Run a script, which must succeed, and return its output."""
        process = self.script(source, *arguments, **env)
        assert process.finish() == 0, process.output
        return process.output

    def server(self, *arguments, **env):
        """Start `eagerly coordinator` or `eagerly worker`, and return the process with its `address` attribute set."""
        process = self.start(*EAGERLY, *arguments, **env)
        process.address = process.expect(r"listening on (\S+)")[1]
        return process

    def eagerly(self, *arguments, stdin=b"", **env):
        """Run a short `eagerly` command to completion, and return its CompletedProcess."""
        command, environment = [*EAGERLY, *map(str, arguments)], {**os.environ, **env}
        return subprocess.run(
            command, cwd=self.folder, env=environment, input=stdin, capture_output=True, timeout=TEST_TIMEOUT_S
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
