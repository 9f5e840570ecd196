"""The shapes and dtypes of pytrees, which a compiled loop must keep from step to step."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gtd_jax.tracing.types import Array, Numbers, Tree

T = TypeVar("T")


def is_key(leaf: Tree) -> bool:
    """Whether a leaf is a typed random key."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_float(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def as_floats(numbers: Numbers) -> Array:
    """A float array, however its numbers were written."""
    array = jnp.asarray(numbers)
    return array if is_float(array) else array.astype(float)


def bytes_of(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def signature(tree: Tree) -> Hashable:
    """What a compiled program knows of a pytree: its structure, shapes and dtypes."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def abstract(tree: T) -> T:
    """A pytree without its data, in JAX's present precision."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)),
        tree,
    )


def dtypes_of(tree: Tree) -> tuple[DTypeLike, ...]:
    return tuple(x.dtype if is_key(x) else jnp.result_type(x) for x in jax.tree.leaves(tree))


def cast(tree: T, dtypes: Sequence[DTypeLike]) -> T:
    """The tree with one of `dtypes` for each leaf."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, dtypes, strict=True)
    return jax.tree.unflatten(
        structure, [x if is_key(x) else jnp.asarray(x, dtype) for x, dtype in pairs]
    )


def _kind(leaf: Array) -> int:
    """A higher kind can hold the values of a lower one."""
    kinds = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating
    return next(number for number, kind in enumerate(kinds) if jnp.issubdtype(leaf.dtype, kind))


def settled(step: Callable[[T], T], start: T) -> T:
    """The shapes and dtypes that a state has once a loop of `step` has run for a while.

    A leaf may start as the int 0, and only get floats after several steps. `step` works on shapes.
    """

    def widened(old: Array, new: Array) -> jax.ShapeDtypeStruct:
        if is_key(old) or _kind(new) < _kind(old):
            dtype = old.dtype
        elif _kind(new) > _kind(old) or (is_float(new) and not getattr(new, "weak_type", False)):
            dtype = new.dtype
        else:
            dtype = old.dtype if is_float(old) else jnp.promote_types(old.dtype, new.dtype)
        return jax.ShapeDtypeStruct(old.shape, dtype)

    state = start
    for _ in range(len(jax.tree.leaves(start)) + 1):  # a dtype spreads by a leaf a step at least
        previous, state = state, jax.tree.map(widened, state, step(state))
        if dtypes_of(previous) == dtypes_of(state):
            break
    return state


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _RawKey:
    data: Array
    kind: str = dataclasses.field(metadata={"static": True})


def with_raw_keys(tree: T) -> T:
    """Typed keys as plain integers, which NumPy can hold and save."""
    return jax.tree.map(
        lambda x: _RawKey(jax.random.key_data(x), str(jax.random.key_impl(x))) if is_key(x) else x,
        tree,
    )


def with_typed_keys(tree: T) -> T:
    """The inverse of `with_raw_keys`."""
    return jax.tree.map(
        lambda x: jax.random.wrap_key_data(x.data, impl=x.kind) if isinstance(x, _RawKey) else x,
        tree,
        is_leaf=lambda x: isinstance(x, _RawKey),
    )
