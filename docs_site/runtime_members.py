"""A Griffe extension that adds the members of `eagerly.xp` that cannot be found by reading its source.

Griffe, which mkdocstrings uses, parses the source without running it. It therefore takes a function that a factory
makes, such as `xp.add`, for a variable, and it misses dtypes and constants. This extension describes those from the
imported module.
"""

import inspect
from collections.abc import Callable

import griffe

from eagerly import xp


class RuntimeMembers(griffe.Extension):
    """Completes `eagerly.xp` after the package has been parsed."""

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        """Replace each constant, and each function that has no `def` of its name."""
        if pkg.name != "eagerly":
            return
        module = pkg["xp"]
        for name in xp.__all__:
            value = getattr(xp, name)
            if not (callable(value) or inspect.ismodule(value)):
                module.set_member(name, griffe.Attribute(name, value=repr(value)))
            elif callable(value) and module[name].is_attribute:
                module.set_member(name, _describe_function(name, value, module[name].final_target.parent))


def _describe_function(name: str, function: Callable[..., object], module: griffe.Module) -> griffe.Function:
    parameters = [
        griffe.Parameter(
            parameter.name,
            annotation=griffe.ExprName("TensorLike", module),
            kind=griffe.ParameterKind[parameter.kind.name.lower()],
        )
        for parameter in inspect.signature(function).parameters.values()
    ]
    return griffe.Function(
        name,
        parameters=griffe.Parameters(*parameters),
        returns=griffe.ExprName("Tensor", module),
        docstring=griffe.Docstring(function.__doc__ or "", parser="google"),
    )
