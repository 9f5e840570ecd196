"""Intervals from arrays of [seeds, cells]. Each gives the rows estimate, low and high."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import stdtrit

_ENTRIES_AT_ONCE = 2**21
# With so many seeds, even skewed scores all lie on one side of their mean only 1% of the time.
_ENCLOSING_SEEDS = 10
_OUTLIER = 1.35  # times as far from the mean as the end of Student's interval


def _resample_weights(seeds: int, resamples: int) -> Iterator[np.ndarray]:
    """The share of each seed in each resample, a few resamples at a time."""
    generator, rows = np.random.default_rng(0), max(1, _ENTRIES_AT_ONCE // seeds)
    for offset in range(0, resamples, rows):
        count = min(rows, resamples - offset)
        yield generator.multinomial(seeds, np.full(seeds, 1 / seeds), count) / seeds


def _unbounded(estimate: np.ndarray) -> np.ndarray:
    return np.stack([estimate, np.full_like(estimate, -np.inf), np.full_like(estimate, np.inf)])


def of_mean(terms: Sequence[np.ndarray], tail: float, resamples: int) -> np.ndarray:
    """For independent runs: the mean of the sum of `terms`, by the studentised bootstrap.

    The percentile bootstrap is far too narrow with few seeds, and Student's t with skewed scores.
    An infinite score makes the mean infinite, and so that end of the interval. Where all seeds tie,
    there is nothing to resample; see `of_tie`.
    """
    width = max(1, _ENTRIES_AT_ONCE // max(resamples, len(terms[0])))
    offsets = range(0, terms[0].shape[1], width)
    return np.hstack(
        [_of_mean([term[:, i : i + width] for term in terms], tail, resamples) for i in offsets]
    )


def _unseen_share(seeds: int, tail: float) -> float:
    """The largest share of runs that so many seeds could well all miss (Clopper and Pearson)."""
    return 1 - tail ** (1 / seeds)


def of_tie(
    score: np.ndarray, lowest: np.ndarray, highest: np.ndarray, seeds: int, tail: float
) -> np.ndarray:
    """For seeds that all have one `score`, where others may score from `lowest` to `highest`."""
    share = _unseen_share(seeds, tail)
    return np.stack([score, score + share * (lowest - score), score + share * (highest - score)])


def _of_mean(terms: Sequence[np.ndarray], tail: float, resamples: int) -> np.ndarray:
    values = np.sum([np.where(np.isinf(term), 0, term) for term in terms], axis=0)
    values.sort(axis=0)  # or the resamples would depend on the order of the seeds
    plus_inf, minus_inf = (
        np.any([term == end for term in terms], axis=0) for end in (np.inf, -np.inf)
    )
    seeds, mean = len(values), values.mean(axis=0)
    any_plus_inf, any_minus_inf = plus_inf.any(axis=0), minus_inf.any(axis=0)
    # Where infinities of both signs meet, nothing is known.
    estimate = np.select(
        [any_plus_inf & any_minus_inf, any_plus_inf, any_minus_inf], [0, np.inf, -np.inf], mean
    )
    if seeds == 1:
        return _unbounded(estimate)

    scale = np.abs(values - mean).max(axis=0)
    centred = (values - mean) / np.where(scale > 0, scale, 1)
    standard_error = scale * centred.std(axis=0, ddof=1) / np.sqrt(seeds)
    pivots = []
    for weights in _resample_weights(seeds, resamples):
        shift = weights @ centred
        variance = weights @ centred**2 - shift**2
        # A resample of one value has no spread, and so a pivot beyond all the others.
        pivots.append(shift / np.sqrt(np.maximum(variance, 1e-12) / (seeds - 1)))
    low_pivot, high_pivot = np.quantile(np.vstack(pivots), [tail, 1 - tail], axis=0)
    are_scores = len(terms) == 1
    low = 0 - _upper_end(-values[::-1], standard_error, high_pivot, tail, are_scores)
    high = _upper_end(values, standard_error, -low_pivot, tail, are_scores)

    # An end stays finite while a resample could well miss all the infinite scores.
    surely_plus_inf, surely_minus_inf = (
        (1 - is_infinite.mean(axis=0)) ** seeds < tail for is_infinite in (plus_inf, minus_inf)
    )
    low = np.select([any_minus_inf, surely_plus_inf], [-np.inf, np.inf], low)
    return np.stack(
        [estimate, low, np.select([any_plus_inf, surely_minus_inf], [np.inf, -np.inf], high)]
    )


def _upper_end(
    values: np.ndarray, standard_error: np.ndarray, pivot: np.ndarray, tail: float, are_scores: bool
) -> np.ndarray:
    """From sorted scores or differences, their standard error, and the bootstrap's quantile."""
    seeds, mean, lowest, highest = len(values), values.mean(axis=0), values[0], values[-1]
    t_quantile = stdtrit(seeds - 1, 1 - tail)
    # One outlier or a tie makes pivots boundless. Beyond Student's end, allow for no more than
    # the unseen runs, each off by the range of those that were seen.
    furthest = t_quantile * standard_error + _unseen_share(seeds, tail) * (highest - lowest)
    end = mean + np.clip(pivot * standard_error, t_quantile * standard_error, furthest)
    # The mean of few seeds does at times lie above them all. It does not where the top ones
    # huddle together, nor where the top one is an outlier.
    overshoot = t_quantile * (highest - np.median(values, axis=0))
    overshoot *= (seeds < _ENCLOSING_SEEDS) & (
        highest - mean < _OUTLIER * t_quantile * standard_error
    )
    # A shared top score is a cap. A shared top difference, as where both sides are capped, is none.
    return np.minimum(
        end, highest + np.where(values[-2] == highest, 0 if are_scores else np.inf, overshoot)
    )


def of_spread(terms: Sequence[np.ndarray], tail: float) -> np.ndarray:
    """For resamples of one log: the median of the sum of `terms`, and where a further one falls.

    More resamples tell the spread better, but do not shrink it. A diverged one is beyond both ends.
    """
    diverged = np.any([np.isinf(term) for term in terms], axis=0)
    values = np.sum([np.where(diverged, 0, term) for term in terms], axis=0)
    plus_inf, minus_inf = (
        np.any([term == end for term in terms], axis=0) for end in (np.inf, -np.inf)
    )
    scores = np.select([plus_inf & minus_inf, plus_inf, minus_inf], [0, np.inf, -np.inf], values)
    seeds, median = len(values), np.quantile(scores, 0.5, axis=0, method="lower")
    if seeds == 1:
        return _unbounded(median)
    if rank := int(
        (seeds + 1) * tail + 1e-9
    ):  # a further one is below this rank with chance `tail`
        low = np.sort(np.where(diverged, -np.inf, values), axis=0)[rank - 1]
        return np.stack([median, low, np.sort(np.where(diverged, np.inf, values), axis=0)[-rank]])
    half_width = stdtrit(seeds - 1, 1 - tail) * values.std(axis=0, ddof=1) * np.sqrt(1 + 1 / seeds)
    half_width, mean = np.where(diverged.any(axis=0), np.inf, half_width), values.mean(axis=0)
    return np.stack(
        [median, np.minimum(mean - half_width, median), np.maximum(mean + half_width, median)]
    )
