"""Intervals from the scores of runs.

`terms` has shape [terms, seeds, cells], and the interval is that of their sum: one term for a
score, and two for a paired difference. An interval has shape [3, cells], with rows for the
estimate, the low end and the high end. `tail` is the probability beyond each end, such as 0.025.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import bdtr, stdtrit

from gtd_jax.results.bounds import at_bound

_ENTRIES_AT_ONCE = 2**21


def of_trimmed_mean(
    terms: np.ndarray, bounds: np.ndarray, trim: float, tail: float, resamples: int
) -> np.ndarray:
    """Estimates the sum of the terms' trimmed means over independent runs, by the bootstrap-t.

    `trim` is the share of the seeds to leave out at each end: 0 for the mean, and 0.25 for the
    interquartile mean. `bounds` is [2, terms, cells], with each term's lowest and highest value.
    """
    seeds, cells = terms.shape[1:]
    entries_per_cell = resamples * seeds if int(trim * seeds) else max(resamples, seeds)
    width = max(1, _ENTRIES_AT_ONCE // entries_per_cell)
    parts = (slice(first, first + width) for first in range(0, cells, width))
    return np.hstack(
        [_interval(terms[..., part], bounds[..., part], trim, tail, resamples) for part in parts]
    )


def _interval(
    terms: np.ndarray, bounds: np.ndarray, trim: float, tail: float, resamples: int
) -> np.ndarray:
    seeds = terms.shape[1]
    cut = int(trim * seeds)
    with np.errstate(invalid="ignore"):
        estimate = _trimmed_mean(terms, cut)
    estimate[np.isnan(estimate)] = 0  # infinities of both signs met, so nothing is known
    if seeds == 1:
        return _unbounded(estimate)

    scores = _with_finite_extremes(terms)
    ends, resampling_failed = _bootstrap_t(scores, cut, tail, resamples)
    tied = resampling_failed & _mostly_shared(terms)
    ends[:, tied & (np.ptp(_winsorised(scores, cut), axis=0) == 0)] = [[-np.inf], [np.inf]]

    # Ties and bounds hide from the bootstrap how far other runs may lie, so the bounds must say.
    totals = scores.sum(axis=0)
    total_bounds = bounds.sum(axis=1)
    hidden = tied | at_bound(totals, total_bounds[:, None]).any(axis=(0, 1))
    for side, sign in enumerate([1, -1]):  # a high end is the low end of the negated scores
        cells = hidden & np.isfinite(total_bounds[side])
        if cells.any():
            floors = sign * bounds[side][:, None, cells]
            worst = np.where(sign * terms[..., cells] == -np.inf, floors, sign * scores[..., cells])
            ends[side, cells] = sign * _lowest_mean(worst, floors, trim, tail, resamples)

    centre = _trimmed_mean(scores, cut)
    low, high = np.minimum(ends[0], centre), np.maximum(ends[1], centre)
    # The chance that a resample has no more infinite scores of one sign than are trimmed away.
    escapes_minus_inf, escapes_plus_inf = (
        bdtr(cut, seeds, (terms == end).mean(axis=1)).min(axis=0) for end in (-np.inf, np.inf)
    )
    low = np.select([escapes_minus_inf < 1 - tail, escapes_plus_inf < tail], [-np.inf, np.inf], low)
    high = np.select(
        [escapes_plus_inf < 1 - tail, escapes_minus_inf < tail], [np.inf, -np.inf], high
    )
    return np.stack([estimate, low, high])


def _unbounded(estimate: np.ndarray) -> np.ndarray:
    return np.stack([estimate, np.full_like(estimate, -np.inf), np.full_like(estimate, np.inf)])


def _trimmed_mean(terms: np.ndarray, cut: int) -> np.ndarray:
    """Sums the terms' means without their `cut` lowest and `cut` highest scores."""
    return np.sort(terms, axis=1)[:, cut : terms.shape[1] - cut].mean(axis=1).sum(axis=0)


