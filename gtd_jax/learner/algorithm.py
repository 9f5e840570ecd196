"""What an algorithm is."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, cast

import chex
import jax
import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.learner.eligibility import Values
from gtd_jax.learner.network import Input, Network
from gtd_jax.learner.observations import has_parts, joined, unmarked
from gtd_jax.learner.params import Hyper, declarations, extended
from gtd_jax.learner.sparse import Features, Sparse
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array, Tree, Weights

if TYPE_CHECKING:
    from gtd_jax.learner.parts import Parts

_VALUES = {"state": "state values", "action": "action values", "both": "state or action values"}


Maker = TypeVar("Maker", bound=Callable[..., "Algorithm"])


def cached(make: Maker) -> Maker:
    """Caches a function that makes algorithms, and keeps its signature.

    Equal arguments then give the same algorithm, so a second run of it compiles nothing.
    """
    memoised = functools.lru_cache(maxsize=256, typed=True)(make)

    @functools.wraps(make)
    def cached_make(*args: object, **keywords: object) -> "Algorithm":
        # An unhashable argument, such as a list, skips the cache, so that `make` can refuse it.
        hashable = all(isinstance(argument, Hashable) for argument in (*args, *keywords.values()))
        return (memoised if hashable else make)(*args, **keywords)

    return cast(Maker, cached_make)


class DoesNotApply(ValueError):
    """Raised when an algorithm and a problem are each valid, but are not made for each other."""


class LearnerState(Protocol):
    """Any pytree that keeps its value weights in `theta`."""

    @property
    def theta(self) -> Weights: ...


@dataclasses.dataclass(frozen=True, repr=False)
class Algorithm:
    """Holds a learning rule as pure, unbatched functions.

    Call `init` and `update` from a loop of your own, or pass the algorithm to `gtd.run` or
    `gtd.sweep`. It needs no registration. The combinators apply only to an algorithm that was built
    with `gtd.from_parts`.

    Attributes:
        name: Names the algorithm in results and errors.
        params: A NamedTuple type with one field per hyper-parameter.
        init: `(params, initial_weights[n]) -> state`. The state is a pytree with `.theta`.
        update: `(params, state, transition) -> state`.
        values: What it can learn: "state", "action" or "both".
        label: Its name in plots. The default is `name`.
        ignores_policy: Set this if it is meant to run off-policy without importance ratios.
        memory: The fields of the state that belong to the running episode, such as "trace" or
            "inner.trace". They keep advancing while a prediction is inactive, and start afresh
            when a run goes on from a state.
        family: Algorithms of one family share a colour in plots. The default is `name`.
        variant: Tells the members of a family apart by line style.
        parts: What the combinators transform. `gtd.from_parts` sets it.
        doc: What `help` and the reference say of it.
        network: Gives the values, with `state.theta` for its weights. Without one, the values are
            linear in the features.
        seeded: Whether `init` also takes `key=`, a random key for the learner, and `example=`, a
            transition with the shapes of those to come.
        differential: Whether it is for average-reward problems. It then applies to no others.

    Raises:
        ValueError: If `params` is no NamedTuple type, `init` or `update` cannot be called, or
            `values` is unknown.

    Examples:
        >>> import gtd_jax as gtd, jax.numpy as jnp
        >>> def update(params, state, t):
        ...     step = params.alpha * t.rho * gtd.td_error(state.theta, t) * t.phi
        ...     return state._replace(theta=state.theta + step)
        >>> def init(params, weights):
        ...     return gtd.State(theta=weights)
        >>> my_td = gtd.Algorithm("my_td", gtd.hyperparameters("alpha"), init, update)
        >>> params = my_td.params(alpha=0.5)
        >>> t = gtd.Transition(phi=[1.0, 0.0], reward=1.0, discount=0.9, next_phi=[0.0, 1.0])
        >>> my_td.update(params, my_td.init(params, jnp.zeros(2)), t).theta.tolist()
        [0.5, 0.0]
    """

    name: str
    params: type[Any]
    init: Callable[..., Any]
    update: Callable[[Any, Any, Transition], Any]
    values: Values = "both"
    label: str = ""
    ignores_policy: bool = False
    memory: tuple[str, ...] = ("trace",)
    family: str = ""
    variant: int = 0
    parts: "Parts | None" = None
    doc: str = dataclasses.field(default="", compare=False)
    network: Network | None = None
    seeded: bool = False
    differential: bool = False

    def __post_init__(self) -> None:
        inputs.one_of("values", self.values, _VALUES)
        inputs.function("init", self.init)
        inputs.function("update", self.update)
        if not (isinstance(self.params, type) and hasattr(self.params, "_field_defaults")):
            raise ValueError(f"params must be a NamedTuple class, got {self.params!r}")
        object.__setattr__(self, "label", self.label or self.name)
        object.__setattr__(self, "family", self.family or self.name)
        object.__setattr__(self, "__doc__", self.doc or type(self).__doc__)
        object.__setattr__(self, "memory", tuple(self.memory))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._summary}>"

    @property
    def _summary(self) -> str:
        defaults = self.params._field_defaults
        fields = [f"{f}={defaults[f]!r}" if f in defaults else f for f in self.params._fields]
        return f"{self.name}({', '.join(fields)}): {_VALUES[self.values]}"

    @property
    def hyper(self) -> dict[str, Hyper]:
        """The declaration of each hyper-parameter, by name."""
        return declarations(self.params)

    def predict(self, state: LearnerState, x: Input | Sparse, theta: Tree = None) -> Array:
        """Computes the values that a state of the learner predicts.

        Whatever the learner scales is scaled here too, so inputs and values are in the problem's
        own units.

        Args:
            state: From `init`, `update` or a run.
            x: Linear features, [n] or a stack of them, dense or `Sparse`. For a network, one input.
            theta: Weights to use in place of `state.theta`.

        Returns:
            For linear features, a value per feature vector, and for a horde a further last axis of
            predictions. For a network, [1] for a state's value or [A] for action values.

        Raises:
            TypeError: If linear features have another length than the weights.
            ValueError: If the learner scales observations and `x` has another shape than theirs,
                or the network does not return one array.
        """
        weights = cast(Weights, state.theta if theta is None else theta)
        if self.network and has_parts(x):
            x = joined(x)
        x = jnp.asarray(x) if type(x) in (list, tuple) else x
        if self.network is None:
            return linear_values(weights, joined(x) if has_parts(x) else unmarked(x))
        values = functools.partial(self.network.values, weights)
        scaling = getattr(state, "scaling", None)
        return values(cast(Input, x)) if scaling is None else scaling.raw_values(values, x)

    def alias(self, name: str, label: str = "", doc: str = "") -> Self:
        """Gives the same algorithm another name.

        Args:
            name: Its name in results and errors.
            label: Its name in plots. The default is `name`.
            doc: What `help` says of it. The default is the present text.

        Returns:
            A copy with the same functions, family and variant.
        """
        return dataclasses.replace(self, name=name, label=label, doc=doc or self.doc)

    @property
    def is_linear(self) -> bool:
        """Whether its values are linear in the features, as they are with `networks.linear()`."""
        return self.network is None or self.network.from_linear is not None

    @property
    def has_parts(self) -> bool:
        """Whether its update is that of its `parts`, so that combinators apply to it."""
        return self.parts is not None and self.update == self.parts.update

    def with_defaults(self, **defaults: float | None) -> Self:
        """Returns the algorithm with other defaults for some of its hyper-parameters."""
        return dataclasses.replace(self, params=extended(self.params, defaults))

    def with_parts(self, parts: "Parts", **changes: Any) -> Self:
        """Returns the algorithm with other parts, and with `changes` to its other fields."""
        return dataclasses.replace(self, **parts.algorithm_fields, **changes)


def linear_values(theta: Weights, features: Features) -> Array:
    """Computes θ·φ. A horde's weights, which have several rows, give a further last axis."""
    if jnp.ndim(theta) > 1:
        return jax.vmap(lambda row: features @ row, out_axes=-1)(theta)
    return features @ theta


