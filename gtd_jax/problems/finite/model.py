"""Builds a finite problem, sampler and exact model alike, from a table of outcomes."""

from typing import Any

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.errors.quadratic import exact_errors
from gtd_jax.learner.sparse import Sparse
from gtd_jax.problems.finite import markov
from gtd_jax.problems.finite.mdp import FiniteProblem, Outcomes, Policy
from gtd_jax.problems.problem import make_recipe
from gtd_jax.problems.sampling import tails

_NO_VALUES = (
    "its true values do not exist, because with discount 1 the target policy can collect "
    "rewards forever"
)


def compact_outcomes(probability: np.ndarray, **tables: Any) -> Outcomes:
    """Keep the possible outcomes of [S, A, any] tables, padded to a power of two."""
    most = int((probability > 0).sum(axis=-1).max())
    order = np.argsort(probability == 0, axis=-1, kind="stable")[..., :most]
    padding = ((0, 0), (0, 0), (0, (1 << (most - 1).bit_length()) - most))

    def keep(table: Any) -> np.ndarray:
        table = np.broadcast_to(table, probability.shape)
        possible = np.where(probability > 0, table, np.zeros((), table.dtype))
        return np.pad(np.take_along_axis(possible, order, axis=-1), padding)

    kept = {name: keep(table) for name, table in tables.items()}
    kept["discount"] = np.where(kept["terminal"], 0.0, kept["discount"])
    kept["successor"] = kept["successor"].astype(np.int32)
    return Outcomes(keep(probability), tails(keep(probability)), **kept)


def feature_table(features: Any, *leading: tuple[int, ...]) -> Any:
    """Features as a checked float64 array or `Sparse`, with one of the `leading` shapes."""
    if isinstance(features, Sparse):
        indices = np.asarray(features.indices, np.int32)
        outside = (indices < 0) | (indices >= features.size)
        inputs.refuse("features.indices", indices, outside, f"must lie in [0, {features.size})")
        values = inputs.shaped(
            "features", inputs.numbers("features", features.values), indices.shape
        )
        features = Sparse(indices, values, features.size)
    else:
        features = inputs.numbers("features", features)
    if features.shape[:-1] not in leading or not features.shape[-1]:
        expected = " or ".join(f"({', '.join(map(str, shape))}, n)" for shape in leading)
        raise ValueError(f"features has shape {features.shape}, but must have shape {expected}")
    return features


def starting_weights(initial_weights: Any, size: int) -> np.ndarray:
    """Checked initial weights; zeros if none are given."""
    if initial_weights is None:
        return np.zeros(size)
    weights = inputs.numbers("initial_weights", initial_weights)
    return inputs.shaped("initial_weights", weights, (size,))


def _dense(features: Any) -> np.ndarray:
    if not isinstance(features, Sparse):
        return features
    table = np.zeros(features.shape)
    np.add.at(table, (*np.indices(features.indices.shape)[:-1], features.indices), features.values)
    return table


def _policy(probability: np.ndarray, features: Any) -> Policy:
    if features.ndim == 2:
        mean = None
    elif isinstance(features, Sparse):
        values = (probability[..., None] * features.values).reshape(len(probability), -1)
        mean = Sparse(features.indices.reshape(values.shape), values, features.size)
    else:
        mean = np.einsum("sa,san->sn", probability, features)
    return Policy(probability, tails(probability), mean)


def _by_successor(outcomes: Outcomes, weights: np.ndarray) -> np.ndarray:
    """[S, A, K] weights, summed into [S, A, S]."""
    table = np.zeros((*weights.shape[:2], len(weights)))
    np.add.at(table, (*np.indices(weights.shape)[:2], outcomes.successor), weights)
    return table


def _check_coverage(behaviour: np.ndarray, target: np.ndarray, learning: np.ndarray) -> None:
    if (uncovered := (target > 0) & (behaviour == 0) & learning[:, None]).any():
        state, action = np.argwhere(uncovered)[0]
        raise ValueError(
            f"the target policy takes action {action} in state {state} (with probability "
            f"{target[state, action]:g}), but the behaviour policy never does"
        )


