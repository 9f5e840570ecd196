"""Intervals from arrays of shape [seeds, cells].

Each function returns an array [3, cells], whose rows are the estimate, the low end and the high
end. `tail` is the probability beyond each end, such as 0.025 for a 95% interval.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import stdtrit

_ENTRIES_AT_ONCE = 2**21
# From this many seeds on, even skewed scores all lie on one side of the true mean only 1% of the
# time.
_ENCLOSING_SEEDS = 10
# A score is an outlier if it is this many times as far from the mean as Student's interval reaches.
_OUTLIER = 1.35


def _resample_weights(seeds: int, resamples: int) -> Iterator[np.ndarray]:
    """Yields the share of each seed in each resample, a few resamples at a time."""
    generator, rows = np.random.default_rng(0), max(1, _ENTRIES_AT_ONCE // seeds)
    for offset in range(0, resamples, rows):
        count = min(rows, resamples - offset)
        yield generator.multinomial(seeds, np.full(seeds, 1 / seeds), count) / seeds


def _unbounded(estimate: np.ndarray) -> np.ndarray:
    return np.stack([estimate, np.full_like(estimate, -np.inf), np.full_like(estimate, np.inf)])


def of_mean(terms: Sequence[np.ndarray], tail: float, resamples: int) -> np.ndarray:
    """Estimates the mean of the sum of `terms` over independent runs, by the studentised bootstrap.

    The percentile bootstrap is far too narrow with few seeds, and so is Student's t with skewed
    scores. An infinite score makes the mean infinite, and that end of the interval too. Where all
    seeds tie, there is nothing to resample; see `of_tie`.
    """
    width = max(1, _ENTRIES_AT_ONCE // max(resamples, len(terms[0])))
    offsets = range(0, terms[0].shape[1], width)
    return np.hstack(
        [_of_mean([term[:, i : i + width] for term in terms], tail, resamples) for i in offsets]
    )


def _unseen_share(seeds: int, tail: float) -> float:
    """The largest share of runs that this many seeds could plausibly all miss (Clopper-Pearson)."""
    return 1 - tail ** (1 / seeds)


def of_tie(
    score: np.ndarray, lowest: np.ndarray, highest: np.ndarray, seeds: int, tail: float
) -> np.ndarray:
    """Gives the interval for seeds that all have the same `score`.

    Runs that were not seen may score anywhere from `lowest` to `highest`.
    """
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

    # The other end stays finite as long as a resample could plausibly miss every infinite score.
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
    """Computes the upper end of the interval.

    `values` are sorted scores or differences, and `pivot` is the bootstrap's quantile.
    """
    seeds, mean, lowest, highest = len(values), values.mean(axis=0), values[0], values[-1]
    t_quantile = stdtrit(seeds - 1, 1 - tail)
    # One outlier or a tie makes the pivots arbitrarily large. So the end may pass Student's only by
    # what unseen runs could add, if each were off by the range of the observed ones.
    furthest = t_quantile * standard_error + _unseen_share(seeds, tail) * (highest - lowest)
    end = mean + np.clip(pivot * standard_error, t_quantile * standard_error, furthest)
    # With few seeds, the true mean sometimes lies above every score, so the end may overshoot the
    # highest. That does not apply if the top scores are close together, or the top one is an
    # outlier.
    overshoot = t_quantile * (highest - np.median(values, axis=0))
    overshoot *= (seeds < _ENCLOSING_SEEDS) & (
        highest - mean < _OUTLIER * t_quantile * standard_error
    )
    # A top score that two seeds share is taken for a cap. A shared top difference is not, since it
    # also arises when both sides are at their cap.
    return np.minimum(
        end, highest + np.where(values[-2] == highest, 0 if are_scores else np.inf, overshoot)
    )


def _trimmed(seeds: int) -> int:
    """How many scores the interquartile mean leaves out at each end."""
    return seeds // 4


def _interquartile_mean(ordered: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of resamples [resamples, seeds, cells] that hold each of the sorted scores `counts` times."""
    seeds, upto = len(ordered), counts.cumsum(axis=1)
    first, last = _trimmed(seeds), seeds - _trimmed(seeds)
    kept = upto.clip(first, last) - (upto - counts).clip(first, last)
    return (kept * np.where(kept > 0, ordered, 0)).sum(axis=1) / (last - first)


