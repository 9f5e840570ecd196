"""What the benchmark times."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gtd_jax as gtd

THESIS_GRID = {"alpha": [0.001, 0.01, 0.1, 0.25, 0.5, 0.9, 1, 1.5, 2], "eta": [0.25, 0.5, 1, 2, 4]}
TRACED = {"alpha": 2.0 ** np.arange(-18, 1), "lam": np.linspace(0, 1, 12)}


class Workload(NamedTuple):
    name: str
    algorithm: gtd.Algorithm
    problems: list[Any]
    hyper: dict[str, Any]
    seeds: int
    steps: int
    metric: str | None = "rmspbe"  # None: the final weights only
    x64: bool = False
    environment: Any = None  # for an agent: gymnax's name, or an environment
    features: Any = None

    @property
    def updates(self) -> int:
        settings = np.prod([len(values) for values in self.hyper.values()])
        return int(len(self.problems) * settings * self.seeds * self.steps)


class Params(NamedTuple):
    alpha: float
    eta: float


class State(NamedTuple):
    theta: jax.Array
    w: jax.Array


def _own_update(params: Params, state: State, t: gtd.Transition) -> State:
    """A rule that the library lacks: GQ with a clipped TD error and leaky secondary weights."""
    delta = t.reward + t.discount * jnp.dot(state.theta, t.next_phi) - jnp.dot(state.theta, t.phi)
    delta, guess = jnp.clip(delta, -1, 1), jnp.sum(t.phi * state.w)
    theta = state.theta + params.alpha * t.rho * (delta * t.phi - t.discount * guess * t.next_phi)
    return State(theta, 0.99 * state.w + params.alpha * params.eta * (delta - guess) * t.phi)


OWN = gtd.Algorithm("own", Params, lambda params, theta: State(theta, 0 * theta), _own_update)


class Drift:
    """A point that wanders through the unit square."""

    num_actions = 2

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return jnp.full(2, 0.5), jnp.full(2, 0.5)

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        state = (state + jnp.array([0.618, 0.414]) * (action + 0.5)) % 1
        return state, state, state[0], False, False


class CartPole:
    """Barto, Sutton and Anderson's (1983) task, for where gymnax cannot be installed."""

    num_actions = 2

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, state

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        _, speed, angle, spin = state
        sine, cosine = jnp.sin(angle), jnp.cos(angle)
        push = (20.0 * action - 10 + 0.05 * spin**2 * sine) / 1.1
        turn = (9.8 * sine - cosine * push) / (0.5 * (4 / 3 - 0.1 * cosine**2 / 1.1))
        state += 0.02 * jnp.array([speed, push - 0.05 * turn * cosine / 1.1, spin, turn])
        return state, state, 1.0, (abs(state[0]) > 2.4) | (abs(state[2]) > 0.2094), False


def ranking(folder: str, share: float) -> None:
    """Ranks TDC with a share of its correction."""

    def theta(params: Any, state: gtd.State, t: gtd.Transition, e: Any) -> Any:
        correction = (e.vector @ state.w) * t.discount * t.next_phi
        return gtd.td_error(state.theta, t) * e.vector - share * correction

    def w(params: Any, state: gtd.State, t: gtd.Transition, e: Any) -> Any:
        return gtd.td_error(state.theta, t) * e.vector - (t.phi @ state.w) * t.phi

    gtd.rank(gtd.from_parts("own", theta=theta, w=w), checkpoint=folder, progress=False)


def engine(work: Workload, backend: str = "auto") -> Callable[[], Any]:
    """The same work through the public call, with its checks, sampling and labels."""
    problems = dict(enumerate(work.problems))
    options: Any = {"metrics": work.metric or [], "curve_points": 0, "progress": False}
    options |= {"errors_at": "updates", "weights": not work.metric, "backend": backend}
    options |= {"metrics": "episode_return", "weights": False} if work.environment else {}
    return lambda: gtd.sweep(
        work.algorithm, problems, work.hyper, seeds=work.seeds, steps=work.steps, **options
    )


def alphas(count: int, largest: float = 0.1) -> dict[str, Any]:
    return {"alpha": np.linspace(largest / 10, largest, count)}


