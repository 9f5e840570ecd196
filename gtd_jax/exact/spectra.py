"""The modes of a learner's mean, and the directions that count."""

import numpy as np

from gtd_jax.errors.quadratic import RANK_TOLERANCE
from gtd_jax.exact.affine import System

_GROWTH_TOLERANCE = 1e-10  # as a share of the largest eigenvalue


def _span(columns: np.ndarray, tolerance: float) -> np.ndarray:
    square = np.asarray(np.linalg.qr(columns.T, mode="r"))
    _, strengths, basis = np.linalg.svd(square, full_matrices=False)
    return basis[strengths > tolerance * strengths.max(initial=0)].T


def subspaces(system: System) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal bases of the directions that updates move, and of those among them that matter.

    Along any other direction, the state either never changes or never affects a change.
    """
    changes = system.changes[:, :-1]
    # No step size, feature's unit or transition's size may decide what counts as zero.
    own, widest = np.abs(changes[..., :-1]).max(axis=(0, 2)), np.zeros(system.blocks.max() + 1)
    np.maximum.at(widest, system.blocks, own)
    scale = np.maximum(own, 1e-9 * widest[system.blocks])
    scale = np.where(scale > 0, scale, 1)[:, None]
    linear, offsets = (
        part / np.maximum(np.abs(part).max(axis=(1, 2), keepdims=True), 1e-8)
        for part in (changes[..., :-1] / scale, changes[..., -1:] / scale)
    )
    moved = np.linalg.qr(scale * _span(np.hstack([*linear, *offsets]), RANK_TOLERANCE))[0]
    # A direction that is read only faintly can still be a slowly growing mode.
    return moved, moved @ _span((np.vstack(linear) @ moved).T, 1e-12)


def drift(system: System) -> np.ndarray:
    """The expected update in the limit of small steps."""
    if system.drift is None:
        raise ValueError(
            "this update has no limit of small steps: it still moves its state with every "
            "hyper-parameter at 0, as momentum or a built-in step size does"
        )
    return system.drift


def eigenvalues(system: System, active: np.ndarray) -> np.ndarray:
    """Of the expected update along the `active` directions."""
    return np.linalg.eigvals(active.T @ drift(system)[:-1, :-1] @ active).astype(complex)


def is_stable(eigenvalues: np.ndarray) -> bool:
    """Whether no mode grows."""
    return bool((eigenvalues.real <= _GROWTH_TOLERANCE * np.abs(eigenvalues).max(initial=0)).all())


def rest_point(system: System, moved: np.ndarray) -> np.ndarray | None:
    """The state z, within reach of the initial weights, at which the expected update is 0."""
    rows = drift(system)[:-1]
    basis, strengths, _ = np.linalg.svd(moved.T @ rows[:, :-1] @ moved)
    reach = moved @ basis[:, strengths > 1e-13 * strengths.max(initial=0)]
    step = reach @ np.linalg.lstsq(rows[:, :-1] @ reach, -rows @ system.start, rcond=1e-14)[0]
    point = system.start + np.append(step, 0)
    scale = (np.abs(rows) @ np.abs(system.start)).max()
    return point if np.abs(rows @ point).max() <= 1e-6 * scale else None


def is_noiseless(system: System, point: np.ndarray | None) -> bool:
    """Whether every transition leaves the state z = `point` where it is."""
    if point is None:
        return False
    changes = system.changes
    scale = (np.abs(changes) @ (np.abs(point) + np.abs(system.start))).max()
    return bool(np.abs(changes @ point).max() <= 1e-6 * scale)
