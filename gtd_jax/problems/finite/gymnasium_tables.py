"""Reads the transition table of a Gymnasium environment, and refuses code that departs from it."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn, Protocol, SupportsFloat, runtime_checkable

import gymnasium
import numpy as np
from gymnasium import ActionWrapper, Env, RewardWrapper, Wrapper, wrappers

from gtd_jax.problems.finite.model import check_size

# Their `step` and `reset` leave the table as it is, or apply a declared `action` or `reward`.
_KNOWN_WRAPPERS = (
    Wrapper,
    ActionWrapper,
    RewardWrapper,
    wrappers.HumanRendering,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.TimeLimit,
)
_KNOWN_METHODS = {method for kind in _KNOWN_WRAPPERS for method in (kind.step, kind.reset)}
_TRIALS = 5000
_STARTS = 500


@runtime_checkable
class _Tabular(Protocol):
    """An environment whose `P[state][action]` lists (probability, state, reward, terminated)."""

    P: Mapping[int, Mapping[int, Sequence[tuple[float, int, float, bool]]]]
    initial_state_distrib: Sequence[float]

    def reset(self, *, seed: int | None = None) -> tuple[int, object]: ...

    def step(self, action: int) -> tuple[int, SupportsFloat, bool, bool, object]: ...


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
    core = env.unwrapped
    name = env.spec.id if env.spec else type(core).__name__
    if not isinstance(space := env.action_space, gymnasium.spaces.Discrete):
        raise ValueError(f"{name} has continuous actions, {space}; they must be discrete")
    if not isinstance(core, _Tabular):
        raise ValueError(
            f"{name} has no transition table (P and initial_state_distrib); use from_gymnax or "
            "from_environment, or record its transitions for from_log"
        )
    if getattr(core, "fickle_passenger", False):
        raise ValueError(f"the transition table of {name} leaves out fickle_passenger=True")
    check_size(len(core.P), int(space.n))
    first_state = int(getattr(core.observation_space, "start", 0))
    states = range(first_state, first_state + len(core.P))

    actions = list(range(space.start, space.start + space.n))
    for wrapper in _wrappers(env):
        if {getattr(f, "__func__", f) for f in (wrapper.step, wrapper.reset)} - _KNOWN_METHODS:
            _refuse(wrapper, "it has a step or a reset of its own")
        if isinstance(wrapper, ActionWrapper):
            actions = _mapped(wrapper, "action", actions)
    is_own = not all(f.__module__.startswith("gymnasium.") for f in (core.step, core.reset))
    if is_own and type(core).step is not Env.step:
        _check_against_table(copy.deepcopy(core), states, actions)

    rows = [core.P[state][action] for state in states for action in actions]
    table = np.zeros((len(rows), max(map(len, rows)), 4))
    for padded, outcomes in zip(table, rows, strict=True):
        padded[: len(outcomes)] = outcomes
    table[..., 1] -= first_state
    possible = table[..., 0] > 0
    for wrapper in reversed(list(_wrappers(env))):
        if isinstance(wrapper, RewardWrapper):
            table[possible, 2] = _mapped(wrapper, "reward", table[possible, 2].tolist())
    return table.reshape(len(states), len(actions), -1, 4)


def _refuse(layer: object, finding: str) -> NoReturn:
    raise ValueError(
        f"the transition table may not describe {type(layer).__name__}: {finding}. Leave that code "
        "out, and write its changes into env.unwrapped.P and initial_state_distrib, or pass "
        "time_limit=. If they depend on more than the state, record transitions for from_log"
    )


def _mapped(wrapper: Wrapper, method: str, values: list[int]) -> list[int]:
    """Applies a wrapper's `action` or `reward`, which must depend on its argument alone."""
    inner = [*_wrappers(wrapper.env), wrapper.unwrapped]
    with contextlib.suppress(AttributeError):  # it reads the environment, which the copy lacks
        function = getattr(copy.deepcopy(wrapper, dict.fromkeys(map(id, inner))), method)
        results = {value: np.asarray(function(value)).item() for value in values}
        again = itertools.islice(itertools.cycle(reversed(results)), _TRIALS)
        if all(function(value) == results[value] for value in again):
            return [results[value] for value in values]
    _refuse(wrapper, f"its {method} depends on more than the {method} that it is given")


def _check_against_table(core: _Tabular, states: range, actions: list[int]) -> None:
    """Refuses an environment whose own `reset` or `step` gives what its table does not list."""
    vars(core)["render_mode"] = None
    core.reset(seed=0)
    probabilities = np.asarray(core.initial_state_distrib, float)
    starts = [core.reset()[0] for _ in range(_STARTS)]
    if any(np.ndim(start) or start not in states for start in starts):
        _refuse(core, "its observations are not the numbers of its states")
    expected = _STARTS * probabilities
    gaps = np.abs([starts.count(state) for state in states] - expected)
    if (gaps > 6 * np.sqrt(expected * (1 - probabilities)) + 6 * (probabilities > 0)).any():
        _refuse(core, "reset does not follow initial_state_distrib")

    def listed(state: int, action: int) -> list[tuple[int, float, bool]]:
        return [(to, pay, end) for chance, to, pay, end in core.P[state][action] if chance > 0]

    def step(state: int, action: int) -> tuple[int, SupportsFloat, bool]:
        observation, reward, terminated, truncated, _ = core.step(action)
        if truncated:
            _refuse(core, "it truncates episodes by a rule of its own")
        if (result := (observation, reward, terminated)) not in listed(state, action):
            _refuse(core, f"action {action} in state {state} gave {result}, which P does not list")
        return result

    state = core.reset()[0]
    for action in np.random.RandomState(0).choice(actions, _TRIALS).tolist():
        state, _, terminated = step(state, action)
        state = core.reset()[0] if terminated else state
    if not hasattr(core, "s"):
        return
    # Random play seldom gets far, so where the state can be set, wait for each outcome.
    reached = [states[index] for index in np.flatnonzero(probabilities)]
    for state, action in ((state, action) for state in reached for action in actions):
        unseen = listed(state, action)
        reached += {to for to, _, end in unseen if not end}.difference(reached)
        for _ in range(_TRIALS):
            core.reset()
            core.s = state
            result = step(state, action)
            if not (unseen := [outcome for outcome in unseen if outcome != result]):
                break
