"""Off-policy evaluation from a log of FrozenLake, against the exact answer."""

from collections.abc import Sequence

import gymnasium
import numpy as np
import pandas as pd

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import stats

DISCOUNT = 0.95
GOOD_ACTIONS = [0, 3, 0, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
TARGET, BEHAVIOUR = (
    np.eye(4)[GOOD_ACTIONS] * (1 - epsilon) + epsilon / 4 for epsilon in (0.1, 0.5)
)
COLUMNS = "observations actions rewards next_observations terminated truncated behaviour_prob"


def record(steps: int) -> pd.DataFrame:
    """A log from Gymnasium itself. `pd.read_csv` would give the same table."""
    env, generator, rows = gymnasium.make("FrozenLake-v1"), np.random.default_rng(0), []
    state, _ = env.reset(seed=0)
    for draw in generator.uniform(size=steps):
        action = int(BEHAVIOUR[state].cumsum()[:-1].searchsorted(draw))
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append(
            (state, action, reward, following, terminated, truncated, BEHAVIOUR[state, action])
        )
        state = env.reset()[0] if terminated or truncated else following
    return pd.DataFrame(rows, columns=COLUMNS.split())


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("frozen_lake", "Off-policy evaluation from a FrozenLake log", argv)
    sizes, seeds = ([2000], 10) if report.quick else ([10**4, 10**5, 10**6], 100)
    exact, logged = (
        gtd.problems.from_gymnasium("FrozenLake-v1", discount=DISCOUNT, target=policy).start_value
        for policy in (TARGET, BEHAVIOUR)
    )
    report.text(
        f"""The target policy is ε-greedy around a good policy with ε = 0.1, and the log comes from
        ε = 0.5; γ = {DISCOUNT}, with tabular state values. The target's exact value is
        {stats.text(exact)},
        and the behaviour's is {stats.text(logged)}. Each of {seeds} seeds resamples
        the episodes that are not held out; the 95% interval is their spread. LSTD makes one pass.
        TD and TDRC take two million steps at α = 0.002, whose noise widens the interval."""
    )
    log, rows = record(max(sizes)), []
    figure, (ax,) = panels([""])
    for shift, algorithm in enumerate([gtd.lstd, gtd.td, gtd.tdrc]):
        found = []
        for size in sizes:
            problem = gtd.problems.from_log(
                **log[:size], target=TARGET, features=np.eye(16), discount=DISCOUNT
            )
            if algorithm is gtd.lstd:
                result = gtd.sweep(
                    algorithm, problem, {"ridge": 0.01}, seeds=seeds, episodes=problem.episodes
                )
            else:
                result = gtd.sweep(
                    algorithm, problem, {"alpha": 0.002}, seeds=seeds, steps=2 * max(sizes)
                )
            found.append(value := stats.value_interval(result))
            covered, error = value.low < exact < value.high, result.rmspbe_final.mean().item()
            rows.append(
                [
                    algorithm.label,
                    f"{size:,}",
                    stats.text(value),
                    "yes" if covered else "no",
                    stats.text(error),
                ]
            )
        middle, low, high = (
            np.array([interval[k] for interval in found]) for k in ("estimate", "low", "high")
        )
        look = gtd.plot.look(algorithm) | {"linestyle": "none", "label": algorithm.label}
        ax.errorbar(
            np.multiply(sizes, 1.15 ** (shift - 1)),
            middle,
            [middle - low, high - middle],
            capsize=3,
            **look,
        )
    ax.axhline(exact, color="0.4", linewidth=1, label="Target, exact")
    ax.axhline(logged, color="0.4", linewidth=1, linestyle=":", label="Behaviour, exact")
    ax.set(xscale="log", xlabel="Transitions in the log", ylabel="Estimated value", ylim=(0, None))
    gtd.plot.legend(figure)
    report.figure(figure, "frozen_lake", "The shorter logs are the beginnings of the longest.")
    report.table(
        ["Learner", "Transitions", "Value", "Covers the exact one", "Held-out RMSPBE (estimated)"],
        rows,
    )
    report.write()


if __name__ == "__main__":
    main()
