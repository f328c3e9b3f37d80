"""Assigns the weights and the steps of a converted model to devices.

A *step* is one operator call in the exported graph (an `AtenCall`).

First, each step gets a *planned* device: from its position in the graph if `devices` is a list, or from its submodule
if `devices` is a dict. A weight goes to the device that the dict names for it, or else to that of its first step.

Then the plan is corrected so that parameters never travel. A step that uses a parameter runs on the parameter's device.
This moves a step only if the parameter is shared, as when a language model's output layer is tied to its embedding.
The steps that follow a moved step stay with it until the next parameter, because its result may be large.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from eagerly.torch.program import AtenCall, AtenProgram
from eagerly.torch.weights import Weight, list_names
from eagerly_core.errors import InvalidArgumentError, suggest

BALANCE_TOLERANCE = 0.15
"""A cut may miss its ideal position by this fraction of one stage's weights, to fall between larger submodules."""


class ModelPlacement(NamedTuple):
    """The device of each weight, by the weight's first name, and of each step, by the step's name."""

    weights: dict[str, str]
    steps: dict[str, str]


class _Cut(NamedTuple):
    """A position between two steps where a stage could end. Of two cuts, the one that sorts first is better.

    Attributes:
        depth: The number of nested submodules that contain the steps on both sides.
        crossing_bytes: The size of the values that are computed before the cut and used after it.
        position: The number of steps before the cut.
        weight_bytes: The size of the weights that are first used before the cut.
    """

    depth: int
    crossing_bytes: int
    position: int
    weight_bytes: int


def place_in_stages(
    program: AtenProgram, inputs: Mapping[str, Weight], weights: Sequence[Weight], devices: Sequence[str]
) -> ModelPlacement:
    """Divide the steps into consecutive stages with about equal bytes of weights, one stage for each device.

    `inputs` gives the weight for each input of the program that is a variable. A weight that no step uses goes to
    the device of the weight before it.
    """
    first_uses = _first_uses(program, inputs)
    ends = [*_choose_cuts(program, first_uses, len(devices)), len(program.steps)]
    planned = [devices[sum(end <= position for end in ends)] for position in range(len(program.steps))]
    weight_devices, device = {}, devices[0]
    for weight in weights:
        device = weight_devices[weight.name] = planned[first_uses[weight]] if weight in first_uses else device
    return ModelPlacement(weight_devices, _follow_parameters(program, inputs, weight_devices, planned, devices[0]))


def place_by_name(
    program: AtenProgram, inputs: Mapping[str, Weight], weights: Sequence[Weight], devices: Mapping[str, str]
) -> ModelPlacement:
    """Put each weight and each step on the device that the dict gives for the innermost name that contains it."""
    weight_devices, unplaced = {}, []
    for weight in weights:
        # Of the names of a tied weight, the first that the dict covers more closely than with "" decides.
        keys = [key for name in weight.names if (key := _innermost(name, devices)) is not None]
        if keys:
            weight_devices[weight.name] = devices[next(filter(None, keys), "")]
        else:
            unplaced.append(weight.name)
    if unplaced:
        raise InvalidArgumentError(
            f"devices gives no device for {list_names(unplaced)}. Add their submodules to it, or add the key '' for "
            "all the submodules that it does not name."
        )
    # The steps of a module that is divided between devices connect its parts, so they have no device of their own.
    divided = {ancestor for key in devices for ancestor in _ancestors(key)[1:]}
    planned = [
        None if step.submodule in divided or (key := _innermost(step.submodule, devices)) is None else devices[key]
        for step in program.steps
    ]
    first_device = next(filter(None, [*planned, *weight_devices.values(), *devices.values()]))
    return ModelPlacement(weight_devices, _follow_parameters(program, inputs, weight_devices, planned, first_device))


def check_names(devices: Collection[str], known: Collection[str]) -> None:
    """Raise InvalidArgumentError unless each key of `devices` is the name of a submodule or of a weight."""
    for name in devices:
        if name not in known:
            raise InvalidArgumentError(
                f"devices names {name!r}, which is not a submodule or a weight.{suggest(str(name), known)}"
            )


def outermost_submodules(weight_devices: Mapping[str, str], device: str) -> list[str]:
    """Return the names of the outermost submodules, or else the weights, that have all of their weights on a device."""
    shared = {ancestor for name, other in weight_devices.items() if other != device for ancestor in _ancestors(name)}
    names = [name for name, other in weight_devices.items() if other == device]
    return list(dict.fromkeys(next(key for key in reversed(_ancestors(name)) if key not in shared) for name in names))


