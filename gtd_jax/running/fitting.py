"""Fits an algorithm to a problem and makes a run's spec of it, or says why it does not apply."""

import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp

from gtd_jax.checks import inputs
from gtd_jax.checks.inputs import noting
from gtd_jax.checks.machine import fits_memory
from gtd_jax.control.actor_critic import ActorCritic
from gtd_jax.control.agent import Agent, takes_keyword
from gtd_jax.control.value_agent import is_custom_agent
from gtd_jax.learner.algorithm import Algorithm, DoesNotApply, LearnerState
from gtd_jax.learner.encoder import NetworkEncoder, RawEncoder
from gtd_jax.learner.horde import Horde, gated, horde
from gtd_jax.learner.spaces import Box
from gtd_jax.learner.state import State
from gtd_jax.problems.acting import Interactive
from gtd_jax.problems.finite.mdp import FiniteProblem
from gtd_jax.problems.grid import Family
from gtd_jax.problems.logged.replay import LoggedProblem
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.streams.stream import Stream
from gtd_jax.running import interaction, resolved_metrics
from gtd_jax.running.options import Options, Setting
from gtd_jax.running.probing import Compatibility, probe
from gtd_jax.running.resolved_metrics import ResolvedMetric, Snapshot, theta_of, value_function
from gtd_jax.running.spec import RunSpec
from gtd_jax.tracing.fingerprints import fingerprint
from gtd_jax.tracing.types import Array, Flag


def read_problem(problem: object) -> Problem:
    """Checks that this is one problem, and returns it as the caller's functions now define it."""
    if isinstance(problem, Family):
        raise ValueError(f"{problem!r} needs a sweep's seeds; choose one, as in .member(0)")
    if not isinstance(problem, Problem):
        raise ValueError(f"problem must be one problem from gtd.problems, got {problem!r}")
    return problem.current()


def encoded_for(algorithm: Algorithm, problem: Problem) -> Problem:
    """The problem with the encoder that the algorithm needs."""
    if problem.predictions:
        return problem
    if is_custom_agent(algorithm) and (
        algorithm.predict is not None or cast(Agent, algorithm).off_policy
    ):
        reason = f"that needs the gradients of the values, which {algorithm.name} does not give"
        encoded = problem.with_encoder(RawEncoder, by_action=algorithm.values != "state")
        return encoded.without_errors(dict.fromkeys(["rmspbe", "neu"], reason))
    if algorithm.network:
        return problem.with_encoder(NetworkEncoder, by_action=algorithm.values == "action")
    return problem


def fit(algorithm: Algorithm, setting: Setting, problem: Problem) -> Compatibility:
    """Adapts an algorithm to a problem's structure, or refuses the pair."""
    refusal = f"{algorithm.name} does not apply to {problem.name}"
    if isinstance(interaction.actions_of(problem), Box) and not is_custom_agent(algorithm):
        raise DoesNotApply(
            f"{refusal}, whose actions are continuous. Use gtd.actor_critic or gtd.deep.stream_ac"
        )
    if algorithm.values not in ("both", problem.values):
        advice = ". Make features for each action with gtd.features.per_action or one_hot(S, A)"
        advice *= algorithm.values == "action"
        raise DoesNotApply(
            f"{refusal}: it learns {algorithm.values} values, "
            f"and the problem's features are for {problem.values} values{advice}"
        )
    if isinstance(algorithm, Agent):
        algorithm = _fitted_agent(algorithm, problem, refusal)
    elif isinstance(algorithm, Horde):
        if not problem.predictions:
            raise DoesNotApply(f"{refusal}: a horde needs a problem with many predictions")
    elif problem.predictions:
        algorithm = horde(algorithm)
    elif getattr(problem, "active", None) is not None:
        algorithm = gated(algorithm)
    return probe(
        RunSpec(algorithm, tuple(sorted(setting.static_params.items()))),
        problem,
        setting.traced_params,
    )


