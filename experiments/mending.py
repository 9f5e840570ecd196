"""Attempts to mend three weaknesses of Hedged TD, on a development set. Part of `own_rules`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import xarray as xr

import gtd_jax as gtd
from experiments.hard_problems import KINDS, random_task, star
from experiments.report import Report

FIRST_SEED = 63_000_000
GAIN, COST = 0.75, 1.03
LARGE_ALPHA = 1000.0


class State(NamedTuple):
    theta: Any
    inner: Any  # Hedged TD's
    extra: Any


def variant(label: str, first: Callable[[Any], Any], update: Callable[..., State]) -> gtd.Algorithm:
    """Hedged TD without traces, inside another update. `first` makes `extra` from the weights."""

    def init(params: Any, theta: Any) -> State:
        return State(theta, gtd.hedged_td.init(params, theta), first(theta))

    return gtd.Algorithm(label, gtd.hedged_td.params, init, update)


def stopped_count(most: int) -> gtd.Algorithm:
    """The step stops falling, and the mean forgets at a constant rate."""

    def update(params: Any, state: State, t: gtd.Transition) -> State:
        inner = gtd.hedged_td.update(params, state.inner, t)
        return State(inner.theta, inner._replace(steps=jnp.minimum(inner.steps, most)), ())

    return variant(f"The count stops at {most:,}", lambda theta: (), update)


def surprised_count(threshold: float, rate: float = 0.02) -> gtd.Algorithm:
    """The count shrinks while the recent residual of θ is too large to be noise."""

    def update(params: Any, state: State, t: gtd.Transition) -> State:
        sample = t.rho * gtd.td_error(state.theta, t) * t.phi
        mean, noise = state.extra
        mean += rate * (sample - mean)
        noise = (1 - rate) ** 2 * noise + rate**2 * (sample @ sample)
        inner = gtd.hedged_td.update(params, state.inner, t)
        steps = jnp.where(mean @ mean > threshold * noise, 0.9, 1) * inner.steps
        return State(inner.theta, inner._replace(steps=steps), (mean, noise))

    label = f"The count shrinks at a residual of {threshold:g} times its noise"
    return variant(label, lambda theta: (0 * theta, jnp.zeros(())), update)


def limited_step(most: float) -> gtd.Algorithm:
    """α is at most `most` over the mean of ‖φ‖²."""

    def update(params: Any, state: State, t: gtd.Transition) -> State:
        size = state.extra + (t.phi @ t.phi - state.extra) / (state.inner.steps + 1)
        alpha = params.alpha / jnp.maximum(1, params.alpha * size / most)
        inner = gtd.hedged_td.update(params._replace(alpha=alpha), state.inner, t)
        return State(inner.theta, inner, size)

    return variant(f"α is at most {most:g}/mean ‖φ‖²", lambda theta: jnp.zeros(()), update)


def mixed_by(full: bool) -> gtd.Algorithm:
    """κ weighs the residuals by the inverse of Σφφᵀ, or of its diagonal."""

    def first(theta: Any) -> Any:
        return 100 * jnp.eye(len(theta)), jnp.zeros((2, 2))

    def update(params: Any, state: State, t: gtd.Transition) -> State:
        inverse, noise = state.extra
        steps = state.inner.steps
        if full:
            gain = inverse @ t.phi
            inverse -= jnp.outer(gain, gain) / (1 + gain @ t.phi)
        else:
            inverse /= 1 + inverse * t.phi**2
        metric = (steps + 1) * inverse
        before = state.inner.fast, state.inner.safe
        deltas = t.rho * jnp.stack([gtd.td_error(half.weights, t) for half in before])
        beta = 4 / (steps + 4)
        noise = (1 - beta) ** 2 * noise + beta**2 * (t.phi @ metric @ t.phi) * jnp.outer(
            deltas, deltas
        )
        inner = gtd.hedged_td.update(params, state.inner, t)
        residuals = jnp.stack([inner.fast.residual, inner.safe.residual])
        (xx, xy), (_, yy) = residuals @ metric @ residuals.T + noise
        kappa = jnp.clip((xx - xy) / (1.0001 * (xx + yy) - 2 * xy + 1e-30), 0, 1)
        fast, safe = (half.weights + half.lag for half in (inner.fast, inner.safe))
        restarted = (inner.fast.weights == inner.safe.weights).all()
        noise = jnp.where(restarted, noise[1, 1], noise)
        return State(fast + kappa * (safe - fast), inner, (inverse, noise))

    label = "Mixed by C⁻¹, at a cost of n²" if full else "Mixed by the diagonal of C"
    return variant(label, first, update)


def errors(rule: gtd.Algorithm, quick: bool) -> dict[str, float]:
    """A rule's error on each family of the development set, as a geometric mean."""
    options: Any = {
        "seeds": 20,
        "steps": 20 if quick else 2000,
        "curve_points": 0,
        "progress": False,
    }
    grid = {"alpha": [*2.0 ** np.arange(-10, 5), LARGE_ALPHA]}

    def sweep(members: list[Any], **more: Any) -> xr.Dataset:
        return gtd.sweep(rule, dict(enumerate(members)), grid, **options, **more)

    def family(**changes: Any) -> list[Any]:
        return [random_task(FIRST_SEED + i, **changes) for i in range(2 if quick else 12)]

    def tuned(means: xr.DataArray) -> float:
        choosing, scoring = (means.isel(seed=slice(i, None, 2)).mean("seed") for i in (0, 1))
        return np.exp(np.log(scoring.isel(alpha=choosing.argmin("alpha"))).mean()).item()

    before = sweep(family(), keep_state=True)
    after = sweep(family(sign=-1), state=before)
    large = before.rmspbe_final.sel(alpha=LARGE_ALPHA).mean("seed")
    found = {
        "Ordinary": tuned(before.rmspbe_mean),
        "Changing": tuned(before.rmspbe_mean + after.rmspbe_mean.values),
        "Large α": np.exp(np.log(large).mean()).item(),
    }
    others = {
        "Unequal units": family(**KINDS["features in unequal units"]),
        "Nearly dependent": family(**KINDS["nearly dependent features"]),
        "Stars": [star(5, noise=size) for size in (0.3, 3)],
        "Stars in unequal units": [star(5, noise=size, units=30) for size in (0.3, 3)],
    }
    for name, members in () if quick else others.items():
        found[name] = tuned(sweep(members).rmspbe_mean)
    return found


