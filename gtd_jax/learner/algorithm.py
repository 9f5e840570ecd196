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
from gtd_jax.learner.params import Hyper, declarations
from gtd_jax.learner.sparse import Features, Sparse
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array, Tree, Weights

if TYPE_CHECKING:
    from gtd_jax.learner.parts import Parts

_VALUES = {"state": "state values", "action": "action values", "both": "state or action values"}


Maker = TypeVar("Maker", bound=Callable[..., "Algorithm"])


def cached(make: Maker) -> Maker:
    """Asking twice gives the same algorithm, which compiles nothing anew. The signature stays."""
    memoised = functools.lru_cache(maxsize=256, typed=True)(make)

    @functools.wraps(make)
    def cached_make(*args: object, **keywords: object) -> "Algorithm":
        # What cannot be a key, such as a list, is left for `make` to refuse by name.
        hashable = all(isinstance(argument, Hashable) for argument in (*args, *keywords.values()))
        return (memoised if hashable else make)(*args, **keywords)

    return cast(Maker, cached_make)


class DoesNotApply(ValueError):
    """A sound algorithm and a sound problem that are not made for each other."""


class LearnerState(Protocol):
    """Any pytree that keeps its value weights in `theta`."""

    @property
    def theta(self) -> Weights: ...


@dataclasses.dataclass(frozen=True, repr=False)
class Algorithm:
    """A learning rule as pure, unbatched functions. It needs no registration.

    Attributes:
        name: Names the algorithm in results and errors.
        params: A NamedTuple type with one field per hyper-parameter.
        init: `(params, initial_weights[n]) -> state`. The state is a pytree with `.theta`.
        update: `(params, state, transition) -> state`.
        values: What it can learn: "state", "action" or "both".
        label: Its name in plots. Default `name`.
        ignores_policy: Set this if it is meant to run off-policy without importance ratios.
        memory: The fields of the state that belong to the running episode, such as "trace" or
            "inner.trace". They keep advancing while a prediction is inactive, and start afresh
            when a run goes on from a state.
        family: Algorithms of one family share a colour in plots. Default `name`.
        variant: Tells the members of a family apart by line style.
        doc: What `help` and the reference say of it.
        network: Gives the values, with `state.theta` for its weights. Default: they are linear.
        seeded: `init` also takes `key=`, a random key of the learner's own, and `example=`, a
            transition of the shapes to come.
        differential: It is for average-reward problems, and only for those.
        parts: Set by `from_parts`; what the combinators transform.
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
        """What each hyper-parameter is declared to be."""
        return declarations(self.params)

    def predict(self, state: LearnerState, x: Input | Sparse, theta: Tree = None) -> Array:
        """The values at one input, or at linear features, from the state's weights or `theta`.

        A network gives [1] for a state, or [A]. What the learner scales is scaled here too, so
        inputs and values are in the problem's own units. A horde gives a last axis of predictions.
        """
        weights = cast(Weights, state.theta if theta is None else theta)
        x = jnp.asarray(x) if type(x) in (list, tuple) else x
        if self.network is None:
            return linear_values(weights, cast(Features, x))
        values = functools.partial(self.network.values, weights)
        scaling = getattr(state, "scaling", None)
        return values(cast(Input, x)) if scaling is None else scaling.raw_values(values, x)

    def alias(self, name: str, label: str = "", doc: str = "") -> Self:
        """The same functions under another name and label."""
        return dataclasses.replace(self, name=name, label=label, doc=doc or self.doc)

    @property
    def has_parts(self) -> bool:
        """Whether its update is that of its `parts`, so that combinators apply to it."""
        return self.parts is not None and self.update == self.parts.update

    def with_parts(self, parts: "Parts", **changes: Any) -> Self:
        """The algorithm that other parts make, with changes to any of its other fields."""
        return dataclasses.replace(self, **parts.algorithm_fields, **changes)


def linear_values(theta: Weights, features: Features) -> Array:
    """θ·φ, with a last axis for the rows of a horde's weights."""
    if jnp.ndim(theta) > 1:
        return jax.vmap(lambda row: features @ row, out_axes=-1)(theta)
    return features @ theta


def td_error(theta: chex.Array, t: Transition) -> Array:
    """δ = r + γ θ·φ′ − θ·φ, for weights `theta` of shape [n]."""
    if t.phi.ndim > 1:  # `@` would silently take as many transitions as there are weights
        t.check_single(theta)
    t = t.with_float_features()
    return t.reward + theta @ (t.discount * t.next_phi - t.phi)