def _fitted_agent(agent: Agent, problem: Problem, refusal: str) -> Agent:
    if isinstance(problem, LoggedProblem) and (agent.off_policy or isinstance(agent, ActorCritic)):
        if problem.rows.behaviour_prob is None:
            raise DoesNotApply(f"{refusal}: it needs the log's behaviour_prob, for its ratios")
        return dataclasses.replace(agent, off_policy=True)
    if problem.predictions or not isinstance(problem, Interactive):
        raise DoesNotApply(f"{refusal}: an agent needs an environment with one reward to act in")
    if problem.masks_actions and not takes_keyword(agent.act, "available"):
        raise DoesNotApply(
            f"{refusal}, which does not allow every action in every state: its act must take "
            "the keyword `available`"
        )
    return agent.fitted(problem.encoder)


def check_meaning(compatibility: Compatibility, problem: Problem) -> None:
    """Refuses a pairing that would run, but silently learn something else."""
    algorithm = compatibility.spec.algorithm
    refusal = f"{algorithm.name} does not apply to {problem.name}"
    if algorithm.differential and problem.differential is False:
        raise DoesNotApply(
            f"{refusal}: it is for average-reward problems, which have discount 1 and never end"
        )
    if problem.differential and not (algorithm.differential or compatibility.spec.is_agent):
        raise DoesNotApply(
            f"{refusal}: with discount 1 and no end, it is an average-reward problem. Use "
            "gtd.differential_td or gtd.differential_gq, or lower the discount"
        )
    if problem.no_values and not compatibility.spec.is_agent:
        raise DoesNotApply(f"{refusal}: {problem.no_values}")
    if _holds(problem.off_policy) and not (compatibility.reads_policy or algorithm.ignores_policy):
        raise DoesNotApply(
            f"{refusal}, which is off-policy: its update reads none of rho, target_prob and "
            "behaviour_prob, so it would learn the behaviour's values. If that is intended, "
            "build it with ignores_policy=True"
        )
    learns = bool(compatibility.fields_read)
    if _holds(problem.varied_interest) and learns and not compatibility.reads("interest"):
        raise DoesNotApply(f"{refusal}: it would ignore the problem's interest, which gtd.etd uses")


def _holds(fact: Flag) -> bool:
    return not isinstance(fact, jax.core.Tracer) and bool(fact)


def _has_no_policy(problem: Problem) -> bool:
    """Whether its factory took both policies to be uniformly random, for lack of any."""
    given = problem.recipe.arguments if problem.recipe else {}
    return all(given.get(name, "") is None for name in ("behaviour", "target"))


def _is_costly(name: str, compatibility: Compatibility, problem: Problem) -> bool:
    """Whether an error or the start value is costly. Refuses one that the run cannot give."""
    if name != "value":
        problem.require(name)
        if compatibility.spec.acts and _has_no_policy(problem):
            raise ValueError(
                f"{name} compares an agent's values with those of the problem's target policy, "
                f"but {problem.name} was given none. Pass it target=, such as an optimal policy"
            )
    algorithm = compatibility.spec.algorithm
    predict, weights = value_function(algorithm, compatibility.state)
    if isinstance(problem, Interactive) and isinstance(problem.encoder, RawEncoder):
        inputs.shaped(
            f"the result of the predict of {algorithm.name}",
            jax.eval_shape(predict, weights, compatibility.example),
            (cast(int, problem.actions) if problem.values == "action" else 1,),
            advice=". An agent that predicts the values of states needs values='state'",
        )
    return problem.evaluator().is_costly(name, weights)


def _has_objective(algorithm: Algorithm, problem: Problem) -> bool:
    finite = isinstance(problem, FiniteProblem) and not problem.differential
    return finite and isinstance(algorithm, ActorCritic)


def _check_objective(algorithm: Algorithm, problem: Problem) -> None:
    """Refuses the metric "objective" where it has no meaning, or would not fit in memory."""
    if not _has_objective(algorithm, problem):
        raise ValueError(
            "the metric 'objective' needs an actor-critic, on a finite problem that is discounted "
            "or ends"
        )
    states = len(cast(FiniteProblem, problem).start)
    fits_memory(32 * states**2, f"the objective over {states:,} states", "Choose another metric")


