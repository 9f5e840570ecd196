"""Stability and expected errors without sampling, derived from any affine `update` in float64."""

from gtd_jax.exact.analysis import (
    Stability,
    expected_mspbe,
    expected_msve,
    expected_weights,
    smallest_stable_eta,
    stability,
)
from gtd_jax.exact.grids import sweep

__all__ = [
    "Stability",
    "expected_mspbe",
    "expected_msve",
    "expected_weights",
    "smallest_stable_eta",
    "stability",
    "sweep",
]
