"""Checks the columns of a log, and splits it into episodes to learn from and to score on."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.errors import estimates
from gtd_jax.problems.finite.model import feature_table, starting_weights
from gtd_jax.problems.logged.replay import LoggedProblem, Rows
from gtd_jax.problems.problem import make_recipe, recorded

_NO_RMSVE = "logged returns belong to the behaviour policy, and not to the target; use rmspbe"
_ENTRIES_AT_ONCE = 2**24


@recorded
def from_log(
    *,
    observations: Any,
    actions: Any,
    rewards: Any,
    next_observations: Any,
    terminated: Any,
    truncated: Any = None,
    behaviour_prob: Any = None,
    target: Any,
    features: Any,
    discount: float,
    held_out: float = 0.2,
    starts: Any = None,
    initial_weights: Any = None,
) -> LoggedProblem:
    """Off-policy evaluation from N recorded transitions, in the order in which they happened.

    A sweep reports the target policy's estimated `value`; `gtd.stats.value_interval` gives its
    interval. `problem.episodes` episodes make one pass over a seed's resample.

    Args:
        observations: [N, ...]. State numbers if `target` or `features` is a table.
        actions: [N] whole numbers.
        rewards: [N].
        next_observations: [N, ...]. At an episode's end, the real last observation.
        terminated: [N] flags.
        truncated: [N] flags for episodes that were cut off. The last row always ends one.
        behaviour_prob: [N]. The probability with which each action was taken. Required.
        target: An [S, A] table, or `observation -> [A]`.
        features: An [S, n] or [S, A, n] table, or `observation -> [n]` or `-> [A, n]`.
        discount: γ.
        held_out: The share of episodes that is never learned from, and gives the errors.
        starts: [M, ...] observations to average the value over. Default: the episodes' first.
        initial_weights: [n]. Default 0.
    """
    if behaviour_prob is None:
        raise ValueError("behaviour_prob is required: the probability of each logged action")
    rows = _checked_rows(
        observations=observations,
        actions=actions,
        rewards=rewards,
        next_observations=next_observations,
        terminated=terminated,
        truncated=np.zeros(np.shape(terminated)) if truncated is None else truncated,
        behaviour_prob=behaviour_prob,
    )
    ends = rows.terminated | rows.truncated
    first_rows = np.flatnonzero(np.append(True, ends[:-1])).astype(np.int32)
    scoring = _held_out_episodes(len(first_rows), held_out)
    if starts is not None:
        starts = _observations("starts", starts)
        inputs.shaped("starts", starts, (max(1, len(starts)), *rows.observation.shape[1:]))

    problem = LoggedProblem(
        rows=rows,
        first_rows=first_rows[~scoring],
        starts=starts,
        discount=np.float64(inputs.fraction("discount", discount)),
        **_lookups(target, features, rows, starts),
        initial_weights=None,
        errors={},
        reward_scale=np.abs(rows.reward).max(),
        off_policy=np.True_,
        values="state",
        episodic=True,
        estimated=True,
    )
    ratio, shape = _checked_ratios(problem)
    problem = dataclasses.replace(
        problem,
        values="action" if len(shape) == 2 else "state",
        initial_weights=starting_weights(initial_weights, shape[-1]),
        off_policy=(np.abs(ratio - 1) > 1e-6).any(),
    )
    entries = _check_features(problem)
    lacking = {"rmsve": _NO_RMSVE, "rmsbe": estimates.NO_RMSBE}
    errors = {}
    if scoring.any():
        scored = np.flatnonzero(scoring[np.cumsum(ends) - ends])
        scored = np.random.RandomState(0).permutation(scored)[
            : max(2000, _ENTRIES_AT_ONCE // entries)
        ]
        sample = jax.tree.map(lambda column: column[scored], rows)
        with jax.default_matmul_precision("highest"):
            errors = estimates.projected_estimates(jax.jit(jax.vmap(problem.transition))(sample))
    else:
        lacking |= dict.fromkeys(("rmspbe", "neu"), "held_out=0 leaves no episodes to score on")
    recipe = make_recipe("", {}, [problem, ratio.astype(np.float32)])
    return dataclasses.replace(
        problem, errors=errors, lacking=tuple(lacking.items()), recipe=recipe
    )


def _observations(name: str, values: Any) -> np.ndarray:
    """Whole numbers stay integers, so that a feature function can index with them."""
    values = np.asarray(values)
    if values.dtype == object and values.size and np.ndim(values.flat[0]):  # a column of vectors
        values = values.tolist()
    array = np.atleast_1d(inputs.numbers(name, values))
    whole = not (array % 1).any() and np.abs(array).max(initial=0) < 2**31
    return array.astype(np.int32) if whole else array


def _checked_rows(**given: Any) -> Rows:
    readers: dict[str, Any] = dict.fromkeys(("observations", "next_observations"), _observations)
    readers |= dict.fromkeys(("terminated", "truncated"), inputs.flags)
    columns = {k: np.atleast_1d(readers.get(k, inputs.numbers)(k, v)) for k, v in given.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns of the log must have one length, but they have {lengths}")
    observations, following = columns.pop("observations"), columns.pop("next_observations")
    if not len(observations):
        raise ValueError("the log is empty")
    inputs.shaped("next_observations", following, observations.shape)
    actions, rewards, terminated, truncated, chance = (
        inputs.shaped(name, column, (len(column),), (len(column), 1)).ravel()
        for name, column in columns.items()
    )
    discrete = "must be discrete, numbered from 0, and not continuous"
    inputs.refuse("actions", actions, (actions % 1 != 0) | (actions < 0), discrete)
    inputs.refuse("behaviour_prob", chance, (chance <= 0) | (chance > 1), "must lie in (0, 1]")

    truncated[-1] = True
    continues = np.isclose(following[:-1], observations[1:], rtol=1e-5, atol=1e-8)
    broken = ~continues.all(axis=tuple(range(1, continues.ndim))) & ~(terminated | truncated)[:-1]
    if broken.any():
        row = broken.argmax()
        raise ValueError(
            f"row {row + 1} of the log does not go on from next_observations[{row}], yet row {row} "
            "is neither terminated nor truncated. Mark where episodes end; if the rows are "
            "shuffled, mark every one as truncated and pass starts="
        )
    dtype = np.result_type(observations, following)
    observations, following = observations.astype(dtype), following.astype(dtype)
    actions = actions.astype(np.int32)
    return Rows(
        observations, actions, rewards, following, terminated, truncated & ~terminated, chance
    )


def _held_out_episodes(episodes: int, share: Any) -> np.ndarray:
    count = int(np.ceil(inputs.fraction("held_out", share) * episodes))
    if episodes - count < 2:
        raise ValueError(
            f"the log has {episodes} episodes, and held_out={share!r} leaves fewer than the two "
            "that resampling needs. Cut a long stream into pieces by marking rows as truncated"
        )
    return np.random.RandomState(0).permutation(episodes) < count


def _lookups(target: Any, features: Any, rows: Rows, starts: Any) -> dict[str, Any]:
    """The problem's fields for a target and features that are tables or functions."""
    tables: dict[str, Any] = {"target": None, "features": None}
    if not callable(target):
        target = inputs.numbers("target", target)
        if target.ndim != 2:
            raise ValueError(f"target has shape {target.shape}, but must have shape (S, A)")
        never_acted_in = ~np.isin(range(len(target)), rows.observation) & ~target.any(axis=1)
        tables["target"] = inputs.distributions("target", target, never_acted_in)
    if not callable(features):
        shape = np.shape(features)
        tables["features"] = feature_table(features, shape[:1], shape[:2])
    columns = {"observations": rows.observation, "next_observations": rows.next_observation}
    for what, table in tables.items():
        for name, column in (columns | {"starts": starts}).items():
            if table is not None and column is not None:
                inputs.shaped(name, column, (len(column),))
                outside = (column % 1 != 0) | (column < 0) | (column >= table.shape[0])
                inputs.refuse(
                    name, column, outside, f"must number the {table.shape[0]} rows of {what}"
                )
    return {
        "target_table": tables["target"],
        "feature_table": tables["features"],
        "target_function": target if callable(target) else None,
        "feature_function": features if callable(features) else None,
    }


