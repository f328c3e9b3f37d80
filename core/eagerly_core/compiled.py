"""Finds the compiled forms of the modules that every op passes through.

These modules are ordinary Python. Cython compiles them from the same source, and takes their C types from the `.pxd`
file beside each one. `hatch_build.py` does that when the package is installed.

The binaries do not lie beside their sources, where Python would prefer them even after an edit. They are in a folder
that is named after a checksum of all the sources, and an import hook uses that folder only if it exists. So a stale
binary is never found: after an edit, every module runs uncompiled until `make compile` has run again. It must be all of
the modules or none, because the binaries call each other's C functions.

This module imports only the standard library, because the build loads it before any dependency is installed.
"""

import functools
import os
import sys
import zlib
from collections.abc import Iterable, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec, PathFinder
from importlib.util import spec_from_file_location

MODULES = (
    "eagerly.runtime.dispatch",
    "eagerly.runtime.handles",
    "eagerly.streams.buffer",
    "eagerly.streams.locations",
    "eagerly.tensors.indices",
    "eagerly.tensors.tensor",
    "eagerly.xp.arguments",
    "eagerly.xp.dtypes",
    "eagerly.xp.elementwise",
    "eagerly.xp.manipulation",
    "eagerly.xp.reductions",
    "eagerly_core.execution.programs",
    "eagerly_core.execution.sessions",
    "eagerly_core.execution.transfers",
    "eagerly_core.ops.indexing",
    "eagerly_core.ops.kernel_factories",
    "eagerly_core.transport.codec",
    "eagerly_server.engine.definitions",
    "eagerly_server.engine.engine",
    "eagerly_server.engine.hot_loop",
    "eagerly_server.engine.interpreter",
    "eagerly_server.engine.jobs",
    "eagerly_server.engine.scopes",
)

SWITCH = "EAGERLY_COMPILED"
"""If this variable is 0, nothing is compiled or loaded. If it is 1, a build that cannot compile fails."""

BINARIES = os.path.join(os.path.dirname(__file__), "binaries")


def read_sources(roots: Sequence[str]) -> dict[str, bytes]:
    """Return the contents of the modules' `.py` and `.pxd` files, by their paths relative to one of the roots."""
    sources = {}
    for path in [module.replace(".", "/") + suffix for module in MODULES for suffix in (".py", ".pxd")]:
        if found := next(filter(os.path.isfile, [os.path.join(root, path) for root in roots]), None):
            with open(found, "rb") as file:
                sources[path] = file.read()
    return sources


def folder_for(sources: Iterable[bytes]) -> str:
    """Return the folder for the binaries of these sources and this interpreter. It may not exist."""
    text = b"\0".join(sources)
    interpreter = EXTENSION_SUFFIXES[0].split(".")[1]
    return os.path.join(BINARIES, f"{interpreter}-{zlib.crc32(text):08x}{zlib.adler32(text):08x}")


@functools.cache
def current_folder() -> str | None:
    """Return the folder of the binaries that this process uses, or None if it runs the modules uncompiled."""
    if os.environ.get(SWITCH) == "0" or not os.path.isdir(BINARIES):
        return None
    specs = map(PathFinder.find_spec, dict.fromkeys(module.partition(".")[0] for module in MODULES))
    roots = [os.path.dirname(os.path.dirname(spec.origin)) for spec in specs if spec and spec.origin]
    folder = folder_for(read_sources(list(dict.fromkeys(roots))).values())
    return folder if os.path.isdir(folder) else None


def describe() -> str:
    """Say whether this process uses the compiled modules, and if not, why."""
    if current_folder():
        return "compiled"
    if os.environ.get(SWITCH) == "0":
        return f"uncompiled, because {SWITCH}=0"
    if os.path.isdir(BINARIES):
        return "uncompiled, because the sources or the interpreter changed since the build: run `make compile`"
    return "uncompiled, so ops are slower: install again where there is a C compiler"


class BinaryFinder:
    """The import hook. It is first in `sys.meta_path`, and passes on every module but the compiled ones."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None, /) -> ModuleSpec | None:
        """Return the spec of a module's binary, or None to let Python find the source."""
        if name not in MODULES or (folder := current_folder()) is None:
            return None
        binary = os.path.join(folder, name + EXTENSION_SUFFIXES[0])
        return spec_from_file_location(name, binary, loader=ExtensionFileLoader(name, binary))


def install_finder() -> None:
    """Make later imports of the compiled modules use their binaries."""
    sys.meta_path.insert(0, BinaryFinder)