def _values(
    discounted: np.ndarray, reward: np.ndarray, target: np.ndarray, by_action: bool
) -> np.ndarray:
    values = markov.state_values(
        np.einsum("sa,sat->st", target, discounted), (target * reward).sum(1)
    )
    if not by_action:
        return values
    endless = np.isinf(values)
    finite = reward + discounted @ np.where(endless, 0, values)
    return np.where(discounted @ endless > 0, np.inf, finite)


def build(
    outcomes: Outcomes,
    *,
    behaviour: Any,
    target: Any,
    features: Any,
    start: Any,
    unused: Any = False,
    initial_weights: Any = None,
    interest: Any = None,
    active: Any = None,
    time_limit: int | None = None,
) -> FiniteProblem:
    """Check the policies and features, and work out the model. `unused` rows are never acted in."""
    states, actions = outcomes.probability.shape[:2]

    def distribution(name: str, value: Any, shape: tuple[int, ...], unused: Any) -> np.ndarray:
        return inputs.distributions(
            name, inputs.shaped(name, inputs.numbers(name, value), shape), unused
        )

    behaviour = distribution("behaviour", behaviour, (states, actions), unused)
    target = distribution("target", target, (states, actions), unused)
    start = distribution("start", start, (states,), False)
    inputs.refuse("start", start, (start > 0) & unused, "must be 0 in terminal states")
    features = feature_table(features, (states,), (states, actions))
    initial_weights = starting_weights(initial_weights, features.shape[-1])
    if interest is not None:
        interest = inputs.shaped("interest", inputs.non_negative("interest", interest), (states,))
    if active is not None:
        active = inputs.shaped("active", inputs.flags("active", active), (states,))
    if time_limit is not None:
        time_limit = inputs.count("time_limit", time_limit)

    going_on = _by_successor(outcomes, outcomes.probability * ~outcomes.terminal)
    moves = np.einsum("sa,sat->st", behaviour, going_on)
    ends = np.einsum("sa,sak->s", behaviour, outcomes.probability * outcomes.terminal)
    learns = np.ones(states, bool) if active is None else active
    learning = markov.reachable(moves > 0, start > 0) & learns
    _check_coverage(behaviour, target, learning)
    visitation = markov.visit_frequencies(moves, ends, start, time_limit) * learns
    if not visitation.any():
        raise ValueError("active must include a state that the behaviour policy keeps visiting")
    visitation /= visitation.sum()

    by_action = features.ndim == 3
    reward = (outcomes.probability * outcomes.reward).sum(axis=-1)
    discounted = _by_successor(outcomes, outcomes.probability * outcomes.discount)
    values = _values(discounted, reward, target, by_action)
    target_policy, phi = _policy(target, features), _dense(features)
    if by_action:
        visitation, state_phi = visitation[:, None] * behaviour, _dense(target_policy.features)
    else:
        discounted, reward = np.einsum("sa,sat->st", target, discounted), (target * reward).sum(1)
        state_phi = phi
    have_values = np.isfinite(values[visitation > 0]).all()
    errors = exact_errors(
        visitation.ravel(),
        phi.reshape(visitation.size, -1),
        discounted.reshape(-1, states) @ state_phi,
        reward.ravel(),
        values.ravel() if have_values else None,
    )

    definition = [outcomes, behaviour, target, features, start, initial_weights, interest, active]
    return FiniteProblem(
        outcomes=outcomes,
        behaviour=_policy(behaviour, features),
        target=target_policy,
        ratio=learns[:, None] * target / np.where(behaviour > 0, behaviour, np.inf),
        features=features,
        start=start,
        start_tails=tails(start),
        interest=interest,
        active=active,
        visitation=visitation,
        exact_values=values,
        mean_start_features=start @ state_phi,
        initial_weights=initial_weights,
        errors=errors,
        reward_scale=np.abs(outcomes.reward).max(),
        off_policy=(np.abs(target - behaviour)[learning] > 1e-7).any(),
        varied_interest=np.bool_(interest is not None and (interest[learning] != 1).any()),
        values="action" if by_action else "state",
        episodic=time_limit is not None or markov.always_ends(moves, ends, start),
        time_limit=time_limit,
        lacking=() if have_values else (("rmsve", _NO_VALUES),),
        recipe=make_recipe("", {}, [definition, time_limit]),
    )
