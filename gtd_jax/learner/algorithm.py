"""What an algorithm is."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, cast, runtime_checkable

import chex
import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks import inputs
from gtd_jax.learner.eligibility import ValueKind
from gtd_jax.learner.functions import Gated, Predictor
from gtd_jax.learner.functions import LearnerState as LearnerState
from gtd_jax.learner.network import Network, refuse_recurrent
from gtd_jax.learner.params import Hyper, declarations, extended
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array

if TYPE_CHECKING:
    from gtd_jax.learner.parts import Parts

_VALUES = {"state": "state values", "action": "action values", "both": "state or action values"}


Maker = TypeVar("Maker", bound=Callable[..., "Algorithm"])


@runtime_checkable
class _Declared(Protocol):
    """An algorithm, a network or a policy, which says whether all of its code is the library's."""

    @property
    def built_in(self) -> bool: ...


def _is_built_in(argument: object) -> bool:
    if isinstance(argument, FunctionType):
        return argument.__module__.startswith("optax.") and not argument.__closure__
    if isinstance(argument, _Declared):
        return argument.built_in
    return argument is None or isinstance(argument, str | int | float)


def built_in_maker(make: Maker) -> Maker:
    """Marks a function of the library's: what it makes of built-in arguments is built in too."""

    @functools.wraps(make)
    def marking(*args: object, **keywords: object) -> "Algorithm":
        algorithm = make(*args, **keywords)
        arguments = [*args, *keywords.values()]
        if not all(map(_is_built_in, arguments)):
            return algorithm
        named = all(isinstance(x, Algorithm) and x.id == x.name for x in arguments)
        return algorithm.as_built_in(named)

    return cast(Maker, marking)


def cached(make: Maker) -> Maker:
    """A `built_in_maker` that gives the same algorithm again, so a second run compiles nothing."""
    memoised = functools.lru_cache(maxsize=256, typed=True)(built_in_maker(make))

    @functools.wraps(make)
    def cached_make(*args: object, **keywords: object) -> "Algorithm":
        # An unhashable argument, such as a list, skips the cache, so that `make` can refuse it.
        hashable = all(isinstance(argument, Hashable) for argument in (*args, *keywords.values()))
        return (memoised if hashable else make)(*args, **keywords)

    return cast(Maker, cached_make)


class DoesNotApply(ValueError):
    """Raised when an algorithm and a problem are each valid, but are not made for each other."""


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
        update: `(params, state, transition) -> state`. A transition with `active=False` changes
            only the fields of `memory`.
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
        predict: `(state, x) -> values`, in the problem's own units. For linear features, `x` is [n]
            or a stack of those, dense or `Sparse`, and each gives one value. For a network, `x` is
            one input, and gives [1] or a value for each action. If your values are not θ·φ, as when
            you normalise the features, pass a function of a state and one feature vector. Runs and
            agents then go by that.
        prediction_only: Set this if it cannot follow values that change. Agents then refuse it.
        built_in: Whether all of its code is the library's, so that no run looks for edits to it.
        id: The name by which every release knows a built-in rule, or "".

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
    update: Callable[..., Any]
    values: ValueKind = "both"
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
    predict: Callable[..., Array] = None  # type: ignore[assignment]
    prediction_only: bool = dataclasses.field(default=False, kw_only=True)
    # These are no arguments, so that a copy with other functions loses them.
    built_in: bool = dataclasses.field(default=False, init=False, compare=False)
    id: str = dataclasses.field(default="", init=False, compare=False)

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
        if self.predict is not None:
            inputs.function("predict", self.predict)
        self._wrap_functions()

    def _wrap_functions(self) -> None:
        if self.network and self.network.recurrence:
            if not self.keeps_carries:
                reason = "only a rule that is made of parts keeps its carry. Use gtd.from_parts"
                refuse_recurrent(self.network, self.name, reason)
            memory = dict.fromkeys([*self.memory, "carry", "inner.carry"])
            object.__setattr__(self, "memory", tuple(memory))
        own = self.predict.own if isinstance(self.predict, Predictor) else self.predict
        object.__setattr__(self, "predict", Predictor(self.network, own))
        object.__setattr__(self, "update", Gated.of(self.update, advancing=self.memory))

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

    def alias(self, name: str, label: str = "", doc: str = "") -> Self:
        """Gives the same algorithm another name.

        Args:
            name: Its name in results and errors.
            label: Its name in plots. The default is `name`.
            doc: What `help` says of it. The default is the present text.

        Returns:
            A copy with the same functions, family and variant.
        """
        return self._with_same_code(name=name, label=label, doc=doc or self.doc)

    def _with_same_code(self, **changes: object) -> Self:
        copy = dataclasses.replace(self, **changes)  # type: ignore[arg-type]
        vars(copy).update(built_in=self.built_in, id=self.id)
        return copy

    def as_built_in(self, named: bool = True) -> Self:
        """Marks it as the library's own. With `named`, its name says all that it computes."""
        vars(self).update(built_in=True, id=self.name if named else self.id)
        return self

    @property
    def has_own_predict(self) -> bool:
        """Whether its values come from a function of the caller's."""
        return isinstance(self.predict, Predictor) and self.predict.own is not None

    @property
    def is_linear(self) -> bool:
        """Whether its values are linear in the features, as they are with `networks.linear()`."""
        return self.network is None or self.network.from_linear is not None

    @property
    def has_parts(self) -> bool:
        """Whether its update is that of its `parts`, so that combinators apply to it."""
        return self.parts is not None and cast(Gated, self.update).function == self.parts.update

    @property
    def keeps_carries(self) -> bool:
        """Whether its update would advance the carry of a recurrent network."""
        return self.parts is not None

    def with_defaults(self, **defaults: float | None) -> Self:
        """Returns the algorithm with other defaults for some of its hyper-parameters."""
        return self._with_same_code(params=extended(self.params, defaults))

    def with_parts(self, parts: "Parts", **changes: Any) -> Self:
        """Returns the algorithm with other parts, and with `changes` to its other fields."""
        if self.has_own_predict and parts.network != self.network:
            raise ValueError(f"the predict of {self.name} is for linear weights, not for a network")
        return dataclasses.replace(self, **parts.algorithm_fields, **changes)


def refuse_prediction_only(learner: Algorithm) -> None:
    """Refuses a learner that could not follow an agent's policy."""
    if learner.prediction_only:
        raise ValueError(
            f"{learner.name} is not for control: it is made for fixed values, and would lag ever "
            "further behind an agent's. Use a rule with constant steps and no averaging, as gtd.tdc"
        )


def declare_built_in(members: Iterable[object]) -> None:
    """Gives the algorithms among a module's members their names as ids."""
    for member in members:
        if isinstance(member, Algorithm):
            member.as_built_in()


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
    if any(leaf is not theta and np.ndim(leaf) for leaf in jax.tree.leaves(theta)):
        raise ValueError(
            f"td_error needs a vector of linear weights, but got a {type(theta).__name__}. For a "
            "network, compute the error from the learner's predict(state, x)"
        )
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