def _first_uses(program: AtenProgram, inputs: Mapping[str, Weight]) -> dict[Weight, int]:
    """Return the position of the first step that uses each weight."""
    positions: dict[Weight, int] = {}
    for position, step in enumerate(program.steps):
        for weight in filter(None, map(inputs.get, step.operands)):
            positions.setdefault(weight, position)
    return positions


def _choose_cuts(program: AtenProgram, first_uses: Mapping[Weight, int], stage_count: int) -> list[int]:
    """Return the positions at which the stages after the first begin. Every stage gets some weights."""
    total_bytes = sum(weight.spec.size_bytes for weight in first_uses)
    best_cuts: dict[int, _Cut] = {}  # Of the cuts that divide the weights in the same way, only the best matters.
    for cut in sorted(_possible_cuts(program, first_uses)):
        if 0 < cut.weight_bytes < total_bytes:
            best_cuts.setdefault(cut.weight_bytes, cut)
    cuts = [best_cuts[weight_bytes] for weight_bytes in sorted(best_cuts)]
    if len(cuts) < stage_count - 1:
        raise InvalidArgumentError(
            f"devices lists {stage_count} devices, but the module has enough submodules with weights for only "
            f"{len(cuts) + 1}. Give fewer devices."
        )
    positions, assigned_bytes = [], 0
    for stages_left in range(stage_count, 1, -1):
        share = (total_bytes - assigned_bytes) / stages_left
        allowed = cuts[: len(cuts) - stages_left + 2]  # This leaves one cut for each later stage.
        misses = {cut: abs(cut.weight_bytes - assigned_bytes - share) for cut in allowed}
        tolerance = max(BALANCE_TOLERANCE * share, min(misses.values()))
        _, _, chosen = min((cut.depth, miss, cut) for cut, miss in misses.items() if miss <= tolerance)
        positions.append(chosen.position)
        assigned_bytes, cuts = chosen.weight_bytes, cuts[cuts.index(chosen) + 1 :]
    return positions


def _possible_cuts(program: AtenProgram, first_uses: Mapping[Weight, int]) -> list[_Cut]:
    """Return a cut for each place where one step and the next belong to different submodules."""
    last_uses = {name: position for position, step in enumerate(program.steps) for name in step.operands}
    new_weight_bytes, freed_bytes = Counter[int](), Counter[int]()
    for weight, position in first_uses.items():
        new_weight_bytes[position] += weight.spec.size_bytes
    cuts, weight_bytes, live_bytes = [], 0, 0
    for position, (step, following) in enumerate(itertools.pairwise(program.steps)):
        freed_bytes[last_uses.get(step.name, position)] += step.size_bytes
        live_bytes += step.size_bytes - freed_bytes[position]
        weight_bytes += new_weight_bytes[position]
        if step.submodule != following.submodule:
            depth = len(set(_ancestors(step.submodule)) & set(_ancestors(following.submodule)))
            cuts.append(_Cut(depth, live_bytes, position + 1, weight_bytes))
    return cuts


def _follow_parameters(
    program: AtenProgram,
    inputs: Mapping[str, Weight],
    weight_devices: Mapping[str, str],
    planned: Sequence[str | None],
    first_device: str,
) -> dict[str, str]:
    """Return the device of each step. A step with no planned device stays with the latest step that it depends on."""
    # The parameters, and the values that depend on parameters alone, such as a transposed one.
    parameters = {name: weight for name, weight in inputs.items() if weight.is_parameter}
    positions = {step.name: position for position, step in enumerate(program.steps) if step.size_bytes}
    devices: list[str] = []
    for step, plan in zip(program.steps, planned, strict=True):
        latest = max((positions[name] for name in step.operands if name in positions), default=None)
        if weight := _largest_parameter(step, parameters):
            devices.append(weight_devices[weight.name])
            if all(name in parameters for name in step.operands):
                parameters[step.name] = weight
        elif latest is not None and (plan is None or planned[latest] not in (None, devices[latest])):
            devices.append(devices[latest])
        else:
            devices.append(plan or (devices[-1] if devices else first_device))
    return {step.name: device for step, device in zip(program.steps, devices, strict=True)}


def _largest_parameter(step: AtenCall, parameters: Mapping[str, Weight]) -> Weight | None:
    used = [parameters[name] for name in step.operands if name in parameters]
    return max(used, key=lambda weight: weight.spec.size_bytes, default=None)


def _ancestors(name: str) -> list[str]:
    """Return a dotted name, and then the names of the submodules that contain it, ending with the root's, ""."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def _innermost(name: str, devices: Mapping[str, str]) -> str | None:
    return next((ancestor for ancestor in _ancestors(name) if ancestor in devices), None)
