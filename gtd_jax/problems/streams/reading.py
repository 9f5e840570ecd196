"""`from_stream`."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.checks.machine import fits_memory
from gtd_jax.learner.encoder import LinearEncoder
from gtd_jax.learner.sparse import NOT_FINITE, Features
from gtd_jax.problems.arguments import FeatureFunction, features_from, observed
from gtd_jax.problems.recipe import recorded, with_recipe
from gtd_jax.problems.remaking import following_edits
from gtd_jax.problems.sketching import sketch
from gtd_jax.problems.streams.returns import Targets
from gtd_jax.problems.streams.stream import RETURN_ERRORS, Stream
from gtd_jax.tracing.dtypes import abstract, bytes_of
from gtd_jax.tracing.fingerprints import digest, fingerprint
from gtd_jax.tracing.types import Array, Numbers, Tree

if TYPE_CHECKING:
    from gtd_jax.problems.streams.tables import Recording

_ROWS_AT_ONCE = 2**13
_SKETCHED = 64  # rows at which a feature function's results are recorded
_NO_MODEL = "a stream has no model. Use 'return_error' or 'rmsve'"


@recorded
def from_stream(
    observations: object,
    cumulants: object,
    discounts: Numbers | None = None,
    *,
    row_discounts: object = None,
    ratios: object = None,
    ends: object = None,
    features: FeatureFunction | None = None,
    times: object = None,
    sensors: Sequence[Hashable] | None = None,
    initial_weights: Numbers | None = None,
) -> Stream:
    """Makes a problem of predicting signals from T rows that were recorded in time order.

    The step from row t to row t + 1 has the cumulant, the discount and the ratio of row t + 1. With
    K cumulants, discounts or ratios, a learner becomes a horde of K predictions.

    Args:
        observations: An array [T, d], or a table such as a DataFrame.
        cumulants: The signals whose discounted sums are predicted, [T] or [T, K]. With a table,
            this may also be the header of a column, or a list of headers.
        discounts: A number below 1, or [K] of them. A discount γ looks about 1/(1 − γ) rows ahead.
        row_discounts: A discount in [0, 1] for each row, given as the cumulants are. It multiplies
            `discounts`, which may then be left out.
        ratios: The importance ratio π/μ of the action that led to each row, given likewise.
        ends: A flag for each row, or its header. It marks the last row of a recording. No step
            leaves that row, and no trace, carry or return goes past it.
        features: A jittable function from one row of observations to its features. Default: the
            row itself.
        times: The time of each row, or the headers of the columns that have it. It is only checked
            to be in order, and is no observation. Default: the times in a table's columns and
            index.
        sensors: The headers of the columns that make up an observation. Default: all but times,
            row numbers, and the columns of `row_discounts`, `ratios` and `ends`.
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

    recording = tables.read(
        observations,
        cumulants,
        times,
        sensors,
        row_discounts=row_discounts,
        ratios=ratios,
        ends=ends,
    )
    rows = recording.observations.values
    targets = _targets(recording, tables.read_discounts(discounts, recording))
    shape = targets.shape
    signals = targets.cumulants
    function = observed if features is None else inputs.function("features", features)
    example = abstract(rows[0])
    factors = {"row_discounts": targets.row_discounts, "ratios": targets.ratios}
    factors = {name: values for name, values in factors.items() if values is not None}
    held = bytes_of([rows, signals, factors])
    returns = targets.returns(held)
    variances = targets.variances(returns)
    missing_errors = dict.fromkeys(["rmspbe", "rmsbe", "neu"], _NO_MODEL)
    if reason := targets.why_unscored():
        missing_errors |= dict.fromkeys(["rmsve", *RETURN_ERRORS], reason)

    step_rows = np.flatnonzero(~targets.ends).astype(np.int32) if targets.ends[:-1].any() else None
    order = [_digest(rows), _digest(signals), *([] if step_rows is None else [step_rows])]
    data = [*order, np.float32(targets.discounts)]
    data += [np.bytes_(name.encode() + _digest(values)) for name, values in factors.items()]

    def raw_features(observation: Array) -> Features:
        with inputs.noting("features must be written with jax.numpy, or be computed beforehand."):
            return features_from(function, observation)

    def make() -> Stream:
        encoder = LinearEncoder(len(jax.eval_shape(raw_features, example).shape) > 1)
        size = jax.eval_shape(lambda x: encoder.observe(raw_features(x)), example).shape[-1]
        fits_memory(
            held + returns.nbytes + 8 * math.prod(shape) * size,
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
            discounts=targets.discounts,
            row_discounts=targets.row_discounts,
            ratios=targets.ratios,
            step_rows=step_rows,
            returns=returns,
            return_variances=variances,
            tag=np.int32(int(digest(order)[:7], 16)),
            feature_function=function,
            names=_names(recording, targets),
            sensors=recording.observations.headers,
            initial_weights=np.broadcast_to(weights, (*shape, size)).copy(),
            errors={},
            missing_errors=tuple(missing_errors.items()),
            value_scale=np.float64(np.maximum(signals.max(0), -signals.min(0)) + np.zeros(shape)),
            off_policy=np.bool_(targets.ratios is not None and (targets.ratios[1:] != 1).any()),
            values="state",
            episodic=True,
            encoder=encoder,
        )
        return _identified(stream, [*data, weights], function is not observed)

    if features is None:
        return make()
    return following_edits(make, lambda: fingerprint(raw_features, example))


def _targets(recording: "Recording", discounts: np.ndarray) -> Targets:
    """Pairs the columns up into predictions. One of a kind serves them all."""
    given = {
        "cumulants": recording.cumulants,
        "row_discounts": recording.row_discounts,
        "ratios": recording.ratios,
    }
    arrays = {name: columns.values for name, columns in given.items() if columns}
    shapes = {name: array.shape[1:] for name, array in arrays.items()}
    shapes["discounts"] = discounts.shape
    counts = {name: shape[0] for name, shape in shapes.items() if shape not in ((), (1,))}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"there are {' and '.join(f'{count} {name}' for name, count in counts.items())}. Each "
            "prediction has one of each, so repeat a column for each prediction that shares it"
        )
    shape = np.broadcast_shapes(*shapes.values())
    arrays = {name: x if x.shape[1:] in ((), shape) else x[:, 0] for name, x in arrays.items()}
    return Targets(
        shape,
        arrays["cumulants"],
        discounts,
        arrays.get("row_discounts"),
        arrays.get("ratios"),
        recording.ends,
    )


def _names(recording: "Recording", targets: Targets) -> tuple[str, ...]:
    count = math.prod(targets.shape)

    def each(headers: Sequence[str] | None, default: Sequence[str]) -> list[str]:
        return np.broadcast_to(headers or default, count).tolist()

    signals = each(recording.cumulants.headers, [f"Prediction {k}" for k in range(count)])
    gammas = [f"{discount:g}" for discount in np.broadcast_to(targets.discounts, count)]
    if recording.row_discounts:
        pairs = zip(gammas, each(recording.row_discounts.headers, ["γ(t)"]), strict=True)
        gammas = [header if gamma == "1" else f"{gamma} × {header}" for gamma, header in pairs]
    names = [f"{signal}, γ = {gamma}" for signal, gamma in zip(signals, gammas, strict=True)]
    if recording.ratios:
        pairs = zip(names, each(recording.ratios.headers, ["ρ(t)"]), strict=True)
        names = [f"{name}, ρ = {header}" for name, header in pairs]
    return tuple(names)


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
