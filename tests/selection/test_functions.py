"""A result only names a function that was a hyper-parameter, so no other may take its place."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import gtd_jax as gtd
from tests.helpers import sweep

WALK = gtd.problems.random_walk()
LEFT = lambda key: jax.random.randint(key, (), 0, 1)  # noqa: E731
RIGHT = lambda key: jax.random.randint(key, (), 1, 2)  # noqa: E731


def at_random(key):
    return jax.random.randint(key, (), 0, 2)


def agent_with(default):
    class Params(NamedTuple):
        alpha: float = 0.1
        choose: Callable = default

    return gtd.Agent(
        "chooser",
        Params,
        start=lambda params, key, x, actions: jnp.zeros(()),
        act=lambda params, state, key, x: (params.choose(key), state),
        update=lambda params, state, t: state + params.alpha * t.action,
    )


def again(how, agent, result):
    if how == "rerun":
        return gtd.rerun(result, agent, WALK, progress=False)
    return gtd.evaluate(agent, result, WALK, steps=30, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["rerun", "evaluate"])
@pytest.mark.parametrize("hyper", [{"choose": RIGHT}, [{"choose": RIGHT}]], ids=["fixed", "listed"])
def test_only_the_function_that_was_swept_is_accepted(hyper, how):
    result = sweep(agent_with(at_random), WALK, hyper, seeds=1, steps=30, keep_state=True)
    with pytest.raises(ValueError, match="function <lambda> as choose"):
        again(how, agent_with(at_random), result)
    with pytest.raises(ValueError, match=r"not the algorithm|nothing shows"):
        again(how, agent_with(LEFT), result)
    assert again(how, agent_with(RIGHT), result).episode_return_mean.item() == 1
