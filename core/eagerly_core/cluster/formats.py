"""Parses cluster configurations: a ServerDef as protobuf text, JSON or binary, and TensorFlow's TF_CONFIG.

A ServerDef is TensorFlow's configuration message for one server. It lists a cluster, says which task the server is,
and has options in `default_session_config`, which is called the session config here.

This module checks only the syntax. `ClusterSpec` and `ServerDef` validate the jobs, addresses and task.
"""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from eagerly_core import environment
from eagerly_core.cluster.names import MAX_TASK_INDEX
from eagerly_core.errors import InvalidArgumentError, NotFoundError, suggest
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_protos import cluster_pb2

MAX_FILE_BYTES = 16 << 20
MAX_INTEGER_DIGITS = 100

_CONFIG_FIELD = "default_session_config"
_FIELD_NAMES = [
    field.name for message in cluster_pb2.DESCRIPTOR.message_types_by_name.values() for field in message.fields
]
_TEXT_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|[{}<>]""")


@dataclass
class ParsedConfig:
    """The contents of a cluster configuration, which have not been validated.

    Attributes:
        jobs: The addresses of each job's tasks.
        job_name: The job of this process's task, or an empty string for a client.
        task_index: The index of this process's task.
        task_fields: The names that the source format gives to `job_name` and `task_index`, for error messages.
        message: A ServerDef message that holds the remaining options.
    """

    jobs: Any
    job_name: Any = ""
    task_index: Any = 0
    task_fields: tuple[str, str] = ("job_name", "task_index")
    message: cluster_pb2.ServerDef = field(default_factory=lambda: cluster_pb2.ServerDef(protocol="grpc"))


@contextmanager
def reading_file(path: str | os.PathLike[str]) -> Iterator[ParsedConfig]:
    """Parse a file, and put its path in front of any InvalidArgumentError that the `with` block raises."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        reraise_if_from_signal_handler(error)
        error_class = NotFoundError if isinstance(error, FileNotFoundError) else InvalidArgumentError
        raise error_class(f"Cannot read {path}: {error.strerror}.") from None
    with _prefix_errors(os.fspath(path)):
        yield read(data)


@contextmanager
def reading_tf_config() -> Iterator[ParsedConfig]:
    """Parse TF_CONFIG, and put its name in front of any InvalidArgumentError that the `with` block raises."""
    text = environment.tf_config()
    if text is None:
        raise NotFoundError(
            "TF_CONFIG is not set, nor did Slurm, torchrun or mpirun start this process. Set it to JSON like "
            '{"cluster": {"worker": ["127.0.0.1:2222"]}, "task": {"type": "worker", "index": 0}}.'
        )
    with _prefix_errors(environment.TF_CONFIG):
        yield read(os.fsencode(text))


def tf_config_job_sizes() -> dict[str, int]:
    """Return the size of each job in TF_CONFIG, or no jobs if it is unset or may list only part of the cluster.

    A job that maps indices to addresses is TensorFlow's sparse form, in which each task lists only some others.
    """
    if environment.tf_config() is None:
        return {}
    with reading_tf_config() as parsed:
        jobs = parsed.jobs
    if isinstance(jobs, dict) and all(isinstance(tasks, list) for tasks in jobs.values()):
        return {job: len(tasks) for job, tasks in jobs.items() if tasks}
    return {}


@contextmanager
def _prefix_errors(source: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{source}: {error}") from None


def read(data: bytes) -> ParsedConfig:
    """Detect the format of a configuration and parse it, or raise InvalidArgumentError."""
    if len(data) > MAX_FILE_BYTES:
        raise InvalidArgumentError(f"It is over {MAX_FILE_BYTES >> 20} MiB, which is too large for a ServerDef.")
    try:
        # In the binary format, this byte is the tag of a job's `tasks` field. It never occurs in text.
        if b"\x12" in data:
            return _from_message(cluster_pb2.ServerDef.FromString(data))
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        if "\0" in text:
            raise UnicodeError
        return _read_json(text) if text.lstrip().startswith(("{", "[", "'", '"')) else _read_text(text)
    except UnicodeError:
        raise InvalidArgumentError("It is neither UTF-8 text nor a binary ServerDef. Save it as UTF-8.") from None
    except DecodeError:
        raise InvalidArgumentError("It is not a whole binary ServerDef. Was it cut short?") from None
    except RecursionError:
        raise InvalidArgumentError("It is nested too deeply to be a ServerDef or TF_CONFIG.") from None
    except (text_format.ParseError, json_format.ParseError) as error:
        reason = str(error).splitlines()[0].replace("eagerly.cluster.", "").rstrip(".")
        unknown = re.search(r'no field named "(\w+)"', reason)
        advice = suggest(unknown[1], _FIELD_NAMES) if unknown else ""
        raise InvalidArgumentError(f"Cannot read it as a ServerDef: {reason}.{advice}") from None


def read_index(value: object, field: str) -> int:
    """Convert an integer or a string of digits to a task index. `field` names the value in an error."""
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) > MAX_TASK_INDEX:
        raise InvalidArgumentError(f"{field} is {value!r}. A task's index is a whole number, counted from 0.")
    return int(text)


