"""Intervals from the scores of runs on several tasks, which are fixed while the seeds vary.

Scores have the shape [tasks, seeds], a higher one is better, and that of a diverged run is −inf.
An interval holds the estimate, the low end and the high end. `tail` is the probability beyond each.
"""

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from gtd_jax.results import intervals

_SIDES = np.array([-1, 1])


def of_trimmed_mean(scores: np.ndarray, trim: float, tail: float, resamples: int) -> np.ndarray:
    """Estimates the trimmed mean of all normalised scores, by a stratified bootstrap-t."""
    cut = int(trim * scores.size)
    estimate, _ = _trimmed(scores, cut)
    if scores.shape[1] == 1:
        return np.array([estimate, -np.inf, np.inf])
    diverged = np.isinf(scores)
    finite = np.maximum(scores, 0 if diverged.all() else scores[~diverged].min())
    extremes = np.array([min(0, finite.min()), max(1, finite.max())])
    unit = np.ptp(extremes)  # so that no square overflows
    finite = finite / unit
    centre, winsorised = _trimmed(finite, cut)
    means, errors, num_diverged = _resampled(finite, diverged.sum(axis=1), cut, resamples)

    # A resample without spread has a pivot beyond all the others.
    pivots = (means - centre) / np.maximum(errors, 1e-12)
    quantiles = np.quantile(pivots, [1 - tail, tail]) * -_SIDES
    # Few seeds give erratic quantiles, so Cantelli's inequality limits them, as for one task.
    quantiles = quantiles.clip(0, np.sqrt(1 / tail - 1) if tail else np.inf)
    tied = (np.ptp(finite, axis=1) == 0) | (not np.ptp(winsorised, axis=1).any())
    unseen = [_shift_by_unseen(finite, tied, end / unit, trim, tail) for end in extremes]
    reach = np.hypot(_reach(winsorised, tail, cut, quantiles), unseen)

    # Whole runs are trimmed, which may be less than `trim`. More seeds would remove that bias.
    unbiased = _weighted_trimmed_mean(finite.ravel(), np.ones(finite.size), trim)
    low, high = np.sort([centre, unbiased]) + _SIDES * reach
    means = np.where(num_diverged > cut, -np.inf, means)
    lowest, highest = np.quantile(means, [tail, 1 - tail], method="nearest")
    low = -np.inf if np.isinf(estimate) else min(low, lowest)
    high = highest if np.isinf(highest) else max(high, highest)
    return np.array([estimate, unit * low, unit * high])


