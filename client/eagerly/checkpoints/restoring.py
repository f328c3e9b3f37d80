"""`restore`, which loads a checkpoint into existing variables.

Restoring has three phases, so that an error in the checkpoint leaves every variable as it was.

1. The client compares the names, shapes and dtypes with the checkpoint's index.
2. Each task loads the new values of its variables, and checks their checksums.
3. Each value is assigned to its variable. A variable that was lost with its task is created again instead, and the
   user's `Variable` object is pointed at the new one.

The last two phases work on *targets*, which are ordinary variables on one device each. A sharded variable has one
target for each shard, and a mirrored variable has one for each component. A stacked list has the targets of all its
variables.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from eagerly import xp
from eagerly.checkpoints.catalogue import StoredTensor
from eagerly.checkpoints.file_ops import refuse_tracing
from eagerly.checkpoints.loading import CheckpointReader, load_stored, read_with_retries, stored_tensor
from eagerly.checkpoints.naming import is_replicated, stacked_spec, values_by_name
from eagerly.runtime.dispatch import dispatch, drain
from eagerly.runtime.operations import DEEP_COPY, operation
from eagerly.runtime.scopes import Device, device, set_temporarily
from eagerly.runtime.state import TAPES
from eagerly.tensors.row_shards import RowShards, row_ranges
from eagerly.tensors.structures import components
from eagerly.tensors.tensor import Tensor, stored_handle
from eagerly.tensors.variable import Variable, rebind, variable_from_cell
from eagerly_core import errors
from eagerly_core.files.urls import PathOrUrl
from eagerly_core.ops.specs import Spec

MAX_LISTED_MISMATCHES = 50

_CHECK = operation("check", colocated=True)  # Its result exists once the variable's earlier ops have run.


class _Target(NamedTuple):
    """An ordinary variable to restore, and where its value is in the checkpoint.

    Attributes:
        variable: The variable.
        name: The name of the stored tensor.
        position: For a variable in a stacked list, its index in each level of the list.
        rows: For a shard, its rows of the sharded variable.
    """

    variable: Variable
    name: str
    position: tuple[int, ...]
    rows: range | None = None


def restore(url: PathOrUrl, structure: Any, *, allow_unused: bool = False) -> dict[str, Any]:
    """Load a checkpoint into existing variables, in place, and return once they all have their new values.

    A variable that was lost with its task is created again on the same device, so the task must be running again. The
    same `Variable` objects, optimisers and traced functions then keep working. Each task reads its own data, and
    needs memory for a second copy of its variables until the call returns.

    Args:
        url: A checkpoint in any format that `load` reads.
        structure: Variables, sharded variables and optimisers, nested as they were for `save`. A sharded variable may
            have another number of shards than the saved one, and a mirrored variable another number of components.
            Each variable in a list that `save` stacked gets its own part of the stacked tensor.
        allow_unused: Whether the checkpoint may have tensors that `structure` has no variable for.

    Returns:
        The metadata that was saved with the checkpoint.

    Raises:
        InvalidArgumentError: Names, shapes or dtypes do not match, and the message lists them. Or `structure` has a
            value that is not a variable. No variable has changed.
        NotFoundError: There is no checkpoint at `url`, or a variable has been destroyed. No variable has changed.
        DataLossError: A file is damaged or missing. No variable has changed.
        UnavailableError: A variable's task cannot be reached. Call `restore` again when it is back.

    Example:
        ```python
        import eagerly as eg

        model = {"weights": eg.Variable([1.0, 2.0])}
        eg.save("model", model, metadata={"step": 100})
        model["weights"].assign(0)
        assert eg.restore("model", model) == {"step": 100}
        assert model["weights"].numpy().tolist() == [1.0, 2.0]
        ```
    """
    refuse_tracing("restore")
    for name, value in values_by_name(structure).items():
        _targets_of(name, value)  # This refuses a value that is not a variable before any file is opened.

    def read(reader: CheckpointReader) -> tuple[list[_Target], list[bool], list[Tensor], dict[str, Any]]:
        values = values_by_name(structure, is_stored=lambda name: name in reader)
        targets = [target for name, value in values.items() for target in _targets_of(name, value)]
        _check_matches(url, reader, values, allow_unused)
        return targets, _find_lost([target.variable for target in targets]), _load(reader, targets), reader.metadata

    with set_temporarily(TAPES, ()):  # This hides the ops from gradient tapes.
        targets, are_lost, loaded, metadata = read_with_retries(url, read)
        for (variable, *_), is_lost, value in zip(targets, are_lost, loaded, strict=True):
            if is_lost:
                with value.device:
                    # A named variable outlives a lost connection, and another client may have created it again.
                    rebind(variable, Variable(value, name=variable.name, exist_ok=True))
            if not is_lost or variable.name is not None:
                variable.assign(value)
        for check in [_check(target.variable) for target in targets]:
            check.numpy()
    return metadata


def _targets_of(name: str, value: Any, position: tuple[int, ...] = ()) -> list[_Target]:
    if isinstance(value, RowShards):
        return [
            _Target(shard, name, position, rows) for shard, rows in zip(value.shards, row_ranges(value), strict=True)
        ]
    if isinstance(value, Variable):
        if not is_replicated(value):
            raise errors.InvalidArgumentError(
                f"{name!r} is on a custom device, and is not mirrored. Restore the variables that are its components."
            )
        return [_Target(variable_from_cell(cell, value.name), name, position) for cell in components(value)]
    if isinstance(value, list | tuple):
        return [target for index, item in enumerate(value) for target in _targets_of(name, item, (*position, index))]
    verb = "contains" if position else "is"
    raise errors.InvalidTypeError(
        f"restore changes variables in place, and {name!r} {verb} a {type(value).__name__}. Make it a Variable, or "
        "leave it out with allow_unused=True and read it with eg.load."
    )


def _is_empty_list(value: Any) -> bool:
    """Return whether a value is a list of no variables, which `save` stores as an empty array."""
    return isinstance(value, list | tuple) and all(map(_is_empty_list, value))


def _check_matches(url: PathOrUrl, reader: CheckpointReader, values: Mapping[str, Any], allow_unused: bool) -> None:
    """Raise an error that lists every difference between the checkpoint's tensors and the variables."""
    problems = []
    for name, value in values.items():
        if _is_empty_list(value):
            continue
        if name not in reader:
            problems.append(f"{name!r} is not in the checkpoint.")
        elif (saved := stored_tensor(reader, name).spec) != (spec := stacked_spec(value)):
            subject = "the stacked list" if isinstance(value, list | tuple) else "the variable"
            problems.append(f"{name!r} is {saved} in the checkpoint, and {subject} is {spec}.")
    unused = [] if allow_unused else [name for name in reader if name not in values]
    problems += [f"{name!r} is in the checkpoint, and has no variable." for name in unused]
    if problems:
        lines = problems[:MAX_LISTED_MISMATCHES]
        if len(problems) > len(lines):
            lines.append(f"There are {len(problems) - len(lines):,} more differences.")
        if unused:
            lines.append("To restore only a part of a checkpoint, pass allow_unused=True.")
        listed = "\n  ".join(lines)
        raise errors.InvalidArgumentError(f"{url} does not match the variables, so nothing was restored:\n  {listed}")


