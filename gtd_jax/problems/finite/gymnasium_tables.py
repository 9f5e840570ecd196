"""Reads the transition table of a Gymnasium environment, with the effects of its wrappers.

`P` belongs to the innermost environment. Where a wrapper or a subclass stands between it and the
caller, each outcome in `P` is forced through that code. The table that results is then checked on
random play.
"""

import copy
from collections.abc import Iterator
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium import Env, Wrapper, wrappers

from gtd_jax.problems.finite.model import check_size

Outcome = tuple[float, int, float, bool]  # probability, state, reward, terminated

# These wrappers change nothing in the table. The time limit is read separately.
_BYSTANDERS = (
    wrappers.HumanRendering,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.TimeLimit,
)
_PLAYED_STEPS, _PLAYED_STARTS = 5000, 500


def _wrappers(env: Env) -> Iterator[Wrapper]:
    while isinstance(env, Wrapper):
        yield env
        env = env.env


def time_limit(env: Env) -> int | None:
    """The shortest of the environment's time limits."""
    limits = [wrapper for wrapper in _wrappers(env) if isinstance(wrapper, wrappers.TimeLimit)]
    return min((wrapper._max_episode_steps for wrapper in limits), default=None)


def read(env: Env) -> np.ndarray:
    """Returns the K outcomes of each action, as an [S, A, K, 4] array padded with zeros.

    The last axis holds the probability, the next state, the reward and whether the episode
    terminated. Outcomes are not merged, even where they lead to the same state.
    """
    core: Any = env.unwrapped
    name = env.spec.id if env.spec else type(core).__name__
    if not isinstance(space := env.action_space, gymnasium.spaces.Discrete):
        raise ValueError(f"{name} has continuous actions, {space}; they must be discrete")
    if not (hasattr(core, "P") and hasattr(core, "initial_state_distrib")):
        raise ValueError(
            f"{name} has no transition table (P and initial_state_distrib); use from_gymnax or "
            "from_environment, or record its transitions for from_log"
        )
    if getattr(core, "fickle_passenger", False):
        raise ValueError(f"the transition table of {name} leaves out fickle_passenger=True")
    first_state = int(getattr(core.observation_space, "start", 0))
    states, actions = (
        range(first_state, first_state + len(core.P)),
        range(space.start, space.start + space.n),
    )
    check_size(len(states), len(actions))

    layer_names = [
        type(wrapper).__name__ for wrapper in _wrappers(env) if type(wrapper) not in _BYSTANDERS
    ]
    if not all(method.__module__.startswith("gymnasium.") for method in (core.step, core.reset)):
        layer_names.append(type(core).__name__)
    if layer_names and type(core).step is not Env.step:
        rows = _Player(env, " or ".join(layer_names), states, actions).table()
    else:
        rows = {(s, a): core.P[s][a] for s in states for a in actions}
    table = np.zeros((len(states), len(actions), max(map(len, rows.values())), 4))
    for (s, a), outcomes in rows.items():
        table[s - first_state, a - actions.start, : len(outcomes)] = outcomes
    table[..., 1] -= first_state
    return table


class _Forced:
    """Replaces a state's row of `P`, so that any action has its k-th outcome for certain."""

    def __init__(self, row: dict[int, list[Outcome]], k: int):
        self.row, self.k = row, k
        self.asked: list[Outcome] | None = None

    def __getitem__(self, action: int) -> list[Outcome]:
        self.asked = self.row[action]
        return [(1.0, *self.asked[min(self.k, len(self.asked) - 1)][1:])]


class _Player:
    """Steps a copy of an environment, to find its table and to check it."""

    def __init__(self, env: Env, layer_names: str, states: range, actions: range):
        layers = [wrapper for wrapper in _wrappers(env) if type(wrapper) not in _BYSTANDERS]
        bypassed = {id(wrapper): None for wrapper in _wrappers(env) if type(wrapper) in _BYSTANDERS}
        self.core: Any = copy.deepcopy(env.unwrapped)
        self.core.render_mode, self.env = None, self.core
        for layer in reversed(layers):
            inner = {id(layer.env): self.env, id(env.unwrapped): self.core}
            self.env = copy.deepcopy(layer, bypassed | inner)
        self.layer_names, self.states, self.actions = layer_names, states, actions

    def table(self) -> dict[tuple[int, int], list[Outcome]]:
        self._state(self.env.reset(seed=0)[0])
        if hasattr(self.core, "s"):
            rows = {(s, a): self._outcomes(s, a) for s in self.states for a in self.actions}
        else:  # its state cannot be set, so P must hold as it is
            rows = {(s, a): self.core.P[s][a] for s in self.states for a in self.actions}
        self._check_starts()
        self._check_steps(rows)
        return rows

    def _refuse(self, finding: str) -> NoReturn:
        raise ValueError(
            f"no transition table describes the environment with the wrapper or step of "
            f"{self.layer_names}: {finding}. Record its transitions for from_log, or remove that"
        )

    def _state(self, observation: Any) -> int:
        state = getattr(self.core, "s", observation)
        if not np.array_equal(observation, state) or np.ndim(state) or state not in self.states:
            self._refuse("its observations are not the numbers of its states")
        return int(state)

    def _step(self, action: int) -> tuple[int, float, bool]:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        if truncated:
            self._refuse("it truncates episodes by a rule of its own; pass time_limit instead")
        return self._state(observation), float(reward), bool(terminated)

    def _outcomes(self, state: int, action: int) -> list[Outcome]:
        row, outcomes = self.core.P[state], list[Outcome]()
        asked = None
        while not outcomes or len(outcomes) < len(asked or ()):
            self.env.reset()
            forced = self.core.P[state] = _Forced(row, len(outcomes))
            self.core.s = state
            result = self._step(action)
            if outcomes and forced.asked is not asked:
                self._refuse(f"action {action} in state {state} does not always mean the same")
            asked = forced.asked
            outcomes.append((asked[len(outcomes)][0] if asked else 1.0, *result))
        self.core.P[state] = row
        return outcomes

    def _check_starts(self) -> None:
        probabilities = np.asarray(self.core.initial_state_distrib, float)
        starts = [
            self._state(self.env.reset()[0]) - self.states.start for _ in range(_PLAYED_STARTS)
        ]
        expected = _PLAYED_STARTS * probabilities
        gaps = np.abs(np.bincount(starts, minlength=len(probabilities)) - expected)
        if (gaps > 6 * np.sqrt(expected * (1 - probabilities)) + 6 * (probabilities > 0)).any():
            self._refuse("reset does not follow initial_state_distrib")

    def _check_steps(self, rows: dict[tuple[int, int], list[Outcome]]) -> None:
        state = self._state(self.env.reset()[0])
        for action in np.random.RandomState(0).choice(self.actions, _PLAYED_STEPS).tolist():
            result = self._step(action)
            if not any(
                probability > 0 and tuple(outcome) == result
                for probability, *outcome in rows[state, action]
            ):
                self._refuse(
                    f"action {action} in state {state} gave (state, reward, terminated) = "
                    f"{result}, which depends on more than the state"
                )
            state = self._state(self.env.reset()[0]) if result[2] else result[0]
