"""Which leaves of a network's pytree are weights. Learning never touches the others."""

import sys
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from gtd_jax.tracing.dtypes import as_floats, is_float, is_key
from gtd_jax.tracing.types import Array, Tree


def _is_nnx_buffer(node: Tree) -> bool:
    nnx = sys.modules.get("flax.nnx")  # without it, nobody can have made one of its variables
    return nnx is not None and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)


def _is_flax_variables(node: Tree) -> bool:
    return isinstance(node, Mapping) and isinstance(node.get("params"), Mapping)


def _are_weights(tree: Tree) -> list[bool]:
    """Says for each leaf whether it is a weight."""
    if _is_nnx_buffer(tree):
        return [False] * len(jax.tree.leaves(tree))
    if jax.tree_util.all_leaves([tree]):
        return [not is_key(tree) and jnp.issubdtype(jnp.result_type(tree), jnp.floating)]
    flags = []
    for (key,), child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        # Flax keeps batch statistics and its other collections beside "params".
        collection = _is_flax_variables(tree) and isinstance(child, Mapping) and key.key != "params"
        flags += [flag and not collection for flag in _are_weights(child)]
    return flags


def trainable(tree: Tree) -> Tree:
    """The tree with None for every leaf that is not a weight."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, _are_weights(tree), strict=True)
    return jax.tree.unflatten(structure, [leaf if is_weight else None for leaf, is_weight in pairs])


def with_trainable(tree: Tree, weights: Tree) -> Tree:
    """The tree with other weights, which have the structure of `trainable(tree)`."""
    leaves, structure = jax.tree.flatten(tree)
    new_weights, pairs = (
        iter(jax.tree.leaves(weights)),
        zip(leaves, _are_weights(tree), strict=True),
    )
    return jax.tree.unflatten(
        structure, [next(new_weights) if flag else leaf for leaf, flag in pairs]
    )


def zeros_like_weights(tree: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, trainable(tree))


def as_network_weights(tree: Tree) -> Tree:
    """Widens the weights of a caller's pytree to 32 bits, since fewer lose every small step.

    Integer arrays beside floats are indices or masks. Without any floats they are the weights.
    """
    no_floats = not any(_are_weights(tree))

    def converted(leaf: Array) -> Array:
        if is_key(leaf):
            return leaf
        array = as_floats(leaf) if no_floats or type(leaf) is int else jnp.asarray(leaf)
        narrow = is_float(array) and array.dtype.itemsize < 4
        return array.astype(jnp.float32) if narrow else array

    return jax.tree.map(converted, tree)


def flattened(tree: Tree) -> Array:
    """Joins all of the tree's numbers into one vector. Random keys are left out."""
    return ravel_pytree([leaf for leaf in jax.tree.leaves(tree) if not is_key(leaf)])[0]