def _trimmed(scores: np.ndarray, cut: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives the mean without the `cut` lowest and highest runs, and the winsorised scores.

    Any axes after the tasks and the seeds are kept.
    """
    if not cut:
        return scores.mean(axis=(0, 1)), scores
    kept = np.sort(scores.reshape(-1, *scores.shape[2:]), axis=0)[cut:-cut]
    return kept.mean(axis=0), scores.clip(kept[0], kept[-1])


def _variances(winsorised: np.ndarray, cut: int) -> np.ndarray:
    """Gives what each row adds to the variance of the trimmed mean, by Yuen's formula."""
    tasks, seeds = winsorised.shape[:2]
    runs = tasks * seeds
    kept = runs - 2 * cut
    return winsorised.var(axis=1, ddof=1) * (runs - 1) / (tasks * kept * (kept - 1))


def _resampled(
    scores: np.ndarray, num_diverged: np.ndarray, cut: int, resamples: int
) -> np.ndarray:
    """Draws each task's seeds anew, and gives [3, resamples].

    The rows are the trimmed mean, its standard error, and the number of diverged runs.
    """
    tasks, seeds = scores.shape
    ordered = np.sort(scores, axis=1)  # which puts a task's diverged runs first
    generator = np.random.default_rng(0)
    parts = []
    for batch in intervals.batches(scores.size, resamples):
        ranks = generator.integers(seeds, size=(tasks, seeds, batch.stop - batch.start))
        means, winsorised = _trimmed(ordered[np.arange(tasks)[:, None, None], ranks], cut)
        errors = np.sqrt(_variances(winsorised, cut).sum(axis=0))
        parts.append([means, errors, (ranks < num_diverged[:, None, None]).sum(axis=(0, 1))])
    return np.hstack(parts)


def _reach(
    winsorised: np.ndarray, tail: float, cut: int = 0, quantiles: np.ndarray | float = 0
) -> np.ndarray:
    """Gives how far an interval reaches from a trimmed mean, in at least Student's standard errors.

    A seed gives every task the same random numbers, so their luck may be shared. Resampling each
    task alone would miss that, so it is added here, with the few degrees of freedom that it has.
    """
    tasks, seeds = winsorised.shape
    by_task = _variances(winsorised, cut)
    if not (own := by_task.sum()):
        return np.zeros(())
    by_seed = _variances(np.tile(winsorised.mean(axis=0), (tasks, 1)), cut)
    shared = max(0, tasks * by_seed.sum() - own)
    most = winsorised.size - 2 * cut - 1
    fewest = min(seeds - 1, most)
    satterthwaite = (seeds - 1) / ((by_task / own) ** 2).sum() * most / (winsorised.size - 1)
    student = stdtrit([max(fewest, satterthwaite), fewest], 1 - tail)
    return np.sqrt(np.maximum(quantiles, student[0]) ** 2 * own + student[1] ** 2 * shared)


def _shift_by_unseen(
    scores: np.ndarray, tied: np.ndarray, end: float, trim: float, tail: float
) -> float:
    """Gives how far the trimmed mean would move if tied tasks had runs at `end` that no seed met.

    Their share is the largest that so many runs could miss, as in Clopper and Pearson's interval.
    """
    open_to = np.broadcast_to((tied & (scores != end).any(axis=1))[:, None], scores.shape)
    if not (runs := open_to.sum()):
        return 0
    share = 1 - tail ** (1 / runs)
    values = np.append(scores, end)
    before, after = (
        _weighted_trimmed_mean(values, np.append(1 - moved * open_to, moved * runs), trim)
        for moved in (0, share)
    )
    return abs(after - before)


def _weighted_trimmed_mean(values: np.ndarray, weights: np.ndarray, trim: float) -> float:
    order = values.argsort()
    shares = (weights[order].cumsum() / weights.sum()).clip(trim, 1 - trim)
    return float(np.diff(shares, prepend=trim) @ values[order] / (1 - 2 * trim))


def of_share_above(scores: np.ndarray, threshold: float, tail: float) -> np.ndarray:
    """Estimates the share of all runs that score above a threshold."""
    above = (scores > threshold).astype(float)
    return np.array([above.mean(), *_ends_of_share(above.mean(), [above], tail)])


def of_improvement(
    first: np.ndarray, second: np.ndarray, same_seed: np.ndarray, tail: float
) -> np.ndarray:
    """Estimates the chance that a run of `first` beats one of `second`, with a tie as half a win.

    `same_seed` is [seeds of first, seeds of second], and marks the pairs that share their luck.
    """
    wins = _shares_beaten(first, second)
    losses = _shares_beaten(second, first)
    estimate = wins.mean()
    # Pairs on one seed count in the estimate, as published, but they are no independent runs.
    rows, columns = same_seed.nonzero()
    a = first[:, rows]
    b = second[:, columns]
    paired_wins = ((a > b) + (a == b) / 2).mean(axis=0).sum()
    others = max(1, same_seed.size - same_seed.sum())
    unbiased = np.clip((estimate * same_seed.size - paired_wins) / others, 0, 1)
    ends = [_ends_of_share(share, [wins, losses], tail) for share in (estimate, unbiased)]
    return np.array([estimate, np.min(ends), np.max(ends)])


def _shares_beaten(scores: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """For each run, the share of the rivals on its task that it beats."""
    counts = [
        np.searchsorted(ordered, own, "left") + np.searchsorted(ordered, own, "right")
        for own, ordered in zip(scores, np.sort(rivals, axis=1), strict=True)
    ]
    return np.array(counts) / (2 * rivals.shape[1])


def _ends_of_share(share: float, samples: list[np.ndarray], tail: float) -> tuple[float, float]:
    """Gives Korn and Graubard's ends: Clopper and Pearson's, at the effective number of runs.

    Each of the independent `samples` is [tasks, seeds], and adds the variance of its mean.
    """
    if min(sample.shape[1] for sample in samples) == 1:
        return 0, 1
    runs = float(min(sample.size for sample in samples))
    squared_reach = sum(float(_reach(sample, tail)) ** 2 for sample in samples)
    if squared_reach and 0 < share < 1:
        runs = min(runs, ndtri(tail) ** 2 * share * (1 - share) / squared_reach)
    # A seed's share has at most the variance of one coin, however alike the tasks are.
    runs = max(runs, min(sample.shape[1] for sample in samples))
    hits = share * runs
    low = betaincinv(hits, runs - hits + 1, tail) if share > 0 else 0
    high = betaincinv(hits + 1, runs - hits, 1 - tail) if share < 1 else 1
    return low, high
