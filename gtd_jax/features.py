"""Features. Most functions here return a jittable map from one observation to its features."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.sparse import NOT_FINITE, Features, Sparse, densify
from gtd_jax.tracing import flags
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.types import Array, Numbers, Tree

__all__ = [
    "dense",
    "fourier",
    "one_hot",
    "per_action",
    "radial_basis",
    "state_aggregation",
    "table",
    "tile_coding",
]

FeatureMap: TypeAlias = Callable[[Any], Features]
_MOST_FEATURES = 2**26
_LARGEST_DENSE_TABLE = 128
_UNBOUNDED = 1e30  # Gymnasium and gymnax write "no bound" as float32's largest number, 3.4e38


def _unit_box(lowest: Numbers, highest: Numbers) -> tuple[int, Callable[[Numbers], Array]]:
    """The box's dimension, and a map from it onto [0, 1]ᵈ that clips what lies outside."""
    low = np.ravel(inputs.numbers("low", lowest))
    high = inputs.shaped("high", np.ravel(inputs.numbers("high", highest)), low.shape)
    inputs.refuse("high", high, high <= low, "must be above low")
    for name, bound in {"low": low, "high": high}.items():
        rule = "must be the range that observations really have, and no stand-in for no bound"
        inputs.refuse(name, bound, np.abs(bound) > _UNBOUNDED, rule)
    narrow = high - low < 256 * np.spacing(np.float32(np.maximum(-low, high)))
    inputs.refuse("high", high, narrow, "is too close to low for float32; centre the observations")

    def scale(observation: Numbers) -> Array:
        # float32 always, so that x64 cannot move an observation into another tile
        point = jnp.ravel(jnp.asarray(observation, jnp.float32))
        if point.shape != low.shape:
            raise ValueError(f"an observation has {len(point)} numbers, but low has {len(low)}")
        return jnp.clip((point - np.float32(low)) / np.float32(high - low), 0, 1)

    return len(low), scale


def _per_dimension(name: str, value: Numbers, dimensions: int) -> list[int]:
    counts = inputs.shaped(name, inputs.numbers(name, value), (), (dimensions,))
    return [inputs.count(name, count.item()) for count in np.broadcast_to(counts, dimensions)]


def _size(name: str, count: int) -> int:
    if count > _MOST_FEATURES:
        raise ValueError(f"{count:,} features would take too much memory; lower {name}")
    return count


def _lattice(name: str, counts: list[int]) -> np.ndarray:
    """Every point of whole numbers below `counts`, [∏counts, d]."""
    size = _size(name, math.prod(counts))
    fits_memory(16 * size * len(counts), f"{size:,} features", f"Lower {name}")
    return np.indices(counts, float).reshape(len(counts), -1).T


