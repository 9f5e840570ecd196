"""Which arrays of a learner's state are weights, and which only remember its experience."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from gtd_jax.exact.maps import LeafIndices, Update, on_arrays
from gtd_jax.problems.finite import markov
from gtd_jax.running.probing import Probe
from gtd_jax.tracing import dependence


class Roles(NamedTuple):
    """The leaves of a learner's state, sorted by what they do while the step sizes are 0.

    Attributes:
        weights: Leaves that do not change, or are computed from leaves that do not.
        traces: Other leaves that depend on the whole past.
        short_memory: The remaining leaves, which the last few transitions decide, such as the last
            discount.
    """

    weights: LeafIndices
    traces: LeafIndices
    short_memory: LeafIndices


@functools.lru_cache(maxsize=256)
def _links(probe: Probe) -> np.ndarray:
    """Gives a matrix [from, to] of whether a leaf's new value is computed from another's old."""
    leaves = jax.tree.leaves(probe.state)
    update = on_arrays(probe, range(len(leaves)))
    closed = jax.make_jaxpr(update)(leaves, leaves, probe.traced_params, probe.transition)
    marks = [1 << index if index < len(leaves) else 0 for index in range(len(closed.in_avals))]
    sources = dependence.of_outputs(closed, marks)
    return np.array([[bool(mark & source) for source in sources] for mark in marks[: len(leaves)]])


def roles_of(update: Update) -> Roles | None:
    """Sorts the leaves by role. Returns None if θ still moves with these step sizes at 0."""
    kinds = np.arange(len(update.kinds.state))
    points = np.random.RandomState(0).uniform(0.5, 1, (len(kinds), len(update.blocks)))
    moved = (update.step(kinds, points) != points).any(axis=0)
    links = _links(update.probe)
    still = ~np.isin(np.arange(len(links)), update.blocks[moved])
    if not still[update.theta]:
        return None
    weights = markov.reachable(links, still)
    cyclic = np.array([markov.reachable(links, row)[index] for index, row in enumerate(links)])
    traces = markov.reachable(links, cyclic) & ~weights
    masks = weights, traces, ~weights & ~traces
    return Roles._make(tuple(np.flatnonzero(mask).tolist()) for mask in masks)
