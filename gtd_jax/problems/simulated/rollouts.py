"""Held-out samples and Monte Carlo returns from a simulated problem."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gtd_jax.learner.sparse import Features
from gtd_jax.learner.transition import Transition
from gtd_jax.numerics.random_bits import random_bits
from gtd_jax.problems.acting import ACTION, ProblemState
from gtd_jax.problems.sampling import draw_from
from gtd_jax.problems.simulated.simulator import EnvState, SimulatedProblem
from gtd_jax.tracing.programs import jit_recent
from gtd_jax.tracing.types import Array, Bits

STREAMS = 100
NEGLIGIBLE = 1e-4  # a rollout stops once the product of its discounts is below this
# These are the first uint32 of a key. For a seed's key that is 0, so no run sees these samples.
_SAMPLE_KEYS, _ROLLOUT_KEYS, _START_KEYS = 1, 2, 3


class Samples(NamedTuple):
    """Steps under the behaviour policy, along a leading axis."""

    env_state: EnvState
    action: Array
    transition: Transition
    behaviour: Array
    target: Array


def _bits(problem: SimulatedProblem, purpose: int, number: Array, step: Array | int) -> Bits:
    key = jnp.stack([jnp.uint32(purpose), number.astype(jnp.uint32)])
    return random_bits(key, step, 1, problem.bits_width)[:, 0]


@jit_recent(1, 2)
def held_out(problem: SimulatedProblem, per_stream: int, gap: int) -> Samples:
    """Samples one step of every `gap`, at a varying phase, from each of `STREAMS` long runs."""

    def stream(number: Array) -> Samples:
        bits_of = functools.partial(_bits, problem, _SAMPLE_KEYS, number)

        def skip(step: Array, problem_state: ProblemState) -> ProblemState:
            return problem.behaviour_step(bits_of(step), problem_state).state

        def sample(problem_state: ProblemState, first_step: Array) -> tuple[ProblemState, Samples]:
            chosen = first_step + (number + first_step // gap) % gap
            problem_state = lax.fori_loop(first_step, chosen, skip, problem_state)
            bits = bits_of(chosen)
            behaviour, target = problem.policies(problem_state.env_state)
            action = draw_from(behaviour, bits[ACTION])
            step = problem.behaviour_step(bits, problem_state._replace(action=action))
            row = Samples(problem_state.env_state, action, step.transition, behaviour, target)
            return lax.fori_loop(chosen + 1, first_step + gap, skip, step.state), row

        start = problem.init_state(bits_of(0))
        return lax.scan(sample, start, 1 + gap * jnp.arange(per_stream))[1]

    samples = jax.vmap(stream)(jnp.arange(STREAMS))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), samples)


@jit_recent(3)
def returns(
    problem: SimulatedProblem, env_states: EnvState, actions: Array, repeats: int, horizon: int
) -> tuple[Array, Array]:
    """Estimates the target policy's mean return from each of m environment states.

    Where `actions` are not negative, they are taken first. Time limits do not stop a rollout.

    Returns:
        The [m] mean returns, and the mean product of discounts left when the rollouts stopped.
    """

    def rollout(number: Array, env_state: EnvState, first_action: Array) -> tuple[Array, Array]:
        def step(
            state: tuple[Array, EnvState, Array, Array],
        ) -> tuple[Array, EnvState, Array, Array]:
            count, env_state, total, weight = state
            bits = _bits(problem, _ROLLOUT_KEYS, number, count)
            action = draw_from(problem.policies(env_state)[1], bits[ACTION])
            action = jnp.where((count == 0) & (first_action >= 0), first_action, action)
            outcome = problem.env_step(bits, env_state, action)
            return (
                count + 1,
                outcome.env_state,
                total + weight * outcome.reward,
                weight * outcome.discount,
            )

        start = jnp.int32(0), env_state, jnp.zeros(()), jnp.ones(())
        return lax.while_loop(
            lambda carry: (carry[0] < horizon) & (carry[3] > NEGLIGIBLE), step, start
        )[2:]

    numbers = jnp.arange(len(actions) * repeats).reshape(-1, repeats)
    totals, discounts_left = jax.vmap(jax.vmap(rollout, (0, None, None)))(
        numbers, env_states, actions
    )
    return totals.mean(axis=1), discounts_left.mean()


@jit_recent(1, 2)
def mean_start_features(problem: SimulatedProblem, starts: int, size: int) -> Array:
    """The target policy's features at an episode's start, averaged over sampled starts."""

    def add(number: Array, total: Array) -> Features:
        env_state = problem.env_reset(_bits(problem, _START_KEYS, jnp.asarray(number), 0))
        phi = problem.encoder.observe(problem.features_at(env_state))
        return total + (problem.policies(env_state)[1] @ phi if problem.values == "action" else phi)

    return lax.fori_loop(0, starts, add, jnp.zeros(size)) / starts
