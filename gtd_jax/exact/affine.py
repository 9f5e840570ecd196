"""An algorithm's update as one affine map per transition, found by differentiating it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from gtd_jax.agents import Agent
from gtd_jax.exact.chain import Chain, Kinds, count_kinds, enumerate_steps
from gtd_jax.learner.algorithm import Algorithm, LearnerState
from gtd_jax.learner.sparse import densify
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.acting import Outcome
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.running import fitting
from gtd_jax.running.job import Job, Numeric
from gtd_jax.running.options import Setting
from gtd_jax.running.probing import Findings
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import signature
from gtd_jax.tracing.jaxprs import depends_on
from gtd_jax.tracing.types import Array, Scalar, Tree

_Update = Callable[[Array, Kinds], Array]
_MOST_ENTRIES = 2**26  # of the maps, or of the moments on their way along the edges
_MOST_OPERATIONS = 2 * 10**9  # for one step of the second moments


@dataclasses.dataclass(frozen=True)
class System:
    """A learner on a problem. z is its whole state as a vector of length d, followed by a 1.

    Attributes:
        chain: The sampler.
        maps: [kinds, d + 1, d + 1]. A transition takes z to its map times z.
        drift: [d + 1, d + 1]. The part of E[map] − I that is of first order in the step sizes;
            None if no hyper-parameters act as step sizes.
        start: The initial z.
        theta: Where θ lies in z.
        blocks: [d]. The number of the state's array that each entry comes from.
    """

    chain: Chain
    maps: np.ndarray
    drift: np.ndarray | None
    start: np.ndarray
    theta: np.ndarray
    blocks: np.ndarray


class Linearizer:
    """Checks that an algorithm can be analysed on a problem, and gives its system per setting."""

    def __init__(
        self,
        algorithm: Algorithm,
        setting: Setting,
        problem: object,
        second_moments: bool,
        fitted: dict[Hashable, Findings] | None = None,
    ):
        """`fitted` is a dict in which calls for one algorithm share their work per shape."""
        self.hyper, problem = setting.numeric, fitting.read_problem(problem)
        if not isinstance(problem, FiniteProblem) or problem.predictions:
            raise ValueError(
                f"exact analysis needs a finite problem with one prediction, got {problem!r}"
            )
        if algorithm.seeded:
            cause = "a network's update" if algorithm.network else "an update that draws at random"
            raise ValueError(
                f"exact analysis does not apply to {algorithm.name}: {cause} is no affine map of "
                "the weights. Sweep it, and look at `diverged`"
            )
        if isinstance(algorithm, Agent):
            raise ValueError(
                f"the agent {algorithm.name} is not affine: its policy follows its weights"
            )
        with jax.enable_x64(True), flags.plain_arithmetic():
            fitted, shape = {} if fitted is None else fitted, signature(problem)
            if shape not in fitted:
                fitted[shape] = fitting.fit(algorithm, setting, problem)
            self.findings = fitted[shape]
            fitting.check_meaning(self.findings, problem)
            sampled = _check_structure(self.findings)
        self.problem = problem
        _check_size(self.findings, problem, sampled, second_moments)
        kinds, self.chain = enumerate_steps(problem, sampled)
        self.count = len(kinds.state)
        padded = np.arange(1 << (self.count - 1).bit_length()) % self.count  # few shapes to compile
        self.kinds = jax.tree.map(lambda column: column[padded], kinds)
        weights = self.chain.frequency[self.chain.source] * self.chain.probability
        self.weights = np.bincount(self.chain.kind, weights, len(padded))

    def system(self, **changes: Scalar) -> System:
        """The system at the given params, with some of the numeric ones changed."""
        job, hyper = self.findings.job, self.hyper | {k: np.asarray(v) for k, v in changes.items()}
        with jax.enable_x64(True), flags.plain_arithmetic():
            arguments = self.problem, hyper, self.kinds
            # `stop_gradient` hides part of an affine map from autodiff, but not from differences.
            for by_differences in (False, True):
                maps, misfit, start, theta = jax.device_get(_maps(job, by_differences, *arguments))
                if misfit < 1e-9:
                    break
            else:
                raise _not_affine(job)
            drift = None
            for step_sizes in _subsets(hyper):
                rest, slope = _slope(job, by_differences, *arguments, self.weights, step_sizes)
                if rest == 0:
                    drift = np.asarray(slope)
                    break
        sizes = [leaf.size for leaf in jax.tree.leaves(self.findings.state)]
        blocks = np.repeat(range(len(sizes)), sizes)
        return System(self.chain, maps[: self.count], drift, np.append(start, 1), theta, blocks)


def _subsets(hyper: Numeric) -> Iterator[dict[str, bool]]:
    """Candidates for the step sizes: the fewest hyper-parameters without which nothing moves."""
    names = sorted((k for k, v in hyper.items() if v.dtype.kind == "f"), key=lambda k: k != "alpha")
    for size in range(1, len(names) + 1):
        for chosen in itertools.combinations(names, size):
            yield {name: name in chosen for name in names}


def _not_affine(job: Job) -> ValueError:
    return ValueError(
        f"the update of {job.algorithm.name} is not affine in its state, so it has no exact "
        "analysis. Traces, emphasis, adaptive or decaying steps and least squares all have that "
        "effect; sample them with gtd.sweep"
    )


@functools.lru_cache(maxsize=256)
def _check_structure(findings: Findings) -> bool:
    """Refuse an update whose Jacobian depends on the state. True if it reads a second sample."""
    job, hyper, state, t = findings.job, findings.hyper, findings.state, findings.transition

    def tangent(
        point: LearnerState, direction: LearnerState, hyper: Numeric, t: Transition
    ) -> Tree:
        return jax.jvp(lambda s: job.update(hyper, s, t), (point,), (direction,))[1]

    floats = all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(state))
    if not floats or depends_on(tangent, state, state, hyper, t):
        raise _not_affine(job)
    return findings.reads("next_phi_sampled", "discount_sampled")


def _check_size(
    findings: Findings, problem: FiniteProblem, sampled: bool, second_moments: bool
) -> None:
    width = 1 + sum(leaf.size for leaf in jax.tree.leaves(findings.state))
    kinds = count_kinds(problem, sampled)
    edges = kinds * (problem.time_limit or 1)
    entries = max(edges, (edges if second_moments else 2 * kinds) * width**2)
    if entries > _MOST_ENTRIES or (second_moments and edges * width**3 > _MOST_OPERATIONS):
        clock = ", counting each step up to its time_limit" if problem.time_limit else ""
        raise ValueError(
            f"{problem.name} is too large to analyse exactly: {len(problem.start):,} states, "
            f"{edges:,} transitions{clock}, and {width - 1:,} weights would take "
            f"{8 * entries / 1e9:,.1f} GB of memory and {edges * width**3:.1e} operations a step"
        )


def _vector_update(
    job: Job, problem: FiniteProblem, hyper: Numeric
) -> tuple[_Update, Array, Array]:
    """The update on flat states as a function of (z, kind), the initial z, and θ's place in z."""
    state = job.init(hyper, problem.initial_weights)
    start, unravel = ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, float), state))

    def update(z: Array, kind: Kinds) -> Array:
        outcome = problem.outcome(kind.state, kind.action, kind.outcome)
        sample: Array | Outcome = kind.other_action
        if problem.values == "state":
            sample = problem.outcome(kind.state, kind.other_action, kind.other_outcome)
        t = problem.transition(kind.state, kind.action, outcome, sample, kind.truncated)
        return ravel_pytree(job.update(hyper, unravel(z), densify(t)))[0]

    return update, start, unravel(jnp.arange(len(start), dtype=float)).theta.astype(int)


