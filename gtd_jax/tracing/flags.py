"""JAX's settings. The library follows them, and changes none beyond its own calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Flags = tuple[tuple[str, object], ...]
# Compiler options for a program that would take longer to optimise than to run.
BRIEF: dict[str, int | str] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # the older emitters take a third of the time
    BRIEF["xla_cpu_use_fusion_emitters"] = False


def x64() -> bool:
    """Whether this thread computes in float64."""
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def eager() -> bool:
    """Whether the caller has turned `jit` off, to see values while debugging."""
    return jax.config.jax_disable_jit  # type: ignore[attr-defined, unused-ignore]


def current() -> Flags:
    """Every setting that a `with` block can change, which another thread would not inherit."""
    kind = type(jax.enable_x64)
    values = {name: flag.value for name, flag in vars(jax).items() if isinstance(flag, kind)}
    del values["default_device"]
    return (*values.items(), ("disable_jit", eager()))


@contextlib.contextmanager
def applied(flags: Flags) -> Iterator[None]:
    """Take over the settings of another thread or process."""
    present = dict(current())
    with contextlib.ExitStack() as stack:
        for name, value in flags:
            if value != present[name]:
                stack.enter_context(getattr(jax, name)(value))
        yield


def inheriting(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The function with this thread's settings, for another thread to call."""
    settings = current()

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with applied(settings):
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def plain_arithmetic() -> Iterator[None]:
    """The rules that the equations are written for: NumPy's promotion, and exact products.

    On a GPU, a vmapped `@` would otherwise become a TF32 matrix product.
    """
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def with_plain_arithmetic(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The same as a decorator. Unlike contextlib's own, it can be pickled for a worker."""

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with plain_arithmetic():
            return function(*args, **kwargs)

    return wrapped


@contextlib.contextmanager
def quiet_overflow() -> Iterator[None]:
    """For arrays that the caller never sees, in which NaN and infinity have a meaning."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield
