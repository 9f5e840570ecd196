"""Following an algorithm's directions with an optax optimiser."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.combinators import OPTIMIZED, parts_of, rebuilt
from gtd_jax.tracing import flags
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Array, Scalar

if TYPE_CHECKING:
    import optax

Optimizer: TypeAlias = "Callable[..., optax.GradientTransformation]"
Schedule: TypeAlias = Callable[[Array], object]


@dataclasses.dataclass(frozen=True)
class _Settings:
    """An optimiser's keywords, equal where their arrays hold the same numbers."""

    key: Hashable
    values: dict[str, object] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, given: dict[str, object]) -> "_Settings":
        values = jax.tree.map(lambda x: np.array(x) if hasattr(x, "__array__") else x, given)
        leaves, structure = jax.tree.flatten(values)
        return cls((structure, *(digest(x) if hasattr(x, "ndim") else x for x in leaves)), values)


def with_optimizer(
    algorithm: Algorithm,
    optimizer: Optimizer,
    *,
    schedule: Schedule | None = None,
    **settings: object,
) -> Algorithm:
    """Follow an algorithm's directions with an optax optimiser, one per weight vector.

    Args:
        algorithm: Any algorithm with separate directions.
        optimizer: A function from a learning rate to an optimiser, such as `optax.adagrad`. It
            gets α for θ and αη for w, so both can still be swept.
        schedule: An optax schedule that multiplies the step sizes; start it at 1.
        **settings: Further keywords for `optimizer`.

    Examples:
        >>> import gtd_jax as gtd, optax
        >>> gtd.with_optimizer(gtd.tdc, optax.sgd, schedule=optax.linear_schedule(1, 0, 1000))
        <Algorithm tdc_sgd(alpha, eta=1.0, lam=None): state or action values>
    """
    parts = parts_of(algorithm, "with_optimizer")
    if parts.trace.holds_step_size:
        raise ValueError(
            f"with_optimizer does not apply to {algorithm.name}: "
            "its step size is part of its trace, so it has no separate direction"
        )
    if parts.optimizer:
        raise ValueError(f"with_optimizer does not apply to {algorithm.name}: it has an optimiser")
    if not callable(optimizer) or "learning_rate" in settings:
        raise ValueError(
            "pass the optimizer without a learning_rate, as in optax.adam and not optax.adam(0.1): "
            "alpha sets the rate, and schedule= decays it"
        )
    return _with_optimizer(algorithm, optimizer, schedule, _Settings.of(settings))


@functools.cache
def _with_optimizer(
    algorithm: Algorithm, optimizer: Optimizer, schedule: Schedule | None, settings: _Settings
) -> Algorithm:
    def make(step_size: Scalar) -> "optax.GradientTransformation":
        def scheduled(count: Array) -> Scalar:
            return step_size * jnp.asarray(schedule(count) if schedule else 1)

        return optimizer(step_size if schedule is None else scheduled, **settings.values)

    name = getattr(getattr(optimizer, "func", optimizer), "__name__", "optimizer").strip("<>")
    _check_descends(name, functools.partial(optimizer, **settings.values), settings)
    parts = parts_of(algorithm, "with_optimizer")
    inner = parts.inner and dataclasses.replace(parts.inner, optimizer=make)
    return rebuilt(
        algorithm,
        dataclasses.replace(parts, optimizer=make, inner=inner),
        OPTIMIZED,
        name=f"{algorithm.name}_{name}",
        label=f"{algorithm.label} ({name})",
    )


@flags.with_plain_arithmetic
def _check_descends(name: str, optimizer: Optimizer, settings: _Settings) -> None:
    """Refuse a transformation that takes no learning rate, by trying one step of it."""
    sizes = [np.shape(x)[-1] for x in jax.tree.leaves(settings.values) if np.ndim(x)]

    def step(rate: Scalar) -> Array:
        ones, made = jnp.ones(max(sizes, default=1)), optimizer(rate)
        return jnp.sum(jnp.asarray(made.update(ones, made.init(ones), ones)[0]))

    try:
        with jax.core.eval_context():
            small, large = np.asarray(jax.jit(lambda: jnp.stack([step(0.25), step(0.5)]))())
    except TypeError as error:
        raise ValueError(f"optimizer {name} cannot follow a direction alone: {error}") from error
    if not (large < small < 0 or small == large == 0):  # one that accumulates starts with no step
        raise ValueError(
            f"optimizer {name} does not descend at the learning rate that is its first argument. "
            "Pass a whole optimiser, such as optax.adam, or chain it with "
            "optax.scale_by_learning_rate in a function of that rate"
        )