def reference(name: str, algorithm: gtd.Algorithm = gtd.gq, x64: bool = False) -> Workload:
    walks = [
        gtd.problems.random_walk_with_actions("inverted", behaviour / 10, target / 10)
        for behaviour in range(2, 9)
        for target in range(1, 10)
    ]
    return Workload(name, algorithm, walks, THESIS_GRID, 50, 500, x64=x64)


def collision(name: str) -> Workload:
    hyper = TRACED | {"eta": 2.0 ** np.arange(-6, 9)}
    return Workload(name, gtd.tdc, [gtd.problems.collision(0)], hyper, 50, 1000, "rmsve")


def rooms(name: str) -> Workload:
    return Workload(name, gtd.tdrc, [gtd.problems.rooms()], TRACED, 20, 2000, "rmsve")


def one_walk(name: str, settings: int, seeds: int, steps: int) -> Workload:
    walk = gtd.problems.random_walk_with_actions("inverted", 0.2, 0.1)
    return Workload(name, gtd.gq, [walk], alphas(settings), seeds, steps)


def dense(name: str, n: int, settings: int, metric: str | None = None) -> Workload:
    steps = 10**7 // n // (10 if metric else 1) * (4 if settings < 16 else 1)
    mdp = gtd.problems.random_mdp(features=n)
    return Workload(name, gtd.tdc, [mdp], alphas(settings), 16, steps, metric)


