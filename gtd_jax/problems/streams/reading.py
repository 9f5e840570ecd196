"""`from_stream`."""

import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import aligned_zeros, fits_memory
from gtd_jax.learner.encoder import LinearEncoder
from gtd_jax.learner.sparse import NOT_FINITE, Features
from gtd_jax.problems.arguments import FeatureFunction, features_from, observed
from gtd_jax.problems.recipe import recorded, with_recipe
from gtd_jax.problems.remaking import following_edits
from gtd_jax.problems.sketching import sketch
from gtd_jax.problems.streams.stream import Stream
from gtd_jax.tracing.dtypes import abstract, bytes_of
from gtd_jax.tracing.fingerprints import digest, fingerprint
from gtd_jax.tracing.types import Array, Numbers, Tree

_UNKNOWN_SHARE = 1e-3  # a return counts as known once the future beyond the data weighs less
_ROWS_AT_ONCE = 2**13
_SKETCHED = 64  # rows at which a feature function's results are recorded
_NO_MODEL = "a stream has no model. Use 'return_error' or 'rmsve'"


@recorded
def from_stream(
    observations: object,
    cumulants: object,
    discounts: Numbers,
    *,
    features: FeatureFunction | None = None,
    times: object = None,
    sensors: Sequence[Hashable] | None = None,
    initial_weights: Numbers | None = None,
) -> Stream:
    """Makes a problem of predicting signals from T rows that were recorded in time order.

    The step from row t to row t + 1 pays the cumulant of row t + 1, so one pass has T − 1 steps.
    With K cumulants or K discounts, a learner becomes a horde of K predictions.

    Args:
        observations: An array [T, d], or a table such as a DataFrame.
        cumulants: The signals whose discounted sums are predicted, [T] or [T, K]. With a table,
            this may also be the header of a column, or a list of headers.
        discounts: A number below 1, or [K] of them. A discount γ looks about 1/(1 − γ) rows ahead.
        features: A jittable function from one row of observations to its features. Default: the
            row itself.
        times: The time of each row, or the headers of the columns that have it. It is only checked
            to be in order, and is no observation. Default: the times in a table's columns and
            index.
        sensors: The headers of the columns that make up an observation. Default: all but times and
            row numbers.
        initial_weights: [n], or [K, n]. Default: zeros.

    Returns:
        The problem. Run it with `episodes=1` for one pass.

    Raises:
        ValueError: If a value is missing or a time is out of order, naming the row and the column.
            If a column may be a time as well as a reading. If the shapes do not fit, or the stream
            is too short to show any return, or too large for the memory.

    Examples:
        >>> import gtd_jax as gtd, numpy as np
        >>> phase = np.arange(2000) / 10
        >>> sensors = np.column_stack([np.sin(phase), np.cos(phase)])
        >>> stream = gtd.problems.from_stream(sensors, sensors[:, 0], [0.5, 0.9])
        >>> result = gtd.sweep(gtd.td, stream, {"alpha": 0.1}, seeds=1, episodes=1)
        >>> stream.predictions, result.return_error_mean.item() < 1
        (2, True)
    """
    from gtd_jax.problems.streams import tables  # pandas is slow to import

    recording = tables.read(observations, cumulants, times, sensors)
    rows = recording.observations.values
    signals = recording.cumulants.values
    gammas = tables.read_discounts(discounts, recording.cumulants)
    shape = np.broadcast_shapes(signals.shape[1:], gammas.shape)
    signals = signals[:, 0] if signals.shape[1:] not in ((), shape) else signals
    function = observed if features is None else inputs.function("features", features)
    example = abstract(rows[0])
    returns = _returns(signals, gammas, shape, held=rows.nbytes + signals.nbytes)
    data = [_digest(rows), _digest(signals), np.float32(gammas)]

    def raw_features(observation: Array) -> Features:
        with inputs.noting("features must be written with jax.numpy, or be computed beforehand."):
            return features_from(function, observation)

    def make() -> Stream:
        encoder = LinearEncoder(len(jax.eval_shape(raw_features, example).shape) > 1)
        size = jax.eval_shape(lambda x: encoder.observe(raw_features(x)), example).shape[-1]
        fits_memory(
            rows.nbytes + signals.nbytes + returns.nbytes + 8 * math.prod(shape) * size,
            f"the stream, with initial weights of shape {(*shape, size)},",
            "Use fewer features, cumulants or discounts",
        )
        weights = np.zeros(size)
        if initial_weights is not None:
            weights = inputs.numbers("initial_weights", initial_weights)
            inputs.shaped("initial_weights", weights, (size,), (*shape, size))
        stream = Stream(
            observations=rows,
            cumulants=signals,
            discounts=gammas,
            returns=returns,
            tag=np.int32(int(digest(data[:2])[:7], 16)),
            feature_function=function,
            names=_names(recording.cumulants.headers, gammas, shape),
            sensors=recording.observations.headers,
            initial_weights=np.broadcast_to(weights, (*shape, size)).copy(),
            errors={},
            missing_errors=tuple(dict.fromkeys(["rmspbe", "rmsbe", "neu"], _NO_MODEL).items()),
            value_scale=np.float64(np.maximum(signals.max(0), -signals.min(0)) + np.zeros(shape)),
            off_policy=np.False_,
            values="state",
            episodic=True,
            encoder=encoder,
        )
        return _identified(stream, [*data, weights], function is not observed)

    if features is None:
        return make()
    return following_edits(make, lambda: fingerprint(raw_features, example))


