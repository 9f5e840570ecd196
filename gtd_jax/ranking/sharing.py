"""Gives problems one shape where that changes no score, since a ranking is mostly compiling."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.problems.finite.padding import padded_alike
from gtd_jax.problems.finite.reversing import NEVER, reversing
from gtd_jax.problems.problem import ERRORS, Problem
from gtd_jax.ranking import suite
from gtd_jax.ranking.suite import ProblemSet
from gtd_jax.running.resolved_metrics import OneMetric

_WITH_CHANGING = "baird", "garnets"  # become problems of its kind, which never reverse
# The families of each row share a program. A feature costs time in each of the many scoring runs,
# so those share less than the few runs of the stability test do.
_SCORED_TOGETHER = (
    ("state_walks", "boyan", "diverging", "collision", "tiny_state_mdps"),
    (*_WITH_CHANGING, "changing"),
    ("thesis_walks", "action_garnets"),
    ("traces",),
)
_TESTED_TOGETHER = (
    ("state_walks", "boyan", "diverging", "collision", "large_values", *_WITH_CHANGING, "changing"),
    ("thesis_walks", "baird_actions", "action_garnets"),
    ("traces",),
)


class Padded(NamedTuple):
    """A family's problems as they are run, for the scores and for the test of stability."""

    scored: Sequence[Problem]
    tested: Sequence[Problem]


def padded(algorithm: Algorithm, family: ProblemSet, metric: OneMetric, name: str | None) -> Padded:
    """`name` is the family's in the suite, or None for the caller's own.

    The shapes never depend on which other families are ranked, and so neither does the rounding.
    Only the default rivals get more features, since they are known to take no notice.
    """
    if algorithm.network or algorithm.has_own_predict or metric not in ERRORS:
        return Padded(family.as_scored(family.problems), family.problems)
    alike = padded_alike(family.problems)
    if name is None or algorithm not in suite.RIVALS:
        return Padded(family.as_scored(alike), alike)
    scored, tested = (
        _joined(rows).get(name, alike) for rows in (_SCORED_TOGETHER, _TESTED_TOGETHER)
    )
    if name in _WITH_CHANGING:
        scored = [reversing(problem, NEVER) for problem in scored]
    return Padded(family.as_scored(scored), tested)


@functools.cache
def _joined(rows: Sequence[Sequence[str]]) -> dict[str, list[Problem]]:
    """The problems of each of these families, padded to the largest of its row."""
    joined: dict[str, list[Problem]] = {}
    for names in rows:
        families = {name: suite.standard()[name].problems for name in names}
        members = [problem for problems in families.values() for problem in problems]
        alike = iter(padded_alike(members, features=True))
        joined |= {name: [next(alike) for _ in problems] for name, problems in families.items()}
    return joined
