"""A learner on a finite problem, as a linear system."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator

import jax
import numpy as np

from gtd_jax.control.agent import Agent
from gtd_jax.exact import memory
from gtd_jax.exact.chain import MOST_ENTRIES, Chain, count_kinds, enumerate_steps
from gtd_jax.exact.maps import MISFIT, NotAffine, Update, is_affine
from gtd_jax.exact.roles import Roles, roles_of
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.running.adapters import TracedParams
from gtd_jax.running.compatibility import check_meaning, pair, read_problem
from gtd_jax.running.options import Setting
from gtd_jax.running.probing import Probe
from gtd_jax.tracing import flags
from gtd_jax.tracing.dtypes import is_float, signature
from gtd_jax.tracing.types import Scalar

_MOST_OPERATIONS = 2 * 10**9  # for one step of the second moments


@dataclasses.dataclass(frozen=True)
class System:
    """The linear system that a learner follows on a finite problem, at one setting.

    Its state z is the learner's state without the traces, as a vector of length d, followed by a 1.

    Attributes:
        chain: The Markov chain that samples the transitions.
        maps: [kinds, d + 1, d + 1]. A transition takes z to its map times z. None with traces.
        changes: Each recurrent map minus I. With traces, its expectation for small steps.
        drift: [d + 1, d + 1]. The part of E[map] − I that is of first order in the step sizes.
            It is None if no hyper-parameters act as step sizes.
        drift_terms: The same mean as `drift`, but of absolute values. It shows whether an entry of
            the drift is small because its terms cancel, or because its units are small.
        start: The initial z.
        theta: The indices of θ in z.
        trace_radius: The factor by which the second moments of the traces grow per step.
        infinite_mean: Whether the update reads a trace whose mean is infinite. If it does, `drift`
            means nothing.
    """

    chain: Chain
    maps: np.ndarray | None
    changes: np.ndarray
    drift: np.ndarray | None
    drift_terms: np.ndarray | None
    start: np.ndarray
    theta: np.ndarray
    trace_radius: float = 0.0
    infinite_mean: bool = False


class Linearizer:
    """Checks that an algorithm can be analysed on a problem, and gives its system per setting."""

    def __init__(
        self,
        algorithm: Algorithm,
        setting: Setting,
        problem: object,
        second_moments: bool,
        probes: dict[Hashable, Probe] | None = None,
    ):
        """Calls for one algorithm may share `probes`, a cache by problem shape."""
        self.traced_params = setting.traced_params
        problem = read_problem(problem)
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
        if algorithm.has_own_predict and not isinstance(algorithm, Agent):
            raise ValueError(
                f"exact analysis is for values that are θ·φ, but {algorithm.name} has a predict of "
                "its own. Sweep it instead"
            )
        if isinstance(algorithm, Agent):
            raise ValueError(
                f"the agent {algorithm.name} is not affine: its policy follows its weights"
            )
        with jax.enable_x64(True), flags.plain_arithmetic():
            probes = {} if probes is None else probes
            shape = signature(problem)
            if shape not in probes:
                probes[shape] = pair(algorithm, setting, problem)
            self.probe = probes[shape]
            check_meaning(self.probe, problem)
            sampled = _reads_a_second_sample(self.probe)
            self.arrays = tuple(range(len(jax.tree.leaves(self.probe.state))))
            self.has_traces = not is_affine(self.probe, self.arrays)
        if not all(map(is_float, jax.tree.leaves(self.probe.state))):
            raise NotAffine(self.probe.adapter)
        self.problem = problem
        _check_size(self.probe, problem, sampled, second_moments and not self.has_traces)
        self.kinds, self.chain = enumerate_steps(problem, sampled)

    def system(self, **changes: Scalar) -> System:
        """Builds the system at this setting, with `changes` to some of its traced params."""
        traced_params = self.traced_params | {
            name: np.asarray(value) for name, value in changes.items()
        }
        update = Update(self.probe, self.problem, self.kinds, traced_params)
        frozen_updates = (
            dataclasses.replace(update, step_sizes=names)
            for names in _step_size_candidates(traced_params)
        )
        with jax.enable_x64(True), flags.plain_arithmetic(), flags.quiet_overflow():
            if not self.has_traces:
                return self._one_step(update, frozen_updates)
            for frozen in frozen_updates:
                roles = roles_of(frozen)
                if roles and (system := _with_traces(self.chain, frozen, roles)):
                    return system
        raise NotAffine(self.probe.adapter)

    def _one_step(self, update: Update, frozen_updates: Iterator[Update]) -> System:
        """Builds the system of a learner without traces. A frozen update has some params at 0."""
        chain = self.chain
        kinds = np.arange(len(self.kinds.state))
        arguments = self.arrays, kinds, np.zeros((len(kinds), len(update.blocks)))
        maps = update.maps(*arguments).values
        identity = np.eye(len(update.blocks) + 1)
        frequencies = np.bincount(
            chain.kind, chain.frequency[chain.source] * chain.probability, len(kinds)
        )
        candidates = (frozen.maps(*arguments) for frozen in frozen_updates)
        frozen_maps = next(
            (candidate for candidate in candidates if (candidate.values == identity).all()), None
        )
        changes = maps - identity
        drift = None
        terms = None
        if frozen_maps is not None:
            # A small change is lost when it is added to the diagonal's 1, but its slope is not.
            lost = identity * (np.abs(changes - frozen_maps.slopes) < 1e-15) > 0
            changes = np.where(lost, frozen_maps.slopes, changes)
            drift, terms = (
                np.tensordot(frequencies, slopes, 1)
                for slopes in (frozen_maps.slopes, abs(frozen_maps.slopes))
            )
        return System(
            chain,
            maps,
            changes[np.unique(chain.recurrent().kind)],
            drift,
            terms,
            np.append(update.start, 1),
            update.indices((update.theta,)),
        )


def _with_traces(chain: Chain, update: Update, roles: Roles) -> System | None:
    """Builds the system of a learner with traces, or None if its weights move at step size 0."""
    kinds = np.arange(len(update.kinds.state))
    points = np.random.RandomState(1).uniform(0.5, 1, (len(kinds), len(update.blocks)))
    # True online rules keep a weight that only copies another. Such a weight settles in one step.
    settle, *others = update.maps(roles.weights, kinds, points).values
    if (settle @ settle != settle).any() or any((other != settle).any() for other in others):
        return None
    if not is_affine(update.probe, roles.traces):
        raise NotAffine(update.probe.adapter)

    edges = memory.with_short_memory(chain, update, roles)
    traces = update.indices(roles.traces)
    trace_moments = memory.Moments(edges.points[:, traces], np.zeros(0, bool), 0.0)
    if traces.size:
        trace_moments = memory.moments(
            edges, update.maps(roles.traces, edges.kinds, edges.points).values
        )

    def changes(trace_values: np.ndarray) -> np.ndarray:
        points = edges.points.copy()
        points[:, traces] = trace_values
        return settle @ update.maps(roles.weights, edges.kinds, points).slopes @ settle

    def differ(a: np.ndarray, b: np.ndarray, sizes: np.ndarray) -> bool:
        return not (np.abs(a - b).max(axis=(1, 2)) <= MISFIT * sizes.max(axis=(1, 2))).all()

    # The mean of the traces can stand in for them only if a small step is affine in them too.
    expected = changes(trace_moments.means)
    generator = np.random.RandomState(2)
    for size in 10.0 ** np.arange(-1, 9, 3):
        shift = size * generator.normal(size=trace_moments.means.shape)
        near, far = changes(trace_moments.means + shift), changes(trace_moments.means + 2 * shift)
        if differ(2 * near, expected + far, abs(near) + abs(expected)):
            raise NotAffine(update.probe.adapter)
    indices = update.indices(roles.weights)
    largest_mean = abs(trace_moments.means).max(initial=1)
    nudged = trace_moments.means + trace_moments.infinite_mean * largest_mean
    return System(
        chain,
        None,
        expected,
        np.tensordot(edges.weights, expected, 1),
        np.tensordot(edges.weights, abs(expected), 1),
        settle @ np.append(update.start[indices], 1),
        np.flatnonzero(update.blocks[indices] == update.theta),
        trace_moments.radius,
        differ(changes(nudged), expected, abs(expected)),
    )


def _step_size_candidates(traced_params: TracedParams) -> Iterator[tuple[str, ...]]:
    """Yields the sets of hyper-parameters that might be the step sizes, smallest first.

    The step sizes are the fewest hyper-parameters that leave the weights still when they are 0.
    """
    floats = (name for name, value in traced_params.items() if value.dtype.kind == "f")
    names = sorted(floats, key=lambda name: name != "alpha")
    for size in range(1, len(names) + 1):
        yield from itertools.combinations(names, size)


@functools.lru_cache(maxsize=256)
def _reads_a_second_sample(probe: Probe) -> bool:
    return probe.reads("next_phi_sampled", "discount_sampled")


def _check_size(probe: Probe, problem: FiniteProblem, sampled: bool, second_moments: bool) -> None:
    width = 1 + sum(leaf.size for leaf in jax.tree.leaves(probe.state))
    kinds = count_kinds(problem, sampled)
    edges = kinds * (problem.time_limit or 1)
    entries = max(edges, (edges if second_moments else 2 * kinds) * width**2)
    if entries > MOST_ENTRIES or (second_moments and edges * width**3 > _MOST_OPERATIONS):
        time_limit_note = ", counting each step up to its time_limit" if problem.time_limit else ""
        raise ValueError(
            f"{problem.name} is too large to analyse exactly: {len(problem.start):,} states, "
            f"{edges:,} transitions{time_limit_note}, and {width - 1:,} weights would take "
            f"{8 * entries / 1e9:,.1f} GB of memory and {edges * width**3:.1e} operations a step"
        )
