"""`from_stream`."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import aligned_zeros
from gtd_jax.learner.encoder import LinearEncoder
from gtd_jax.learner.sparse import NOT_FINITE
from gtd_jax.problems.arguments import FeatureFunction, features_from, observed
from gtd_jax.problems.recipe import recorded, with_recipe
from gtd_jax.problems.remaking import following_edits
from gtd_jax.problems.sketching import sketch
from gtd_jax.problems.streams.stream import Stream
from gtd_jax.tracing.dtypes import abstract
from gtd_jax.tracing.fingerprints import digest, fingerprint
from gtd_jax.tracing.types import Array, Numbers

_UNKNOWN_SHARE = 1e-3  # a return counts as known once the future beyond the data weighs less
_ROWS_AT_ONCE = 2**13
_SKETCHED = 64  # rows at which a feature function's results are recorded
_NO_MODEL = "a stream has no model. Use 'return_error' or 'rmsve'"


@recorded
def from_stream(
    observations: Any,
    cumulants: Any,
    discounts: Numbers,
    *,
    features: FeatureFunction | None = None,
    times: Any = None,
    initial_weights: Numbers | None = None,
) -> Stream:
    """Makes a problem of predicting signals from T rows that were recorded in time order.

    The step from row t to row t + 1 pays the cumulant of row t + 1, so one pass has T − 1 steps.
    With K cumulants or K discounts, a learner becomes a horde of K predictions.

    Args:
        observations: An array [T, d], or a DataFrame.
        cumulants: The signals whose discounted sums are predicted, [T] or [T, K]. With a DataFrame,
            this may also be the header of a column, or a list of headers.
        discounts: A number below 1, or [K] of them. A discount γ looks about 1/(1 − γ) rows ahead.
        features: A jittable function from one row of observations to its features. Default: the
            row itself.
        times: The time of each row, or the header of the column that has it. It is only checked to
            be in order, and is no observation. Default: a DataFrame's column of times, or else its
            index.
        initial_weights: [n], or [K, n]. Default: zeros.

    Returns:
        The problem. Run it with `episodes=1` for one pass.

    Raises:
        ValueError: If a value is missing or a time is out of order, naming the row and the column.
            If the shapes do not fit, or the stream is too short to show any return.

    Examples:
        >>> import gtd_jax as gtd, numpy as np
        >>> phase = np.arange(2000) / 10
        >>> sensors = np.column_stack([np.sin(phase), np.cos(phase)])
        >>> stream = gtd.problems.from_stream(sensors, sensors[:, 0], [0.5, 0.9])
        >>> result = gtd.sweep(gtd.td, stream, {"alpha": 0.1}, seeds=1, episodes=1)
        >>> stream.predictions, result.return_error_mean.item() < 1
        (2, True)
    """
    observations, sensors, cumulants, headers = _read_tables(observations, cumulants, times)
    gammas = _read_discounts(discounts, cumulants)
    shape = np.broadcast_shapes(cumulants.shape[1:], gammas.shape)
    cumulants = cumulants[:, 0] if cumulants.shape[1:] not in ((), shape) else cumulants
    function = observed if features is None else inputs.function("features", features)
    returns, example = _returns(cumulants, gammas, shape), abstract(observations[0])
    data = [_digest(observations), _digest(cumulants), np.float32(gammas)]

    def raw_features(observation: Array) -> Any:
        with inputs.noting("features must be written with jax.numpy, or be computed beforehand."):
            return features_from(function, observation)

    def make() -> Stream:
        encoder = LinearEncoder(len(jax.eval_shape(raw_features, example).shape) > 1)
        size = jax.eval_shape(lambda x: encoder.observe(raw_features(x)), example).shape[-1]
        weights = np.zeros(size)
        if initial_weights is not None:
            weights = inputs.numbers("initial_weights", initial_weights)
            inputs.shaped("initial_weights", weights, (size,), (*shape, size))
        stream = Stream(
            observations=observations,
            cumulants=cumulants,
            discounts=gammas,
            returns=returns,
            tag=np.int32(int(digest(data[:2])[:7], 16)),
            feature_function=function,
            names=_names(headers, gammas, shape),
            sensors=None if sensors is None else tuple(sensors),
            initial_weights=np.broadcast_to(weights, (*shape, size)).copy(),
            errors={},
            missing_errors=tuple(dict.fromkeys(["rmspbe", "rmsbe", "neu"], _NO_MODEL).items()),
            value_scale=np.float64(
                np.maximum(cumulants.max(0), -cumulants.min(0)) + np.zeros(shape)
            ),
            off_policy=np.False_,
            values="state",
            episodic=True,
            encoder=encoder,
        )
        return _identified(stream, [*data, weights], function is not observed)

    if features is None:
        return make()
    return following_edits(make, lambda: fingerprint(raw_features, example))


def _read_tables(
    observations: Any, cumulants: Any, times: Any
) -> tuple[np.ndarray, list[str] | None, np.ndarray, list[str] | None]:
    """Returns the observations and the cumulants, each with its headers, and checks the times."""
    import pandas as pd  # slow to import, and only needed here

    from gtd_jax.problems.streams import columns

    if isinstance(observations, dict):
        observations = pd.DataFrame(observations)
    labelled, times_name = pd.DataFrame | pd.Series, "times"
    both_labelled = isinstance(observations, labelled) and isinstance(cumulants, labelled)
    if both_labelled and not observations.index.equals(cumulants.index):
        raise ValueError("observations and cumulants must have the same index")
    if isinstance(observations, pd.DataFrame):
        table, headers = observations, dict.fromkeys(observations.columns)
        if isinstance(cumulants, str):
            inputs.one_of("cumulants", cumulants, headers)
            cumulants = table[cumulants]
        elif isinstance(cumulants, list | tuple) and all(isinstance(k, str) for k in cumulants):
            for header in cumulants:
                inputs.one_of("cumulants", header, headers)
            cumulants = table[list(cumulants)]
        times = columns.time_header(table) if times is None else times
        if (
            times is not None
            and isinstance(times, Hashable)
            and not isinstance(times, tuple | range)
        ):
            inputs.one_of("times", times, headers)
            if isinstance(cumulants, pd.DataFrame):
                cumulants = cumulants.drop(columns=times, errors="ignore")
            observations, times_name = table.drop(columns=times), f"the column {times!r}"
            times = table[times]
    if (
        times is None
        and isinstance(observations, labelled)
        and observations.index.dtype.kind != "O"
    ):
        times, times_name = observations.index, "the index"
    if times is not None:
        columns.check_order(times_name, times, len(observations))
    observed_values, sensors = columns.read("observations", observations)
    signals, names = columns.read("cumulants", cumulants)
    rows = len(observed_values)
    inputs.shaped("cumulants", signals, (rows,), (rows, None), advice=", a row per observation")
    return observed_values, sensors, signals, names


def _read_discounts(given: Numbers, cumulants: np.ndarray) -> np.ndarray:
    discounts = inputs.shaped("discounts", inputs.unit_interval("discounts", given), (), (None,))
    inputs.refuse("discounts", discounts, discounts >= 1, "must be below 1, since a stream goes on")
    if cumulants.ndim == 2 and discounts.ndim and cumulants.shape[1] not in (1, len(discounts)):
        raise ValueError(
            f"there are {cumulants.shape[1]} cumulants and {len(discounts)} discounts. Each "
            "prediction has one of each, so repeat a cumulant for each of its discounts"
        )
    return discounts


def _returns(cumulants: np.ndarray, discounts: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Sums the discounted cumulants after each row, as far as the rows show those sums."""
    largest = discounts.max()
    unknown = math.ceil(math.log(_UNKNOWN_SHARE, largest)) if largest else 1
    if (known := len(cumulants) - unknown) < 1:
        raise ValueError(
            f"the stream has {len(cumulants):,} rows, but a return with discount {largest:g} is "
            f"only known after {unknown:,} further rows. Lower the discount, or pass more rows"
        )
    returns, following = aligned_zeros((known, *shape), cumulants.dtype), np.zeros(shape)
    for first in reversed(range(0, len(cumulants) - 1, _ROWS_AT_ONCE)):
        paid = cumulants[first + 1 :][:_ROWS_AT_ONCE].astype(float)
        paid = paid[:, None] if paid.ndim <= len(shape) else paid
        block = np.broadcast_to(paid, (len(paid), *shape)).copy()
        block[-1] += discounts * following
        for doubling in range((len(block) - 1).bit_length()):  # each doubles the rows summed
            reach = 2**doubling
            block[:-reach] += discounts**reach * block[reach:]
        kept, following = returns[first:][: len(block)], block[0]
        kept[...] = block[: len(kept)]
    return returns


