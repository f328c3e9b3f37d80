"""MkDocs hooks that generate the API reference and the command line reference.

Each name in `eagerly.__all__` gets a page with one mkdocstrings directive, which renders its docstrings.
"""

import inspect
import subprocess
import sys

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import eagerly

# Public modules that `eagerly.__all__` does not list.
OTHER_MODULES = ["xp.linalg", "xp.fft", "tensorflow", "torch"]

# Classes whose instances users receive, but which they do not import. Where a class also has members that only the
# library uses, its public members are listed.
RETURNED_CLASSES: dict[str, list[str] | None] = {
    "eagerly_coordination.agent.results.Member": None,
    "eagerly_coordination.agent.results.Event": None,
    "eagerly_coordination.agent.watches.Watch": None,
    "eagerly_coordination.agent.asynchronous.AsyncWatch": None,
    "eagerly.contexts.profiles.Profile": None,
    "eagerly.contexts.executor.JobExecutor": ["submit", "shutdown"],
    "eagerly.contexts.stats.TaskStats": None,
    "eagerly.contexts.stats.StatsByTask": None,
    "eagerly.contexts.stats.CacheStats": None,
    "eagerly.devices.custom.PendingOp": None,
    "eagerly.extending.custom_ops.CustomOp": None,
    "eagerly.functions.explaining.Explanation": None,
    "eagerly.functions.explaining.Transfer": None,
    "eagerly.functions.graph.Graph": ["name", "inputs", "nodes", "outputs", "replace", "node"],
    "eagerly.functions.graph.Node": [
        *("op", "attributes", "inputs", "outputs", "device", "bodies", "replace", "with_input"),
    ],
    "eagerly.functions.graph.Symbol": ["dtype", "shape"],
    "eagerly.functions.passes.Pass": None,
    "eagerly.multiprocess.runner_proxy.RunnerProxy": None,
    "eagerly.runtime.scopes.Device": None,
    "eagerly.xp.dtypes.FloatInfo": None,
    "eagerly.xp.inspection.Info": None,
    "eagerly.xp.searching.UniqueAll": None,
    "eagerly.xp.searching.UniqueCounts": None,
    "eagerly.xp.searching.UniqueInverse": None,
}

CLASSES = [name for name in eagerly.__all__ if inspect.isclass(getattr(eagerly, name))]
FUNCTIONS = [name for name in eagerly.__all__ if inspect.isroutine(getattr(eagerly, name))]
MODULES = sorted({*eagerly.__all__, *OTHER_MODULES} - {*CLASSES, *FUNCTIONS})
SECTIONS = {"Classes": CLASSES, "Functions": FUNCTIONS, "Modules": MODULES}


def on_config(config: MkDocsConfig) -> None:
    """Add the generated pages to the navigation."""
    sections = [{title: [{name: f"api/{_file_name(name)}"} for name in names]} for title, names in SECTIONS.items()]
    config["nav"] += [
        {"API reference": [{"Overview": "api/index.md"}, *sections, {"Returned objects": "api/returned.md"}]},
        {"Command line reference": "command-line.md"},
    ]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the generated pages to the site."""
    pages = {"api/index.md": _overview(), "api/returned.md": _returned_classes(), "command-line.md": _command_line()}
    for name in [*CLASSES, *FUNCTIONS, *MODULES]:
        pages[f"api/{_file_name(name)}"] = _directive(f"eagerly.{name}")
    for path, markdown in pages.items():
        files.append(File.generated(config, path, content=markdown))


def _file_name(name: str) -> str:
    """Give classes a folder, because `Function.md` and `function.md` are one file on a case-insensitive disk."""
    return f"classes/{name}.md" if name in CLASSES else f"{name}.md"


def _directive(path: str, **options: object) -> str:
    return f"::: {path}\n    options: {options}\n"


def _overview() -> str:
    lines = [_directive("eagerly", members=False)]
    for title, names in SECTIONS.items():
        lines += [f"## {title}\n", ", ".join(f"[`{name}`]({_file_name(name)})" for name in names) + "\n"]
    return "\n".join(lines)


def _returned_classes() -> str:
    lines = [
        "# Returned objects\n",
        "eagerly returns instances of these classes, or passes them to your callbacks. You never need to import or "
        "construct them, and the modules that define them are not public.\n",
    ]
    options = {"heading_level": 2, "show_root_full_path": False, "merge_init_into_class": False}
    for path, members in RETURNED_CLASSES.items():
        lines.append(_directive(path, **options, **({"members": members} if members else {})))
    return "\n".join(lines)


def _command_line() -> str:
    command = [sys.executable, "-m", "typer", "eagerly.cli", "utils", "docs", "--name", "eagerly"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
