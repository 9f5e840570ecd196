"""Following an algorithm's directions with an optax optimiser."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.learner.algorithm import Algorithm, built_in_maker
from gtd_jax.learner.combinators import OPTIMIZED, parts_of, rebuilt
from gtd_jax.learner.vectors import Vector
from gtd_jax.tracing import flags
from gtd_jax.tracing.fingerprints import digest
from gtd_jax.tracing.types import Array, Scalar, Tree

if TYPE_CHECKING:
    import optax

Optimizer: TypeAlias = "Callable[..., optax.GradientTransformation]"
StepSizeSchedule: TypeAlias = Callable[[Array], object]


@dataclasses.dataclass(frozen=True)
class _Settings:
    """An optimiser's keywords. Two of these are equal if their arrays hold the same numbers."""

    key: Hashable
    values: dict[str, object] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, keywords: dict[str, object]) -> "_Settings":
        values = jax.tree.map(
            lambda leaf: np.array(leaf) if hasattr(leaf, "__array__") else leaf, keywords
        )
        leaves, structure = jax.tree.flatten(values)
        return cls(
            (structure, *(digest(leaf) if hasattr(leaf, "ndim") else leaf for leaf in leaves)),
            values,
        )


@built_in_maker
def with_optimizer(
    algorithm: Algorithm,
    optimizer: Optimizer,
    *,
    schedule: StepSizeSchedule | None = None,
    **settings: object,
) -> Algorithm:
    """Makes an algorithm follow its directions with an optax optimiser, one per weight vector.

    Args:
        algorithm: An algorithm that is made of parts.
        optimizer: A function from a learning rate to an optimiser, such as `optax.adagrad`. It
            gets α for θ and αη for w, so both can still be swept.
        schedule: An optax schedule that multiplies the step sizes; start it at 1.
        **settings: Further keywords for `optimizer`. A mask is a tree like a network's weights.

    Returns:
        An algorithm with the same hyper-parameters. It keeps the optimisers' states in
        `state.optimizer`.

    Raises:
        ValueError: If the algorithm is not made of parts, has an optimiser already, or has its step
            size inside its trace. Also if `optimizer` is no function of a learning rate, is given a
            `learning_rate`, needs more than a direction, or does not descend. An optimiser with a
            mask or labels may be checked only when `init` has the real weights.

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


@functools.lru_cache(maxsize=256)
def _with_optimizer(
    algorithm: Algorithm,
    optimizer: Optimizer,
    schedule: StepSizeSchedule | None,
    settings: _Settings,
) -> Algorithm:
    def make(step_size: Scalar) -> "optax.GradientTransformation":
        def scheduled(count: Array) -> Scalar:
            return step_size * jnp.asarray(schedule(count) if schedule else 1)

        try:
            transformation = optimizer(
                step_size if schedule is None else scheduled, **settings.values
            )
        except jax.errors.ConcretizationTypeError as error:
            raise ValueError(
                f"optimizer {name} needs its learning rate as a Python number, but a run traces "
                "it. For a warm-up or a decay, pass schedule= with a peak of 1"
            ) from error

        def init(weights: Tree) -> Tree:
            state = transformation.init(weights)
            if not tried:
                shapes, structure = jax.tree.flatten(jax.eval_shape(lambda: weights))
                try_on(tuple(shapes), structure)
            return state

        return transformation._replace(init=init)

    @functools.lru_cache(maxsize=8)
    def try_on(
        shapes: tuple[jax.ShapeDtypeStruct, ...], structure: jax.tree_util.PyTreeDef
    ) -> None:
        _check_descends(name, _steps(configured, jax.tree.unflatten(structure, shapes)))

    name = getattr(getattr(optimizer, "func", optimizer), "__name__", "optimizer").strip("<>")
    configured = functools.partial(optimizer, **settings.values)
    tried = _tried_on_a_vector(name, configured, settings)
    parts = parts_of(algorithm, "with_optimizer")
    inner = parts.inner and dataclasses.replace(parts.inner, optimizer=make)
    return rebuilt(
        algorithm,
        dataclasses.replace(parts, optimizer=make, inner=inner),
        OPTIMIZED,
        name=f"{algorithm.name}_{name}",
        label=f"{algorithm.label} ({name})",
    )


def _tried_on_a_vector(name: str, optimizer: Optimizer, settings: _Settings) -> bool:
    """Tries an optimiser on a vector, to refuse a bad one at once, and says whether it could.

    An optimiser with a mask or labels has to wait for the real weights.
    """
    sizes = [np.shape(leaf)[-1] for leaf in jax.tree.leaves(settings.values) if np.ndim(leaf)]
    vector = jax.ShapeDtypeStruct((max(sizes, default=1),), jnp.float32)
    try:
        with jax.core.eval_context():
            transformation = optimizer(0.25)
        try:
            jax.eval_shape(transformation.init, vector)
        except Exception:  # a function of the weights may fail on a vector in any way
            return False
        steps = _steps(optimizer, vector)
    except TypeError as error:
        raise ValueError(f"optimizer {name} cannot follow a direction alone: {error}") from error
    except (ValueError, KeyError, IndexError):
        return False
    _check_descends(name, steps)
    return True


@flags.with_plain_arithmetic
def _steps(optimizer: Optimizer, shapes: Tree) -> np.ndarray:
    """Sums the entries of a first step down a gradient of ones, at a small and a larger rate."""

    def step(rate: float) -> Array:
        ones = jax.tree.map(jnp.ones_like, shapes)
        transformation = optimizer(rate)
        return Vector(transformation.update(ones, transformation.init(ones), ones)[0]).sum()

    with jax.core.eval_context():
        return np.asarray(jax.jit(lambda: jnp.stack([step(0.25), step(0.5)]))())


def _check_descends(name: str, steps: np.ndarray) -> None:
    """Refuses a transformation whose first argument does not act as a learning rate."""
    small, large = steps
    if not (large < small < 0 or small == large == 0):  # one that accumulates starts with no step
        raise ValueError(
            f"optimizer {name} does not descend at the learning rate that is its first argument. "
            "Pass a whole optimiser, such as optax.adam, or chain it with "
            "optax.scale_by_learning_rate in a function of that rate"
        )
