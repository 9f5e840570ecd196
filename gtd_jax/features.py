"""Features. Most functions here return a jittable map from one observation to its features."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.observations import (
    ActionFeatureMap,
    PartShapes,
    has_parts,
    joined,
    part_shapes,
    unmarked,
)
from gtd_jax.learner.sparse import NOT_FINITE, Features, Sparse, densify
from gtd_jax.numerics.random_bits import scrambled
from gtd_jax.tracing import flags
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.types import Array, Numbers, Tree

__all__ = [
    "dense",
    "fourier",
    "hashed_tile_coding",
    "one_hot",
    "per_action",
    "radial_basis",
    "state_aggregation",
    "table",
    "tile_coding",
]

FeatureMap: TypeAlias = Callable[[Any], Features]
Corner: TypeAlias = Numbers | Mapping[str, Tree]
_MOST_FEATURES = 2**26
_LARGEST_DENSE_TABLE = 128
_UNBOUNDED = 1e30  # Gymnasium and gymnax write "no bound" as float32's largest number, 3.4e38


@dataclasses.dataclass(frozen=True, eq=False)
class _Box:
    """The range of each of an observation's numbers, and the names of its parts if it has any."""

    low: np.ndarray
    high: np.ndarray
    layout: PartShapes

    @classmethod
    def between(cls, lowest: Corner, highest: Corner) -> "_Box":
        layout = part_shapes(lowest) if isinstance(lowest, Mapping) else ()
        if layout != (part_shapes(highest) if isinstance(highest, Mapping) else ()):
            raise ValueError("low and high must have parts of the same names and shapes")
        if layout:
            with jax.core.eval_context(), jax.enable_x64(True):
                lowest, highest = joined(lowest), joined(highest)
        low = np.ravel(inputs.numbers("low", lowest))
        high = inputs.shaped("high", np.ravel(inputs.numbers("high", highest)), low.shape)
        inputs.refuse("high", high, high <= low, "must be above low")
        for name, bound in {"low": low, "high": high}.items():
            rule = "must be the range that observations really have, and no stand-in for no bound"
            inputs.refuse(name, bound, np.abs(bound) > _UNBOUNDED, rule)
        box = cls(low, high, layout)
        rule = "is too close to low for float32; centre the observations"
        inputs.refuse("high", high, high - low < 256 * box.spacing, rule)
        return box

    @property
    def spacing(self) -> np.ndarray:
        """The widest gap between float32 numbers in the box, [d]."""
        return np.spacing(np.float32(np.maximum(-self.low, self.high)))

    def point(self, observation: Tree) -> Array:
        """Returns the numbers, in float32, so that x64 cannot move them into another tile."""
        if self.layout and not part_shapes(observation):
            raise ValueError("low and high have named parts, so an observation must have them too")
        if isinstance(observation, Mapping) and not self.layout:
            raise ValueError(
                f"an observation has the named parts {list(observation)}, so low and high must be "
                "dicts with those keys"
            )
        numbers = joined(observation, self.layout) if has_parts(observation) else observation
        point = jnp.ravel(jnp.asarray(numbers, jnp.float32))
        if point.shape != self.low.shape:
            raise ValueError(
                f"an observation has {len(point)} numbers, but low has {len(self.low)}"
            )
        return point

    def scaled(self, observation: Tree) -> Array:
        """Maps an observation onto [0, 1]ᵈ, and clips what is outside."""
        shifted = self.point(observation) - np.float32(self.low)
        return jnp.clip(shifted / np.float32(self.high - self.low), 0, 1).astype(float)

    def position(self, point: Array, counts: list[int], tilings: int) -> Array:
        """Counts how far a point lies from `low`, in whole steps of 1/tilings of a tile, [d].

        Every compiler must find the same tile. So there is no division, no product feeds a sum, and
        the clip keeps the caller's arithmetic from being merged with this.
        """
        last = (np.array(counts) - 1) * tilings
        per_unit = (last + 1) / (self.high - self.low)
        # A point that only rounding puts below an edge, such as 0.7 in float32, counts as on it.
        origin = np.float32(self.low - np.minimum(4 * self.spacing, 1 / (64 * per_unit)))
        factor = np.nextafter(np.float32(per_unit), np.float32(np.inf))
        distance = jnp.clip(point, origin, np.float32(self.high)) - origin
        return jnp.clip((distance * factor).astype(jnp.int32), 0, np.int32(last)).astype(jnp.uint32)