def _find_lost(variables: list[Variable]) -> list[bool]:
    """Return whether each variable was lost with its task, or never existed because its initial value was lost."""
    # A task that has died may not have been noticed yet. After this wait, each task has answered or is known as lost.
    drain({stored_handle(variable).stream for variable in variables})
    checks = [None if stored_handle(variable).stream.failure else _check(variable) for variable in variables]
    return [check is None or _is_lost(check) for check in checks]


def _check(variable: Variable) -> Tensor:
    return Tensor(dispatch(_CHECK, stored_handle(variable)))


def _is_lost(check: Tensor) -> bool:
    try:
        check.numpy()
    except (errors.UnavailableError, errors.AbortedError):
        return True
    return False


def _load(reader: CheckpointReader, targets: list[_Target]) -> list[Tensor]:
    """Load each target's value onto its device, and wait for all of them."""
    stored, devices = {}, {}
    parts: list[tuple[str, tuple[int | slice, ...]]] = []
    stack_labels: dict[tuple[Any, ...], str] = {}
    for variable, name, position, rows in targets:
        label = name  # This identifies the load, and appears in its errors.
        while label in stored:
            label += "'"
        whole, home = stored_tensor(reader, name), _device_of(variable)
        if position:  # The variables of a stacked list that are on one device share one load.
            label = stack_labels.setdefault((name, stored_handle(variable).stream, home), label)
        if rows is None or position:
            stored[label], offset = whole, 0 if rows is None else rows.start
        else:
            stored[label], offset = _covering(whole, rows)
        devices[label] = home
        parts.append((label, position if rows is None else (*position, slice(offset, offset + len(rows)))))
    loaded = load_stored(stored, devices)
    return [_extract(loaded[label], key, target.variable) for (label, key), target in zip(parts, targets, strict=True)]


def _extract(loaded: Tensor, key: tuple[int | slice, ...], variable: Variable) -> Tensor:
    """Return a variable's part of a loaded tensor, in the variable's dtype, which stacking may have promoted."""
    if loaded.shape == variable.shape:
        return loaded
    with loaded.device:
        part = loaded[key]
        if loaded.dtype.kind == "c" and variable.dtype.kind != "c":
            part = xp.real(part)
        # Without the copy, a new variable would keep the rest of the loaded tensor alive.
        return Tensor(dispatch(DEEP_COPY, xp.astype(part, variable.dtype, copy=False)))


def _device_of(variable: Variable) -> Device:
    """Return a variable's device or, if its context has been closed, the current context's device of that name."""
    topology = stored_handle(variable).meta.device.topology
    return device(str(variable.device)) if topology is not None and topology.is_closed else variable.device


def _covering(whole: StoredTensor, rows: range) -> tuple[StoredTensor, int]:
    """Return the least part of a stored tensor that can be read for some rows, and where those rows begin in it.

    A checksum covers a whole slice, so a slice that has one is read completely even if only some rows are wanted.
    """
    dtype, row_shape = whole.spec.dtype, whole.spec.shape[1:]
    pieces = []
    for piece in whole.slices:
        first, end = max(piece.start[0], rows.start), min(piece.start[0] + piece.shape[0], rows.stop)
        if first < end and piece.crc32c is None:
            skipped_bytes = (first - piece.start[0]) * math.prod(piece.shape[1:]) * dtype.itemsize
            start, shape = (first, *piece.start[1:]), (end - first, *piece.shape[1:])
            pieces.append(piece._replace(offset=piece.offset + skipped_bytes, start=start, shape=shape))
        elif first < end:
            pieces.append(piece)
    first, end = min(piece.start[0] for piece in pieces), max(piece.start[0] + piece.shape[0] for piece in pieces)
    moved = [piece._replace(start=(piece.start[0] - first, *piece.start[1:])) for piece in pieces]
    return StoredTensor(Spec(dtype, (end - first, *row_shape)), tuple(moved)), rows.start - first
