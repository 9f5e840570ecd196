"""Several prediction problems on one stream of experience."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from gtd_jax.errors.quadratic import stacked
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.problem import make_recipe

_SHARED: dict[str, Callable[[FiniteProblem], Any]] = {
    "transitions": lambda p: (p.outcomes.probability, p.outcomes.successor),
    "terminal": lambda p: p.outcomes.terminal,
    "behaviour": lambda p: p.behaviour.probability,
    "features": lambda p: p.features,
    "start": lambda p: p.start,
    "time_limit": lambda p: p.time_limit or 0,
}


def many_predictions(members: Sequence[FiniteProblem]) -> FiniteProblem:
    """Join G finite problems into one that a horde learns from a single stream.

    The members share their transitions, episode ends, behaviour and features. Each has its own
    rewards (the cumulant), discount, target, interest, active states and initial weights.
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

    def join(part: Callable[[FiniteProblem], Any], axis: int) -> Any:
        return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *map(part, members))

    def per_state(name: str, default: Any) -> Any:
        if all(getattr(member, name) is None for member in members):
            return None
        fill = np.full(len(first.start), default)
        return join(lambda m: fill if getattr(m, name) is None else getattr(m, name), 1)

    lacking = dict(pair for member in members for pair in member.lacking)
    metrics = [name for name in first.errors if name not in lacking]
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
        interest=per_state("interest", 1.0),
        active=per_state("active", True),
        visitation=join(lambda m: m.visitation, 0),
        exact_values=join(lambda m: m.exact_values, 0),
        mean_start_features=join(lambda m: m.mean_start_features, 0),
        initial_weights=join(lambda m: m.initial_weights, 0),
        errors={name: stacked([m.errors[name] for m in members]) for name in metrics},
        lacking=tuple(lacking.items()),
        reward_scale=join(lambda m: m.reward_scale, 0).max(),
        off_policy=join(lambda m: m.off_policy, 0).any(),
        varied_interest=join(lambda m: m.varied_interest, 0).any(),
        recipe=make_recipe(
            "many_predictions",
            {"members": [member.recipe for member in members]},
            [np.bytes_(member.identity) for member in members],
        ),
    )