def _matrices(update: _Update, size: int, by_differences: bool, kinds: Kinds) -> Array:
    def matrix(kind: Kinds) -> Array:
        offset = update(jnp.zeros(size), kind)
        if by_differences:
            linear = (jax.vmap(update, (0, None))(jnp.eye(size), kind) - offset).T
        else:
            linear = jax.jacfwd(update)(jnp.zeros(size), kind)
        return jnp.vstack([jnp.column_stack([linear, offset]), jnp.eye(size + 1)[-1]])

    return jax.vmap(matrix)(kinds)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _maps(
    job: Job, by_differences: bool, problem: FiniteProblem, hyper: Numeric, kinds: Kinds
) -> tuple[Array, ...]:
    update, start, theta = _vector_update(job, problem, hyper)
    maps = _matrices(update, len(start), by_differences, kinds)

    # A sign or a rounding has derivative 0, so the maps are also tried on states of every size.
    def misfit(z: Array) -> Array:
        actual, extended = jax.vmap(update, (None, 0))(z, kinds), jnp.append(z, 1)
        return jnp.abs(actual - (maps @ extended)[:, :-1]).max() / (abs(maps) @ abs(extended)).max()

    scales = 10.0 ** np.arange(-3, 10, 3)[:, None]
    trials = scales * np.random.RandomState(0).normal(size=(len(scales), len(start)))
    return maps, jax.vmap(misfit)(trials).max(), start, theta


@functools.partial(jax.jit, static_argnums=(0, 1))
def _slope(
    job: Job,
    by_differences: bool,
    problem: FiniteProblem,
    hyper: Numeric,
    kinds: Kinds,
    weights: Array,
    scaled: dict[str, bool],
) -> tuple[Array, Array]:
    """With the `scaled` hyper-parameters at 0: the maps' distance from I, and E[map]'s slope."""

    def maps(scale: Scalar) -> Array:
        own = dict(hyper) | {
            k: jnp.where(flag, scale * hyper[k], hyper[k]) for k, flag in scaled.items()
        }
        update, start, _ = _vector_update(job, problem, own)
        return _matrices(update, len(start), by_differences, kinds)

    at_zero, slopes = jax.jvp(maps, (0.0,), (1.0,))
    return jnp.abs(at_zero - jnp.eye(at_zero.shape[-1])).max(), jnp.tensordot(weights, slopes, 1)
