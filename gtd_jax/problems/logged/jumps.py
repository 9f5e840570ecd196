"""Whether some rows of a log move in ways that its ordinary steps do not."""

import numpy as np

_MOST_ROWS = 4000
_MOST_DIMENSIONS = 32
_RARE = 0.01  # the share of ordinary steps that count as unusual
_LEAST_SHARE = 0.2  # of suspects must be unusual; a reset may also land where a step could
_CHANCE = 1e-4  # the accepted risk of calling ordinary steps jumps


def are_jumps(
    observations: np.ndarray,
    next_observations: np.ndarray,
    suspects: np.ndarray,
    ordinary: np.ndarray,
) -> bool:
    """Whether more suspects lie far from every ordinary step than chance explains.

    Args:
        observations: [N, d] flattened observations.
        next_observations: [N, d] flattened next observations.
        suspects: [N] mask of the rows to test.
        ordinary: [N] mask of the rows that are known to be steps.
    """
    from scipy.spatial import KDTree  # slow to import, and rarely needed
    from scipy.special import bdtrc

    if ordinary.sum() < 2:
        return False
    generator = np.random.RandomState(0)

    def moves(mask: np.ndarray) -> np.ndarray:
        rows = generator.permutation(np.flatnonzero(mask))[:_MOST_ROWS]
        return np.hstack([observations[rows], next_observations[rows] - observations[rows]])

    steps, suspect_steps = moves(ordinary), moves(suspects)
    spread = np.where(np.ptp(steps, axis=0) > 0, steps.std(axis=0), 1)
    steps, suspect_steps = steps / spread, suspect_steps / spread
    if len(spread) > _MOST_DIMENSIONS:  # a random projection roughly keeps distances
        projection = generator.normal(size=(len(spread), _MOST_DIMENSIONS))
        steps, suspect_steps = steps @ projection, suspect_steps @ projection

    tree = KDTree(steps)
    to_another_step = tree.query(steps, k=2)[0][:, 1]
    # The margin keeps rounding from making a step look far.
    far = np.quantile(to_another_step, 1 - _RARE, method="higher") + 1e-6
    unusual = int((tree.query(suspect_steps)[0] > far).sum())
    by_chance = bdtrc(unusual - 1, len(suspect_steps), _RARE + 1 / len(steps))
    return bool(unusual >= _LEAST_SHARE * len(suspect_steps) and by_chance < _CHANCE)
