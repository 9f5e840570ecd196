"""`from_log`: splits a log into episodes to learn from and episodes to score on."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.errors import estimates
from gtd_jax.errors.network import HeldOut
from gtd_jax.errors.quadratic import Quadratic
from gtd_jax.learner.encoder import LinearEncoder
from gtd_jax.learner.sparse import NOT_FINITE, Sparse
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.arguments import (
    FeatureFunction,
    FeatureTable,
    PolicyFunction,
    observed,
    starting_weights,
)
from gtd_jax.problems.logged import cells
from gtd_jax.problems.logged.episodes import Log, read_log, whole_as_integers
from gtd_jax.problems.logged.lookups import Lookups, read_lookups
from gtd_jax.problems.logged.replay import LoggedProblem, Rows
from gtd_jax.problems.problem import few_columns
from gtd_jax.problems.recipe import recorded, with_recipe
from gtd_jax.problems.remaking import following_edits, once_per_encoder
from gtd_jax.problems.sketching import sketch
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Array, Numbers, Tree

_NO_RMSVE = "logged returns belong to the behaviour policy, and not to the target; use rmspbe"
_ENTRIES_AT_ONCE = 2**24
_NETWORK_SAMPLES = 2000  # held-out rows, each of which takes a gradient
_SKETCHED = 64  # rows at which a feature function's results are recorded
_LARGEST_SIDE = 4096  # the longest side of the dense matrices behind the estimates


@recorded
def from_log(
    table: Tree = None,
    *,
    observations: Tree = None,
    actions: Numbers | None = None,
    rewards: Numbers | None = None,
    next_observations: Tree = None,
    terminated: Numbers | None = None,
    truncated: Numbers | None = None,
    behaviour_prob: Numbers | None = None,
    target: Numbers | PolicyFunction | None = None,
    features: FeatureTable | FeatureFunction | None = None,
    discount: float,
    held_out: float = 0.2,
    starts: Tree = None,
    reset_rows: bool | None = None,
    reset_observations: bool | None = None,
    initial_weights: Numbers | None = None,
) -> LoggedProblem:
    """Makes a problem for evaluating a policy from N recorded transitions.

    The rows must be in the order in which they happened. Some episodes are held out to estimate
    the RMSPBE and the NEU, and each seed replays a resample of the others. A sweep reports the
    target policy's estimated `value`, and `gtd.stats.value_interval` gives an interval for it.

    Args:
        table: A DataFrame, a dict of columns or a list of rows, with the next seven arguments as
            its headers, in any case and spacing. Other columns and empty rows are ignored.
        observations: [N, ...], or a dict of such arrays. They must be the numbers of states if
            `features` or `target` is a table.
        actions: [N] whole numbers, counted from 0.
        rewards: [N] rewards.
        next_observations: In the form of `observations`. Where an episode was truncated, this must
            be its real last observation. Where it terminated, it may be anything.
        terminated: [N] flags for the steps on which an episode terminated.
        truncated: [N] flags for the steps on which one was cut off. The last row always ends one.
        behaviour_prob: [N] probabilities with which the actions were taken. A `target` needs them.
        target: An [S, A] table, or `observation -> [A]`. Default: the policy that made the log.
        features: An [S, n] or [S, A, n] table, or a function that gives [n], an image or
            `gtd.PerAction([A, n])`. Default: the observation itself. A linear learner needs
            features if that is one whole number.
        discount: The discount γ.
        held_out: The share of episodes that is never learned from, and gives the errors.
        starts: [M, ...] observations to average the value over. Default: the first observation of
            each episode.
        reset_rows: Whether the row after each episode's end only stands for the reset, as in
            Gymnasium's vector environments. Such rows are left out. It must be given for a log
            that could be of that kind.
        reset_observations: Whether a truncated row's next observation is the next episode's first,
            as after a same-step auto-reset. Such rows are left out, and the ones before them are
            truncated. It must be given for a log that could be of that kind.
        initial_weights: [n] weights to start from. Default: zeros.

    Returns:
        A problem for learners, which agents cannot act in. Running it for `problem.episodes`
        episodes makes one pass over a seed's resample.

    Raises:
        ValueError: If a column is missing, given twice or nearly misspelt, the columns differ in
            length, or a cell is empty, unreadable or out of range. If the rows do not form
            episodes, they seem shuffled (each ends one) and there are no `starts`, the log could
            hold resets that were not declared, or fewer than two episodes are left to learn from.
            If `features` or `target` does not fit the log or is not finite on it, a `target` has
            no `behaviour_prob`, or the log shows that the behaviour does not cover the target.

    Examples:
        >>> import gtd_jax as gtd, numpy as np
        >>> log = gtd.problems.from_log(  # ten episodes of two steps
        ...     observations=[0, 1] * 10,
        ...     actions=[0, 0] * 10,
        ...     rewards=[0.0, 1.0] * 10,
        ...     next_observations=[1, None] * 10,
        ...     terminated=[False, True] * 10,
        ...     features=np.eye(2),
        ...     discount=0.5,
        ... )
        >>> log.episodes, round(float(gtd.metrics.rmspbe(log, [0.5, 1.0])), 3)
        (8, 0.0)
    """
    columns = {k: v for k, v in locals().items() if k in cells.COLUMNS and v is not None}
    if table is not None:
        columns |= cells.known_columns(table, columns)
    log = read_log(columns, starts, reset_rows, reset_observations)
    if target is not None and log.rows.behaviour_prob is None:
        raise ValueError(
            "behaviour_prob is required with a target: each logged action's probability"
        )
    lookups = read_lookups(log, observed if features is None else features, target)
    discount = inputs.fraction("discount", discount)
    scoring = _held_out_episodes(int(log.ends.sum()), held_out)
    weights = (
        None if initial_weights is None else inputs.numbers("initial_weights", initial_weights)
    )

    def make() -> LoggedProblem:
        return _problem(lookups, discount, scoring, weights)

    if lookups.functions:
        return following_edits(make, lookups.fingerprint)
    return make()


def _held_out_episodes(episodes: int, share: float) -> np.ndarray:
    count = int(np.ceil(inputs.fraction("held_out", share) * episodes))
    if episodes - count < 2:
        raise ValueError(
            f"the log has {episodes} episodes, and held_out={share!r} leaves fewer than the two "
            "that resampling needs. Cut a long stream into pieces by marking rows as truncated, "
            "and pass reset_observations=False"
        )
    return np.random.RandomState(0).permutation(episodes) < count


def _problem(
    given_lookups: Lookups, discount: float, scoring: np.ndarray, weights: np.ndarray | None
) -> LoggedProblem:
    lookups = given_lookups.traceable()
    log = lookups.log
    rows = lookups.log.rows
    features = lookups.features
    target = lookups.target
    meaning = given_lookups.meaning
    problem = LoggedProblem(
        rows=rows,
        first_rows=np.int32(np.flatnonzero(np.append(True, log.ends[:-1]))[~scoring]),
        starts=log.starts,
        actions=int(rows.action.max()) + 1,
        discount=np.float64(discount),
        feature_table=None if callable(features) else features,
        feature_function=features if callable(features) else None,
        target_table=None if target is None or callable(target) else target.astype(float),
        target_function=target if callable(target) else None,
        initial_weights=np.zeros(0),
        errors={},
        value_scale=np.float64(0),
        off_policy=np.False_,
        values="state",
        episodic=True,
        estimated=True,
        meaning=meaning,
        encoder=LinearEncoder(meaning.image),
        input_dtype=log.dtype if given_lookups.features is observed else None,
    )
    ratio, shape = _checked_ratios(problem, log)
    problem = dataclasses.replace(
        problem,
        values="action" if len(shape) == 2 else "state",
        initial_weights=starting_weights(weights, shape[-1]),
        off_policy=(np.abs(ratio - 1) > 1e-6).any(),
    )
    problem = dataclasses.replace(
        problem, value_scale=_checked_scale(problem, log), start_columns=_start_columns(problem)
    )
    missing_errors = {"rmsve": _NO_RMSVE, "rmsbe": estimates.NO_RMSBE}
    if discount == 1 and rows.reward.any() and not rows.terminated.any():
        problem = problem.as_sampled_average_reward()
    elif scoring.any():
        scored = np.flatnonzero(scoring[np.cumsum(log.ends) - log.ends])
        problem = dataclasses.replace(problem, errors=_estimates(problem, scored))

        def sample(encoded: LoggedProblem) -> tuple[HeldOut, dict[str, str]]:
            return HeldOut(
                jax.device_get(_sampled_transitions(encoded, scored, _NETWORK_SAMPLES)), None
            ), missing_errors

        problem = with_recipe(problem, held_out=once_per_encoder(sample))
    else:
        missing_errors |= dict.fromkeys(
            ("rmspbe", "neu"), "held_out=0 leaves no episodes to score on"
        )

    problem = dataclasses.replace(problem, missing_errors=tuple(missing_errors.items()))
    former = _former_digest(problem, log, ratio)
    return with_recipe(_identified(problem, given_lookups, ratio), former_digest=former)


def _identified(problem: LoggedProblem, given_lookups: Lookups, ratio: np.ndarray) -> LoggedProblem:
    """Adds a digest of the given data, and a sketch of the features and the target."""
    log = given_lookups.log.observed_as(whole_as_integers)
    observations = problem.rows.observation
    exact = [log.rows, log.starts, problem.first_rows, problem.discount, problem.initial_weights]
    computed: list[Tree] = [ratio[:, None]]
    if problem.feature_function:
        sketched_rows = np.linspace(0, len(ratio) - 1, _SKETCHED).astype(int)
        sketched_observations = jax.tree.map(lambda column: column[sketched_rows], observations)
        computed.append(jax.jit(jax.vmap(problem.features_of))(sketched_observations))
    if tables := [
        table for table in (problem.feature_table, problem.target_table) if table is not None
    ]:
        used = np.unique(
            np.concatenate(
                jax.tree.leaves([observations, problem.rows.next_observation, problem.starts])
            )
        )
        computed.append(jax.tree.map(lambda table: table[used], tables))
    given_tables = [
        x for x in (given_lookups.features, given_lookups.target) if not (x is None or callable(x))
    ]
    return with_recipe(
        problem, digest=digest([exact, given_tables]), sketch=sketch(exact, computed)
    )


def _former_digest(problem: LoggedProblem, log: Log, ratio: np.ndarray) -> str:
    """Computes release 0.2.0's digest, which took in the fillers and the ratios' last digits."""
    as_logged = log.with_fillers().observed_as(whole_as_integers)
    features = problem.feature_table
    summary = problem.initial_weights, np.abs(log.rows.reward).max(), problem.off_policy, np.False_
    if isinstance(features, np.ndarray):
        features = features.astype(float)
    definition = problem.discount, features, problem.target_table, np.float32(ratio)
    return digest([summary, as_logged.rows, problem.first_rows, as_logged.starts, definition])


def _checked_ratios(problem: LoggedProblem, log: Log) -> tuple[np.ndarray, tuple[int, ...]]:
    """Checks the target, and returns each row's importance ratio and the features' shape."""
    rows = log.rows
    shape = jax.eval_shape(
        problem.features_of, jax.tree.map(lambda column: column[0], rows.observation)
    ).shape
    policy_rows = jax.jit(jax.vmap(problem.target_of))(rows.observation)
    if policy_rows is None:
        if len(shape) != 1:
            raise ValueError(
                f"without a target, features must have shape (n,) per state, got {shape}"
            )
        return np.ones(len(rows.reward)), shape
    if policy_rows.ndim != 2:
        raise ValueError(f"target must return shape (A,), got {policy_rows.shape[1:]}")
    log.refuse("target", policy_rows, ~np.isfinite(policy_rows), "must be finite in each row")
    target = inputs.distributions("target", np.asarray(policy_rows, float))
    actions = policy_rows.shape[1]
    log.refuse("actions", rows.action, rows.action >= actions, f"must be below {actions}")
    if untried := set(np.flatnonzero(target.any(axis=0)).tolist()) - set(np.unique(rows.action)):
        raise ValueError(f"the target policy takes action {min(untried)}, which the log never does")
    target_prob = target[np.arange(len(target)), rows.action]
    if (uncovered := (rows.behaviour_prob == 1) & (target_prob < 1 - 1e-6)).any():
        raise ValueError(
            f"in row {log.numbers[uncovered.argmax()]} the behaviour is certain of its action, so "
            "it never takes the others that the target policy takes there"
        )
    if not shape or shape[:-1] not in ((), (actions,)):
        raise ValueError(f"features must have shape (n,) or ({actions}, n) per state, got {shape}")
    return target_prob / rows.behaviour_prob, shape


def _start_columns(problem: LoggedProblem) -> np.ndarray | None:
    starts = problem.starts
    if starts is None:
        starts = jax.tree.map(lambda column: column[problem.first_rows], problem.rows.observation)
    at_starts = jax.vmap(problem.features_of)
    if not isinstance(jax.eval_shape(at_starts, starts), Sparse):
        return None
    return few_columns(np.asarray(jax.jit(at_starts)(starts).indices), problem.initial_weights.size)


def _entries_per_row(problem: LoggedProblem) -> int:
    transition = jax.eval_shape(
        problem.transition, jax.tree.map(lambda column: column[0], problem.rows)
    )
    return sum(leaf.size for leaf in jax.tree.leaves(transition))


def _checked_scale(problem: LoggedProblem, log: Log) -> np.ndarray:
    """Computes the `value_scale`, and refuses a row or a start whose features are not finite."""

    def scale(row: Rows) -> Array:
        t = problem.transition(row)
        finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(t)]).all()
        size = jnp.maximum(abs(t.reward) * (t.rho > 0), abs(t.phi @ problem.initial_weights))
        return jnp.where(finite, size, jnp.nan)

    batch = int(np.clip(_ENTRIES_AT_ONCE // _entries_per_row(problem), 1, min(len(log.ends), 1024)))
    scales = np.asarray(jax.lax.map(scale, problem.rows, batch_size=batch), float)
    if (not_finite := np.isnan(scales)).any():
        row = log.numbers[not_finite.argmax()]
        raise ValueError(f"features or target give NaN or infinity in row {row} ({NOT_FINITE})")
    if log.starts is not None:
        cursor = jax.jit(problem.init_state)(np.zeros(2, np.uint32))
        if not np.isfinite(cursor.start_features).all():
            raise ValueError(f"features or target give NaN or infinity in starts ({NOT_FINITE})")
    return scales.max()


def _sampled_transitions(problem: LoggedProblem, rows: np.ndarray, limit: int) -> Transition:
    chosen = np.random.RandomState(0).permutation(rows)[:limit]
    return jax.jit(jax.vmap(problem.transition))(
        jax.tree.map(lambda column: column[chosen], problem.rows)
    )


def _estimates(problem: LoggedProblem, scored: np.ndarray) -> dict[str, Quadratic]:
    t = _sampled_transitions(
        problem, scored, max(2000, _ENTRIES_AT_ONCE // _entries_per_row(problem))
    )
    if isinstance(t.phi, Sparse) and len(np.unique(t.phi.indices)) > _LARGEST_SIDE:
        t = jax.tree.map(lambda column: column[:_LARGEST_SIDE], t)
    return estimates.projected_estimates(t)