def _winsorised(terms: np.ndarray, cut: int) -> np.ndarray:
    """Sums the terms, with each score that is trimmed away moved to the nearest that is kept."""
    ordered = np.sort(terms, axis=1)
    return terms.clip(ordered[:, None, cut], ordered[:, None, -1 - cut]).sum(axis=0)


def _with_finite_extremes(terms: np.ndarray) -> np.ndarray:
    """Moves each infinite score to the nearest finite one, or to 0 if there is none."""
    finite = np.isfinite(terms)
    lowest = terms.min(axis=1, keepdims=True, where=finite, initial=np.inf)
    highest = terms.max(axis=1, keepdims=True, where=finite, initial=-np.inf)
    return np.where(lowest <= highest, terms.clip(lowest, highest), 0)


def _mostly_shared(terms: np.ndarray) -> np.ndarray:
    """Whether, in some term, at least half of the seeds share one score."""
    ordered = np.sort(terms, axis=1)
    further = max(1, (terms.shape[1] - 1) // 2)
    return (ordered[:, further:] == ordered[:, :-further]).any(axis=(0, 1))


def batches(seeds: int, resamples: int) -> Iterator[slice]:
    """Splits the resamples, so that memory does not grow with seeds times resamples."""
    rows = max(1, _ENTRIES_AT_ONCE // seeds)
    return (slice(first, min(first + rows, resamples)) for first in range(0, resamples, rows))


def _bootstrap_t(
    terms: np.ndarray, cut: int, tail: float, resamples: int
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the ends [2, cells], and whether the resamples had too little spread to set them.

    The standard error is Yuen's, from the winsorised scores. With no trimming it is the usual one.
    """
    if not cut:
        terms = terms.sum(axis=0, keepdims=True)
    # Otherwise the resamples would depend on the order of the seeds.
    terms = np.take_along_axis(terms, np.lexsort(terms, axis=0)[None], axis=1)
    seeds = terms.shape[1]
    estimate = _trimmed_mean(terms, cut)
    kept = seeds - 2 * cut
    spread = np.ptp(_winsorised(terms, cut), axis=0)
    scale = np.where(spread > 0, spread, 1)
    terms = (terms - np.median(terms, axis=1, keepdims=True)) / scale
    centre = _trimmed_mean(terms, cut)
    variance_factor = seeds / (kept * (kept - 1))
    standard_error = scale * np.sqrt(_winsorised(terms, cut).var(axis=0) * variance_factor)

    generator = np.random.default_rng(0)
    pivots = []
    for batch in batches(seeds, resamples):
        counts = generator.multinomial(seeds, np.full(seeds, 1 / seeds), batch.stop - batch.start)
        mean, variance = _resampled_moments(terms, counts, cut)
        # A resample of one value has no spread, and so a pivot beyond all the others.
        pivots.append((mean - centre) / np.sqrt(np.maximum(variance, 1e-12) * variance_factor))
    quantiles = np.quantile(np.vstack(pivots), [1 - tail, tail], axis=0) * [[1], [-1]]

    # Few seeds give erratic quantiles. Student's is right for normal scores, and by Cantelli's
    # inequality no distribution puts more than `tail` beyond his number of standard deviations.
    student = stdtrit(kept - 1, 1 - tail)
    cantelli = np.sqrt(1 / tail - 1) if tail else np.inf
    reach = quantiles.clip(student, max(student, cantelli)) * standard_error
    return estimate + reach * [[-1], [1]], (quantiles > cantelli).any(axis=0) | (spread == 0)


def _resampled_moments(
    terms: np.ndarray, counts: np.ndarray, cut: int
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the trimmed mean and the winsorised variance of each resample, [resamples, cells].

    `counts` is [resamples, seeds], and says how often each seed was drawn.
    """
    seeds = counts.shape[1]
    weights = counts / seeds
    if not cut:
        (scores,) = terms
        mean = weights @ scores
        return mean, weights @ scores**2 - mean**2
    mean = np.zeros(())
    winsorised = np.zeros(())
    for scores in terms:
        ordered = np.sort(scores, axis=0)
        drawn_so_far = counts[:, scores.argsort(axis=0)].cumsum(axis=1)
        lowest, highest = (
            np.take_along_axis(ordered, (drawn_so_far <= rank).sum(axis=1), axis=0)
            for rank in (cut, seeds - 1 - cut)
        )
        clipped = scores.clip(lowest[:, None], highest[:, None])
        total = np.einsum("rs,rsc->rc", counts, clipped) - cut * (lowest + highest)
        mean = mean + total / (seeds - 2 * cut)
        winsorised = winsorised + clipped
    first, second = (np.einsum("rs,rsc->rc", weights, winsorised**power) for power in (1, 2))
    return mean, second - first**2


def _lowest_mean(
    terms: np.ndarray, floors: np.ndarray, trim: float, tail: float, resamples: int
) -> np.ndarray:
    """Gives the low end of Learned-Miller and Thomas (2019), for scores of at least `floors`.

    The quantiles at which n scores lie are n sorted uniform numbers. Given those, the mean is
    lowest if each score holds up to the next one's quantile, and the floor below the first. On
    scores of 0 and 1, this is Clopper and Pearson's interval.
    """
    if not trim:
        terms = terms.sum(axis=0, keepdims=True)
        floors = floors.sum(axis=0, keepdims=True)
    rises = np.diff(np.sort(terms, axis=1), axis=1, prepend=floors)
    seeds = terms.shape[1]
    generator = np.random.default_rng(0)
    means = []
    # The first quantile decides the end of a tie, so it is spread evenly, and not drawn.
    above_first = np.linspace(0, 1, resamples)[:, None] ** (1 / seeds)
    for batch in batches(seeds, resamples):
        uniforms = generator.random((batch.stop - batch.start, seeds))
        uniforms[:, 0] = 1
        shares_above = above_first[batch] * -np.sort(-uniforms, axis=1)
        means.append(floors + ((shares_above - trim) / (1 - 2 * trim)).clip(0, 1) @ rises)
    # Two trimmed means are bounded one by one, so they share the tail.
    return np.quantile(np.hstack(means), tail / len(terms), axis=1).sum(axis=0)


def of_spread(terms: np.ndarray, tail: float) -> np.ndarray:
    """Gives the median of the sum of `terms` over resamples of one log, and their spread.

    The interval is where a further resample would fall. More resamples estimate it better, but do
    not shrink it. A diverged resample counts as lying beyond both ends.
    """
    plus_inf, minus_inf = ((terms == end).any(axis=0) for end in (np.inf, -np.inf))
    diverged = plus_inf | minus_inf
    values = np.where(diverged, 0, terms).sum(axis=0)
    scores = np.select([plus_inf & minus_inf, plus_inf, minus_inf], [0, np.inf, -np.inf], values)
    seeds = len(values)
    median = np.quantile(scores, 0.5, axis=0, method="lower")
    if seeds == 1:
        return _unbounded(median)
    # A further resample falls below this rank with a probability of at most `tail`.
    if rank := int((seeds + 1) * tail + 1e-9):
        low = np.sort(np.where(diverged, -np.inf, values), axis=0)[rank - 1]
        return np.stack([median, low, np.sort(np.where(diverged, np.inf, values), axis=0)[-rank]])
    half_width = stdtrit(seeds - 1, 1 - tail) * values.std(axis=0, ddof=1) * np.sqrt(1 + 1 / seeds)
    half_width = np.where(diverged.any(axis=0), np.inf, half_width)
    mean = values.mean(axis=0)
    return np.stack(
        [median, np.minimum(mean - half_width, median), np.maximum(mean + half_width, median)]
    )
