"""The parts of an algorithm, and the `init` and `update` that follow from them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gtd_jax.learner import carries
from gtd_jax.learner.eligibility import NO_TRACE, Eligibility, Trace, one_step
from gtd_jax.learner.network import Network, as_network_weights, refuse_recurrent
from gtd_jax.learner.params import Params
from gtd_jax.learner.sparse import Features, as_array
from gtd_jax.learner.state import State
from gtd_jax.learner.trainable import trainable, with_trainable
from gtd_jax.learner.transition import Transition
from gtd_jax.learner.vectors import AnyDirection, GradientOf, Vector, along, gradient
from gtd_jax.tracing import flags
from gtd_jax.tracing.differentiation import call_with_safe_roots
from gtd_jax.tracing.dtypes import as_floats, cast, dtypes_of
from gtd_jax.tracing.types import Array, Key, Scalar, Tree, Weights

if TYPE_CHECKING:
    import optax

Direction: TypeAlias = Callable[[Any, State, Transition, Eligibility], AnyDirection]
Observer: TypeAlias = Callable[[Params, State, Transition, Eligibility], tuple[Eligibility, Tree]]

_STEP_SIZES: dict[str, Callable[[Params], Array]] = {
    "theta": lambda params: params.alpha,
    "w": lambda params: params.alpha * getattr(params, "eta", 1),
    "v": lambda params: params.alpha * params.eta,
}


def _secondary_weights(state: State) -> Weights:
    return state.w


class Seed(NamedTuple):
    """What `init` may need besides the weights."""

    given_key: Key | None
    given_example: Transition | None

    @property
    def example(self) -> Transition:
        """A transition with the shapes of those to come."""
        if self.given_example is None:
            raise ValueError(
                "this learner needs the shapes of its transitions to start: write "
                "init(params, weights, key=key, example=t), where t is any one gtd.Transition"
            )
        return self.given_example

    def key(self, purpose: int) -> Key:
        """Returns a separate key for each purpose."""
        if self.given_key is None:
            raise ValueError("this learner draws random numbers: pass key=jax.random.key(seed)")
        return jax.random.fold_in(self.given_key, purpose)


class Stage(NamedTuple):
    """A step that a transition passes through before the rule. It owns one field of the state.

    Attributes:
        init: `(params, state, seed) -> the field`.
        step: `(params, state, transition) -> (the field, transition)`.
        present: `(state before, state after, transition) -> transition`, as the rule is to see it.
            It comes after the steps of all stages, so a buffer holds raw experience.
    """

    init: Callable[[Params, State, Seed], Tree]
    step: Callable[[Params, State, Transition], tuple[Tree, Transition]]
    present: Callable[[State, State, Transition], Transition] | None = None


_STAGES = ("scaling", "replay", "target")  # in this order, whichever was added first


def _from_zero(parts: "Parts", params: Params, theta: Weights, seed: Seed) -> State:
    secondary = {name: jnp.zeros_like(theta) for name in parts.secondary}
    return State(theta, **secondary, trace=parts.trace.init(params, theta))


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """The pieces from which `init` and `update` are derived.

    Attributes:
        directions: By weight vector, `(params, state, transition, eligibility) -> [n]`.
        trace: Gives the eligibility.
        other_traces: Which kinds of trace may replace it: "none", "any", or "decaying" for those
            that differ from the standard trace only in λ.
        correction: The combination of weights that estimates C⁻¹E[δφ], and so is 0 at the solution.
        step_factors: By weight vector, a hyper-parameter that multiplies its step size.
        observe: `(params, state, transition, eligibility) -> (eligibility, statistics)`. It comes
            between the trace and the directions, and gives the new `state.statistics`.
        inner: A learner that steps first, on the same transition.
        look_ahead: Take the directions at the end of a trial step.
        recompute: Take the secondary directions at the new θ.
        optimizer: `step size -> optax transformation`, or None for plain steps.
        penalised: The secondary directions also have −reg · `correction`.
        network: Gives the values. Directions are then a `Vector` or a `GradientOf`.
        start: `(parts, params, theta, seed) -> State` with the secondary weights and the trace.
        stages: Each under the name of its field of the state. After "replay", the transition is a
            batch.
        bounded: The hyper-parameter `kappa` bounds the length of a step.
        decays_weights: A direction holds the weights themselves, and not only features.
    """

    directions: Mapping[str, Direction]
    trace: Trace = one_step
    other_traces: Literal["none", "decaying", "any"] = "none"
    correction: Callable[[State], Weights] = _secondary_weights
    step_factors: Mapping[str, str] = dataclasses.field(default_factory=dict)
    observe: Observer | None = None
    inner: "Parts | None" = None
    look_ahead: bool = False
    recompute: bool = False
    optimizer: "Callable[[Scalar], optax.GradientTransformation] | None" = None
    penalised: bool = False
    network: Network | None = None
    start: Callable[["Parts", Params, Weights, Seed], State] = _from_zero
    stages: Mapping[str, Stage] = dataclasses.field(default_factory=dict)
    bounded: bool = False
    decays_weights: bool = False

    def __post_init__(self) -> None:
        if self.network and "replay" in self.stages:
            refuse_recurrent(self.network, "replay", "it takes steps out of their order")
        if self.network and "target" in self.stages:
            refuse_recurrent(self.network, "a target network", "its carry would be another's")

    @property
    def secondary(self) -> list[str]:
        return [name for name in self.directions if name != "theta"]

    @property
    def algorithm_fields(self) -> dict[str, Any]:
        """The fields of an `Algorithm` that follow from these parts."""
        return {
            "init": self.init,
            "update": self.update,
            "network": self.network,
            "seeded": bool(self.network or self.stages),
            "parts": self,
        }

    def init(
        self,
        params: Params,
        initial_weights: Tree,
        *,
        key: Key | None = None,
        example: Transition | None = None,
    ) -> State:
        """Returns the first state, with θ at `initial_weights`: [n], or a network's pytree.

        A second network, a head, a replay buffer and scaling take their shapes from `example`.
        """
        as_weights: Callable[..., Weights] = as_network_weights if self.network else as_floats
        theta = as_weights(initial_weights)
        example = example and self.prepared(theta, example.with_joined_features())
        seed = Seed(key, example)
        state = self.start(self, params, theta, seed)
        if self.network and self.network.recurrence:
            state = state._replace(
                carry=carries.first_carries(self.network, state, seed.example.phi)
            )
        if self.inner:
            state = state._replace(
                inner=self.inner.init(params, state.theta, key=key, example=example)
            )
        if make := self.optimizer:
            states = {
                name: self._optimizer_state(make(self._step_size(name, params)), name, state)
                for name in self.directions
            }
            state = state._replace(optimizer=states)
        return state._replace(**{k: v.init(params, state, seed) for k, v in self.stages.items()})

    @property
    def batched(self) -> bool:
        """Whether the rule gets a batch of transitions."""
        return "replay" in self.stages

    def update(self, params: Params, state: State, t: Transition) -> State:
        """Learns from one transition."""
        return self.learn(params, *self.through_stages(params, state, t))

    def check(self, theta: Weights, t: Transition) -> None:
        """Refuses a transition that does not fit the weights."""
        if self.network:
            self.network.check(theta, t)
        else:  # with scaling, the last weight is that of a constant feature
            t.check_single(theta[:-1] if "scaling" in self.stages else theta)

    def prepared(self, theta: Tree, t: Transition) -> Transition:
        """Returns the transition as the stages get it."""
        return self.network.prepared(theta, t) if self.network else t.with_float_features()

    @flags.with_plain_arithmetic
    def through_stages(
        self, params: Params, state: State, t: Transition
    ) -> tuple[State, Transition]:
        """Checks a transition and advances the stages.

        Returns the state, and the transition or the batch for `learn`.
        """
        t = t.with_joined_features()
        self.check(state.theta, t)
        self.trace.check_interest(t)
        if state.trace is None and "lam" in self.trace.hyper and params.lam is not None:
            raise ValueError(NO_TRACE)

        new = state
        t = self.prepared(state.theta, t)
        stages = {name: self.stages[name] for name in _STAGES if name in self.stages}
        for name, stage in stages.items():
            field, t = stage.step(params, new, t)
            new = new._replace(**{name: field})

        def presented(t: Transition) -> Transition:
            for stage in stages.values():
                # A replayed transition did not arrive on this step, so it gets the new state twice.
                t = stage.present(new if self.batched else state, new, t) if stage.present else t
            return t

        t = (jax.vmap(presented) if self.batched else presented)(t)
        new = cast(new, dtypes_of(state))
        return carries.with_attached(new), carries.with_successive_inputs(self.network, t)

    @flags.with_plain_arithmetic
    def learn(self, params: Params, state: State, t: Transition) -> State:
        """Steps along the directions of a transition, or along their means over a batch."""
        # `lax.scan` needs the state to keep its dtypes, whatever those of the transition are.
        new = cast(self._learn(params, state, t, self.batched), dtypes_of(state))
        return carries.advanced(self.network, state, new, t)

    def _learn(self, params: Params, state: State, t: Transition, batched: bool) -> State:
        start = state
        if not batched:
            e, memory = self.trace.advance(params, state, t)
            start = start._replace(trace=memory)
        if self.observe:
            e, statistics = self.observe(params, state, t, e)
            start = start._replace(statistics=statistics)
        if self.inner:
            start = start._replace(inner=self.inner._learn(params, state.inner, t, batched))

        def direction(name: str, at: State) -> AnyDirection:
            direction_of = functools.partial(self.directions[name], params, at)
            if not batched:
                return direction_of(t, e)

            def objective(weights: Tree, t: Transition) -> Array:
                eligibility, _ = self.trace.advance(params, state, t)
                return along(direction_of(t, eligibility), weights, self.network)

            return GradientOf(lambda weights: jax.vmap(objective, (None, 0))(weights, t).mean())

        new = self._step(params, start, start, direction)
        return self._step(params, start, new, direction) if self.look_ahead else new

    def _step_size(self, name: str, params: Params) -> Array:
        size = _STEP_SIZES[name](params)
        if name in self.step_factors:
            size = size * getattr(params, self.step_factors[name])
        return size

    def _step(
        self,
        params: Params,
        state: State,
        at: State,
        direction_of: Callable[[str, State], AnyDirection],
    ) -> State:
        """Moves `state` along the directions taken at the state `at`, which may be another one."""
        for name in self.directions:
            direction = direction_of(name, at)
            if isinstance(direction, GradientOf):
                _, slope = gradient(direction.function, getattr(at, name), self.network)
                direction = self._vector(slope.tree)
            if self.penalised and name != "theta":
                weights = at._replace(**{k: self._vector(getattr(at, k)) for k in self.directions})
                direction = direction - params.reg * self.correction(weights)
            state = carries.with_attached(self._move(name, params, state, direction))
            if self.recompute:
                at = at._replace(theta=state.theta)
        return state

    def _vector(self, weights: Tree) -> Any:
        """Returns weights in a form that has arithmetic."""
        return Vector.of(weights, self.network) if self.network else weights

    def _move(self, name: str, params: Params, state: State, direction: Features | Vector) -> State:
        old = getattr(state, name)
        step_size = self._step_size(name, params)
        if (make := self.optimizer) is None:
            moved = self._vector(old) + step_size * direction
            return state._replace(**{name: with_trainable(old, moved) if self.network else moved})
        weights = trainable(old, self.network)
        ascent = direction.tree if isinstance(direction, Vector) else as_array(direction)
        descent = jax.tree.map(lambda part, like: -jnp.asarray(part, like.dtype), ascent, weights)
        change, moments = call_with_safe_roots(
            lambda: make(step_size).update(descent, state.optimizer[name], weights)
        )
        moved = with_trainable(old, jax.tree.map(jnp.add, weights, change))
        return state._replace(**{name: moved}, optimizer=state.optimizer | {name: moments})

    def _optimizer_state(
        self, optimizer: "optax.GradientTransformation", name: str, state: State
    ) -> Tree:
        weights = trainable(getattr(state, name), self.network)
        try:
            return optimizer.init(weights)
        except ValueError as error:
            raise ValueError(
                f"the optimiser does not fit the weights state.{name} ({error}). A mask or labels "
                "must be a tree like each set of weights, or a function that makes one from it"
            ) from error
