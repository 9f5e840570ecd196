import pytest

import gtd_jax as gtd
from experiments import plain, workloads
from tests.helpers import needs_gymnax


@needs_gymnax
@pytest.mark.slow
def test_the_benchmarks_plain_agent_follows_its_schedule():
    def outcome(epsilon_start):
        agent = gtd.deep.q_lambda(gtd.networks.linear())
        hyper = {"alpha": [0.01], "epsilon_start": [epsilon_start]}
        return plain.plain(workloads.control("", agent, "CartPole-v1", hyper, 1, 50))().item()

    assert outcome(1.0) != outcome(0.0)