def _from_message(message: cluster_pb2.ServerDef) -> ParsedConfig:
    if not message.cluster.job:
        raise InvalidArgumentError("It has no cluster. Add one with at least one job.")
    message.DiscardUnknownFields()
    jobs = _dict_without_duplicates([(job.name, dict(job.tasks)) for job in message.cluster.job])
    return ParsedConfig(jobs, message.job_name, message.task_index, message=message)


def _read_text(text: str) -> ParsedConfig:
    """Parse a ServerDef in protobuf's text format."""
    # A first, strict pass finds misspelt fields. It skips the session config, which our schema covers only in part.
    strict_part = _blank_config(text)
    message = text_format.Parse(strict_part, cluster_pb2.ServerDef())
    jobs: list[Any] = [*message.cluster.job, *message.cluster_device_filters.jobs]
    entries = sum(len(job.tasks) for job in jobs)
    # Each task is written as `key: INDEX value: ...`, and the parser silently keeps one of two with the same index.
    if _TEXT_TOKEN.findall(strict_part).count("value") > entries:
        raise InvalidArgumentError("Two tasks of one job have the same key. Give each its own.")
    return _from_message(text_format.Parse(text, cluster_pb2.ServerDef(), allow_unknown_field=True))


def _blank_config(text: str) -> str:
    """Replace the body of `default_session_config` with spaces, so that line and column numbers do not change."""
    depth, start, previous = 0, None, ""
    for token in _TEXT_TOKEN.finditer(text):
        if token[0] in "{<":
            if depth == 0 and previous == _CONFIG_FIELD:
                start = token.end()
            depth += 1
        elif token[0] in "}>":
            depth -= 1
            if depth == 0 and start is not None:
                return text[:start] + re.sub(r".", " ", text[start : token.start()]) + text[token.start() :]
        if not token[0].startswith("#"):
            previous = token[0]
    return text


def _read_json(text: str) -> ParsedConfig:
    """Parse JSON that holds a ServerDef, a TF_CONFIG, or only a mapping of jobs to addresses."""
    try:
        document = json.loads(text, object_pairs_hook=_dict_without_duplicates, parse_int=_read_json_integer)
    except json.JSONDecodeError as error:
        single_quoted = text[error.pos : error.pos + 1] == "'"
        advice = " JSON needs double quotes, not single quotes: write it with json.dumps." if single_quoted else ""
        excerpt = text[error.pos :][:30].partition("\n")[0]
        raise InvalidArgumentError(
            f"It is not valid JSON at line {error.lineno}, column {error.colno} ({excerpt!r}): {error.msg}.{advice}"
        ) from None
    if not isinstance(document, dict):
        raise InvalidArgumentError('It must be a JSON object, like {"cluster": {"worker": ["127.0.0.1:2222"]}}.')
    cluster = document.get("cluster")
    jobs = cluster.get("job") if isinstance(cluster, dict) else None
    if isinstance(jobs, list) and any(isinstance(job, dict) for job in jobs):
        return _read_json_server_def(document)
    return _read_tf_config(document)


def _read_json_integer(digits: str) -> int:
    """Convert a JSON integer. Python's own conversion raises ValueError for one with thousands of digits."""
    if len(digits) > MAX_INTEGER_DIGITS:
        raise InvalidArgumentError(f"It has a number of {len(digits):,} digits, and the limit is {MAX_INTEGER_DIGITS}.")
    return int(digits)


def _read_json_server_def(document: dict[str, Any]) -> ParsedConfig:
    """Parse a ServerDef in JSON. Unknown fields are an error everywhere but in the session config."""
    strict_part = {key: value for key, value in document.items() if key not in (_CONFIG_FIELD, "defaultSessionConfig")}
    json_format.ParseDict(strict_part, cluster_pb2.ServerDef())
    return _from_message(json_format.ParseDict(document, cluster_pb2.ServerDef(), ignore_unknown_fields=True))


def _read_tf_config(document: dict[str, Any]) -> ParsedConfig:
    if "cluster" not in document:
        if document and "task" not in document and all(isinstance(job, list | dict) for job in document.values()):
            return ParsedConfig(document)
        raise InvalidArgumentError(f"It has no 'cluster', only {list(document)}. Add one that lists the jobs.")
    task = document.get("task") or {}
    if not isinstance(task, dict) or (task and not task.get("type")):
        raise InvalidArgumentError(f'task is {task!r}. Write it like {{"type": "worker", "index": 0}}.')
    # The index defaults to 0, so a misspelt "index" would go unnoticed. The other fields here are valid in TF_CONFIG.
    if "index" not in task and (misspelt := [key for key in task if key not in ("type", "trial", "cloud")]):
        raise InvalidArgumentError(f"task has {misspelt[0]!r} but no index. Did you mean 'index'?")
    job_name, task_index = task.get("type", ""), task.get("index", 0)
    return ParsedConfig(document["cluster"], job_name, task_index, task_fields=("task.type", "task.index"))


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for name, value in pairs:
        if name in result:
            raise InvalidArgumentError(f"{name!r} is given twice. Keep one, or merge them.")
        result[name] = value
    return result
