"""Nothing shows what a host callback computes, so no cache and no record vouches for one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtd_jax as gtd
from tests.helpers import one_state, run, sweep, user_algorithm

pytestmark = pytest.mark.filterwarnings("ignore:this sweep runs on XLA")
HYPER, BRIEF = {"alpha": 0.5}, {"steps": 1, "metrics": "value"}


@pytest.fixture
def notebook():
    return {"function": lambda x: x}


def on_host(notebook, x):
    shape = jax.ShapeDtypeStruct((), jnp.float32)
    return jax.pure_callback(notebook["function"], shape, x, vmap_method="sequential")


def test_a_redefined_callback_is_called_in_a_rule_and_in_a_metric(notebook):
    rule = user_algorithm(lambda delta: on_host(notebook, delta))
    metric = {"mine": lambda problem, theta: on_host(notebook, theta[0])}
    found = []
    for function in notebook["function"], lambda x: 3 * x:
        notebook["function"] = function
        found.append(sweep(rule, one_state(), HYPER, seeds=1, **BRIEF).value_final.item())
        found.append(run(gtd.td, HYPER, one_state(), steps=1, metrics=metric).final["mine"])
    assert found == [0.5, 0.5, 1.5, 1.5]


def test_a_checkpoint_needs_a_version_and_refuses_another(notebook, tmp_path):
    rule = user_algorithm(lambda delta: on_host(notebook, delta))

    def saved(**version):
        return sweep(rule, one_state(), HYPER, seeds=1, checkpoint=tmp_path, **BRIEF, **version)

    with pytest.raises(ValueError, match='Pass version="1"'):
        saved()
    assert saved(version="1").identical(saved(version="1"))
    with pytest.raises(ValueError, match="version"):
        saved(version="2")


def test_rerun_and_merge_go_by_the_numbers(notebook, tmp_path):
    rule = user_algorithm(lambda delta: on_host(notebook, delta))
    gtd.save(sweep(rule, one_state(), HYPER, seeds=1, **BRIEF), tmp_path / "first.nc")
    first = gtd.load(tmp_path / "first.nc")
    second = gtd.rerun(first, rule, one_state(), progress=False)
    with pytest.raises(ValueError, match="nothing shows"):
        gtd.merge([first, second])
    both = sweep(rule, one_state(), HYPER, seeds=2, **BRIEF)
    assert gtd.merge([first, both]).sizes["seed"] == 2
    notebook["function"] = lambda x: 3 * x
    with pytest.raises(ValueError, match="does not repeat"):
        gtd.rerun(first, rule, one_state(), progress=False)


def test_an_environment_and_its_estimates_follow_a_redefined_callback(notebook):
    class Prize:
        num_actions = 1

        def reset(self, key):
            return 0.0, jnp.ones(1)

        def step(self, key, state, action):
            return state, jnp.ones(1), on_host(notebook, state + 1), True, False

    problem = gtd.problems.from_environment(Prize(), discount=0.9, target=lambda x: [1], samples=9)
    found = []
    for function in notebook["function"], lambda x: 3 * x:
        notebook["function"] = function
        result = sweep(gtd.td, problem, HYPER, seeds=1, steps=1, metrics=["value", "rmsve"])
        found += [result.value_final.item(), result.rmsve[0, 0].item()]
    np.testing.assert_allclose(found, [0.5, 1, 1.5, 3], rtol=1e-5)