def _checked_ratios(problem: LoggedProblem) -> tuple[np.ndarray, tuple[int, ...]]:
    """Every row's importance ratio, and the shape of one observation's features."""
    rows = problem.rows
    target = inputs.numbers("target", jax.jit(jax.vmap(problem.target_of))(rows.observation))
    if target.ndim != 2:
        raise ValueError(f"target must return shape (A,), got {target.shape[1:]}")
    target, actions = inputs.distributions("target", target), target.shape[1]
    inputs.refuse("actions", rows.action, rows.action >= actions, f"must be below {actions}")
    if untried := set(np.flatnonzero(target.any(axis=0)).tolist()) - set(np.unique(rows.action)):
        raise ValueError(f"the target policy takes action {min(untried)}, which the log never does")
    taken = target[np.arange(len(target)), rows.action]
    if (uncovered := (rows.behaviour_prob == 1) & (taken < 1 - 1e-6)).any():
        raise ValueError(
            f"in row {uncovered.argmax()} the behaviour is certain of its action, so it never "
            "takes the others that the target policy takes there"
        )
    shape = jax.eval_shape(problem.features_of, rows.observation[0]).shape
    if not shape or shape[:-1] not in ((), (actions,)):
        raise ValueError(f"features must have shape (n,) or ({actions}, n) per state, got {shape}")
    return taken / rows.behaviour_prob, shape


def _check_features(problem: LoggedProblem) -> int:
    """Refuse a row whose features are not finite. Returns the numbers that one row's take."""

    def sound(row: Rows) -> Any:
        leaves = jax.tree.leaves(problem.transition(row))
        return jax.numpy.array([jax.numpy.isfinite(leaf).all() for leaf in leaves]).all()

    first = jax.tree.map(lambda column: column[0], problem.rows)
    entries = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(problem.transition, first)))
    finite = np.asarray(
        jax.lax.map(sound, problem.rows, batch_size=min(len(problem.rows.reward), 1024))
    )
    if not finite.all():
        raise ValueError(f"features or target give NaN or infinity in row {finite.argmin()}")
    return entries