def tile_coding(low: Numbers, high: Numbers, *, tiles: Numbers = 8, tilings: int = 8) -> FeatureMap:
    """Overlapping grids on a box: `Sparse` features, tilings · ∏tiles of them, `tilings` on.

    `tiles` is per dimension, one number or [d]. The grids are offset by odd multiples of a
    fraction of a tile, so that they do not line up along diagonals.
    """
    dimensions, scale = _unit_box(low, high)
    counts, tilings = _per_dimension("tiles", tiles, dimensions), inputs.count("tilings", tilings)
    size = _size("tiles", tilings * math.prod(counts))
    offsets = np.outer(range(tilings), 2 * np.arange(dimensions) + 1) % tilings / tilings
    span = np.array(counts) - (tilings - 1) / tilings  # tile widths that the box covers
    strides = np.cumprod([1, *counts[:-1]]).astype(np.int32)
    first = np.arange(tilings, dtype=np.int32) * (size // tilings)

    @flags.with_plain_arithmetic
    def features(observation: Numbers) -> Sparse:
        cell = (scale(observation) * np.float32(span) + np.float32(offsets)).astype(jnp.int32)
        cell = jnp.minimum(cell, np.array(counts, np.int32) - 1)
        return Sparse(first + (cell * strides).sum(-1, dtype=jnp.int32), jnp.ones(tilings), size)

    return features


def fourier(low: Numbers, high: Numbers, *, order: int = 3) -> FeatureMap:
    """cos(π c·x) for every c in {0..order}ᵈ, with x scaled to the unit box: [(order + 1)ᵈ]."""
    dimensions, scale = _unit_box(low, high)
    frequencies = _lattice("order", [inputs.count("order", order, least=0) + 1] * dimensions)

    @flags.with_plain_arithmetic
    def features(observation: Numbers) -> Array:
        point = scale(observation).astype(float)
        return call_with_copies(lambda: jnp.cos(jnp.pi * (frequencies * point).sum(-1)))

    return features


def radial_basis(
    low: Numbers, high: Numbers, *, centres: Numbers = 5, width: float = 1.0
) -> FeatureMap:
    """Gaussians on a grid over a box: [∏centres]. `width` is σ in units of the grid's spacing."""
    dimensions, scale = _unit_box(low, high)
    counts = _per_dimension("centres", centres, dimensions)
    gaps = np.array(counts) - 1
    grid = np.where(gaps, _lattice("centres", counts) / np.maximum(gaps, 1), 0.5)
    sigma = inputs.positive("width", width) / np.maximum(gaps, 1)

    @flags.with_plain_arithmetic
    def features(observation: Numbers) -> Array:
        point = scale(observation).astype(float)
        return call_with_copies(lambda: jnp.exp(-0.5 * (((point - grid) / sigma) ** 2).sum(-1)))

    return features


def state_aggregation(groups: Numbers) -> FeatureMap:
    """One `Sparse` feature per group, for numbered states. `groups` [S] gives each state's.

    A state that has no group is refused. Under `jit` its features are NaN, which runs refuse.
    """
    table = inputs.non_negative("groups", groups)
    if table.ndim != 1 or not table.size or (table % 1).any():
        raise ValueError(f"groups must hold one whole number per state, got {groups!r}")
    group_of, size = table.astype(np.int32), int(table.max()) + 1

    @flags.with_plain_arithmetic
    def features(observation: Numbers) -> Sparse:
        state = jnp.asarray(observation).reshape(1)
        index = jnp.clip(state.astype(jnp.int32), 0, len(group_of) - 1)
        if not isinstance(has_group := index == state, jax.core.Tracer) and not has_group:
            raise ValueError(f"state {state[0]} is outside the {len(group_of)} that have a group")
        return Sparse(
            jnp.asarray(group_of)[index], jnp.where(has_group, jnp.ones(1), jnp.nan), size
        )

    return features


def per_action(features: FeatureMap, actions: int) -> FeatureMap:
    """Action features, [A, A·n], with the state's features in the block of each action."""
    features, actions = inputs.function("features", features), inputs.count("actions", actions)

    @flags.with_plain_arithmetic
    def blocks(observation: Tree) -> Features:
        phi = features(observation)
        if not isinstance(phi, Sparse):
            return (jnp.eye(actions)[:, :, None] * phi).reshape(actions, -1)
        indices = phi.indices + phi.size * np.arange(actions, dtype=np.int32)[:, None]
        return Sparse(indices, jnp.broadcast_to(phi.values, indices.shape), actions * phi.size)

    return blocks


def dense(features: FeatureMap) -> FeatureMap:
    """The same features as plain arrays."""
    return lambda observation: densify(features(observation))


def table(features: FeatureMap, observations: Numbers) -> Features:
    """The features of each of S observations, [S, n] or [S, A, n], for a finite problem."""
    rows = jax.vmap(features)(jnp.asarray(observations))
    if not isinstance(values := getattr(rows, "values", rows), jax.core.Tracer):
        inputs.refuse("features", values, ~np.isfinite(values), f"must be finite ({NOT_FINITE})")
    return rows


def one_hot(states: int, actions: int | None = None) -> Features:
    """The table of tabular features, [S, S] or [S, A, S·A]. A large one is `Sparse`."""
    shape = [inputs.count("states", states)]
    shape += [] if actions is None else [inputs.count("actions", actions)]
    size = math.prod(shape)
    if size <= _LARGEST_DENSE_TABLE:
        return np.eye(size).reshape(*shape, size)
    fits_memory(12 * size, f"{size:,} features", "Lower states")
    return Sparse(np.arange(size, dtype=np.int32).reshape(*shape, 1), np.ones((*shape, 1)), size)
