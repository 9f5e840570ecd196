"""Control on gymnax's Mountain Car with tile coding."""

import dataclasses
from collections.abc import Sequence

import gymnax

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import agents, stats

AGENTS = [
    agents.q_learning,
    agents.expected_sarsa,
    agents.greedy_gq,
    agents.qrc,
    agents.hybrid_greedy_gq,
]
GRID = {"alpha": [2.0**power for power in range(-7, -1)], "eta": [2**-8, 2**-4, 1], "epsilon": 0.05}
TIME_LIMIT = 1000  # above gymnax's 200, so that an episode's length shows whether it was solved


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("mountain_car", "Mountain Car", argv)
    runs, episodes = (1, 5) if report.quick else (10, 300)
    env, params = gymnax.make("MountainCar-v0")
    tiles = gtd.features.tile_coding([-1.2, -0.07], [0.6, 0.07], tiles=9, tilings=8)
    problem = gtd.problems.from_gymnax(
        env,
        dataclasses.replace(params, max_steps_in_episode=TIME_LIMIT),
        discount=0.99,
        features=gtd.features.per_action(tiles, env.num_actions),
    )
    results = gtd.sweep(
        AGENTS[:: 4 if report.quick else 1],
        problem,
        GRID,
        seeds=2 * runs,
        episodes=episodes,
        metrics=gtd.Metric("episode_length", better="lower"),
        curve_points="all",
    )
    best = stats.held_out(results)
    report.text(
        f"""Eight tilings of 9 × 9 tiles per action, γ = 0.99, ε = 0.05, and {episodes} episodes of
        at most {TIME_LIMIT:,} steps. α = 2⁻⁷..2⁻² and η = 2⁻⁸, 2⁻⁴, 1. {runs} runs choose the
        setting and {runs} fresh ones score it, with 95% intervals; † marks the grid's edge."""
    )
    figure, (left, right) = panels(["At the best setting", "At the best η for each α"])
    gtd.plot.learning_curves(best, left).set_ylim(bottom=0)
    gtd.plot.sensitivity(stats.held_out(results, keep="alpha"), right)
    gtd.plot.legend(figure)
    report.figure(figure, "mountain_car", "Crosses mark step sizes at which a run diverged.")
    report.results(stats.table(best))
    report.text("Over the last 50 episodes, where under 200 steps is the usual mark of a solution:")
    late = [result.episode_length.isel(episode=slice(-50, None)) for result in best.values()]
    report.results(
        stats.table([lengths.mean("episode", keep_attrs=True) for lengths in late], settings=False)
    )
    report.write()


if __name__ == "__main__":
    main()