def _names(
    headers: list[str] | None, discounts: np.ndarray, shape: tuple[int, ...]
) -> tuple[str, ...]:
    count = math.prod(shape)
    signals = np.broadcast_to(headers or [f"Prediction {k}" for k in range(count)], count)
    pairs = zip(signals, np.broadcast_to(discounts, count), strict=True)
    return tuple(f"{signal}, γ = {discount:g}" for signal, discount in pairs)


def _digest(rows: np.ndarray) -> np.bytes_:
    """Hashes rows in float32, so that the precision in which they were read plays no part."""
    blocks = range(0, len(rows), _ROWS_AT_ONCE)
    return np.bytes_("".join(digest(np.float32(rows[i : i + _ROWS_AT_ONCE])) for i in blocks))


def _identified(stream: Stream, data: list[Any], has_function: bool) -> Stream:
    """Adds a digest of the data and a sketch of the features, and checks that those are finite."""
    computed = []
    if has_function:
        rows = len(stream.observations)
        at_rows = jax.jit(jax.vmap(Stream.features_at, (None, 0)))
        computed = [at_rows(stream, np.linspace(0, rows - 1, _SKETCHED).astype(np.int32))]
        if (bad := ~np.asarray(_finite_rows(stream))).any():
            raise ValueError(f"features give NaN or infinity in row {bad.argmax()} ({NOT_FINITE})")
    return with_recipe(stream, digest=digest(data), sketch=sketch(data, computed))


@jax.jit
def _finite_rows(stream: Stream) -> Array:
    def is_finite(row: Array) -> Array:
        return jnp.array(
            [jnp.isfinite(x).all() for x in jax.tree.leaves(stream.features_at(row))]
        ).all()

    return jax.lax.map(is_finite, jnp.arange(len(stream.observations)), batch_size=64)
