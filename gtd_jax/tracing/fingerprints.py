"""Hashes of arrays, and of what functions compute. Names and source positions play no part."""

import functools
import hashlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from gtd_jax.tracing.dtypes import is_float, is_key
from gtd_jax.tracing.jaxprs import callee, evaluate, opened, shape_of
from gtd_jax.tracing.types import Array, Tree

_CALLBACK = " with callback "
_JAX_FOLDER = Path(jax.__file__).parent
_OWN_FOLDER = Path(__file__).parents[1]


def digest(arrays: Tree) -> str:
    """A short hash of the arrays in a pytree. Saved results hold these, so it cannot change."""
    state = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(arrays)):
        state.update(f"{leaf.dtype}{leaf.shape}".encode())
        state.update(leaf.tobytes())
    return state.hexdigest()[:16]


def fingerprint(function: Callable[..., Tree], *args: Tree) -> str:
    """A hash of the operations and constants that `function` applies to such arguments.

    It takes in the caller's rules for derivatives and batches. It holds for one version of JAX and
    one precision. Nothing shows what a host callback computes, so a function with one never has the
    same fingerprint twice, and no cache answers for it.
    """
    # JAX would reuse an old trace of `function` itself.
    return fingerprint_of_jaxpr(jax.make_jaxpr(lambda *arguments: function(*arguments))(*args))


def fingerprint_of_jaxpr(closed: ClosedJaxpr, with_inputs: bool = True) -> str:
    """`fingerprint`, for a function that has just been traced. Unread inputs may be left out."""
    lines = list(_describe(closed, with_inputs=with_inputs))
    code = hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
    return f"{code}{_CALLBACK}{uuid.uuid4().hex}" if _CALLBACK in lines else code


def calls_back(code: str) -> bool:
    """Whether a fingerprint is that of a function with a host callback."""
    return _CALLBACK in code


def recorded(code: str) -> str:
    """The part of a fingerprint that is the same in every call."""
    return code.partition(_CALLBACK)[0]


@functools.lru_cache(maxsize=1024)
def _type_name(aval: jax.core.AbstractValue) -> str:
    return aval.str_short()


def _describe(
    closed: Jaxpr | ClosedJaxpr, with_rules: bool = True, with_inputs: bool = True
) -> Iterator[str]:
    jaxpr, constants = opened(closed)
    numbers: dict[Var, int] = {}

    def name(var: Var | Literal) -> str:
        if isinstance(var, Literal):
            return digest(np.asarray(var.val))
        return f"{numbers.setdefault(var, len(numbers))}:{_type_name(var.aval)}"

    yield " ".join(map(name, [*jaxpr.constvars, *jaxpr.invars] if with_inputs else jaxpr.constvars))
    for constant in constants:
        if not isinstance(constant, jax.core.Tracer):  # those are inside the caller's own jit
            yield digest(
                jax.random.key_data(constant) if is_key(constant) else np.asarray(constant)
            )
    for equation in jaxpr.eqns:
        yield " ".join([equation.primitive.name, *map(name, [*equation.invars, *equation.outvars])])
        if equation.primitive.name.startswith("random_"):
            yield str(jax.threefry_partitionable.value)
        if "callback" in equation.params and equation.outvars:  # one that only prints has none
            yield _CALLBACK
        if with_rules:
            yield from _custom_rule(equation)
        if (inner := callee(equation)) is not None:
            yield from _describe(inner, with_rules)
            continue
        for key, value in sorted(equation.params.items()):
            if not any(True for _ in jaxprs_in_params({key: value})):
                yield f"{key}={'' if ' at 0x' in repr(value) else repr(value)}"
                continue
            for inner in value if isinstance(value, tuple) else [value]:
                yield from _describe(inner, with_rules)
    yield " ".join(map(name, jaxpr.outvars))


def _derivative(equation: JaxprEqn, *inputs: Array, backward: bool = False) -> Tree:
    # A function may not be differentiated in what it closes over, and those inputs come first.
    first = equation.params.get("num_consts", 0)
    varied = {i: x for i, x in enumerate(inputs) if i >= first and is_float(x)}

    def call(varied: dict[int, Array]) -> list[Array]:
        outputs = evaluate(equation, [varied.get(i, x) for i, x in enumerate(inputs)])
        return list(filter(is_float, outputs))

    if not backward:
        return jax.jvp(call, (varied,), (varied,))
    outputs, pull_back = jax.vjp(call, varied)
    return outputs, pull_back(outputs)


def _batch(equation: JaxprEqn, *inputs: Array) -> Tree:
    first = equation.params["in_tree"].children()[0].num_leaves  # what it closes over
    pairs = [jnp.stack([x, x]) for x in inputs[first:]]
    return jax.vmap(lambda *rows: evaluate(equation, [*inputs[:first], *rows]))(*pairs)


# By primitive: the parameter that holds its rule, and a transformation that calls the rule.
_CUSTOM_RULES: dict[str, tuple[str, Callable[..., Tree]]] = {
    "custom_jvp_call": ("jvp_jaxpr_fun", _derivative),
    "custom_vjp_call": ("bwd", functools.partial(_derivative, backward=True)),
    "custom_vmap_call": ("rule", _batch),
}


def _custom_rule(equation: JaxprEqn) -> Iterator[str]:
    """A jaxpr leaves such a rule untraced until a sweep or an exact analysis needs it."""
    if equation.primitive.name not in _CUSTOM_RULES:
        return
    parameter, transformed = _CUSTOM_RULES[equation.primitive.name]
    source = getattr(equation.params.get(parameter), "debug_info", None)
    file = Path(getattr(source, "func_filename", None) or "")
    if file.is_relative_to(_JAX_FOLDER) or file.is_relative_to(_OWN_FOLDER):
        return
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(shape_of, equation.invars)]
    try:
        closed = jax.make_jaxpr(functools.partial(transformed, equation))(*shapes)
    except Exception as error:  # a rule that fails has decided no numbers
        yield type(error).__name__
    else:
        yield from _describe(closed, with_rules=False)  # a rule usually calls its own function
