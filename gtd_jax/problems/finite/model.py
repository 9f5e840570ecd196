"""Builds a finite problem from a table of outcomes: both its sampler and its exact model."""

import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import fits_memory
from gtd_jax.errors.exact import exact_errors
from gtd_jax.errors.quadratic import as_matrix, on_columns
from gtd_jax.learner.sparse import Features, Sparse
from gtd_jax.problems.arguments import FeatureTable, feature_table, policy_table, starting_weights
from gtd_jax.problems.finite import markov
from gtd_jax.problems.finite.mdp import FiniteProblem, Outcomes, TabularPolicy
from gtd_jax.problems.problem import few_columns
from gtd_jax.problems.recipe import Recipe
from gtd_jax.problems.sampling import tails
from gtd_jax.problems.sketching import sketch
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Numbers

_NO_VALUES = (
    "its true values do not exist, because with discount 1 the target policy can collect "
    "rewards forever. Lower the discount, or mark where episodes end"
)
_NO_RATE = (
    "it is an average-reward problem, but the target policy can get caught in several closed sets "
    "of states, so it has no one rate and no differential values. Lower the discount"
)
_SMALL_TABLE = 2**20  # entries; a larger sparse table leaves out the features that it never uses


def check_size(states: int, actions: int, features_per_state: int = 0) -> None:
    """Refuses an MDP whose exact model, a handful of dense tables, would not fit in memory."""
    fits_memory(
        32 * states * (states * actions + 2 * features_per_state),
        f"the exact model of {states:,} states and {actions:,} actions",
        "Lower the states or the features, or sample it with from_environment",
    )


def _columns(features: Features) -> np.ndarray:
    """Returns the indices of the features to model: all, or those a large sparse table uses."""
    if isinstance(features, Sparse) and np.prod(features.shape) > _SMALL_TABLE:
        return np.unique(features.indices)
    return np.arange(features.shape[-1])


def _rows(features: Features, columns: np.ndarray) -> np.ndarray:
    """Returns those columns of a table as a dense matrix, with a row per state or pair."""
    if isinstance(features, Sparse):
        return as_matrix(features)[:, columns].toarray()
    return features.reshape(-1, len(columns))


def _policy(probability: np.ndarray, features: Features) -> TabularPolicy:
    mean: Features | None
    if features.ndim == 2:
        mean = None
    elif isinstance(features, Sparse):
        values = (probability[..., None] * features.values).reshape(len(probability), -1)
        mean = Sparse(features.indices.reshape(values.shape), values, features.size)
    else:
        mean = np.einsum("sa,san->sn", probability, features)
    return TabularPolicy(probability, tails(probability), mean)


def _by_successor(outcomes: Outcomes, weights: np.ndarray) -> np.ndarray:
    """Sums [S, A, K] weights of outcomes by their successor, into [S, A, S]."""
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
    no_values = np.isinf(values)
    finite = reward + discounted @ np.where(no_values, 0, values)
    return np.where(discounted @ no_values > 0, np.inf, finite)


def _differential(
    moves: np.ndarray, reward: np.ndarray, target: np.ndarray, by_action: bool, reached: np.ndarray
) -> tuple[float, np.ndarray] | None:
    """Finds the average reward and the differential values of the `reached` states.

    Other states get inf. It returns None if the target policy has no single rate.
    """
    values = np.full(reward.shape if by_action else len(reached), np.inf)
    chain = np.einsum("sa,sat->st", target, moves)[np.ix_(reached, reached)]
    if (solution := markov.differential_values(chain, (target * reward).sum(1)[reached])) is None:
        return None
    rate, state_values = solution
    if not by_action:
        values[reached] = state_values
        return rate, values
    has_value = reached[:, None] & ~moves[..., ~reached].any(axis=-1)
    return rate, np.where(has_value, reward - rate + moves[..., reached] @ state_values, np.inf)