def _returns(
    cumulants: np.ndarray, discounts: np.ndarray, shape: tuple[int, ...], held: int
) -> np.ndarray:
    """Sums the discounted cumulants after each row, as far as the rows show those sums.

    `held` is the number of bytes that the stream takes already.
    """
    largest = discounts.max()
    unknown = math.ceil(math.log(_UNKNOWN_SHARE, largest)) if largest else 1
    if (known := len(cumulants) - unknown) < 1:
        raise ValueError(
            f"the stream has {len(cumulants):,} rows, but a return with discount {largest:g} is "
            f"only known after {unknown:,} further rows. Lower the discount, or pass more rows"
        )
    blocks = 2 * 8 * min(len(cumulants), _ROWS_AT_ONCE)  # the sums below are in float64
    fits_memory(
        held + math.prod(shape) * (known * cumulants.itemsize + blocks),
        f"the stream, with returns of shape {(known, *shape)},",
        "Pass fewer rows, cumulants or discounts",
    )
    returns = aligned_zeros((known, *shape), cumulants.dtype)
    following = np.zeros(shape)
    for first in reversed(range(0, len(cumulants) - 1, _ROWS_AT_ONCE)):
        paid = cumulants[first + 1 :][:_ROWS_AT_ONCE].astype(float)
        paid = paid[:, None] if paid.ndim <= len(shape) else paid
        block = np.broadcast_to(paid, (len(paid), *shape)).copy()
        block[-1] += discounts * following
        for doubling in range((len(block) - 1).bit_length()):  # each doubles the rows summed
            reach = 2**doubling
            block[:-reach] += discounts**reach * block[reach:]
        kept = returns[first:][: len(block)]
        following = block[0]
        kept[...] = block[: len(kept)]
    return returns


def _names(
    headers: tuple[str, ...] | None, discounts: np.ndarray, shape: tuple[int, ...]
) -> tuple[str, ...]:
    count = math.prod(shape)
    signals = np.broadcast_to(headers or [f"Prediction {k}" for k in range(count)], count)
    pairs = zip(signals, np.broadcast_to(discounts, count), strict=True)
    return tuple(f"{signal}, γ = {discount:g}" for signal, discount in pairs)


def _digest(rows: np.ndarray) -> np.bytes_:
    """Hashes rows in float32, so that the precision in which they were read plays no part."""
    blocks = range(0, len(rows), _ROWS_AT_ONCE)
    return np.bytes_("".join(digest(np.float32(rows[i : i + _ROWS_AT_ONCE])) for i in blocks))


def _identified(stream: Stream, data: list[Tree], has_function: bool) -> Stream:
    """Adds a digest of the data and a sketch of the features, and checks that those are finite."""
    computed = []
    if has_function:
        rows = len(stream.observations)
        size = bytes_of(jax.eval_shape(Stream.features_at, stream, 0))
        copies = 8 * _SKETCHED  # a sketch is computed in float64
        fits_memory(copies * size, "checking the features", "Use fewer features, or sparse ones")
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