_ILL_CONDITIONED = ["Unequal units", "Nearly dependent", "Stars in unequal units"]
ATTEMPTS = [
    (stopped_count(300), ["Changing"]),
    (stopped_count(1000), ["Changing"]),
    (surprised_count(4), ["Changing"]),
    (surprised_count(6), ["Changing"]),
    (surprised_count(8), ["Changing"]),
    (limited_step(1), ["Large α"]),
    (limited_step(4), ["Large α"]),
    (limited_step(16), ["Large α"]),
    (mixed_by(full=False), _ILL_CONDITIONED),
    (mixed_by(full=True), _ILL_CONDITIONED),
]


def section(report: Report) -> None:
    report.heading("Trying to mend Hedged TD")
    report.text(
        f"""These attempts ran on a development set of their own. Each cell is an error against that
        of Hedged TD as it is, over 2,000 steps, with α chosen on other seeds. "Changing" goes on
        for as long again with the rewards reversed. "Large α" is the last error on the ordinary
        problems at α = {LARGE_ALPHA:g}. TD diverges on the stars, of which there are two with
        rewards. Each other family has 12 MDPs. **The test, fixed before the run:** an attempt
        succeeds if its ratio is at most {GAIN} where its weakness shows, and at most {COST}
        everywhere else.

        The stars in unequal units, the threshold of 6 and the limit of 16 were added after a first
        round, in which no attempt succeeded and the mixing made no difference."""
    )
    plain = errors(gtd.hedged_td, report.quick)
    rows = []
    for rule, aims in ATTEMPTS[:1] if report.quick else [*ATTEMPTS, (gtd.td, [])]:
        ratios = {name: error / plain[name] for name, error in errors(rule, report.quick).items()}
        succeeds = any(ratios[aim] <= GAIN for aim in aims) and max(ratios.values()) <= COST
        cells = [f"**{x:.3g}**" if name in aims else f"{x:.3g}" for name, x in ratios.items()]
        rows.append([rule.label, *cells, ("yes" if succeeds else "no") if aims else ""])
    report.table(["Attempt", *plain, "Succeeds"], rows)
    report.text("A bold cell is one that the attempt aims at.")