def build(
    outcomes: Outcomes,
    *,
    behaviour: Numbers,
    target: Numbers,
    features: FeatureTable,
    start: np.ndarray,
    unused: np.ndarray,
    available: np.ndarray | None = None,
    initial_weights: Numbers | None = None,
    interest: Numbers | None = None,
    active: Numbers | None = None,
    time_limit: int | None = None,
) -> FiniteProblem:
    """Checks the policies and features, and solves the model. Nothing acts in `unused` states."""
    states, actions = outcomes.probability.shape[:2]
    mu = policy_table("behaviour", behaviour, (states, actions), unused, available)
    pi = policy_table("target", target, (states, actions), unused, available)
    inputs.refuse("start", start, (start > 0) & unused, "must be 0 in terminal states")
    features = feature_table(features, (states,), (states, actions))
    theta = starting_weights(initial_weights, features.shape[-1])
    interest_table = active_mask = None
    if interest is not None:
        interest_table = inputs.shaped(
            "interest", inputs.non_negative("interest", interest), (states,)
        )
    if active is not None:
        active_mask = inputs.shaped("active", inputs.flags("active", active), (states,))
    if time_limit is not None:
        time_limit = inputs.count("time_limit", time_limit)
    columns = _columns(features)
    by_action = features.ndim == 3
    check_size(states, actions, len(columns) * (actions if by_action else 1))

    going_on = _by_successor(outcomes, outcomes.probability * ~outcomes.terminal)
    moves = np.einsum("sa,sat->st", mu, going_on)
    ends = np.einsum("sa,sak->s", mu, outcomes.probability * outcomes.terminal)
    learns = np.ones(states, bool) if active_mask is None else active_mask
    learning = markov.reachable(moves > 0, start > 0) & learns
    _check_coverage(mu, pi, learning)
    visitation = markov.visit_frequencies(moves, ends, start, time_limit) * learns
    if not visitation.any():
        raise ValueError("active must include a state that the behaviour policy keeps visiting")
    visitation /= visitation.sum()

    reward = (outcomes.probability * outcomes.reward).sum(axis=-1)
    discounted = _by_successor(outcomes, outcomes.probability * outcomes.discount)
    reached = markov.reachable(np.einsum("sa,sat->st", mu + pi, going_on) > 0, start > 0)
    possible = (reached[:, None] & (mu + pi > 0))[..., None] & (outcomes.probability > 0)
    rate = 0.0
    values = _values(discounted, reward, pi, by_action)
    # If some rewards are paid and then stop for good, that counts as an end of the episode.
    ceasing = np.isfinite(values[reached]).all() and values[reached].any()
    if differential := bool((outcomes.discount[possible] == 1).all() and not ceasing):
        solution = _differential(discounted, reward, pi, by_action, reached)
        if solution is None and np.isfinite(values[reached]).all():
            differential = False
        else:
            rate, values = solution or (np.inf, np.full_like(values, np.inf))
    target_policy = _policy(pi, features)
    phi = _rows(features, columns)
    learned = (visitation > 0)[:, None] & ((mu if by_action else pi) > 0)
    if by_action:
        visitation = visitation[:, None] * mu
        state_phi = _rows(target_policy.features, columns)
        values = values if available is None else np.where(available, values, -np.inf)
    else:
        discounted = np.einsum("sa,sat->st", pi, discounted)
        reward = (pi * reward).sum(1)
        state_phi = phi
    visits = visitation.ravel()
    size = features.shape[-1]
    errors = {}
    if np.isfinite(values[visitation > 0]).all():
        next_phi = discounted.reshape(-1, states) @ state_phi
        errors = exact_errors(visits, phi, next_phi, reward.ravel(), values.ravel(), differential)
    scales = outcomes.reward[learned], phi[visits > 0] @ theta[columns]

    # Smaller tables keep one shape whatever their entries, as the members of a family must.
    start_columns = None
    if isinstance(features, Sparse) and np.prod(features.shape) > _SMALL_TABLE:
        start_columns = few_columns(np.asarray(features.indices)[start > 0], size)

    definition = [outcomes, mu, pi, features, start, theta, interest_table, active_mask]
    # Features and policies are often computed, as by `features.table` or a softmax. Their last
    # digits then depend on the hardware, so the sketch does not compare them exactly.
    exact = [outcomes, start, theta, interest_table, active_mask, time_limit, available]
    return FiniteProblem(
        outcomes=outcomes,
        behaviour=_policy(mu, features),
        target=target_policy,
        ratio=learns[:, None] * pi / np.where(mu > 0, mu, np.inf),
        features=features,
        start=start,
        start_tails=tails(start),
        interest=interest_table,
        active=active_mask,
        available=available,
        visitation=visitation,
        exact_values=values,
        mean_start_features=np.bincount(columns, start @ state_phi, size),
        start_columns=start_columns,
        initial_weights=theta,
        errors={name: on_columns(error, columns, size) for name, error in errors.items()},
        value_scale=max(np.abs(scale).max() for scale in scales),
        off_policy=(np.abs(pi - mu)[learning] > 1e-7).any(),
        varied_interest=np.bool_(
            interest_table is not None and (interest_table[learning] != 1).any()
        ),
        values="action" if by_action else "state",
        episodic=time_limit is not None or markov.always_ends(moves, ends, start),
        time_limit=time_limit,
        no_values="" if errors else _NO_RATE if differential else _NO_VALUES,
        differential=differential,
        exact_rate=np.float64(rate),
        recipe=Recipe(
            digest([definition, time_limit, available]), sketch=sketch(exact, [mu, pi, features])
        ),
    )
