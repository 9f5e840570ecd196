"""How a run gets its experience: under the problem's behaviour policy, or by an agent's actions."""

from typing import Any, cast

import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.control.agent import Agent, takes_keyword
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.sparse import Features, densify
from gtd_jax.learner.starting import first_state
from gtd_jax.learner.transition import Transition
from gtd_jax.problems.acting import ACTION, NEXT_ACTION, Interactive, ProblemState
from gtd_jax.problems.logged.replay import LoggedProblem
from gtd_jax.problems.problem import Problem, Step
from gtd_jax.problems.sampling import as_key
from gtd_jax.running.spec import RunSpec, TracedParams
from gtd_jax.tracing.closures import call_with_copies
from gtd_jax.tracing.types import Array, Bits, Tree

_FOR_AGENTS = "phi", "reward", "discount", "next_phi", "truncated", "behaviour_prob", "interest"


def start_problem(spec: RunSpec, problem: Problem, bits: Bits) -> tuple[Any, Any]:
    """Returns the problem's first state, and the example that `start_algorithm` needs.

    That is the first observation for an agent, a transition for a seeded learner, and else None.
    """
    if spec.acts:
        environment = cast(Interactive, problem)
        first = environment.start_episode(bits)
        return first, _observe(spec, environment, first.env_state)
    state = problem.init_state(bits)
    if not (spec.is_agent or spec.algorithm.seeded):
        return state, None
    t = _follow_behaviour(spec, problem, bits, state).transition
    return state, t.phi if spec.is_agent else t


def start_algorithm(
    spec: RunSpec,
    traced_params: TracedParams,
    bits: Bits,
    example: Any,
    weights: Tree,
    actions: int | Box | None,
    theta: Tree = None,
) -> Any:
    """Returns the algorithm's first state.

    Args:
        spec: The run.
        traced_params: Its hyper-parameters.
        bits: Those of step 0.
        example: From `start_problem`.
        weights: The problem's initial weights.
        actions: How many the problem has, for an agent.
        theta: The algorithm's own weights, to start from in place of the problem's.
    """
    algorithm, params, key = spec.algorithm, spec.params(traced_params), as_key(bits[:2])
    if not isinstance(algorithm, Agent):
        return call_with_copies(first_state, algorithm, params, key, example, weights, theta)
    positional, keywords = [params, key, example], dict[str, Any]()
    if takes_keyword(algorithm.start, "actions"):
        keywords["actions"] = actions
    else:
        positional.append(actions)
    if takes_keyword(algorithm.start, "weights"):
        keywords["weights"] = jnp.asarray(weights) if theta is None else theta
    return call_with_copies(algorithm.start, *positional, **keywords)


def actions_of(problem: Problem) -> int | Box | None:
    """Returns how many actions a problem has, or their `Box`."""
    return problem.actions if isinstance(problem, Interactive | LoggedProblem) else None


def sample(
    spec: RunSpec,
    problem: Problem,
    traced_params: TracedParams,
    state: Tree,
    bits: Bits,
    problem_state: Any,
) -> tuple[Step, Any]:
    """Returns one step in the problem, and the state, which an agent's `act` may change."""
    if not spec.acts:
        return _follow_behaviour(spec, problem, bits, problem_state), state
    environment, env_state = cast(Interactive, problem), cast(ProblemState, problem_state).env_state
    observation, available = (
        _observe(spec, environment, env_state),
        environment.available_at(env_state),
    )
    action, state = act(
        spec, traced_params, state, bits, observation, available, environment.actions
    )
    # An action out of range is reported by the check for divergence, and must not reach the tables.
    count = environment.actions
    allowed = action if isinstance(count, Box) else jnp.clip(action, 0, count - 1)
    problem_state, outcome, ended = environment.take_action(bits, problem_state, allowed)
    transition = Transition(
        phi=observation,
        action=action,
        reward=outcome.reward,
        discount=outcome.discount,
        next_phi=_observe(spec, environment, outcome.env_state),
        truncated=outcome.truncated,
        interest=environment.interest_at(env_state) if spec.custom_agent else None,
        available=available,
        next_available=environment.available_at(outcome.env_state),
    )
    return Step(problem_state, transition, ended), state


def act(
    spec: RunSpec,
    traced_params: TracedParams,
    state: Tree,
    bits: Bits,
    observation: Tree,
    available: Array | None,
    actions: int | Box | None,
) -> tuple[Array, Any]:
    """Asks the agent for an action, with the random bits of a step."""
    agent, params = cast(Agent, spec.algorithm), spec.params(traced_params)
    mask = {} if available is None else {"available": available}
    pair = call_with_copies(
        agent.choose, params, state, bits[ACTION : NEXT_ACTION + 1], observation, **mask
    )
    if not (isinstance(pair, tuple) and len(pair) == 2):
        raise ValueError(f"the act of {agent.name} must return a pair, (action, state)")
    action = jnp.asarray(pair[0]) if isinstance(pair[0], int | float) else pair[0]
    if isinstance(actions, Box):
        vector = jnp.atleast_1d(jnp.asarray(action, float))
        return inputs.shaped(f"the action of {agent.name}", vector, actions.shape), pair[1]
    if getattr(action, "size", 0) != 1 or action.dtype.kind not in "biu":
        raise ValueError(
            f"the act of {agent.name} must return (action, state), with one integer for the "
            f"action, but its action is {action!r}"
        )
    return action.astype(jnp.int32).reshape(()), pair[1]


def _follow_behaviour(spec: RunSpec, problem: Problem, bits: Bits, problem_state: Any) -> Step:
    step = problem.behaviour_step(bits, problem_state)
    if spec.is_agent:  # the problem's target policy is none of its business
        fields: dict[str, Any] = {name: step.transition.given.get(name) for name in _FOR_AGENTS}
        if isinstance(problem, Interactive):
            fields["available"] = problem.available_at(problem_state.env_state)
        action = problem.behaviour_action(bits, problem_state)
        step = step._replace(transition=Transition(**fields | {"action": action}))
    return densify(step) if spec.dense else step


def _observe(spec: RunSpec, environment: Interactive, env_state: Tree) -> Features:
    features = environment.features_at(env_state)
    return densify(features) if spec.dense else features
