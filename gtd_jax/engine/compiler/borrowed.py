"""Primitives that JAX itself lowers by tracing a JAX function, which is then read in their place.

Only this file uses JAX's private names. Where a release has moved one, the primitive is unknown.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable

from jax import lax
from jax.extend.core import Primitive

from gtd_jax.engine.compiler.terms import Unsupported
from gtd_jax.tracing.types import Array


def lowering_of(primitive: Primitive, on_cpu: bool = True) -> Callable[..., Array]:
    """A function of its operands and parameters. The CPU's own lowering goes first if `on_cpu`."""
    try:
        mlir = pkgutil.resolve_name("jax._src.interpreters.mlir")
        special = mlir._platform_specific_lowerings["cpu"] if on_cpu else {}
        rule = (special.get(primitive) or mlir._lowerings[primitive]).rule
        if rule.__qualname__.startswith("lower_fun."):
            return inspect.getclosurevars(rule).nonlocals["fun"]
        # From jax 0.12, the lowering of a sampler first divides its work among devices.
        sampler = primitive.name.removeprefix("random_")
        local = pkgutil.resolve_name(f"jax._src.random.core:_{sampler}_impl_local")
    except (ImportError, AttributeError, KeyError, ValueError):
        raise Unsupported(f"the primitive {primitive.name}") from None
    return functools.partial(_on_one_device, local)


def _on_one_device(
    sampler: Callable[..., Array], *operands: Array, out_sharding: object = None, **params: object
) -> Array:
    return sampler(*operands, **params)


def _gamma_gradient(shape: Array, sample: Array) -> Array:
    return lax.random_gamma_grad(shape, sample)


COMPOSITES = {"random_gamma_grad": _gamma_gradient}
