"""An update on a flat state, and its affine maps, found by differentiating it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from gtd_jax.exact.chain import Kinds
from gtd_jax.learner.algorithm import LearnerState
from gtd_jax.learner.sparse import densify
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.acting import Outcome
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.running.adapters import Adapter, Example, TracedParams
from gtd_jax.running.probing import Probe
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.dependence import depends_on
from gtd_jax.tracing.dtypes import is_float
from gtd_jax.tracing.flags import BRIEF
from gtd_jax.tracing.programs import jit_recent
from gtd_jax.tracing.types import Array, Scalar, Tree

LeafIndices: TypeAlias = tuple[int, ...]  # positions in `jax.tree.leaves(state)`
MISFIT = 1e-9
_TRIAL_SIZES = np.array([1e-30, 1e-3, 1, 1e3, 1e6, 1e9, 1e30])
_FAR = 2.0**150  # A difference over this distance is not lost beside a reward in any unit.


class NotAffine(ValueError):
    def __init__(self, adapter: Adapter):
        super().__init__(
            f"the update of {adapter.name} is not affine in its weights and in its traces, "
            "so it has no exact analysis. Clipping, adaptive or decaying steps and least squares "
            "all have that effect; sample them with gtd.sweep"
        )


class Maps(NamedTuple):
    """Affine maps [kinds, d + 1, d + 1], which act on d entries of the state followed by a 1."""

    values: np.ndarray
    slopes: np.ndarray  # their derivatives with respect to a common scale on the step sizes


@dataclasses.dataclass(frozen=True)
class Update:
    """A learner's step on each kind of transition, at one setting. z is its state as a vector.

    Attributes:
        probe: The learner, fitted to the problem.
        problem: The problem whose tables `kinds` index.
        kinds: The distinct transitions.
        traced_params: The setting.
        step_sizes: The hyper-parameters that are taken to be 0.
    """

    probe: Probe
    problem: FiniteProblem
    kinds: Kinds
    traced_params: TracedParams
    step_sizes: Sequence[str] = ()

    @functools.cached_property
    def blocks(self) -> np.ndarray:
        """For each entry of z, the index of the state's leaf that it belongs to."""
        sizes = [leaf.size for leaf in jax.tree.leaves(self.probe.state)]
        return np.repeat(range(len(sizes)), sizes)

    @functools.cached_property
    def theta(self) -> int:
        """The index of θ among the state's leaves."""
        leaves, structure = jax.tree.flatten(self.probe.state)
        return jax.tree.unflatten(structure, range(len(leaves))).theta

    @functools.cached_property
    def start(self) -> np.ndarray:
        """The initial z."""
        return np.asarray(
            _start(self.probe.adapter, self.traced_params, self.problem.initial_weights)
        )

    def indices(self, arrays: LeafIndices) -> np.ndarray:
        """Gives the indices in z of the entries of these leaves."""
        return np.flatnonzero(np.isin(self.blocks, arrays))

    def _arguments(self, kinds: np.ndarray, points: np.ndarray) -> tuple[Any, ...]:
        # Padding to a power of two leaves few shapes to compile.
        padded = np.arange(1 << (len(kinds) - 1).bit_length()) % len(kinds)
        chosen = jax.tree.map(lambda column: column[kinds[padded]], self.kinds)
        scaled = {name: name in self.step_sizes for name in self.traced_params}
        return self.problem, self.traced_params, scaled, chosen, points[padded]

    def step(self, kinds: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Applies each kind of transition to the z in the same row of `points`."""
        next_points = _step(self.probe.adapter, *self._arguments(kinds, points))
        return np.asarray(next_points)[: len(kinds)]

    def maps(self, arrays: LeafIndices, kinds: np.ndarray, points: np.ndarray) -> Maps:
        """Gives `step` as affine maps of some leaves, with the others held at `points`."""
        adapter = self.probe.adapter
        indices = tuple(self.indices(arrays).tolist())
        if not is_affine(self.probe, arrays):
            raise NotAffine(adapter)
        # `stop_gradient` hides part of an affine map from autodiff, but not from differences.
        for by_differences in (False, True):
            maps, misfit = _maps(adapter, indices, by_differences, *self._arguments(kinds, points))
            if misfit < MISFIT:
                return Maps._make(np.asarray(stacked)[: len(kinds)] for stacked in maps)
        raise NotAffine(adapter)


def on_arrays(probe: Probe, arrays: Sequence[int]) -> Callable[..., list[Array]]:
    """Rewrites the update as a function of some of the state's leaves, for differentiation.

    The result is `(selected leaves, all leaves, traced_params, transition) -> all new leaves`.
    """
    structure = jax.tree.structure(probe.state)

    def update(
        selected: list[Array], all_leaves: list[Array], traced_params: TracedParams, t: Transition
    ) -> list[Array]:
        leaves = dict(enumerate(all_leaves)) | dict(zip(arrays, selected, strict=True))
        state = jax.tree.unflatten(structure, leaves.values())
        return jax.tree.leaves(_update(probe.adapter, traced_params, state, t))

    return update


@functools.lru_cache(maxsize=1024)
def is_affine(probe: Probe, arrays: LeafIndices) -> bool:
    """Whether the Jacobian of these leaves, new against old, does not depend on their values."""
    all_leaves = jax.tree.leaves(probe.state)
    update = on_arrays(probe, arrays)

    def tangent(point: list[Array], direction: list[Array], *other_arguments: Tree) -> list[Array]:
        _, changes = jax.jvp(
            lambda leaves: update(leaves, *other_arguments), (point,), (direction,)
        )
        return [changes[number] for number in arrays]

    selected = [all_leaves[number] for number in arrays]
    floats = all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in all_leaves)
    return floats and not depends_on(
        tangent,
        selected,
        selected,
        all_leaves,
        probe.traced_params,
        probe.transition,
    )


def _first_state(adapter: Adapter, traced_params: TracedParams, weights: Array) -> Tree:
    return call_with_copies(adapter.first_state, traced_params, Example(None, weights))


def _update(adapter: Adapter, traced_params: TracedParams, state: Tree, t: Transition) -> Tree:
    return call_with_copies(adapter.update, adapter.params(traced_params), state, t)


def _flat(
    adapter: Adapter, traced_params: TracedParams, weights: Array
) -> tuple[Array, Callable[[Array], LearnerState]]:
    return ravel_pytree(
        jax.tree.map(
            lambda leaf: jnp.asarray(leaf, float), _first_state(adapter, traced_params, weights)
        )
    )


@jit_recent(0, compiler_options=BRIEF)
def _start(adapter: Adapter, traced_params: TracedParams, weights: Array) -> Array:
    return _flat(adapter, traced_params, weights)[0]


def _one_step(
    adapter: Adapter, problem: FiniteProblem, traced_params: TracedParams, scaled: dict[str, bool]
) -> Callable[[Scalar, Kinds, Array], Array]:
    """Builds the function `(scale of the step sizes, kind, z) -> next z`."""
    unravel = _flat(adapter, traced_params, problem.initial_weights)[1]

    def update(scale: Scalar, kind: Kinds, z: Array) -> Array:
        outcome = problem.outcome(kind.state, kind.action, kind.outcome)
        sample: Array | Outcome = kind.other_action
        if problem.values == "state":
            sample = problem.outcome(kind.state, kind.other_action, kind.other_outcome)
        t = problem.transition(kind.state, kind.action, outcome, sample, kind.truncated)
        scaled_params = {
            name: jnp.where(scaled[name], scale * value, value) if is_float(value) else value
            for name, value in traced_params.items()
        }
        return ravel_pytree(_update(adapter, scaled_params, unravel(z), densify(t)))[0]

    return update


@jit_recent(0, compiler_options=BRIEF)
def _step(
    adapter: Adapter,
    problem: FiniteProblem,
    traced_params: TracedParams,
    scaled: dict[str, bool],
    kinds: Kinds,
    points: Array,
) -> Array:
    update = _one_step(adapter, problem, traced_params, scaled)
    return jax.vmap(functools.partial(update, 0.0))(kinds, points)


@jit_recent(0, 1, 2, compiler_options=BRIEF)
def _maps(
    adapter: Adapter,
    indices: tuple[int, ...],
    by_differences: bool,
    problem: FiniteProblem,
    traced_params: TracedParams,
    scaled: dict[str, bool],
    kinds: Kinds,
    points: Array,
) -> tuple[tuple[Array, Array], Array]:
    """Computes the fields of `Maps`, and their largest relative error on some trial states."""
    step = _one_step(adapter, problem, traced_params, scaled)
    size = len(indices)
    index = np.array(indices)
    # A sign or a rounding has derivative 0, so the maps are also tried on states of every size.
    trials = _TRIAL_SIZES[:, None] * np.random.RandomState(0).normal(size=(len(_TRIAL_SIZES), size))

    def affine_map(kind: Kinds, z: Array, scale: Scalar) -> tuple[Array, Array]:
        def update(entries: Array) -> Array:
            return step(scale, kind, z.at[index].set(entries) if size < len(z) else entries)[index]

        outputs = jax.vmap(update)(
            np.vstack([np.zeros(size), trials, _FAR * np.eye(size)[: size * by_differences]])
        )
        offset, tried, far = jnp.split(outputs, [1, 1 + len(trials)])
        linear = (far - offset).T / _FAR if by_differences else jax.jacfwd(update)(jnp.zeros(size))
        return jnp.vstack([jnp.hstack([linear, offset.T]), jnp.eye(size + 1)[-1]]), tried

    values, slopes = jax.jvp(
        lambda scale: jax.vmap(affine_map, (0, 0, None))(kinds, points, scale), (0.0,), (1.0,)
    )
    extended = np.column_stack([trials, np.ones(len(trials))])

    def misfit(maps: Array, actual: Array) -> Array:
        gaps = jnp.abs(actual.mT - (maps @ extended.T)[:, :-1]).max(axis=(0, 1))
        return (gaps / jnp.maximum((abs(maps) @ abs(extended).T).max(axis=(0, 1)), 1e-300)).max()

    return (values[0], slopes[0]), jnp.maximum(misfit(*values), misfit(*slopes))
