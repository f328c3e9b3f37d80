"""Earlier commits of this repository, exported so that other processes can import them."""

import os
import subprocess
from pathlib import Path

RELEASE = "931d4eb"
WORKING_TREE = Path(__file__).resolve().parents[2]
PACKAGE_FOLDERS = {
    "eagerly": "client",
    "eagerly_server": "server",
    "eagerly_coordination": "coordination",
    "eagerly_core": "core",
    "eagerly_protos": "protos",
}


def export(commit, folder):
    """Write a commit's files into an existing folder, and return the folder's resolved path.

    Raises:
        LookupError: The repository's history does not have the commit.
    """
    archive = subprocess.run(["git", "-C", WORKING_TREE, "archive", "--end-of-options", commit], capture_output=True)
    if archive.returncode:
        raise LookupError(
            f"Cannot export commit {commit} from {WORKING_TREE} ({archive.stderr.decode().strip()}). "
            "Use a git clone that has the commit. In a shallow clone, run `git fetch --unshallow`."
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Path(folder).resolve()


def python_path(tree, scripts):
    """Return a PYTHONPATH that takes eagerly's packages from `tree`, and `tests` and `benchmarks` from `scripts`."""
    return os.pathsep.join(map(str, [*(tree / folder for folder in PACKAGE_FOLDERS.values()), scripts]))


def package_folders(tree):
    """Return the folder of each of eagerly's packages in a tree, by the package's name."""
    return {package: str(tree / folder / package) for package, folder in PACKAGE_FOLDERS.items()}
