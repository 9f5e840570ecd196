"""Asks XLA to compile a function, its loops included, as one CPU kernel.

Without this, every operation of every step is a call of its own, which costs several times more
than the arithmetic. XLA aborts the process when it is asked for such a kernel and cannot emit it,
so only functions that are known to be safe get the mark.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from gtd_jax.sweeping.cpu.lane_rules import RULES
from gtd_jax.sweeping.cpu.loops import as_loops, scatters_in_turn
from gtd_jax.tracing.dtypes import is_key
from gtd_jax.tracing.jaxprs import equations, inner_constants, rewritten, shape_of
from gtd_jax.tracing.types import Array, Tree

_OTHERS = """
    argmax argmin bitcast_convert_type cond erf_inv iota le_to lt_to pad random_bits random_fold_in
    random_seed random_split random_unwrap random_wrap scan split unstack while
"""
_FUSABLE = {*RULES, *_OTHERS.split()} - {"scatter-add"}
_DTYPES = {"bool", "int32", "int64", "uint32", "uint64", "float32", "float64", "key<fry>"}
# A constant of over 10,000 bytes cannot be part of a kernel either. Closed-over arrays become the
# kernel's arguments, which stay arguments as long as XLA folds no constants.
_LARGEST_CONSTANT = 1024
COMPILER_OPTIONS: dict[str, int | str] = {
    # A sum is only vectorised if it is left whole, and branches serve to store values.
    "xla_disable_hlo_passes": "constant_folding,tree_reduction_rewriter,simplify-conditional",
    "xla_cpu_experimental_ynn_fusion_type": "",  # a kernel cannot call that library
    "xla_cpu_copy_insertion_use_region_analysis": True,  # updates weights in place
    "xla_cpu_prefer_vector_width": 512,  # ignored where the CPU has none
    "xla_backend_optimization_level": 2,  # level 3 unrolls short loops before vectorising them
}

T = TypeVar("T")


def can_fuse(jaxpr: Jaxpr) -> bool:
    """Whether XLA can emit all of a jaxpr inside one kernel."""
    return all(np.size(own) <= _LARGEST_CONSTANT for own in inner_constants(jaxpr)) and all(
        (equation.primitive.name in _FUSABLE or scatters_in_turn(equation))
        and all(str(shape_of(var).dtype) in _DTYPES for var in equation.outvars)
        for equation in equations(jaxpr)
    )


def call_as_one_kernel(function: Callable[..., T], *args: Tree) -> tuple[T, Array]:
    """`function(*args)`, and an anchor that the caller's compiled program must return.

    XLA also aborts if it optimises away every use of one of the kernel's arguments. The anchor is
    a meaningless number that is computed from each of them.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, fused = closed.jaxpr, can_fuse(closed.jaxpr)
    used = [*jaxpr.outvars, *(var for equation in jaxpr.eqns for var in equation.invars)]
    needed = {var for var in used if not isinstance(var, Literal)}
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = zip(variables, [*closed.consts, *jax.tree.leaves(args)], strict=True)
    operands = {i: v for i, (var, v) in enumerate(values) if var in needed and shape_of(var).size}

    @jax.jit
    def kernel(operands: dict[int, Array]) -> tuple[list[Array], Array | int]:
        filled = [
            operands[i] if i in operands else jnp.zeros(shape_of(var).shape, shape_of(var).dtype)
            for i, var in enumerate(variables)
        ]
        constants, arguments = filled[: len(closed.consts)], filled[len(closed.consts) :]
        anchor = sum(_first_number(operand) for operand in operands.values())
        if fused and any(
            e.primitive.name == "dot_general" or scatters_in_turn(e) for e in equations(jaxpr)
        ):
            return rewritten(ClosedJaxpr(jaxpr, constants), as_loops, *arguments, flat=True), anchor
        return jax.core.eval_jaxpr(jaxpr, constants, *arguments), anchor

    results = kernel(jax.lax.optimization_barrier(operands))
    if fused:  # the mark only holds on the result of a nested jit
        results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(jax.tree.structure(shapes), results[0]), results[1]


def _first_number(array: Array) -> Array:
    if is_key(array):
        array = jax.random.key_data(array)
    return array.ravel()[0].astype(jnp.float32)