@np.errstate(invalid="ignore")  # infinities of both signs give NaN, which is replaced
def of_interquartile_mean(terms: Sequence[np.ndarray], tail: float, resamples: int) -> np.ndarray:
    """Estimates the sum of the terms' interquartile means, each over the middle half of the seeds.

    The interval is the wider, at each end, of Yuen's and the percentile bootstrap's. The bootstrap
    is too narrow with few seeds, and Yuen's has no width where the middle half ties.
    """
    seeds, cut = len(terms[0]), _trimmed(len(terms[0]))
    width = max(1, _ENTRIES_AT_ONCE // (resamples * seeds))
    if terms[0].shape[1] > width:
        parts = (
            [term[:, i : i + width] for term in terms] for i in range(0, terms[0].shape[1], width)
        )
        return np.hstack([of_interquartile_mean(part, tail, resamples) for part in parts])
    order = np.lexsort(terms, axis=0)  # or the resamples would depend on the order of the seeds
    terms = [np.take_along_axis(term, order, axis=0) for term in terms]
    ranks, ordered = [term.argsort(axis=0) for term in terms], np.sort(terms, axis=1)
    estimate = _zero_for_nan(ordered[:, cut : seeds - cut].mean(axis=1).sum(axis=0))
    if (kept := seeds - 2 * cut) == 1:
        return _unbounded(estimate)
    winsorised = np.clip(terms, ordered[:, None, cut], ordered[:, None, -1 - cut]).sum(axis=0)
    reach = stdtrit(kept - 1, 1 - tail) * np.sqrt(winsorised.var(0) * seeds / (kept * (kept - 1)))
    draws = np.vstack(
        [
            sum(
                _interquartile_mean(scores, np.rint(seeds * weights)[:, rank])
                for scores, rank in zip(ordered, ranks, strict=True)
            )
            for weights in _resample_weights(seeds, resamples)
        ]
    )
    low = np.quantile(np.where(np.isnan(draws), -np.inf, draws), tail, 0, method="lower")
    high = np.quantile(np.where(np.isnan(draws), np.inf, draws), 1 - tail, 0, method="higher")
    low, high = np.fmin(low, estimate - reach), np.fmax(high, estimate + reach)
    if len(terms) == 1 and seeds >= _ENCLOSING_SEEDS:
        low, high = np.maximum(low, ordered[0, 0]), np.minimum(high, ordered[0, -1])
    return np.stack([estimate, low, high])


def _zero_for_nan(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), 0, values)


def of_spread(terms: Sequence[np.ndarray], tail: float) -> np.ndarray:
    """Gives the median of the sum of `terms` over resamples of one log, and their spread.

    The interval is where a further resample would fall. More resamples estimate it better, but do
    not shrink it. A diverged resample counts as lying beyond both ends.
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
    # A further resample falls below this rank with a probability of at most `tail`.
    if rank := int((seeds + 1) * tail + 1e-9):
        low = np.sort(np.where(diverged, -np.inf, values), axis=0)[rank - 1]
        return np.stack([median, low, np.sort(np.where(diverged, np.inf, values), axis=0)[-rank]])
    half_width = stdtrit(seeds - 1, 1 - tail) * values.std(axis=0, ddof=1) * np.sqrt(1 + 1 / seeds)
    half_width, mean = np.where(diverged.any(axis=0), np.inf, half_width), values.mean(axis=0)
    return np.stack(
        [median, np.minimum(mean - half_width, median), np.maximum(mean + half_width, median)]
    )
