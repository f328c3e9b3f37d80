"""The main module of a process that runs one revision of eagerly, which PYTHONPATH selects.

It first prints the folders that eagerly's packages were imported from, so that its parent can check them. With the
arguments `calls SOCKET`, it then runs the pickled functions that the parent sends to that Unix socket. Any other
arguments go to the `eagerly` command.
"""

import importlib
import json
import runpy
import sys
import traceback
from multiprocessing.connection import Listener

from tests.support.revisions import PACKAGE_FOLDERS


def serve_calls(path):
    """Call each function that arrives, and answer with its traceback, or with None if it returned."""
    with Listener(path) as listener:
        print("listening", flush=True)
        connection = listener.accept()
    print("connected", flush=True)
    while True:
        function = connection.recv()
        try:
            function()
        except BaseException:  # The failures that pytest raises are not Exceptions.
            connection.send(traceback.format_exc())
        else:
            connection.send(None)


if __name__ == "__main__":
    folders = {package: importlib.import_module(package).__path__[0] for package in PACKAGE_FOLDERS}
    print(f"imported {json.dumps(folders)}", flush=True)
    if sys.argv[1] == "calls":
        serve_calls(sys.argv[2])
    else:
        runpy.run_module("eagerly", run_name="__main__")
