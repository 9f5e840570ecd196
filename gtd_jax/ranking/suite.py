"""The standard suite. Whatever changes here changes every ranking, and needs a new `VERSION`."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from gtd_jax import problems
from gtd_jax.algorithms.damped import damped_td
from gtd_jax.algorithms.differential import differential_gq, differential_td
from gtd_jax.algorithms.gradient import gq_plus, gtd2, tdc, tdrc
from gtd_jax.algorithms.hedged import hedged_td
from gtd_jax.algorithms.hybrid import faded_gq_plus, hybrid_gq, sthtd_mp
from gtd_jax.algorithms.td import etd, td
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.averaging import with_averaging
from gtd_jax.problems.finite.reversing import reversing
from gtd_jax.problems.problem import Problem
from gtd_jax.ranking import suite_problems
from gtd_jax.running.options import ErrorsAt
from gtd_jax.sweeping.ranges import log_uniform

VERSION = 3
BUDGET = 256  # settings per learner and problem
EDGE_GAIN = 1.03  # these ranges are so wide that an edge matters only if it gains this much
SPACE = {
    "alpha": log_uniform(2**-14, 2**4),
    "eta": log_uniform(2**-8, 2**8),
    "ridge": log_uniform(2**-14, 2**10),
}
# The first is the baseline. A feature that is always 0 must change none of them: see `sharing`.
RIVALS = (
    *(td, with_averaging(td), with_averaging(tdc), hedged_td, damped_td),
    *(gtd2, tdc, tdrc, gq_plus, hybrid_gq, etd, faded_gq_plus, sthtd_mp),
)
DIFFERENTIAL_RIVALS = differential_td, differential_gq
_FEATURES = "tabular", "inverted", "dependent"
_POLICIES = [(0.5, target / 10) for target in (1, 3, 5, 7, 9)] + [(0.2, 0.5), (0.8, 0.5)]
_FIRST_SEED = 33_000_000  # of the random problems. No rule here was designed on these
# The first from there whose matrix A has an eigenvalue with a real part below −0.02.
_DIVERGING = (
    *(6, 8, 25, 51, 70, 91, 120, 137, 143, 183),
    *(197, 198, 200, 202, 272, 274, 276, 285, 288, 322),
)


class ProblemSet(NamedTuple):
    """A family of the suite.

    Attributes:
        problems: Its members.
        steps: The length of its runs.
        baseline: What errors are divided by, if that cannot be TD, since TD diverges.
        lam: The λ of every learner, if the family is about traces.
        errors_at: Where errors are taken, as in `gtd.sweep`.
        reverses: Whether the rewards change sign halfway through a run that tunes or scores.
    """

    problems: Sequence[Problem]
    steps: int
    baseline: Algorithm | None = None
    lam: float | None = None
    errors_at: ErrorsAt = "auto"
    reverses: bool = False

    @property
    def seeds(self) -> int:
        """The number of seeds that choose a setting. The same number of other seeds score it."""
        return min(50, max(10, 300 // len(self.problems)))

    def as_scored(self, problems: Sequence[Problem]) -> Sequence[Problem]:
        """Its members, or padded ones, as they are in the runs that tune and score."""
        if not self.reverses:
            return problems
        return [reversing(problem, self.steps // 2) for problem in problems]


def _seeds(count: int) -> range:
    return range(_FIRST_SEED, _FIRST_SEED + count)


def _mdps(
    count: int, distances: Sequence[float], by_action: bool, discount: float, **sizes: int
) -> list[Problem]:
    return [
        problems.random_mdp(
            seed,
            policy_distance=distances[seed % len(distances)],
            discount=discount,
            action_values=by_action,
            **sizes,
        )
        for seed in _seeds(count)
    ]


@functools.cache
def standard() -> dict[str, ProblemSet]:
    """Builds the families for discounted learners, by name."""
    walks = [
        problems.random_walk_with_actions(features, *policies)
        for features in _FEATURES
        for policies in _POLICIES
    ]
    state_walks = [
        problems.random_walk(features, target=target)
        for features in _FEATURES
        for target in (0.6, 0.8)
    ]
    targets = 0.5, 0.55, 0.6
    traced = [
        suite_problems.tabular_walk(states, target) for states in (9, 15) for target in targets
    ]
    tiled = [
        suite_problems.tiled_ring(states, target)
        for states in (30, 60)
        for target in (0.5, 0.7, 0.9)
    ]
    corridors = [
        suite_problems.corridor(states, to) for states in (100, 300) for to in (0.8, 0.9, 1)
    ]
    tiny = _mdps(200, [1], True, 0.99, states=3, features=4, branching=1)
    tiny_states = _mdps(100, [1], False, 0.99, states=3, features=2, branching=1)
    diverging = [suite_problems.opposite_mdp(_FIRST_SEED + number) for number in _DIVERGING]
    changing = _mdps(12, [0, 0.25, 0.5], False, 0.9, states=10, features=4, branching=2)
    return {
        "thesis_walks": ProblemSet(walks, 500),
        "state_walks": ProblemSet(state_walks, 3000),
        "boyan": ProblemSet([problems.boyan_chain()], 2000),
        "baird": ProblemSet([problems.baird()], 5000, gtd2),
        "baird_actions": ProblemSet([problems.baird(action_values=True)], 5000, gtd2),
        "diverging": ProblemSet(diverging, 2000, gtd2),
        "collision": ProblemSet([problems.collision(seed) for seed in _seeds(10)], 3000),
        "garnets": ProblemSet([suite_problems.garnet(seed, False) for seed in _seeds(20)], 2000),
        "action_garnets": ProblemSet(
            [suite_problems.garnet(seed, True) for seed in _seeds(20)], 2000
        ),
        "traces": ProblemSet(traced, 2000, lam=0.8, errors_at="curve_points"),
        "sparse_features": ProblemSet(tiled, 2000, errors_at="curve_points"),
        "large_values": ProblemSet(corridors, 5000, errors_at="curve_points"),
        "tiny_mdps": ProblemSet(tiny, 500),
        "tiny_state_mdps": ProblemSet(tiny_states, 500),
        "changing": ProblemSet(changing, 2000, reverses=True),
    }


@functools.cache
def average_reward() -> dict[str, ProblemSet]:
    """Builds the families for differential learners, by name."""
    mdps = _mdps(100, [0, 0.25, 0.5, 0.75, 0.9], False, 1.0, states=6, features=3, branching=2)
    by_action = _mdps(100, [0, 0.25, 0.5, 0.75, 0.9], True, 1.0, states=6, features=4, branching=2)
    return {
        "average_reward_mdps": ProblemSet(by_action, 1000),
        "average_reward_state_mdps": ProblemSet(mdps, 1000),
        "differential_counterexample": ProblemSet(
            [problems.differential_counterexample()], 2000, differential_gq
        ),
    }
