"""Finds the numbers in a pytree that are held as two arrays, a total and a small correction."""

from typing import NamedTuple

import jax

from gtd_jax.numerics.pairs import Pair
from gtd_jax.numerics.sums import Sum

_SIGNS = {Sum: -1, Pair: 1}  # a new kind of compensated number belongs here


class Compensated(NamedTuple):
    """The number `total + sign * correction`, by the places of those two among the leaves."""

    total: int
    correction: int
    sign: int


def compensated_leaves(structure: jax.tree_util.PyTreeDef) -> list[Compensated]:
    numbered = structure.unflatten(range(structure.num_leaves))
    nodes = jax.tree.leaves(numbered, is_leaf=lambda node: type(node) in _SIGNS)
    found = (node for node in nodes if type(node) in _SIGNS)
    return [Compensated(node[0], node[1], _SIGNS[type(node)]) for node in found]
