"""What an agent is."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.functions import Gated
from gtd_jax.learner.reads import fields_read, trace_update
from gtd_jax.learner.transition import Transition
from gtd_jax.tracing.types import Array, Tree


def _refuse_init(*arguments: object, **keywords: object) -> NoReturn:
    raise ValueError("this agent has no init; call start(params, key, observation, actions)")


class _GatedByCopy(Gated):
    """Only the update itself knows which part of its state a single environment has taught."""

    def __call__(self, params: Tree, state: Tree, t: Transition) -> Tree:
        if not (isinstance(t, Transition) and jnp.ndim(t.active)):
            return super().__call__(params, state, t)
        traced, new = trace_update(lambda t: self.function(params, state, t), t)
        if (read := fields_read(traced, t, new)) and "active" not in read:
            raise ValueError(
                "Transition.active has an entry for each environment, but this update does not "
                "read it, so it would learn from the steps that are marked False. Leave those out "
                "in the update, or use an environment that resets within the same step"
            )
        return self.function(params, state, t)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Agent(Algorithm):
    """An algorithm that chooses its actions, as three pure and unbatched functions.

    Call them from a loop of your own, or pass the agent to `gtd.run` or `gtd.sweep`. The built-in
    agents are in `gtd.agents` and `gtd.deep`, and `gtd.agent` makes one from any learner. Call
    `Agent` itself to write one from scratch. It also takes the `label`, `family`, `variant` and
    `doc` of an `Algorithm`.

    Attributes:
        name: Names the agent in results and errors.
        params: A NamedTuple type with one field per hyper-parameter.
        start: `(params, key, observation, actions) -> state`. `actions` is their number, or a
            `Box`. The state is any pytree. If `start` takes the keyword `weights`, a run passes it
            the problem's initial weights. With the keyword `masks`, it hears whether there are any.
        act: `(params, state, key, observation) -> (action, state)`. On a problem that does not
            allow every action, it must also take the keyword `available`, a boolean mask [A]. If it
            takes the keyword `greedy`, `gtd.evaluate` passes that.
        update: `(params, state, transition) -> state`. The transition's `phi` is the observation,
            and `next_phi` is the next one from before any reset. It also has `action`, `reward`,
            `truncated`, and a `discount` that is 0 on termination. If its `active` is False, the
            state stays as it is.
        predict: Optionally `(state, observation) -> values`: one for each action, or one for the
            state if `values` is "state". A run then checks those values for divergence, and can
            measure their error.
        memory: The fields of the state that belong to the running episode, such as a hidden state.
            They start afresh when a run goes on, and are all that changes in `gtd.evaluate`.
        off_policy: In a run, the problem's behaviour policy or a log chooses the actions, and `act`
            is not called. Each transition then has `behaviour_prob`.
        envs: In how many environments it acts at once. The observations, masks, actions and
            transitions of `start`, `act` and `update` then have a leading axis of that length, and
            `predict` still takes one observation. If `active` has that axis too, `update` itself
            must leave out the rows that are False. The default of None means no such axis.

    Raises:
        ValueError: If `params` is no NamedTuple type, one of the functions cannot be called, or
            `envs` is no positive integer or is given with `off_policy`.

    Examples:
        >>> import gtd_jax as gtd, jax
        >>> coin = gtd.Agent(
        ...     "coin",
        ...     gtd.hyperparameters(heads=0.5),
        ...     start=lambda params, key, observation, actions: (),
        ...     act=lambda params, state, key, observation: (
        ...         jax.random.bernoulli(key, params.heads).astype(int),
        ...         state,
        ...     ),
        ...     update=lambda params, state, transition: state,
        ... )
        >>> walk = gtd.problems.random_walk()
        >>> gtd.run(coin, {"heads": 1}, walk, jax.random.key(0), steps=9).final["episode_length"]
        Array(3., dtype=float32)
    """

    start: Callable[..., Any]
    act: Callable[..., tuple[Array, Any]]
    update: Callable[..., Any]
    predict: Callable[..., Array] | None = None  # type: ignore[assignment]
    off_policy: bool = False
    envs: int | None = None
    init: Callable[..., NoReturn] = _refuse_init

    def __repr__(self) -> str:
        return f"<Agent {self._summary}>"

    def _wrap_functions(self) -> None:
        inputs.function("start", self.start)
        inputs.function("act", self.act)
        if self.envs is not None:
            object.__setattr__(self, "envs", inputs.count("envs", self.envs))
        if self.envs and self.off_policy:
            raise ValueError(
                f"{self.name} has off_policy=True, so it follows the problem's one stream of "
                "experience, and cannot have envs. Leave one of the two out"
            )
        gate = _GatedByCopy if self.envs else Gated
        object.__setattr__(self, "update", gate.of(self.update, advancing=()))


def takes_keyword(function: Callable[..., object], name: str) -> bool:
    """Whether a function can be called with this keyword."""
    try:
        inspect.signature(function).bind_partial(**{name: None})
    except TypeError:
        return False
    return True


def names_keyword(function: Callable[..., object], name: str) -> bool:
    """Whether a function has a parameter of this name. `**keywords` may well ignore it."""
    return name in inspect.signature(function).parameters
