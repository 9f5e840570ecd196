"""A log's features and target, from tables, JAX functions, or functions in plain NumPy."""

import contextlib
import dataclasses
import itertools
from typing import TypeVar

import jax
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.observations import PerAction, unmarked
from gtd_jax.learner.sparse import Features, Sparse, as_features
from gtd_jax.problems.arguments import (
    FeatureFunction,
    FeatureTable,
    Meaning,
    PolicyFunction,
    feature_table,
    marked_features,
    meaning_of,
    observed,
)
from gtd_jax.problems.logged.cells import flat
from gtd_jax.problems.logged.episodes import Log, whole_as_integers
from gtd_jax.tracing.dtypes import abstract, bytes_of
from gtd_jax.tracing.fingerprints import digest, fingerprint
from gtd_jax.tracing.types import Numbers, Tree

T = TypeVar("T")
_SPOT_CHECKS = 64  # a NumPy function is called at this many observations, to notice edits


@dataclasses.dataclass(frozen=True)
class Lookups:
    """A log, with its features and its target.

    Attributes:
        log: The log, whose observations have the dtype that the lookups take.
        features: A checked table or a function.
        target: The same, or None.
        on_host: Whether some function cannot be traced. All of them are then called once per
            distinct observation.
    """

    log: Log
    features: Features | FeatureFunction
    target: np.ndarray | PolicyFunction | None
    on_host: bool = False

    @property
    def functions(self) -> list[FeatureFunction]:
        return [lookup for lookup in (self.features, self.target) if callable(lookup)]

    def fingerprint(self) -> str:
        """Hashes what the functions compute now."""
        observations = self.log.rows.observation
        if self.on_host:
            rows = _spread_rows(self.log)
            return digest([_evaluated(f, observations, rows, rows < 0) for f in self.functions])

        def call_all(observation: Tree) -> list[Features]:
            return [as_features(unmarked(function(observation))) for function in self.functions]

        return fingerprint(call_all, abstract(_row(observations, 0)))

    @property
    def meaning(self) -> Meaning:
        """How the features are read."""
        if not callable(features := self.features):
            return Meaning()

        def first_result(function: FeatureFunction) -> Features | PerAction:
            # A file may have turned the numbers of states into floats.
            log = self.log.observed_as(whole_as_integers) if function is observed else self.log
            first = _row(log.rows.observation, 0)
            if self.on_host and function is not observed:
                return marked_features(function, first)
            return jax.eval_shape(lambda x: marked_features(function, x), first)

        actions = int(self.log.rows.action.max()) + 1
        if (target := self.target) is not None:
            actions = (unmarked(first_result(target)) if callable(target) else _row(target, 0)).size
        return meaning_of(features, first_result(features), actions)

    def traceable(self) -> "Lookups":
        """Returns lookups that JAX can trace.

        If a function cannot be traced, all lookups become tables with a row per distinct
        observation, and the log's observations become the numbers of those rows.
        """
        if not self.on_host:
            return self
        log = self.log
        rows = self.log.rows
        parts = [rows.observation, rows.next_observation, log.fillers]
        parts += [] if log.starts is None else [log.starts]
        all_observations = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        _, distinct, numbers = np.unique(
            flat(all_observations), axis=0, return_index=True, return_inverse=True
        )
        edges = np.cumsum([len(rows.reward), len(rows.reward), rows.terminated.sum()])
        observation_ids, next_ids, filler_ids, start_ids = np.split(
            np.int32(numbers.ravel()), edges
        )
        unused = ~np.isin(
            np.arange(len(distinct)), np.concatenate([observation_ids, next_ids, start_ids])
        )
        with np.errstate(invalid="ignore"):
            all_observations = jax.tree.map(
                lambda leaf, like: leaf.astype(like.dtype), all_observations, rows.observation
            )

        def table(lookup: Features | FeatureFunction) -> np.ndarray:
            if callable(lookup):
                return _evaluated(lookup, all_observations, distinct, unused)
            return _row(lookup, all_observations[distinct])

        log = log.with_rows(observation=observation_ids, next_observation=next_ids)
        starts = None if log.starts is None else start_ids
        log = dataclasses.replace(log, starts=starts, fillers=filler_ids)
        return Lookups(
            log, table(self.features), None if self.target is None else table(self.target)
        )


