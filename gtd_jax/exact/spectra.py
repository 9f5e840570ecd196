"""The modes of a learner's expected update, and the directions that matter for its stability.

No step size, and no unit of a feature or a reward, may decide what counts as zero. So every
tolerance here applies to rows and columns that have been brought to one scale.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from gtd_jax.errors.quadratic import RANK_TOLERANCE
from gtd_jax.exact import graded
from gtd_jax.exact.affine import System
from gtd_jax.exact.graded import ROUNDING

_GROWTH_TOLERANCE = 1e-10  # A mode grows if its real part is above this share of its modulus.
_FAINT = 1e-12  # A direction that is read only faintly can still be a slowly growing mode.
_NEGLIGIBLE = 1e-6  # An update this small beside its terms leaves the state where it is.
_SAME_MODE = 0.1  # Eigenvalues this close, as a share of the real part, are taken to be one.


class Directions(NamedTuple):
    """The directions in a learner's state that updates move, and those that they also read.

    Along any direction that is not active, the state never changes or never affects a change.

    Attributes:
        moved: The directions that updates move.
        active: [d, m]. The moved directions that updates also read.
        coordinates: [m, d]. Takes a moved direction to its coefficients in `active`.
        sizes: [d, d + 1]. The largest magnitude of each entry of a change, over the transitions.
        rows: [d]. The scale of the changes to each entry of the state.
        least_move: The share of its terms by which a direction had to move, to count as moved.
    """

    moved: graded.Span
    active: np.ndarray
    coordinates: np.ndarray
    sizes: np.ndarray
    rows: np.ndarray
    least_move: float

    def restricted(self, maps: np.ndarray) -> np.ndarray:
        """Restricts the linear part of affine maps of z to the active directions."""
        return self.coordinates @ maps[..., :-1, :-1] @ self.active


def separate_unread(system: System) -> tuple[System, np.ndarray]:
    """Changes coordinates, so that the directions which no update reads are axes, if that helps.

    An update ignores such a direction because its terms cancel, as φ′ − φ does along a constant.
    Their rounding would hide a small term beside them. Along an axis they are exactly 0.

    Returns:
        The system in the new coordinates, and the matrix that takes its z back to the old ones.
        Its `maps` are left as they were, since stability depends only on the changes.
    """
    linear = system.changes[:, :-1, :-1]
    identity = np.eye(len(system.start))
    clear = directions(system, RANK_TOLERANCE, faintest=RANK_TOLERANCE)
    if clear.active.shape[1] == len(clear.moved.pivots):  # No moved direction is read faintly.
        return system, identity
    rows, columns = graded.scales(np.abs(linear).max(axis=0))
    readings = np.vstack(_each_to_one(linear / rows[:, None] / columns)).T
    read = graded.span(readings, columns, _FAINT)
    unread = np.setdiff1d(range(len(columns)), read.pivots)
    # Rounding would mix an unread direction with one that is read only faintly.
    if len(graded.span(readings, columns, RANK_TOLERANCE).pivots) < len(read.pivots):
        return system, identity
    shear = np.zeros_like(identity)
    shear[np.ix_(read.pivots, unread)] = read.basis[unread].T
    forward = identity + shear
    kept = ~np.isin(range(len(identity)), unread)
    changes = forward @ system.changes * kept
    changes[np.abs(changes) < ROUNDING * (np.abs(forward) @ np.abs(system.changes))] = 0
    separated = dataclasses.replace(
        system,
        changes=changes,
        drift=forward @ drift(system) * kept,
        drift_terms=np.abs(forward) @ _sizes_of_terms(system) * kept,
        start=forward @ system.start,
    )
    return separated, identity - shear


def _each_to_one(changes: np.ndarray) -> np.ndarray:
    """Scales each transition's change, so that one with small features counts like any other."""
    return changes / np.maximum(np.abs(changes).max(axis=(1, 2), keepdims=True), 1e-8)


def directions(system: System, least_move: float, faintest: float = _FAINT) -> Directions:
    """Sorts the directions by what single transitions do with them.

    A direction is unmoved if the terms that move it cancel to below the share `least_move`, and
    unread if those that read it cancel to below the share `faintest`.
    """
    changes = system.changes[:, :-1]
    sizes = np.abs(changes).max(axis=0)
    rows, columns = graded.scales(sizes[:, :-1])
    reading = sizes[:, :-1].any(axis=1)
    reward_scale = (sizes[:, -1] / rows)[reading].max(initial=0) or 1.0
    rows = np.where(reading | (sizes[:, -1] == 0), rows, sizes[:, -1] / reward_scale)
    scaled = changes / rows[:, None] / np.append(columns, reward_scale)
    linear = _each_to_one(scaled[..., :-1])
    offsets = _each_to_one(scaled[..., -1:])
    unread = ~sizes[:, :-1].any(axis=0)
    moved = graded.span(np.hstack([*linear, *offsets]), rows, least_move, avoided=unread)
    basis = np.where(unread, 0, columns)[:, None] * moved.basis
    lengths = np.where(basis.any(axis=0), np.abs(basis).max(axis=0), 1)
    read = graded.span((np.vstack(linear) @ (basis / lengths)).T, lengths, faintest)
    coordinates = read.basis.T @ np.eye(len(rows))[moved.pivots]
    return Directions(moved, moved.basis[:, read.pivots], coordinates, sizes, rows, least_move)


