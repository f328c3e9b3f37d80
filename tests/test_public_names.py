"""The public names are a deliberate list, and `help()` explains each of them completely.

A name is a promise to users once it is released, so adding or removing one must also change `PUBLIC_NAMES`.
"""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import eagerly as eg

MAX_SIGNATURE_LENGTH = 200
MAX_PARAMETER_LENGTH = 60

PUBLIC_NAMES = {
    "eagerly": """
        Agent AsyncAgent CancellationToken CheckpointReader ClusterSpec Context Coordinator CustomDevice Function
        GradientTape LocalCluster ParallelDevice Server ServerDef ShardedVariable TLS Tensor TensorSpec Variable
        all_gather all_reduce broadcast call check_gradients cond connect device errors function keys load nn op
        optimizers random register_gradient register_pass restore save stop_gradient testing while_loop xp
    """,
    "eagerly.errors": """
        AbortedError AlreadyExistsError CancelledError DataLossError DeadlineExceededError EagerlyError
        FailedPreconditionError InternalError InvalidArgumentError NotFoundError OutOfRangeError PermissionDeniedError
        ResourceExhaustedError UnauthenticatedError UnavailableError UnimplementedError UnknownError
    """,
    "eagerly.keys": "delete get increment insert",
    "eagerly.nn": """
        attention avg_pool conv cross_entropy dropout gelu layer_norm log_softmax max_pool relu sigmoid softmax
    """,
    "eagerly.optimizers": "Adagrad Adam AdamW Optimizer SGD",
    "eagerly.random": "integers normal permutation uniform",
    "eagerly.tensorflow": "use_coordinator",
    "eagerly.testing": "MultiProcessRunner Pool Result Task parent_fixture run",
    "eagerly.xp": """
        __array_api_version__ __array_namespace_info__ abs acos acosh add all any arange argmax argmin argsort asarray
        asin asinh astype atan atan2 atanh bfloat16 bitwise_and bitwise_invert bitwise_left_shift bitwise_or
        bitwise_right_shift bitwise_xor bool broadcast_arrays broadcast_shapes broadcast_to can_cast ceil clip
        complex128 complex64 concat conj copysign cos cosh count_nonzero cumulative_prod cumulative_sum diff divide e
        empty empty_like equal exp expand_dims expm1 eye fft finfo flip float16 float32 float64 floor floor_divide
        from_dlpack full full_like greater greater_equal hypot iinfo imag inf int16 int32 int64 int8 isdtype isfinite
        isin isinf isnan less less_equal linalg linspace log log10 log1p log2 logaddexp logical_and logical_not
        logical_or logical_xor matmul matrix_transpose max maximum mean meshgrid min minimum moveaxis multiply nan
        negative newaxis nextafter nonzero not_equal ones ones_like permute_dims pi positive pow prod real reciprocal
        remainder repeat reshape result_type roll round searchsorted sign signbit sin sinh sort sqrt square squeeze
        stack std subtract sum take take_along_axis tan tanh tensordot tile tril triu trunc uint16 uint32 uint64 uint8
        unique_all unique_counts unique_inverse unique_values unstack var vecdot where zeros zeros_like
        einsum pad split
    """,
    "eagerly.xp.fft": "fft fftfreq fftn fftshift hfft ifft ifftn ifftshift ihfft irfft irfftn rfft rfftfreq rfftn",
    "eagerly.xp.linalg": """
        cholesky cross det diagonal eig eigh eigvals eigvalsh inv matmul matrix_norm matrix_power matrix_rank
        matrix_transpose outer pinv qr slogdet solve svd svdvals tensordot trace vecdot vector_norm
    """,
}

# Users receive instances of these classes, but never import or construct them.
RETURNED_CLASSES = """
    eagerly.contexts.executor.JobExecutor
    eagerly.contexts.profiles.Profile
    eagerly.contexts.stats.CacheStats
    eagerly.contexts.stats.StatsByTask
    eagerly.contexts.stats.TaskStats
    eagerly.devices.custom.PendingOp
    eagerly.extending.custom_ops.CustomOp
    eagerly.functions.explaining.Explanation
    eagerly.functions.explaining.Transfer
    eagerly.multiprocess.runner_proxy.RunnerProxy
    eagerly.runtime.scopes.Device
    eagerly.xp.dtypes.FloatInfo
    eagerly.xp.inspection.Info
    eagerly.xp.linalg.Eigen
    eagerly.xp.linalg.QR
    eagerly.xp.linalg.SignedLog
    eagerly.xp.linalg.SVD
    eagerly.xp.searching.UniqueAll
    eagerly.xp.searching.UniqueCounts
    eagerly.xp.searching.UniqueInverse
    eagerly_coordination.agent.asynchronous.AsyncWatch
    eagerly_coordination.agent.queues.AsyncQueue
    eagerly_coordination.agent.queues.Item
    eagerly_coordination.agent.queues.Queue
    eagerly_coordination.agent.results.Event
    eagerly_coordination.agent.results.Member
    eagerly_coordination.agent.watches.Watch
"""

