"""The environment variables that fill in what a caller does not give."""

import os

COORDINATOR = "EAGERLY_COORDINATOR"
RUN = "EAGERLY_RUN"
TASK = "EAGERLY_TASK"
TOKEN = "EAGERLY_TOKEN"
DIRECT = "EAGERLY_DIRECT"

DEFAULT_COORDINATOR = "127.0.0.1:7411"


def coordinator(given: str | None = None) -> str | None:
    return given or os.environ.get(COORDINATOR) or None


def run(given: str | None = None) -> str:
    return given or os.environ.get(RUN) or "default"


def task() -> str | None:
    return os.environ.get(TASK) or None


def token(given: str | None = None) -> str | None:
    return given or os.environ.get(TOKEN) or None


def direct(given: bool | None = None) -> bool:
    return os.environ.get(DIRECT) != "0" if given is None else bool(given)