def _active(indices: Array, point: Array, size: int) -> Sparse:
    """Features that are 1 at the indices. A point with NaN lies in no tile, so it gives NaN."""
    value = jnp.where(jnp.isnan(point).any(), jnp.nan, jnp.ones(()))
    return Sparse(indices.astype(jnp.int32).ravel(), jnp.full(indices.size, value), size)


def _per_dimension(name: str, value: Numbers, dimensions: int) -> list[int]:
    counts = inputs.shaped(name, inputs.numbers(name, value), (), (dimensions,))
    return [inputs.count(name, count.item()) for count in np.broadcast_to(counts, dimensions)]


def _size(name: str, count: int) -> int:
    if count > _MOST_FEATURES:
        raise ValueError(f"{count:,} features would take too much memory; lower {name}")
    return count


def _lattice(name: str, counts: list[int]) -> np.ndarray:
    """Lists every point whose coordinates are whole numbers below `counts`, [∏counts, d]."""
    size = _size(name, math.prod(counts))
    fits_memory(16 * size * len(counts), f"{size:,} features", f"Lower {name}")
    return np.indices(counts, float).reshape(len(counts), -1).T


def tile_coding(low: Corner, high: Corner, *, tiles: Numbers = 8, tilings: int = 8) -> FeatureMap:
    """Builds tile coding: overlapping grids on a box, with one active feature in each grid.

    The grids are offset by odd multiples of a fraction of a tile, so that they do not line up along
    diagonals. A point on an edge lies in the upper tile, and NaN gives NaN features.

    Args:
        low: The lower bound of each of an observation's d numbers, [d], or a dict for a dict.
        high: The upper bounds, [d]. An observation outside the box is clipped to it.
        tiles: How many tiles a grid has along each dimension: one number, or [d].
        tilings: How many grids there are.

    Returns:
        A jittable map from one observation to `Sparse` features of length tilings · ∏tiles.
        `tilings` of them are 1, and the others are 0.

    Raises:
        ValueError: If the bounds are not finite, differ in length, exceed 10³⁰ in magnitude, or are
            too close together for float32, or if `high` is not above `low`. If `tiles` or `tilings`
            is not a positive integer, or there would be over 2²⁶ features. The map raises it for an
            observation that does not have d numbers.

    Examples:
        >>> import gtd_jax as gtd
        >>> phi = gtd.features.tile_coding([0, 0], [1, 1], tiles=4, tilings=8)([0.3, 0.6])
        >>> phi.shape, phi.indices.shape
        ((128,), (8,))
    """
    box = _Box.between(low, high)
    dimensions = len(box.low)
    counts = _per_dimension("tiles", tiles, dimensions)
    tilings = inputs.count("tilings", tilings)
    size = _size("tiles", tilings * math.prod(counts))
    offsets = np.uint32(np.outer(range(tilings), 2 * np.arange(dimensions) + 1) % tilings)
    strides = np.cumprod([1, *counts[:-1]]).astype(np.uint32)
    first = np.uint32(np.arange(tilings) * (size // tilings))

    @flags.with_plain_arithmetic
    def features(observation: Tree) -> Sparse:
        point = box.point(observation)
        cells = lax.div(box.position(point, counts, tilings) + offsets, np.uint32(tilings))
        return _active(first + (cells * strides).sum(-1, dtype=jnp.uint32), point, size)

    return features


def hashed_tile_coding(
    low: Corner,
    high: Corner,
    *,
    size: int = 4096,
    tiles: Numbers = 8,
    tilings: int = 8,
    groups: Sequence[int | Sequence[int]] | None = None,
) -> FeatureMap:
    """Builds tile coding for many sensors, whose tiles are hashed into a fixed number of features.

    Tiles that share a feature share its weight, so choose a `size` of several times the number of
    tiles that are visited. An observation outside the box is clipped to it.

    Args:
        low: The lowest value of each sensor, [d]. Those of a dict are numbered by its sorted keys.
        high: The highest value of each sensor, [d].
        size: The number of features.
        tiles: How many tiles a tiling has along each sensor: one number, or [d].
        tilings: How many offset tilings each group gets.
        groups: Lists of the sensors that are tiled together, such as `[[0], [1], [0, 1]]`.
            Default: each sensor alone, since a grid over many would never meet a tile twice.

    Returns:
        A function from an observation to `Sparse` features, with one active for each group and
        tiling.

    Raises:
        ValueError: If the box is empty or unbounded, or a group names a sensor that is not there.

    Examples:
        >>> import gtd_jax as gtd, numpy as np
        >>> features = gtd.features.hashed_tile_coding(np.zeros(50), np.ones(50), tilings=4)
        >>> phi = features(np.full(50, 0.3))
        >>> phi.size, len(phi.indices)
        (4096, 200)
    """
    box = _Box.between(low, high)
    dimensions = len(box.low)
    counts = _per_dimension("tiles", tiles, dimensions)
    tilings = inputs.count("tilings", tilings)
    size = _size("size", inputs.count("size", size))
    listed = [
        [inputs.count("a sensor in groups", i, 0, dimensions - 1) for i in np.ravel(group).tolist()]
        for group in (range(dimensions) if groups is None else groups)
    ]
    if not (listed and all(listed)):
        raise ValueError(f"groups must be lists of sensors, got {groups!r}")
    # Shorter groups repeat their sensors. Axes are [place in a group, group, tiling].
    sensors = np.array([np.resize(group, max(map(len, listed))) for group in listed]).T[:, :, None]
    place = np.arange(len(sensors))[:, None, None] % np.array(list(map(len, listed)))[:, None]
    offsets = np.uint32((2 * place + 1) * np.arange(tilings) % tilings)
    inputs.count("tiles times tilings", max(counts) * tilings)
    salt = np.arange(len(listed) * tilings, dtype=np.uint32).reshape(-1, tilings)

    @flags.with_plain_arithmetic
    def features(observation: Tree) -> Sparse:
        point = box.point(observation)
        cells = lax.div(box.position(point, counts, tilings)[sensors] + offsets, np.uint32(tilings))
        hashed = scrambled(salt + np.uint32(1))
        for cell in cells:
            hashed = scrambled(hashed + cell)
        return _active(hashed % np.uint32(size), point, size)

    return features


def fourier(low: Corner, high: Corner, *, order: int = 3) -> FeatureMap:
    """Builds the Fourier basis: cos(π c·x) for every c in {0, ..., order}ᵈ.

    Here x is the observation, scaled to the unit box.

    Args:
        low: The lower bound of each of an observation's d numbers, [d], or a dict for a dict.
        high: The upper bounds, [d]. An observation outside the box is clipped to it.
        order: The highest frequency along each dimension.

    Returns:
        A jittable map from one observation to an array of shape [(order + 1)ᵈ].

    Raises:
        ValueError: If the bounds are not finite, differ in length, exceed 10³⁰ in magnitude, or are
            too close together for float32, or if `high` is not above `low`. If `order` is negative
            or not an integer, or the features would take too much memory. The map raises it for an
            observation that does not have d numbers.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.features.fourier([0, 0], [1, 1], order=3)([0.3, 0.6]).shape
        (16,)
    """
    box = _Box.between(low, high)
    dimensions = len(box.low)
    frequencies = _lattice("order", [inputs.count("order", order, least=0) + 1] * dimensions)

    @flags.with_plain_arithmetic
    def features(observation: Tree) -> Array:
        point = box.scaled(observation)
        return call_with_copies(lambda: jnp.cos(jnp.pi * (frequencies * point).sum(-1)))

    return features


def radial_basis(
    low: Corner, high: Corner, *, centres: Numbers = 5, width: float = 1.0
) -> FeatureMap:
    """Builds radial basis functions: Gaussians whose centres form a grid over a box.

    Args:
        low: The lower bound of each of an observation's d numbers, [d], or a dict for a dict.
        high: The upper bounds, [d]. An observation outside the box is clipped to it.
        centres: How many centres lie along each dimension: one number, or [d]. They reach from
            `low` to `high`, and a single one lies in the middle.
        width: The Gaussians' σ, in units of the grid's spacing.

    Returns:
        A jittable map from one observation to an array of shape [∏centres]. A feature is 1 at its
        centre.

    Raises:
        ValueError: If the bounds are not finite, differ in length, exceed 10³⁰ in magnitude, or are
            too close together for float32, or if `high` is not above `low`. If `centres` is not a
            positive integer, `width` is not positive, or the features would take too much memory.
            The map raises it for an observation that does not have d numbers.

    Examples:
        >>> import gtd_jax as gtd
        >>> phi = gtd.features.radial_basis([0], [1], centres=3)([0.5])
        >>> [round(value, 2) for value in phi.tolist()]
        [0.61, 1.0, 0.61]
    """
    box = _Box.between(low, high)
    dimensions = len(box.low)
    counts = _per_dimension("centres", centres, dimensions)
    gaps = np.array(counts) - 1
    grid = np.where(gaps, _lattice("centres", counts) / np.maximum(gaps, 1), 0.5)
    sigma = inputs.positive("width", width) / np.maximum(gaps, 1)

    @flags.with_plain_arithmetic
    def features(observation: Tree) -> Array:
        point = box.scaled(observation)
        return call_with_copies(lambda: jnp.exp(-0.5 * (((point - grid) / sigma) ** 2).sum(-1)))

    return features


def state_aggregation(groups: Numbers) -> FeatureMap:
    """Builds features for numbered states, with one feature for each group of states.

    Args:
        groups: The group of each state, [S] whole numbers from 0.

    Returns:
        A jittable map from a state's number to one-hot `Sparse` features of length max(groups) + 1.

    Raises:
        ValueError: If `groups` is not one non-negative whole number per state. The map raises it
            for a state that has no group. Under `jit` it cannot, so it gives NaN features, which
            runs refuse.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.features.state_aggregation([0, 0, 1, 1])(2).dense().tolist()
        [0.0, 1.0]
    """
    table = inputs.non_negative("groups", groups)
    if table.ndim != 1 or not table.size or (table % 1).any():
        raise ValueError(f"groups must hold one whole number per state, got {groups!r}")
    group_of = table.astype(np.int32)
    size = int(table.max()) + 1

    @flags.with_plain_arithmetic
    def features(observation: Tree) -> Sparse:
        state = jnp.asarray(observation).reshape(1)
        index = jnp.clip(state.astype(jnp.int32), 0, len(group_of) - 1)
        if not isinstance(has_group := index == state, jax.core.Tracer) and not has_group:
            raise ValueError(f"state {state[0]} is outside the {len(group_of)} that have a group")
        return Sparse(
            jnp.asarray(group_of)[index], jnp.where(has_group, jnp.ones(1), jnp.nan), size
        )

    return features


def per_action(features: FeatureMap, actions: int) -> FeatureMap:
    """Turns state features into action features, with a separate block of weights for each action.

    Args:
        features: A map from one observation to n features.
        actions: The number of actions, A.

    Returns:
        A map from one observation to features of shape [A, A·n]. Row a has the state's features in
        block a, and 0 elsewhere. They are `Sparse` if the state's features are.

    Raises:
        ValueError: If `features` cannot be called, or `actions` is not a positive integer.

    Examples:
        >>> import gtd_jax as gtd
        >>> features = gtd.features.per_action(gtd.features.fourier([0], [1], order=3), actions=2)
        >>> features([0.5]).shape
        (2, 8)
    """
    features = inputs.function("features", features)
    actions = inputs.count("actions", actions)

    @flags.with_plain_arithmetic
    def blocks(observation: Tree) -> Features:
        phi = features(observation)
        if not isinstance(phi, Sparse):
            return (jnp.eye(actions)[:, :, None] * phi).reshape(actions, -1)
        indices = phi.indices + phi.size * np.arange(actions, dtype=np.int32)[:, None]
        return Sparse(indices, jnp.broadcast_to(phi.values, indices.shape), actions * phi.size)

    return ActionFeatureMap(blocks)


def dense(features: FeatureMap) -> FeatureMap:
    """Makes a feature map return plain arrays in place of `Sparse` features.

    Args:
        features: A map from one observation to its features.

    Returns:
        A map to the same features, as an array of the same shape.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.features.dense(gtd.features.state_aggregation([0, 0, 1]))(0).tolist()
        [1.0, 0.0]
    """

    def in_full(observation: Tree) -> Features:
        return densify(features(observation))

    return ActionFeatureMap(in_full) if isinstance(features, ActionFeatureMap) else in_full


def _is_column(node: Tree) -> bool:
    return not isinstance(node, Mapping)


def table(features: FeatureMap, observations: Numbers | Mapping[str, Tree]) -> Features:
    """Tabulates a feature map over the states of a finite problem.

    Args:
        features: A jittable map from one observation to its features.
        observations: The observation of each of S states, stacked along the first axis, or a dict
            of such arrays.

    Returns:
        The features of every state, [S, n], or [S, A, n] for action features. They are `Sparse` if
        the map's are.

    Raises:
        ValueError: If a feature is not finite. This is not checked under `jit`.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.features.table(gtd.features.state_aggregation([0, 0, 1]), [0, 1, 2]).shape
        (3, 2)
    """
    stacked = dict(observations) if isinstance(observations, Mapping) else observations
    rows = unmarked(jax.vmap(features)(jax.tree.map(jnp.asarray, stacked, is_leaf=_is_column)))
    values = rows.values if isinstance(rows, Sparse) else rows
    if not isinstance(values, jax.core.Tracer):
        inputs.refuse("features", values, ~np.isfinite(values), f"must be finite ({NOT_FINITE})")
    return rows


def one_hot(states: int, actions: int | None = None) -> Features:
    """Builds the table of tabular features, with one feature per state or per state and action.

    Args:
        states: The number of states, S.
        actions: The number of actions, A, for action features.

    Returns:
        A table of shape [S, S], or [S, A, S·A] with `actions`. It is a NumPy array for up to 128
        features, and `Sparse` for more.

    Raises:
        ValueError: If a count is not a positive integer, or the table would not fit in memory.

    Examples:
        >>> import gtd_jax as gtd
        >>> gtd.features.one_hot(3).shape, gtd.features.one_hot(3, actions=2).shape
        ((3, 3), (3, 2, 6))
    """
    shape = [inputs.count("states", states)]
    shape += [] if actions is None else [inputs.count("actions", actions)]
    size = math.prod(shape)
    if size <= _LARGEST_DENSE_TABLE:
        return np.eye(size).reshape(*shape, size)
    fits_memory(12 * size, f"{size:,} features", "Lower states")
    return Sparse(np.arange(size, dtype=np.int32).reshape(*shape, 1), np.ones((*shape, 1)), size)
