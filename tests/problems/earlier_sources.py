"""The problems behind `earlier_problems.json`, which holds their records from release 0.2.0."""

import jax
import jax.numpy as jnp
import numpy as np

from gtd_jax import problems
from tests.results.format_1_sources import Line

STAGE = np.tile([0, 1], 10)


def leaning(x):
    return jnp.array([0.25, 0.75])


def log(observations=STAGE, filler=2, features=None, target=leaning, **changes):
    columns = {
        "observations": observations,
        "next_observations": np.where(STAGE, filler, observations[1]),
    }
    columns |= {"actions": np.arange(20) // 3 % 2, "rewards": STAGE, "terminated": STAGE}
    options = {"behaviour_prob": 0.5, "discount": 0.5, "features": features, "target": target}
    return problems.from_log(**columns | options | changes)


def line(env=None, **changes):
    return problems.from_environment(env or Line(), **{"discount": 0.5} | changes)


class Counter(Line):
    def reset(self, key):
        return 0, jax.random.randint(key, (), 0, 2)

    def step(self, key, count, action):
        return count + 1, count + 1, 1.0, count == 2, False


SOURCES = {
    "log with tables": lambda: log(features=np.eye(3), target=[[0.25, 0.75]] * 3),
    "log with a filler outside its table": lambda: log(filler=-1, features=np.eye(2)),
    "log of floats": lambda: log(STAGE + 0.5, -999.0),
    "log of uint8": lambda: log(np.uint8(STAGE)),
    "log with NumPy features": lambda: log(features=lambda x: np.tri(3, dtype=int)[int(x)]),
    "log with a NumPy target": lambda: log(target=lambda x: np.full((3, 2), 0.5)[int(x)]),
    "line": line,
    "line with a target": lambda: line(target=leaning, samples=100, rollouts_per_state=1),
    "counter": lambda: line(Counter()),
    "walk": problems.random_walk,
    "differential": problems.differential_counterexample,
    "two predictions": lambda: problems.many_predictions([problems.random_walk()] * 2),
    "gymnax": lambda: problems.from_gymnax("DiscountingChain-bsuite", discount=0.5),
}
