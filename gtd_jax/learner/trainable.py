"""Which leaves of a network's pytree are weights. Learning never touches the others."""

import re
import sys

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from gtd_jax.learner.network import Network
from gtd_jax.learner.recurrence import is_carry
from gtd_jax.tracing.dtypes import is_key
from gtd_jax.tracing.types import Array, Tree


def _is_nnx_buffer(node: Tree) -> bool:
    """NNX declares by a variable's type whether it is learned."""
    nnx = sys.modules.get("flax.nnx")  # without it, nobody can have made one of its variables
    return nnx is not None and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)


def _outside_batch_stats(path: str) -> bool:
    return "batch_stats" not in path.split("/")


def trainable(tree: Tree, network: Network | None) -> Tree:
    """The tree with None for every leaf that is not a weight."""
    is_learned = (network and network.trainable) or _outside_batch_stats
    paths = []

    def weight_or_none(keys: jax.tree_util.KeyPath, leaf: Tree) -> Tree:
        if _is_nnx_buffer(leaf):
            return jax.tree.map(lambda _: None, leaf)
        if (
            is_carry(leaf)
            or is_key(leaf)
            or not jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        ):
            return None
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        if keys and not is_learned(path):  # a bare array, such as a head, has no path to ask about
            return None
        paths.append(path)
        return leaf

    weights = jax.tree.map_with_path(
        weight_or_none, tree, is_leaf=lambda node: _is_nnx_buffer(node) or is_carry(node)
    )
    if network and not network.trainable:
        _refuse_collections(network, paths)
    elif network and not paths:
        raise ValueError(
            f"the trainable of {network.name} leaves nothing to learn. It gets each array's path, "
            'such as "params/Dense_0/kernel", and must be true for the weights'
        )
    return weights


def _refuse_collections(network: Network, paths: list[str]) -> None:
    """Refuses what lies beside "params", since it may be Flax's constants or further weights."""
    parents = {found[1] for path in paths if (found := re.match(r"(|.*?/)params/", path))}
    for parent in parents:
        for path in paths:
            if re.match(rf"{re.escape(parent)}(?!params/)[^/]+/", path):
                raise ValueError(
                    f"{network.name} does not say whether {path}, beside {parent}params, "
                    "is learned. For a Flax module, write gtd.networks.from_linen(module). Or give "
                    f"gtd.Network trainable=lambda path: path.startswith('{parent}params/'), or "
                    "trainable=lambda path: True to learn it too"
                )


def with_trainable(tree: Tree, weights: Tree) -> Tree:
    """The tree with other weights, which have the structure of `trainable(tree)`."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: node is None or is_carry(node))
    pairs = zip(leaves, jax.tree.leaves(weights, is_leaf=_is_none), strict=True)
    return jax.tree.unflatten(structure, [old if new is None else new for old, new in pairs])


def _is_none(node: Tree) -> bool:
    return node is None


def zeros_like_weights(tree: Tree, network: Network | None) -> Tree:
    return jax.tree.map(jnp.zeros_like, trainable(tree, network))


def flattened(tree: Tree) -> Array:
    """Joins all of the tree's numbers into one vector. Random keys are left out."""
    return ravel_pytree([leaf for leaf in jax.tree.leaves(tree) if not is_key(leaf)])[0]