def least_squares(name: str, n: int) -> Workload:
    hyper, mdp = {"ridge": [0.01, 0.1, 1, 10]}, gtd.problems.random_mdp(features=n)
    return Workload(name, gtd.lstd, [mdp], hyper, 16, 4 * 10**6 // n**2, None)


def sparse(name: str, tiles: int) -> Workload:
    code = gtd.features.tile_coding([0, 0], [1, 1], tiles=tiles, tilings=8)
    drift = gtd.problems.from_environment(Drift(), discount=0.9, features=code)
    return Workload(name, gtd.td, [drift], alphas(16), 16, 40_000, None)


def stream(name: str, rows: int, features: Any = None) -> Workload:
    sensors = np.sin(
        np.arange(rows, dtype=np.float32)[:, None] / np.arange(3, 53, dtype=np.float32)
    )
    discounts = np.repeat([0.8, 0.99], 50)
    problem = gtd.problems.from_stream(sensors, np.tile(sensors, 2), discounts, features=features)
    return Workload(name, gtd.td, [problem], alphas(2, 1e-3), 1, problem.steps, None)


def hashed_stream(name: str) -> Workload:
    return stream(name, 20_000, gtd.features.hashed_tile_coding([-1] * 50, [1] * 50, tilings=4))


def deep_prediction(name: str) -> Workload:
    learner, hyper = gtd.deep.tdrc(gtd.networks.mlp([32, 32])), alphas(4, 1e-3) | {"lam": [0.8]}
    return Workload(name, learner, [gtd.problems.random_mdp()], hyper, 8, 40_000, None)


def control(
    name: str,
    agent: gtd.Agent,
    environment: str,
    hyper: Any,
    seeds: int,
    steps: int,
    features: Any = None,
) -> Workload:
    problem = gtd.problems.from_gymnax(environment, discount=0.99, features=features)
    return Workload(name, agent, [problem], hyper, seeds, steps, None, False, environment, features)


def tiled(name: str, agent: gtd.Agent, **fixed: list[float]) -> Workload:
    tiles = gtd.features.tile_coding([-1.2, -0.07], [0.6, 0.07], tiles=14, tilings=8)
    features = gtd.features.per_action(tiles, 3)
    return control(name, agent, "MountainCar-v0", alphas(4, 0.02) | fixed, 8, 30_000, features)


def cartpole(name: str, make: Callable[[gtd.Network], gtd.Agent], steps: int) -> Workload:
    return control(name, make(gtd.networks.mlp([32, 32])), "CartPole-v1", alphas(4, 1e-3), 8, steps)


def own_cartpole(name: str) -> Workload:
    problem = gtd.problems.from_environment(pole := CartPole(), discount=0.99, time_limit=500)
    agent = gtd.deep.qrc(gtd.networks.mlp([32, 32]))
    return Workload(name, agent, [problem], alphas(4, 1e-3), 8, 50_000, None, False, pole)


def own_cartpole_actor_critic(name: str) -> Workload:
    agent = gtd.deep.stream_ac(gtd.networks.mlp([32, 32]))
    return own_cartpole(name)._replace(algorithm=agent, hyper={"kappa": [1, 2, 3, 4]})


def recurrent_cartpole(name: str) -> Workload:
    return own_cartpole(name)._replace(algorithm=gtd.deep.qrc(gtd.networks.rtu(16, [32])))


def breakout(name: str) -> Workload:
    agent = gtd.deep.qrc(gtd.networks.minatar())
    return control(name, agent, "Breakout-MinAtar", {"alpha": [1e-4]}, 4, 10_000)


_TABLE: list[tuple[Any, ...]] = [
    ("Reference: GQ, 63 walks × 45 settings, error", reference),
    ("The same with a user's own update", reference, OWN),
    ("The same in float64", reference, gtd.gq, True),
    ("TDC(λ) on Collision, 3,420 settings, error", collision),
    ("TDRC(λ) on Rooms, 228 settings, error", rooms),
    ("1 setting × 1,000 seeds, error", one_walk, 1, 1000, 5000),
    ("5,000 settings × 1 seed, error", one_walk, 5000, 1, 5000),
    ("1 setting × 1 seed, error", one_walk, 1, 1, 10**6),
    *((f"TDC, {n:,} dense features, 16 settings", dense, n, 16) for n in (100, 1000, 10_000)),
    *(
        (f"TDC, {n:,} dense features, 16 settings, error", dense, n, 16, "rmspbe")
        for n in (100, 1000)
    ),
    *((f"TDC, {n:,} dense features, 4 settings", dense, n, 4) for n in (100, 1000)),
    *((f"TDC, {n:,} dense features, 1 setting", dense, n, 1) for n in (100, 1000)),
    *((f"LSTD, {n} features, 4 settings", least_squares, n) for n in (10, 100)),
    *((f"TD, {8 * n**2:,} sparse features, 16 settings", sparse, n) for n in (4, 36)),
    ("A horde of 100 on a stream of 50 sensors, 2 settings", stream, 10**6),
    ("The same with 4,096 hashed tiles", hashed_stream),
    ("TDRC(λ), 32-32 networks, 4 settings", deep_prediction),
    ("QRC(λ) on our own CartPole, 32-32 networks", own_cartpole),
    ("Stream AC(λ) on our own CartPole, 32-32 networks", own_cartpole_actor_critic),
    ("QRC(λ) on our own CartPole, 16 RTUs and 32 units", recurrent_cartpole),
]
if importlib.util.find_spec("gymnax"):
    _TABLE += [
        (
            "Q(λ) on Mountain Car, 4,704 tiles",
            functools.partial(tiled, lam=[0.9]),
            gtd.agents.q_learning,
        ),
        ("QRC on Mountain Car, 4,704 tiles", tiled, gtd.agents.qrc),
        ("QRC(λ) on CartPole, 32-32 networks", cartpole, gtd.deep.qrc, 100_000),
        ("Replay QRC on CartPole, 32-32 networks", cartpole, gtd.deep.replay_qrc, 10_000),
        ("QRC(λ) on MinAtar Breakout", breakout),
    ]
WORKLOADS: dict[str, Callable[[], Workload]] = {
    name: functools.partial(make, name, *arguments) for name, make, *arguments in _TABLE
}
COLD = [
    "Reference: GQ, 63 walks × 45 settings, error",
    "TDC, 1,000 dense features, 16 settings",
    "Q(λ) on Mountain Car, 4,704 tiles",
    "QRC(λ) on CartPole, 32-32 networks",
    "TDC, 10,000 dense features, 16 settings",
    "LSTD, 100 features, 4 settings",
    "Replay QRC on CartPole, 32-32 networks",
    "QRC(λ) on MinAtar Breakout",
]