def _default_metrics(spec: RunSpec, problem: Problem) -> tuple[str, ...]:
    if spec.acts:
        return "episode_return", "episode_length"
    if not spec.is_agent:
        return problem.default_metrics
    if _has_objective(spec.algorithm, problem):
        return ("objective",)
    return () if spec.algorithm.predict is None else ("value",)


def make_spec(compatibility: Compatibility, problem: Problem, options: Options) -> RunSpec:
    """Adds to a fitted spec what is measured, and when."""
    spec = compatibility.spec
    ends = problem.time_limit is not None if spec.acts else problem.episodic
    if options.episodes is not None and not ends:
        raise ValueError(
            f"episodes={options.episodes!r} could take forever, since an episode of "
            f"{problem.name} may never end. Pass steps, or give the problem a time_limit"
        )
    if isinstance(problem, Stream) and (options.steps or 0) > problem.steps:
        raise ValueError(
            f"steps={options.steps:,} is more than the {problem.steps:,} of this stream. Pass "
            f"steps={problem.steps} for one pass, or episodes= for several"
        )

    def take(
        metric: ResolvedMetric, problem: Problem, state: LearnerState, step: Array, *update: Any
    ) -> Array:
        arguments = (spec.params(update[0]), state, update[1]) if update else None
        return metric.take(Snapshot(problem, spec.algorithm, state, None, None, step, arguments))

    def traced(metric: ResolvedMetric) -> ResolvedMetric:
        """Adds the metric's shape, and the fingerprint of the caller's function."""
        # A function of θ alone must have one fingerprint for every learner.
        state = compatibility.state
        if not (metric.of_state or metric.of_transition):
            state = State(theta_of(spec.algorithm, state, f"the metric {metric.name!r}"))
        call: tuple[Any, ...] = (
            functools.partial(take, metric),
            compatibility.problem,
            state,
            jax.ShapeDtypeStruct((), jnp.int32),
            *(compatibility.traced_params, compatibility.transition) * metric.of_transition,
        )
        with noting(f"This happened in the metric {metric.name!r}, on {spec.algorithm.name}."):
            shape = jax.eval_shape(*call).shape
        if len(shape) > 1:
            raise ValueError(
                f"the metric {metric.name!r} must return a scalar or a vector, got shape {shape}"
            )
        code = "" if metric.built_in else fingerprint(*call)
        return dataclasses.replace(metric, shape=shape, code=code)

    def completed(metric: ResolvedMetric) -> ResolvedMetric:
        if metric.of_episodes and not spec.acts:
            raise ValueError(
                f"the metric {metric.name!r} is for agents that act: the episodes that "
                f"{spec.algorithm.name} learns from belong to the behaviour policy"
            )
        if metric.built_in == "average_reward" and not hasattr(
            compatibility.state, "average_reward"
        ):
            raise ValueError(f"{spec.algorithm.name} has no state.average_reward to measure")
        if metric.of_transition and metric.built_in:
            if not isinstance(problem, Stream):
                raise ValueError(f"the metric {metric.built_in!r} needs a problem from from_stream")
            return dataclasses.replace(
                metric, shape=() if metric.squared else problem.returns.shape[1:]
            )
        costly = metric.of_values and _is_costly(metric.built_in, compatibility, problem)
        if metric.built_in == "objective":
            _check_objective(spec.algorithm, problem)
            costly = True
        periodic = costly if options.errors_at == "auto" else options.errors_at == "curve_points"
        if metric.built_in in ("", "weights"):
            metric = traced(metric)
        return dataclasses.replace(metric, periodic=periodic and not metric.of_transition)

    default = _default_metrics(spec, problem)
    if spec.algorithm.differential:
        rate = ["average_reward"] * hasattr(compatibility.state, "average_reward")
        default = (*(name for name in default if name not in dict(problem.missing_errors)), *rate)
    metrics = resolved_metrics.resolve(default if options.metrics is None else options.metrics)
    return dataclasses.replace(
        spec,
        metrics=tuple(map(completed, metrics)),
        by_episode=options.episodes is not None,
        curves=options.points > 0,
    )
