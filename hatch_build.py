"""Compiles the per-op modules with Cython. `eagerly_core/compiled.py` lists them, and explains how they are loaded.

Hatchling runs the hook below for every wheel and editable install. `make compile` runs this file as a script.
"""

import contextlib
import fcntl
import os
import runpy
import shutil
import sys
import tempfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from Cython.Build import cythonize
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension
from setuptools.errors import CCompilerError, ExecError, PlatformError

ROOT = Path(__file__).resolve().parent
COMPILED = runpy.run_path(str(ROOT / "core/eagerly_core/compiled.py"))
SOURCE_ROOTS = [str(ROOT / folder) for folder in ("core", "server", "client", "coordination")]

# Only the .pxd files give C types. As C types, annotations would reject subclasses and the wrong arguments for which
# we have better error messages.
DIRECTIVES = {"language_level": 3, "annotation_typing": False, "auto_pickle": False}


def try_build() -> Path | None:
    """Build, and return the folder of the binaries, or None if compiling is switched off or this machine cannot."""
    switch = os.environ.get(COMPILED["SWITCH"])
    try:
        return None if switch == "0" else _build()
    except (CCompilerError, ExecError, PlatformError) as error:
        if switch == "1":
            raise
        print(f"eagerly will run uncompiled, because compiling C failed: {error}", file=sys.stderr)
        return None


def _build() -> Path:
    """Compile the modules unless their binaries are up to date, and return the folder of the binaries."""
    sources = COMPILED["read_sources"](SOURCE_ROOTS)
    folder = Path(COMPILED["folder_for"](sources.values()))
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several environments may be installed from one checkout at once.
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=folder.parent.parent, prefix=".building-") as scratch:
                binaries = _compile(sources, Path(scratch))
                for outdated in folder.parent.glob(f"{folder.name.rpartition('-')[0]}-*"):
                    shutil.rmtree(outdated)
                folder.parent.mkdir(exist_ok=True)
                binaries.rename(folder)  # The folder appears complete or not at all.
    return folder


def _compile(sources: dict[str, bytes], scratch: Path) -> Path:
    """Compile a copy of the sources, which an edit during the build cannot change. Return the folder of the results."""
    for path, text in sources.items():
        (scratch / path).parent.mkdir(parents=True, exist_ok=True)
        (scratch / path).write_bytes(text)
        for package in Path(path).parents[:-1]:
            (scratch / package / "__init__.py").touch()
    extensions = [
        Extension(module, [module.replace(".", "/") + ".py"], extra_compile_args=["-O2", "-g0", "-w"])
        for module in COMPILED["MODULES"]
    ]
    with contextlib.chdir(scratch):
        distribution = Distribution({"ext_modules": cythonize(extensions, compiler_directives=DIRECTIVES, quiet=True)})
        command = distribution.get_command_obj("build_ext")
        command.parallel = os.cpu_count()
        distribution.run_command("build_ext")
        Path("binaries").mkdir()
        for module in COMPILED["MODULES"]:
            Path(command.get_ext_fullpath(module)).rename(f"binaries/{module}{EXTENSION_SUFFIXES[0]}")
    return scratch / "binaries"


class CompileHook(BuildHookInterface):
    """Adds the binaries to a wheel, or leaves them out if this machine cannot compile C."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Compile before the wheel's files are collected. An editable install uses the binaries where they are."""
        folder = try_build()
        if folder is not None and version != "editable":
            build_data["force_include"][str(folder)] = f"eagerly_core/binaries/{folder.name}"
            build_data.update(pure_python=False, infer_tag=True)


if __name__ == "__main__":
    try_build()