def td_error(theta: chex.Array, t: Transition) -> Array:
    """Computes the TD error of linear values, δ = r + γ θ·φ′ − θ·φ.

    Args:
        theta: The weights, [n].
        t: One transition. Its features may be `Sparse`, and its importance ratio is not applied.

    Returns:
        δ, a scalar.

    Raises:
        ValueError: If `t` is a stack of transitions. Map over one with `jax.vmap`.
        TypeError: If the features have another length than `theta`.

    Examples:
        >>> import gtd_jax as gtd, jax.numpy as jnp
        >>> t = gtd.Transition(phi=[1.0, 0.0], reward=1.0, discount=0.5, next_phi=[0.0, 1.0])
        >>> float(gtd.td_error(jnp.array([1.0, 4.0]), t))
        2.0
    """
    t = t.with_joined_features()
    if t.phi.ndim == 2 and t.action is not None and jnp.ndim(t.reward) == 0:
        raise ValueError(
            "td_error needs one feature vector at each state, but this transition has a row for "
            "each action. Choose among them first, as with t.replace(phi=t.phi[t.action], ...)"
        )
    if t.phi.ndim > 1:  # `@` would silently take as many transitions as there are weights
        t.check_single(theta)
    t = t.with_float_features()
    return t.reward + theta @ (t.discount * t.next_phi - t.phi)
