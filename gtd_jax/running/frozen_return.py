"""The metric that lets a frozen copy of the agent act for some episodes."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from gtd_jax.numerics.random_bits import random_bits
from gtd_jax.numerics.sums import Sum
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.sampling import as_key
from gtd_jax.running import compatibility
from gtd_jax.running.adapters import Adapter
from gtd_jax.running.collectors import Collector
from gtd_jax.running.options import Mode, Setting
from gtd_jax.running.probing import Probe
from gtd_jax.running.resolved_metrics import ResolvedMetric, Snapshot
from gtd_jax.tracing.dtypes import cast, dtypes_of
from gtd_jax.tracing.types import Array, Tree


class _Trial(NamedTuple):
    steps: Array
    episodes: Array
    rewards: Sum
    problem_state: Tree
    state: Tree


@dataclasses.dataclass(frozen=True)
class _FrozenReturn:
    adapter: Adapter
    collector: Collector
    episodes: int

    def __call__(self, snapshot: Snapshot) -> Array:
        problem = snapshot.problem
        adapter = self.adapter
        assert snapshot.traced_params is not None
        assert snapshot.bits is not None
        params = adapter.params(snapshot.traced_params)
        key = snapshot.bits[:2]

        def bits(step: Array | int) -> Array:
            """A stream of its own, so that the training's draws stay what they were."""
            return random_bits(key, step, 1, problem.bits_width)[:, 0]

        def step(old: _Trial) -> _Trial:
            (problem_state, t, ended), acted = self.collector.collect(
                problem, old.problem_state, bits(old.steps + 1), adapter, params, old.state
            )
            state = adapter.kept(old.state, adapter.update(params, acted, t))
            rewards = old.rewards.plus(t.reward)
            new = _Trial(old.steps + 1, old.episodes + ended, rewards, problem_state, state)
            return cast(new, dtypes_of(old))

        problem_state, example = self.collector.start(problem, bits(0))
        fresh = adapter.start(params, as_key(bits(0)[:2]), example, snapshot.state)
        state = cast(adapter.with_memory_of(fresh, snapshot.state), dtypes_of(snapshot.state))
        first = _Trial(jnp.int32(0), jnp.int32(0), Sum.zero(), problem_state, state)
        last = lax.while_loop(
            lambda trial: trial.episodes < self.episodes, step, cast(first, dtypes_of(first))
        )
        return last.rewards.total / self.episodes


def with_frozen_agent(metric: ResolvedMetric, probe: Probe, problem: Problem) -> ResolvedMetric:
    """Completes the metric for an agent on a problem, or refuses it."""
    adapter = probe.adapter
    if adapter.act is None:
        raise ValueError(f"frozen_return is for agents, and {adapter.name} cannot act")
    options = dict(metric.arguments)
    setting = Setting(dict(probe.traced_params), dict(adapter.static_params))
    mode: Mode = "greedy" if options["greedy"] else "exploring"
    frozen = compatibility.pair(adapter.algorithm, setting, problem, mode)
    if problem.time_limit is None:
        raise ValueError(
            f"frozen_return could take forever, since an episode of {problem.name} may never end. "
            "Give the problem a time_limit"
        )
    take = _FrozenReturn(frozen.adapter, frozen.collector, options["episodes"])
    return dataclasses.replace(metric, take=take, periodic=True)