# These classes are exported for annotations, `isinstance` and `except`, so their constructors need no description.
NOT_CONSTRUCTED_BY_USERS = (
    eg.Context,
    eg.Tensor,
    eg.optimizers.Optimizer,
    *(getattr(eg.errors, name) for name in eg.errors.__all__),
)


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("eagerly")


def public_members(cls):
    """Return the public methods and properties of a class by name, except those inherited from other libraries."""
    members = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        for name, member in vars(base).items():
            if isinstance(member, property | functools.cached_property):
                members[name] = member
            elif inspect.isroutine(member) or isinstance(member, staticmethod | classmethod):
                members[name] = getattr(cls, name)
    return {name: member for name, member in members.items() if not name.startswith("_")}


def written_docstring(value):
    """Return the docstring, or "" if there is none or a dataclass or named tuple generated it."""
    if inspect.isclass(value):
        docstring = inspect.cleandoc(value.__doc__ or "")
        return "" if docstring.startswith(f"{value.__name__}(") else docstring
    return inspect.getdoc(value) or ""


def signature_of(value):
    """Return the signature that callers use, or None for a property or a class without a constructor of ours."""
    if inspect.isclass(value) and not (is_ours(value.__init__) or is_ours(value.__new__) or hasattr(value, "_fields")):
        return None
    return inspect.signature(value) if callable(value) else None


def described_names(docstring):
    """Return the names that have an entry in the docstring's Args or Attributes section."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?:(?:    .*)?(?:\n|$))+)", docstring, re.MULTILINE)
    return set(re.findall(r"^    \*{0,2}(\w+): \S", "\n".join(sections), re.MULTILINE))


def problems_of(value, *, is_called_by_users=True):
    """Return what is wrong with the help for one function, class, method or property."""
    docstring = written_docstring(value)
    if not docstring:
        return ["has no docstring"]
    signature = signature_of(value) if is_called_by_users else None
    if signature is None:
        return []
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    described = described_names(docstring)
    problems = [f"does not describe {parameter.name}" for parameter in parameters if parameter.name not in described]
    # A signature with many parameters may be long, provided that each parameter is short enough to read.
    if len(str(signature)) > MAX_SIGNATURE_LENGTH:
        parts = [*map(str, parameters), inspect.formatannotation(signature.return_annotation)]
        problems += [f"shows {part} in its signature" for part in parts if len(part) > MAX_PARAMETER_LENGTH]
    return problems


def problems_with_members(path, value, *, is_called_by_users=True):
    """Return one line for each problem of a function, or of a class and its public members."""
    lines = [f"{path} {problem}" for problem in problems_of(value, is_called_by_users=is_called_by_users)]
    for name, member in public_members(value).items() if inspect.isclass(value) else ():
        lines += [f"{path}.{name} {problem}" for problem in problems_of(member)]
    return lines


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_a_public_module_exports_exactly_the_listed_names(module_name):
    module = importlib.import_module(module_name)
    assert sorted(module.__all__) == sorted(PUBLIC_NAMES[module_name].split())
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_the_torch_module_exports_only_the_documented_names():
    # The source is parsed, because importing this module needs torch.
    source = (Path(eg.__file__).parent / "torch" / "__init__.py").read_text()
    assert "__all__ = ['ConvertedModel', 'Store', 'convert']" in map(ast.unparse, ast.parse(source).body)


def test_every_exported_module_is_listed():
    exported = {f"{module}.{name}" for module, names in PUBLIC_NAMES.items() for name in names.split()}
    assert {path for path in exported if inspect.ismodule(pkgutil.resolve_name(path))} <= PUBLIC_NAMES.keys()


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_every_public_name_has_complete_help(module_name):
    module = importlib.import_module(module_name)
    assert module.__doc__
    problems = []
    for name in module.__all__:
        if callable(value := getattr(module, name)):
            is_called = value not in NOT_CONSTRUCTED_BY_USERS
            problems += problems_with_members(f"{module_name}.{name}", value, is_called_by_users=is_called)
    assert not problems, "\n".join(problems)


def test_every_returned_class_has_complete_help():
    problems = []
    for path in RETURNED_CLASSES.split():
        problems += problems_with_members(path, pkgutil.resolve_name(path), is_called_by_users=False)
    assert not problems, "\n".join(problems)


def test_the_help_of_the_package_starts_with_an_example_that_runs():
    _summary, rest = eg.__doc__.split("\n\n", 1)
    assert rest.startswith("```python\n")
    exec(rest.removeprefix("```python\n").partition("```")[0], {})


def test_the_check_finds_each_kind_of_problem():
    def undocumented():
        pass

    def incomplete(described, mentioned, *rest):
        """Do something with `mentioned`.

        Args:
            described: This argument has an entry.
            *rest: So does this one.

        Raises:
            mentioned: This entry is in another section.
        """

    def unreadable(value="x" * MAX_SIGNATURE_LENGTH):
        """Do something.

        Args:
            value: The default is too long to read.
        """

    assert problems_of(undocumented) == ["has no docstring"]
    assert problems_of(incomplete) == ["does not describe mentioned"]
    assert problems_of(unreadable) == [f"shows value={'x' * MAX_SIGNATURE_LENGTH!r} in its signature"]
