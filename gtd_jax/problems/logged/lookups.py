"""A log's features and target, from tables, JAX functions, or functions in plain NumPy."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.observations import unmarked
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

Lookup: TypeAlias = Features | Callable[[Any], Any]
_SPOT_CHECKS = 64  # a NumPy function is called at this many observations, to notice edits


@dataclasses.dataclass(frozen=True)
class Lookups:
    """A log, with its "features" and, if it has one, its "target".

    Attributes:
        log: The log, whose observations have the dtype that the lookups take.
        by_name: A checked table or a function, for "features" and for any "target".
        on_host: Whether some function cannot be traced. All of them are then called once per
            distinct observation.
    """

    log: Log
    by_name: dict[str, Lookup]
    on_host: bool = False

    @property
    def functions(self) -> list[Callable[[Any], Any]]:
        return [lookup for lookup in self.by_name.values() if callable(lookup)]

    def fingerprint(self) -> str:
        """Hashes what the functions compute now."""
        observations = self.log.rows.observation
        if not self.on_host:
            call_functions = lambda observation: [  # noqa: E731
                as_features(unmarked(function(observation))) for function in self.functions
            ]
            return fingerprint(call_functions, abstract(_row(observations, 0)))
        checked_rows = np.unique(
            np.linspace(0, len(self.log.numbers) - 1, _SPOT_CHECKS).astype(int)
        )
        return digest(
            [
                _evaluated(function, observations, checked_rows, checked_rows < 0)
                for function in self.functions
            ]
        )

    @property
    def meaning(self) -> Meaning:
        """How the features are read."""
        features, target = self.by_name["features"], self.by_name.get("target")
        if not callable(features):
            return Meaning()

        def first_result(function: Callable[[Any], Any]) -> Any:
            call = functools.partial(marked_features, function)
            if function is observed:  # a file may have turned the numbers of states into floats
                log = self.log.observed_as(whole_as_integers)
                return jax.eval_shape(call, _row(log.rows.observation, 0))
            first = _row(self.log.rows.observation, 0)
            return call(first) if self.on_host else jax.eval_shape(call, first)

        actions = int(self.log.rows.action.max()) + 1
        if target is not None:
            actions = (first_result(target) if callable(target) else _row(target, 0)).size
        return meaning_of(features, first_result(features), actions)

    def traceable(self) -> "Lookups":
        """Returns lookups that JAX can trace.

        If a function cannot be traced, all lookups become tables with a row per distinct
        observation, and the log's observations become the numbers of those rows.
        """
        if not self.on_host:
            return self
        log, rows = self.log, self.log.rows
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
        tables = {
            name: _evaluated(lookup, all_observations, distinct, unused)
            if callable(lookup)
            else _row(lookup, all_observations[distinct])
            for name, lookup in self.by_name.items()
        }
        log = log.with_rows(observation=observation_ids, next_observation=next_ids)
        starts = None if log.starts is None else start_ids
        return Lookups(dataclasses.replace(log, starts=starts, fillers=filler_ids), tables)


def _row(tree: Any, index: int | np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _evaluated(
    function: Callable[[Any], Any], observations: Tree, rows: np.ndarray, unused: np.ndarray
) -> Features:
    """Tabulates a function at some rows of observations. It may fail at the `unused` rows."""

    def result_at(row: int) -> Features:
        result = unmarked(function(_row(observations, row)))
        if isinstance(result, Sparse):
            return Sparse(np.int32(result.indices), np.asarray(result.values, float), result.size)
        numbers, dtype = (
            inputs.floats("the result of features or target", result),
            np.asarray(result).dtype,
        )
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
    """Checks the tables against the log, and finds out how the functions can be called."""
    by_name: dict[str, Any] = {"features": features} | (
        {} if target is None else {"target": target}
    )
    if not callable(features):
        shape = np.shape(features)
        by_name["features"] = feature_table(features, shape[:1], shape[:2])
    if not (target is None or callable(target)):
        table = inputs.numbers("target", target)
        if table.ndim != 2:
            raise ValueError(f"target has shape {table.shape}, but must have shape (S, A)")
        never_acted_in = ~np.isin(range(len(table)), log.rows.observation) & ~table.any(axis=1)
        by_name["target"] = inputs.distributions("target", table, never_acted_in)
    for name, lookup in by_name.items():
        if not callable(lookup):
            log = _numbered(log, lookup.shape[0], name)

    # A file loses the dtype of whole numbers, so a function that cannot take floats gets integers.
    logs = log, log.observed_as(whole_as_integers)
    for candidate in (
        Lookups(version, by_name, on_host) for on_host in (False, True) for version in logs
    ):
        with contextlib.suppress(Exception):
            candidate.fingerprint()
            return candidate
    return Lookups(log, by_name, on_host=True)  # calling the function will raise its error


def _numbered(log: Log, states: int, table: str) -> Log:
    """Checks that the observations can index a table, and converts them to integers."""
    rows, rule = log.rows, f"must number the {states} rows of {table}"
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
