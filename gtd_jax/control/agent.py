"""What an agent is."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, Self

from gtd_jax.checks import inputs
from gtd_jax.learner.algorithm import Algorithm
from gtd_jax.learner.encoder import Encoder
from gtd_jax.learner.params import Params
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.sampling import as_key
from gtd_jax.tracing.types import Array, Bits, Tree


def _refuse_init(*arguments: object, **keywords: object) -> NoReturn:
    raise ValueError("this agent has no init; call start(params, key, observation, actions)")


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Agent(Algorithm):
    """An algorithm that chooses its actions, as three pure and unbatched functions.

    Call them from a loop of your own, or pass the agent to `gtd.run` or `gtd.sweep`. The built-in
    agents are in `gtd.agents` and `gtd.deep`, and `gtd.agent` makes one from any learner. Call
    `Agent` itself to write one from scratch. It also takes the `label`, `family`, `variant`, `doc`
    and `memory` of an `Algorithm`.

    Attributes:
        name: Names the agent in results and errors.
        params: A NamedTuple type with one field per hyper-parameter.
        start: `(params, key, observation, actions) -> state`. `actions` is their number, or a
            `Box`. The state is any pytree. If `start` takes the keyword `weights`, a run passes it
            the problem's initial weights.
        act: `(params, state, key, observation) -> (action, state)`. On a problem that does not
            allow every action, it must also take the keyword `available`, a boolean mask [A].
        update: `(params, state, transition) -> state`. The transition's `phi` is the observation,
            and `next_phi` is the next one from before any reset. It also has `action`, `reward`,
            `truncated`, and a `discount` that is 0 on termination.
        predict: Optionally `(state, observation) -> values`: one for each action, or one for the
            state if `values` is "state". A run then checks those values for divergence, and can
            measure their error.
        off_policy: In a run, the problem's behaviour policy or a log chooses the actions, and `act`
            is not called. Each transition then has `behaviour_prob`.

    Raises:
        ValueError: If `params` is no NamedTuple type, or one of the functions cannot be called.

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
    update: Callable[[Any, Any, Transition], Any]
    predict: Callable[..., Array] | None = None  # type: ignore[assignment]
    off_policy: bool = False
    init: Callable[..., Any] = _refuse_init

    def __post_init__(self) -> None:
        super().__post_init__()
        inputs.function("start", self.start)
        inputs.function("act", self.act)
        if self.predict is not None:
            inputs.function("predict", self.predict)

    def __repr__(self) -> str:
        return f"<Agent {self._summary}>"

    def choose(
        self, params: Params, state: Any, bits: Bits, observation: Tree, **available: Array
    ) -> tuple[Array, Any]:
        """`act` as a run calls it, with two random words in place of the key."""
        return self.act(params, state, as_key(bits), observation, **available)

    def fitted(self, encoder: Encoder, state: Tree = None) -> Self:
        """The agent for a run on a problem with this encoder, once a first `state` is known."""
        return self


def takes_keyword(function: Callable[..., object], name: str) -> bool:
    """Whether a function can be called with this keyword."""
    try:
        inspect.signature(function).bind_partial(**{name: None})
    except TypeError:
        return False
    return True
