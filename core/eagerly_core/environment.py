"""The environment variables that supply defaults for omitted arguments. An empty variable counts as unset.

They tell a process where to find the coordinator, which is eagerly's server for keys, locks and barriers. They also
name its run, which is its program's namespace in that server, and its task, such as `/job:worker/task:1`.
"""

import os
import re
from pathlib import Path

from eagerly_core.errors import InvalidArgumentError

COORDINATOR = "EAGERLY_COORDINATOR"
RUN = "EAGERLY_RUN"
TASK = "EAGERLY_TASK"
TOKEN = "EAGERLY_TOKEN"
TOKEN_FILE = "EAGERLY_TOKEN_FILE"
TLS_CA = "EAGERLY_TLS_CA"
TLS_CERT = "EAGERLY_TLS_CERT"
TLS_KEY = "EAGERLY_TLS_KEY"
DIRECT = "EAGERLY_DIRECT"
PORT = "EAGERLY_PORT"
TF_CONFIG = "TF_CONFIG"

DEFAULT_COORDINATOR = "127.0.0.1:7411"
DEFAULT_RUN = "default"
DEFAULT_PORT = 2222


def coordinator(explicit: str | None = None) -> str | None:
    """Return the coordinator's address: the explicit one if there is one, and otherwise EAGERLY_COORDINATOR."""
    return explicit or os.environ.get(COORDINATOR) or None


def run(explicit: str | None = None, default: str = DEFAULT_RUN) -> str:
    """Return the run's name: the explicit one if there is one, or else EAGERLY_RUN, or else `default`."""
    return explicit or os.environ.get(RUN) or default


def task() -> str | None:
    """Return the task's name in EAGERLY_TASK, which has not been validated."""
    return os.environ.get(TASK) or None


def token() -> str | None:
    """Return the secret in EAGERLY_TOKEN, which clients present to servers."""
    return os.environ.get(TOKEN) or None


def token_file() -> Path | None:
    """Return the path in EAGERLY_TOKEN_FILE, which names a file of tokens."""
    return Path(path) if (path := os.environ.get(TOKEN_FILE)) else None


def tls_files() -> tuple[str | None, str | None, str | None]:
    """Return the paths in EAGERLY_TLS_CA, EAGERLY_TLS_CERT and EAGERLY_TLS_KEY, which `eagerly run` sets for tasks."""
    return os.environ.get(TLS_CA) or None, os.environ.get(TLS_CERT) or None, os.environ.get(TLS_KEY) or None


def direct(explicit: bool | None = None) -> bool:
    """Return whether to use the direct link, which is a plain TCP connection that replaces a gRPC stream.

    Without an explicit choice, the link is used unless EAGERLY_DIRECT is 0.
    """
    return os.environ.get(DIRECT) != "0" if explicit is None else bool(explicit)


def first_port() -> int:
    """Return the port of the first task on each host, in a cluster that is derived from a scheduler's variables."""
    return number(PORT, DEFAULT_PORT)


def tf_config() -> str | None:
    """Return the text of TF_CONFIG. As in TensorFlow, an empty JSON object counts as unset."""
    text = os.environ.get(TF_CONFIG, "")
    return None if text.strip() in ("", "{}") else text


def number(name: str, default: int | None = None) -> int:
    """Read a variable that holds a whole number.

    Args:
        name: The variable's name.
        default: The result if the variable is unset. Without a default, the variable is required.

    Raises:
        InvalidArgumentError: The variable is not a number of at most ten digits, or is required and unset.
    """
    text = os.environ.get(name, "")
    if not text and default is not None:
        return default
    if not re.fullmatch(r"[0-9]{1,10}", text):
        shown = repr(text[:40]) if text else "not set"
        raise InvalidArgumentError(f"{name} is {shown}. Set it to a whole number of at most ten digits.")
    return int(text)