def without_faint_directions(system: System) -> tuple[Directions, np.ndarray]:
    """Sorts the directions, and calls faint ones neutral unless that would make a mode grow.

    Features that are dependent to float32's precision should count as dependent. But near that
    tolerance, leaving out w's faint direction and not θ's gives a spurious mode.

    Returns:
        The directions, and those of their eigenvalues that the whole system does not have.
    """
    part = directions(system, RANK_TOLERANCE)
    if part.moved.left_out <= _FAINT:
        return part, np.zeros(0, complex)
    actual = eigenvalues(system, directions(system, _FAINT))
    while part.moved.left_out > _FAINT:
        found = eigenvalues(system, part)
        distances = np.abs(found[:, None] - actual).min(axis=1, initial=np.inf)
        unmatched = found[(found != 0) & (distances > _SAME_MODE * np.abs(found.real))]
        if not is_stable(unmatched):
            part = directions(system, part.least_move / 10)
        elif np.count_nonzero(actual) < np.count_nonzero(found):
            break  # The whole system has lost these modes in its rounding.
        else:
            return part, unmatched
    return part, np.zeros(0, complex)


def drift(system: System) -> np.ndarray:
    """Gives the expected update in the limit of small steps, or raises if there is none."""
    if system.drift is None:
        raise ValueError(
            "this update has no limit of small steps: it still moves its state with every "
            "hyper-parameter at 0, as momentum or a built-in step size does"
        )
    return system.drift


def _sizes_of_terms(system: System) -> np.ndarray:
    """Gives the sizes of the terms that the drift averages, which set its rounding."""
    assert system.drift_terms is not None  # It exists whenever the drift does.
    return system.drift_terms


def _range(matrix: np.ndarray, sizes: np.ndarray) -> graded.Span:
    rows, columns = graded.conditioning(matrix, sizes)
    return graded.span(matrix / rows[:, None] / columns, rows, ROUNDING)


def modes(matrix: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Computes the eigenvalues of a sum of terms of these sizes. Mere rounding counts as 0."""
    count = len(matrix)
    while len((reach := _range(matrix, sizes)).pivots) < len(matrix):
        matrix = matrix[reach.pivots] @ reach.basis
        sizes = sizes[reach.pivots] @ np.abs(reach.basis)
    return np.pad(graded.eigenvalues(matrix), (0, count - len(matrix)))


def eigenvalues(system: System, subspaces: Directions) -> np.ndarray:
    """Computes the drift's eigenvalues on the active directions."""
    sizes = (
        np.abs(subspaces.coordinates) @ _sizes_of_terms(system)[:-1, :-1] @ np.abs(subspaces.active)
    )
    return modes(subspaces.restricted(drift(system)), sizes)


def most_modes(system: System) -> int:
    """Counts the eigenvalues of the drift that would not be 0 if no terms cancelled."""
    present = _sizes_of_terms(system)[:-1, :-1] > 0
    # They are as many as the entries that disjoint cycles of couplings can cover.
    gains = np.where(present, 1, np.where(np.eye(len(present)), 0, -np.inf))
    return int(present[linear_sum_assignment(gains, maximize=True)].sum())


def is_stable(eigenvalues: np.ndarray) -> bool:
    """Whether no mode grows."""
    return bool((eigenvalues.real <= _GROWTH_TOLERANCE * np.abs(eigenvalues)).all())


def equilibrium(system: System, subspaces: Directions) -> np.ndarray | None:
    """Finds the z within reach of the initial weights where the expected update is 0, or None."""
    update = drift(system)[:-1]
    terms = _sizes_of_terms(system)[:-1]
    basis, pivots, _ = subspaces.moved
    reach = _range(update[pivots, :-1] @ basis, terms[pivots, :-1] @ np.abs(basis))
    basis = basis @ reach.basis
    pivots = pivots[reach.pivots]
    matrix = update[pivots, :-1] @ basis
    rows, columns = graded.conditioning(matrix, terms[pivots, :-1] @ np.abs(basis))
    inverse = np.linalg.pinv(matrix / rows[:, None] / columns, 1e-14)
    point = system.start.copy()
    for _ in range(8):  # The start may dwarf the answer, so later passes remove its rounding.
        point[:-1] -= basis @ (inverse @ (update[pivots] @ point / rows) / columns)
    bounds = _NEGLIGIBLE * np.abs(update) + ROUNDING * terms
    return point if _vanishes(update, bounds, point, system.start, subspaces.rows) else None


def is_at_rest(system: System, subspaces: Directions, point: np.ndarray | None) -> bool:
    """Whether the expected update at z = `point` is no more than rounding."""
    if point is None:
        return False
    update = drift(system)[:-1]
    terms = _sizes_of_terms(system)[:-1]
    return _vanishes(update, ROUNDING * terms, point, system.start, subspaces.rows)


def is_noiseless(system: System, subspaces: Directions, point: np.ndarray | None) -> bool:
    """Whether every transition leaves the state z = `point` where it is."""
    changes = system.changes[:, :-1]
    return point is not None and _vanishes(
        changes, _NEGLIGIBLE * subspaces.sizes, point, system.start, subspaces.rows
    )


def _vanishes(
    changes: np.ndarray, bounds: np.ndarray, point: np.ndarray, start: np.ndarray, rows: np.ndarray
) -> bool:
    """Whether `changes @ point` is within what `bounds` on its entries, or `start`, could leave."""
    allowed = bounds @ (np.abs(point) + ROUNDING**2 * np.abs(start))
    return bool(np.abs(changes @ point / rows).max() <= (allowed / rows).max())
