"""Pairs an algorithm with a problem, or says why it does not apply.

This and `adapters` are the only places that ask what kind of algorithm a run has.
"""

import jax

from gtd_jax.control.actor_critic import ActorCritic
from gtd_jax.control.agent import Agent, takes_keyword
from gtd_jax.control.rollouts.agent import RolloutAgent
from gtd_jax.control.value_agent import ValueAgent
from gtd_jax.learner.algorithm import Algorithm, DoesNotApply
from gtd_jax.learner.encoder import LinearEncoder, NetworkEncoder, RawEncoder
from gtd_jax.learner.horde import Horde, horde
from gtd_jax.learner.observations import ROWS_OR_IMAGE
from gtd_jax.learner.spaces import Box
from gtd_jax.problems.acting import Interactive
from gtd_jax.problems.grid import Family
from gtd_jax.problems.logged.replay import LoggedProblem
from gtd_jax.problems.problem import Problem
from gtd_jax.problems.simulated.simulator import SimulatedProblem
from gtd_jax.problems.streams.stream import Stream
from gtd_jax.running.collectors import ByAgent, Collector, ForLearner, ForOffPolicyAgent, actions_of
from gtd_jax.running.options import Mode, Setting
from gtd_jax.running.probing import POLICY_FIELDS, Probe, probe
from gtd_jax.tracing.types import Flag


def read_problem(problem: object) -> Problem:
    """Checks that this is one problem, and returns it as the caller's functions now define it."""
    if isinstance(problem, Family):
        raise ValueError(f"{problem!r} needs a sweep's seeds; choose one, as in .member(0)")
    if not isinstance(problem, Problem):
        raise ValueError(f"problem must be one problem from gtd.problems, got {problem!r}")
    return problem.current()


def _reads_raw_features(algorithm: Algorithm) -> bool:
    """Whether it is an agent that makes of an observation what it likes."""
    return isinstance(algorithm, Agent) and not isinstance(algorithm, ValueAgent)


def _can_watch(agent: Agent) -> bool:
    """Whether it can learn from the actions of another policy."""
    return agent.off_policy or isinstance(agent, ActorCritic)


def encoded_for(algorithm: Algorithm, problem: Problem) -> Problem:
    """The problem with the encoder that the algorithm needs."""
    needs_environment = isinstance(algorithm, Agent) and not _can_watch(algorithm)
    if needs_environment and not isinstance(problem, Interactive):
        return problem  # which `pair` refuses
    if problem.predictions:
        if not algorithm.network or isinstance(algorithm, Agent):
            return problem
        if not isinstance(problem, Stream):
            raise _refusal(
                algorithm, problem, ": a network makes many predictions only on a stream"
            )
    if isinstance(algorithm, Agent) and _reads_raw_features(algorithm):
        if algorithm.predict is None and not algorithm.off_policy:
            return problem
        reason = f"that needs the gradients of the values, which {algorithm.name} does not give"
        encoded = problem.with_encoder(RawEncoder, by_action=algorithm.values != "state")
        return encoded.without_errors(dict.fromkeys(["rmspbe", "neu"], reason))
    if algorithm.network:
        return problem.with_encoder(NetworkEncoder, by_action=algorithm.values == "action")
    return problem.with_encoder(RawEncoder) if algorithm.has_own_predict else problem


def pair(
    algorithm: Algorithm, setting: Setting, problem: Problem, mode: Mode = "learning"
) -> Probe:
    """Adapts an algorithm to the structure of a problem from `encoded_for`, or refuses the pair."""
    if isinstance(actions_of(problem), Box) and not _reads_raw_features(algorithm):
        advice = "Use gtd.actor_critic, gtd.deep.stream_ac or gtd.deep.ppo"
        raise _refusal(algorithm, problem, f", whose actions are continuous. {advice}")
    collector = _collector(algorithm, problem, mode)
    if algorithm.values not in ("both", problem.values):
        advice = ". Make features for each action with gtd.features.per_action or one_hot(S, A)"
        raise _refusal(
            algorithm,
            problem,
            f": it learns {algorithm.values} values, and the problem's features are for "
            f"{problem.values} values{advice if algorithm.values == 'action' else ''}",
        )
    if isinstance(algorithm, Horde) and not problem.predictions:
        raise _refusal(algorithm, problem, ": a horde needs a problem with many predictions")
    _refuse_guess(algorithm, problem)
    if problem.predictions and not isinstance(algorithm, Horde):
        algorithm = horde(algorithm)
    return probe(algorithm, setting, collector, problem, mode)


