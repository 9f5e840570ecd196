"""Moments of the weights under Markov sampling (Hu and Syed 2019, arXiv:1906.06781).

Each node keeps Q = E[zzᵀ, given that the sampler is there], weighted by the chance that it is.
A step sends MQMᵀ along every edge.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigs

from gtd_jax.checks.machine import fits_memory
from gtd_jax.errors.quadratic import Quadratic
from gtd_jax.exact import graded
from gtd_jax.exact.affine import System
from gtd_jax.exact.chain import Chain
from gtd_jax.exact.spectra import Directions, drift

_ALWAYS_DENSE, LARGEST_DENSE = 500, 5000  # unknowns


def _stepper(
    chain: Chain, maps: np.ndarray, second: bool = True
) -> Callable[[np.ndarray], np.ndarray]:
    """Builds one step on second moments, [nodes, d, d], or on first moments, [nodes, d, 1]."""
    nodes = len(chain.start)
    edges = np.arange(len(chain.source))
    gather = csr_array((chain.probability, (chain.destination, edges)), (nodes + 1, len(edges)))
    left = maps[chain.kind]
    right = np.ascontiguousarray(left.mT) if second else np.ones((1, 1))

    def step(moments: np.ndarray) -> np.ndarray:
        arrived = gather @ (left @ moments[chain.source] @ right).reshape(len(edges), -1)
        return (arrived[:-1] + chain.start[:, None] * arrived[-1]).reshape(moments.shape)

    return step


def _maps(system: System) -> np.ndarray:
    if system.maps is None:
        raise ValueError(
            "with traces, the weights' second moments are unknown, and so are expected errors. "
            "gtd.exact.stability and expected_weights apply"
        )
    return system.maps


def expected_weights(system: System, steps: int) -> np.ndarray:
    """Computes E[θ], [steps, n]. With traces it follows the drift, so it needs small steps."""
    fits_memory(8 * len(system.theta) * steps, f"curves of {steps:,} steps", "Lower steps")
    if system.infinite_mean:
        raise ValueError("a trace has no mean here, and so neither have the weights")
    if system.maps is None:
        step: Callable[..., np.ndarray] = functools.partial(
            np.matmul, np.eye(len(system.start)) + drift(system)
        )
        means = system.start[None, :, None]
    else:
        step = _stepper(system.chain, system.maps, second=False)
        means = system.chain.start[:, None, None] * system.start[:, None]
    curve = np.full((steps, len(system.theta)), np.inf)
    with np.errstate(over="ignore", invalid="ignore"):
        for step_index in range(steps):
            means = step(means)
            if not np.isfinite(total := means.sum(axis=0)).all():
                break
            curve[step_index] = total[system.theta, 0]
    return curve


def expected_errors(system: System, errors: list[Quadratic], steps: int) -> np.ndarray:
    """Computes the expectation of each squared error after each update, [errors, steps]."""
    fits_memory(16 * len(errors) * steps, f"curves of {steps:,} steps", "Lower steps")
    forms = np.zeros((len(errors), len(system.start), len(system.start)))
    for form, error in zip(forms, errors, strict=True):
        rows = np.zeros((len(error.offset), len(system.start)))
        rows[:, system.theta] = error.matrix()
        rows[:, -1] = -error.offset
        form += rows.T @ rows
        form[-1, -1] += error.floor
    step = _stepper(system.chain, _maps(system))
    curves = np.full((len(errors), steps), np.inf)
    moments = system.chain.start[:, None, None] * np.outer(system.start, system.start)
    with np.errstate(over="ignore", invalid="ignore"):
        for step_index in range(steps):
            moments = step(moments)
            values = np.tensordot(forms, moments.sum(axis=0))
            if not np.isfinite(values).all():
                break
            curves[:, step_index] = np.maximum(values, 0)
    return curves


def mean_square_radius(system: System, directions: Directions) -> float:
    """Computes the spectral radius of a step on the second moments of the active directions."""
    if not directions.active.size:
        return 1.0
    chain = system.chain.recurrent().renumbered()
    size = directions.active.shape[1]
    step = _stepper(chain, np.eye(size) + graded.balanced(directions.restricted(system.changes)))
    rows, columns = np.triu_indices(size)
    nodes = len(chain.start)
    unknowns = nodes * len(rows)

    def apply(packed: np.ndarray) -> np.ndarray:
        moments = np.empty((nodes, size, size))
        moments[:, rows, columns] = moments[:, columns, rows] = packed.reshape(nodes, -1)
        return step(moments)[:, rows, columns].ravel()

    # A step keeps moments positive semi-definite, so the radius is itself an eigenvalue: the one
    # with the largest real part. Asked for the largest magnitude, ARPACK can mistake a close one.
    if unknowns > _ALWAYS_DENSE:
        operator = LinearOperator((unknowns, unknowns), apply, dtype=float)
        identity = np.outer(chain.frequency, rows == columns).ravel()
        restarts = 40 if unknowns <= LARGEST_DENSE else 500
        try:
            eigenpairs = eigs(
                operator, 1, which="LR", v0=identity, ncv=80, maxiter=restarts, tol=1e-12
            )
            return float(eigenpairs[0][0].real)
        except ArpackNoConvergence:
            if unknowns > LARGEST_DENSE:
                raise ValueError(
                    f"the mean-square radius did not converge, and {unknowns:,} unknowns are too "
                    "large for a dense solver. Larger step sizes separate its modes better"
                ) from None
    return float(np.linalg.eigvals([apply(unit) for unit in np.eye(unknowns)]).real.max())