def _row(tree: T, index: int | np.ndarray) -> T:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _spread_rows(log: Log) -> np.ndarray:
    return np.unique(np.linspace(0, len(log.numbers) - 1, _SPOT_CHECKS).astype(int))


def _evaluated(
    function: FeatureFunction, observations: Tree, rows: np.ndarray, unused: np.ndarray
) -> Features:
    """Tabulates a function at some rows of observations. It may fail at the `unused` rows."""

    def result_at(row: int) -> Features:
        result = unmarked(function(_row(observations, row)))
        if isinstance(result, Sparse):
            return Sparse(np.int32(result.indices), np.asarray(result.values, float), result.size)
        numbers = inputs.floats("the result of features or target", result)
        dtype = np.asarray(result).dtype
        if dtype.kind not in "biu":
            return numbers
        return numbers.astype(dtype) if dtype.itemsize < 4 else whole_as_integers(numbers)

    def result_or_default(row: int) -> Features:
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            return jax.tree.map(
                lambda leaf, like: leaf.reshape(like.shape).astype(like.dtype),
                result_at(row),
                first_result,
            )
        return first_result

    first_result = result_at(0)
    size = 2 * len(rows) * bytes_of(first_result)
    fits_memory(size, f"features at {len(rows):,} observations", "Write them with jax.numpy")
    results = (
        result_or_default(row) if is_unused else result_at(row)
        for row, is_unused in zip(rows, unused, strict=True)
    )
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def read_lookups(
    log: Log, features: FeatureTable | FeatureFunction, target: Numbers | PolicyFunction | None
) -> Lookups:
    """Checks the tables against the log, and tells JAX functions from those to tabulate."""
    if not callable(features):
        shape = np.shape(features)
        features = feature_table(features, shape[:1], shape[:2])
        log = _numbered(log, features.shape[0], "features")
    if not (target is None or callable(target)):
        table = inputs.numbers("target", target)
        if table.ndim != 2:
            raise ValueError(f"target has shape {table.shape}, but must have shape (S, A)")
        log = _numbered(log, len(table), "target")
        never_acted_in = ~np.isin(range(len(table)), log.rows.observation) & ~table.any(axis=1)
        target = inputs.distributions("target", table, never_acted_in)
    lookups = Lookups(log, features, target)
    if _index_with_floats(lookups):
        lookups = Lookups(log.observed_as(whole_as_integers), features, target)
    try:
        lookups.fingerprint()
    except Exception:  # if tracing is not the cause, tabulating raises the error again
        return dataclasses.replace(lookups, on_host=True)
    return lookups


def _index_with_floats(lookups: Lookups) -> bool:
    """Whether a function needs integers where the log has whole floats, as a file may give."""
    observations = lookups.log.rows.observation
    if not any(x.dtype.kind == "f" and not (x % 1).any() for x in jax.tree.leaves(observations)):
        return False
    try:
        with np.errstate(all="ignore"):
            for function, row in itertools.product(lookups.functions, _spread_rows(lookups.log)):
                function(_row(observations, row))
    except Exception as error:
        return isinstance(error, IndexError | TypeError | ValueError)
    return False


def _numbered(log: Log, states: int, table: str) -> Log:
    """Checks that the observations can index a table, and converts them to integers."""
    rows = log.rows
    rule = f"must number the {states} rows of {table}"
    if np.ndim(rows.observation) != 1:
        raise ValueError(f"observations {rule}, or else {table} must be a function")

    def outside(column: np.ndarray) -> np.ndarray:
        return (column % 1 != 0) | (column < 0) | (column >= states)

    log.refuse("observations", rows.observation, outside(rows.observation), rule)
    log.refuse("next_observations", rows.next_observation, outside(rows.next_observation), rule)
    if log.starts is not None:
        inputs.refuse("starts", log.starts, outside(log.starts), rule)
    last = np.asarray(rows.observation)[rows.terminated]
    fillers = np.where(outside(log.fillers), last, log.fillers)
    return dataclasses.replace(log, fillers=fillers).observed_as(whole_as_integers)