def _refusal(algorithm: Algorithm, problem: Problem, cause: str) -> DoesNotApply:
    return DoesNotApply(f"{algorithm.name} does not apply to {problem.name}{cause}")


def _collector(algorithm: Algorithm, problem: Problem, mode: Mode) -> Collector:
    if not isinstance(algorithm, Agent):
        raw = isinstance(problem.encoder, RawEncoder)  # so that its own predict is scored
        return ForLearner(encoder=(LinearEncoder if raw else RawEncoder)(problem.encoder.image))
    learns = mode == "learning"
    if learns and _can_watch(algorithm) and isinstance(problem, LoggedProblem):
        if problem.rows.behaviour_prob is None:
            raise _refusal(
                algorithm, problem, ": it needs the log's behaviour_prob, for its ratios"
            )
        return ForOffPolicyAgent()
    if problem.predictions or not isinstance(problem, Interactive):
        cause = ": an agent needs an environment with one reward to act in"
        raise _refusal(algorithm, problem, cause)
    if problem.masks_actions and not takes_keyword(algorithm.act, "available"):
        raise _refusal(
            algorithm,
            problem,
            ", which does not allow every action in every state: its act must take the keyword "
            "`available`",
        )
    if not learns:  # the first episodes to end among many copies would be the shortest
        return ByAgent()
    return ForOffPolicyAgent() if algorithm.off_policy else ByAgent(envs=algorithm.envs)


def _refuse_guess(algorithm: Algorithm, problem: Problem) -> None:
    """Refuses features that have two meanings for this algorithm."""
    if not isinstance(problem, LoggedProblem | SimulatedProblem):
        return
    doubt = problem.meaning.doubt
    needs_rows = algorithm.network is None and algorithm.values == "action"
    if doubt == "rows" and not (needs_rows or _reads_raw_features(algorithm)):
        raise ValueError(f"for {algorithm.name}, the result of features {ROWS_OR_IMAGE}")
    if isinstance(algorithm, ActorCritic):
        linear = algorithm.is_linear_in_observation
    elif isinstance(algorithm, RolloutAgent):
        linear = algorithm.is_linear
    else:
        linear = algorithm.is_linear and not _reads_raw_features(algorithm)
    if doubt == "number" and linear:
        raise ValueError(
            f"each observation is one whole number, and {algorithm.name} would be linear in it. If "
            "it numbers one of S states, pass features=gtd.features.state_aggregation(range(S)). "
            "If it is a quantity, pass features=lambda x: jnp.ravel(1.0 * x)"
        )


def check_meaning(found: Probe, problem: Problem) -> None:
    """Refuses a pairing that would run, but silently learn something else."""
    algorithm = found.adapter.algorithm
    if algorithm.differential and problem.differential is False:
        cause = ": it is for average-reward problems, which have discount 1 and never end"
        raise _refusal(algorithm, problem, cause)
    if _holds(problem.varied_interest) and found.fields_read and not found.reads("interest"):
        cause = ": it would ignore the problem's interest, which gtd.etd uses"
        raise _refusal(algorithm, problem, cause)
    if not found.collector.follows_target:
        return
    if problem.differential and not algorithm.differential:
        raise _refusal(
            algorithm,
            problem,
            ": with discount 1 and no end, it is an average-reward problem. Use "
            "gtd.differential_td or gtd.differential_gq, or lower the discount",
        )
    if problem.no_values:
        raise _refusal(algorithm, problem, f": {problem.no_values}")
    reads_policy = problem.values == "action" or found.reads(*POLICY_FIELDS)
    if _holds(problem.off_policy) and not (reads_policy or algorithm.ignores_policy):
        raise _refusal(
            algorithm,
            problem,
            ", which is off-policy: its update reads none of rho, target_prob and behaviour_prob, "
            "so it would learn the behaviour's values. If that is intended, build it with "
            "ignores_policy=True",
        )


def _holds(fact: Flag) -> bool:
    return not isinstance(fact, jax.core.Tracer) and bool(fact)
