"""Performance profiles: the share of all runs on all tasks that lie above each score."""

import numpy as np
from matplotlib.axes import Axes

from gtd_jax.plot import frames, legends, looks, wording
from gtd_jax.plot.curves import Results, labelled
from gtd_jax.plot.frames import Panel
from gtd_jax.results import naming
from gtd_jax.stats import stratified
from gtd_jax.stats.tasks import Ranges, Task, TaskScores, require_alike

_MOST_STEPS = 500
_TAIL = 0.025


def profile(
    results: Results,
    ranges: Ranges[Task],
    ax: Axes | None = None,
    *,
    metric: str | None = None,
    legend: bool = True,
) -> Panel:
    """Plots the share of runs, over tasks and seeds, whose normalised score is above each value.

    The band is the 95% interval at each value. A diverged run lies below every score, so the line
    of a result with such runs starts below 1.

    Args:
        results: A result on several problems, a list of them, or a dict of them by label. Choose
            their settings first, as with `gtd.stats.best`.
        ranges: The scores that count as 0 and as 1 on each task, as in `gtd.stats.aggregate`.
        ax: The axes to draw on. Default: those of a new figure.
        metric: The score to draw; see `gtd.stats.scores`.
        legend: Whether to draw a legend beside the axes.

    Returns:
        The matplotlib axes.

    Raises:
        ValueError: If there are no results, or one is not from a sweep or still has several
            settings. For any cause that `gtd.stats.aggregate` has.

    Examples:
        >>> import gtd_jax as gtd
        >>> walks = gtd.problem_grid(gtd.problems.random_walk, target=[0.4, 0.6])
        >>> result = gtd.sweep(gtd.tdc, walks, {"alpha": 0.1}, seeds=4, steps=100, progress=False)
        >>> gtd.plot.profile(result, (0.3, 0)).get_xlabel()
        'Normalised mean RMSPBE'
    """
    pairs = labelled(results)
    several = [TaskScores.of(result, metric) for _, result in pairs]
    require_alike(several)
    for by_task in several:
        if extra := [name for name, size in by_task.cells.sizes.items() if size > 1]:
            raise ValueError(
                f"the result still has the axis {extra[0]!r}; choose with gtd.stats.best or .sel"
            )
    normalised = [by_task.normalised(ranges)[0] for by_task in several]
    finite = np.concatenate([[0, 1], *(scores[np.isfinite(scores)] for scores in normalised)])
    margin = 0.03 * np.ptp(shown := _without_outliers(finite))

    ax = frames.axes_or_new(ax)
    for (label, result), scores in zip(pairs, normalised, strict=True):
        steps = _steps(scores[np.isfinite(scores)])
        x = np.concatenate([[2 * finite.min() - margin], steps, [finite.max() + margin]])
        y, low, high = np.transpose([stratified.of_share_above(scores, at, _TAIL) for at in x])
        style = looks.distinct_look(ax, text := wording.literal(label), result)
        text += looks.DIVERGED if np.isinf(scores).any() else ""
        ax.step(x, y, where="post", label=text, linewidth=1.5, markersize=0, **style)
        if scores.shape[1] > 1:
            ax.fill_between(x, low, high, step="post", color=style["color"], alpha=0.12, lw=0)
    ax.set_xlim(shown[0] - margin, shown[1] + margin)
    ax.set_ylim(-0.02, 1.02)
    ax.set_xlabel(wording.literal(f"Normalised {naming.metric_phrase(several[0].values)}"))
    ax.set_ylabel("Share of runs above")
    ax.grid(alpha=0.25, linewidth=0.5)
    if legend:
        legends.beside(ax)
    return ax


def _steps(scores: np.ndarray) -> np.ndarray:
    """The scores at which a line falls: all of them, or else as many as the eye can tell apart."""
    if scores.size > _MOST_STEPS:
        scores = np.quantile(scores, np.linspace(0, 1, _MOST_STEPS), method="nearest")
    return np.unique(scores)


def _without_outliers(scores: np.ndarray) -> tuple[float, float]:
    """The range to show, so that a run on the brink of divergence cannot flatten the others."""
    lower, upper = np.quantile(scores, [0.25, 0.75], method="nearest")
    low = min(0, lower)
    high = max(1, upper)
    near = scores[(scores >= 2 * low - high) & (scores <= 2 * high - low)]
    return near.min(), near.max()
