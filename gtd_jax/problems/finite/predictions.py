"""Several prediction problems on one stream of experience."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np

from gtd_jax.errors.quadratic import stacked
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.recipe import Recipe
from gtd_jax.problems.sketching import joined
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Array, Tree

T = TypeVar("T")
_SHARED: dict[str, Callable[[FiniteProblem], Tree]] = {
    "transitions": lambda problem: (problem.outcomes.probability, problem.outcomes.successor),
    "terminal": lambda problem: problem.outcomes.terminal,
    "behaviour": lambda problem: problem.behaviour.probability,
    "features": lambda problem: problem.features,
    "available actions": lambda problem: True if problem.available is None else problem.available,
    "start": lambda problem: problem.start,
    "time_limit": lambda problem: problem.time_limit or 0,
}


def many_predictions(members: Sequence[FiniteProblem]) -> FiniteProblem:
    """Joins G finite problems into one, which a horde learns from a single stream of experience.

    Args:
        members: Finite problems with one prediction each. They must share their transitions,
            episode ends, behaviour policy, features, available actions, start and time limit. They
            may differ in their rewards (the cumulant), discount, target policy, interest, active
            states and initial weights.

    Returns:
        A `FiniteProblem` whose weights have shape [G, n]. Each of its errors in `gtd.metrics` is
        the mean of the members' errors.

    Raises:
        ValueError: If `members` is empty or holds anything but finite problems with one
            prediction, they differ in something that they must share, or only some of them are
            average-reward problems.

    Examples:
        >>> import gtd_jax as gtd
        >>> walks = [gtd.problems.random_walk(target=right) for right in (0.4, 0.6)]
        >>> both = gtd.problems.many_predictions(walks)
        >>> both.initial_weights.shape, both.start_value.round(2).tolist()
        ((2, 5), [-0.54, 0.54])
    """
    members = list(members)
    if not members or not all(isinstance(m, FiniteProblem) and not m.predictions for m in members):
        raise ValueError("members must be one or more finite problems with one prediction each")
    first = members[0]
    for name, part in _SHARED.items():
        for index, member in enumerate(members):
            leaves = jax.tree.leaves(part(first)), jax.tree.leaves(part(member))
            if not all(map(np.array_equal, *leaves)):
                raise ValueError(f"members must share their {name}, but member {index} differs")

    def join(part: Callable[[FiniteProblem], T], axis: int) -> T:
        return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *map(part, members))

    def per_state(tables: list[Array | None], default: float) -> Array | None:
        if all(table is None for table in tables):
            return None
        fill = np.full(len(first.start), default)
        return np.stack([fill if table is None else table for table in tables], 1)

    no_values = max(member.no_values for member in members)
    if len({member.differential for member in members}) > 1:
        raise ValueError("either all members or none must be average-reward problems")
    sketches = [sketch for member in members if (sketch := member.record.sketch)]
    metrics = [] if no_values else first.errors
    return dataclasses.replace(
        first,
        outcomes=first.outcomes._replace(
            reward=join(lambda m: m.outcomes.reward, 3),
            discount=join(lambda m: m.outcomes.discount, 3),
        ),
        target=first.target._replace(
            probability=join(lambda m: m.target.probability, 2),
            tails=None,
            features=join(lambda m: m.target.features, 1),
        ),
        ratio=join(lambda m: m.ratio, 2),
        interest=per_state([m.interest for m in members], 1.0),
        active=per_state([m.active for m in members], True),
        visitation=join(lambda m: m.visitation, 0),
        exact_values=join(lambda m: m.exact_values, 0),
        exact_rate=join(lambda m: m.exact_rate, 0),
        mean_start_features=join(lambda m: m.mean_start_features, 0),
        initial_weights=join(lambda m: m.initial_weights, 0),
        errors={name: stacked([m.errors[name] for m in members]) for name in metrics},
        no_values=no_values,
        value_scale=join(lambda m: m.value_scale, 0),
        off_policy=np.any([m.off_policy for m in members]),
        varied_interest=np.any([m.varied_interest for m in members]),
        recipe=Recipe(
            digest([np.bytes_(member.identity) for member in members]),
            "many_predictions",
            {"members": [dataclasses.asdict(member.record) for member in members]},
            sketch=joined(sketches) if len(sketches) == len(members) else None,
        ),
    )
