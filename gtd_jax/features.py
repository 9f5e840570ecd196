"""Features. Most functions here return a jittable map from one observation to its features."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.sparse import Sparse, densify

Features = Callable[[Any], Any]
_MOST_FEATURES = 2**26
_LARGEST_DENSE_TABLE = 128


def _unit_box(low: Any, high: Any) -> tuple[int, Callable[[Any], jax.Array]]:
    """The box's dimension, and a map from it onto [0, 1]ᵈ that clips what lies outside."""
    low = np.ravel(inputs.numbers("low", low))
    high = inputs.shaped("high", np.ravel(inputs.numbers("high", high)), low.shape)
    inputs.refuse("high", high, high <= low, "must be above low")

    def scale(observation: Any) -> jax.Array:
        # float32 always, so that x64 cannot move an observation into another tile
        point = jnp.ravel(jnp.asarray(observation, jnp.float32))
        if point.shape != low.shape:
            raise ValueError(f"an observation has {len(point)} numbers, but low has {len(low)}")
        return jnp.clip((point - np.float32(low)) / np.float32(high - low), 0, 1)

    return len(low), scale


def _per_dimension(name: str, value: Any, dimensions: int) -> list[int]:
    counts = inputs.shaped(name, inputs.numbers(name, value), (), (dimensions,))
    return [inputs.count(name, count.item()) for count in np.broadcast_to(counts, dimensions)]


def _size(name: str, count: int) -> int:
    if count > _MOST_FEATURES:
        raise ValueError(f"{count:,} features would take too much memory; lower {name}")
    return count


def tile_coding(low: Any, high: Any, *, tiles: Any = 8, tilings: int = 8) -> Features:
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

    def features(observation: Any) -> Sparse:
        cell = (scale(observation) * np.float32(span) + np.float32(offsets)).astype(jnp.int32)
        cell = jnp.minimum(cell, np.array(counts, np.int32) - 1)
        return Sparse(first + (cell * strides).sum(-1, dtype=jnp.int32), jnp.ones(tilings), size)

    return features


def fourier(low: Any, high: Any, *, order: int = 3) -> Features:
    """cos(π c·x) for every c in {0..order}ᵈ, with x scaled to the unit box: [(order + 1)ᵈ]."""
    dimensions, scale = _unit_box(low, high)
    _size("order", (inputs.count("order", order, least=0) + 1) ** dimensions)
    waves = np.array(list(itertools.product(range(int(order) + 1), repeat=dimensions)), float)
    return lambda observation: jnp.cos(jnp.pi * (waves * scale(observation).astype(float)).sum(-1))


def radial_basis(low: Any, high: Any, *, centres: Any = 5, width: float = 1.0) -> Features:
    """Gaussians on a grid over a box: [∏centres]. `width` is σ in units of the grid's spacing."""
    dimensions, scale = _unit_box(low, high)
    counts = _per_dimension("centres", centres, dimensions)
    _size("centres", math.prod(counts))
    grid = np.array(
        list(itertools.product(*(np.linspace(0, 1, n) if n > 1 else [0.5] for n in counts)))
    )
    sigma = inputs.positive("width", width) / np.maximum(np.array(counts) - 1, 1)
    return lambda x: jnp.exp(-0.5 * (((scale(x).astype(float) - grid) / sigma) ** 2).sum(-1))


def state_aggregation(groups: Any) -> Features:
    """One `Sparse` feature per group, for numbered states. `groups` [S] gives each state's."""
    groups = inputs.non_negative("groups", groups)
    if groups.ndim != 1 or not groups.size or (groups % 1).any():
        raise ValueError(f"groups must hold one whole number per state, got {groups!r}")
    numbers, size = groups.astype(np.int32), int(groups.max()) + 1
    return lambda state: Sparse(jnp.asarray(numbers)[jnp.ravel(state)], jnp.ones(1), size)


def per_action(features: Features, actions: int) -> Features:
    """Action features, [A, A·n], with the state's features in the block of each action."""
    features, actions = inputs.function("features", features), inputs.count("actions", actions)

    def blocks(observation: Any) -> Any:
        phi = features(observation)
        if not isinstance(phi, Sparse):
            return (jnp.eye(actions)[:, :, None] * phi).reshape(actions, -1)
        indices = phi.indices + phi.size * np.arange(actions, dtype=np.int32)[:, None]
        return Sparse(indices, jnp.broadcast_to(phi.values, indices.shape), actions * phi.size)

    return blocks


def dense(features: Features) -> Features:
    """The same features as plain arrays."""
    return lambda observation: densify(features(observation))


def table(features: Features, observations: Any) -> Any:
    """The features of each of S observations, [S, n] or [S, A, n], for a finite problem."""
    return jax.vmap(features)(jnp.asarray(observations))


def one_hot(states: int, actions: int | None = None) -> Any:
    """The table of tabular features, [S, S] or [S, A, S·A]. A large one is `Sparse`."""
    shape = [inputs.count("states", states)]
    shape += [] if actions is None else [inputs.count("actions", actions)]
    size = math.prod(shape)
    if size <= _LARGEST_DENSE_TABLE:
        return np.eye(size).reshape(*shape, size)
    return Sparse(np.arange(size, dtype=np.int32).reshape(*shape, 1), np.ones((*shape, 1)), size)
