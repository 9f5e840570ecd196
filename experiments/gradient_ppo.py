"""Gradient PPO against PPO, and whether its correction is what makes any difference."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import xarray as xr

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import stats

NETWORK = gtd.networks.mlp([64, 64])
GRADIENT, PPO, FASTER, HELD, PQN = (
    "Gradient PPO",
    "PPO",
    "PPO, α = 0.003",
    "Gradient PPO, reg = 1000",
    "PQN",
)
AGENTS = {
    GRADIENT: (gtd.deep.gradient_ppo(NETWORK), {}),
    PPO: (gtd.deep.ppo(NETWORK), {}),
    FASTER: (gtd.deep.ppo(NETWORK), {"alpha": 3e-3}),
    HELD: (gtd.deep.gradient_ppo(NETWORK), {"reg": 1000.0}),
    PQN: (gtd.deep.pqn(gtd.networks.mlp([64, 64], layer_norm=True)), {}),
}


class Task(NamedTuple):
    """An environment of gymnax, and the late returns that some agents are to reach in it."""

    name: str
    discount: float
    steps: int
    targets: Mapping[str, float]


TASKS = [
    Task("CartPole-v1", 0.99, 200_000, {GRADIENT: 475, PPO: 475, PQN: 350}),
    Task("Pendulum-v1", 0.95, 300_000, {GRADIENT: -250, PPO: -400}),
    Task("Acrobot-v1", 0.99, 200_000, {}),
]


def results_of(task: Task, quick: bool) -> dict[str, xr.Dataset]:
    problem = gtd.problems.from_gymnax(task.name, discount=task.discount)
    seeds, steps = (range(100, 102), 6400) if quick else (range(100, 110), task.steps)
    return {
        label: gtd.sweep(agent, problem, hyper, seeds=seeds, steps=steps, keep_state=True)
        for label, (agent, hyper) in AGENTS.items()
        if label != PQN or not (quick or isinstance(problem.actions, gtd.Box))
    }


def late_return(result: xr.Dataset) -> xr.DataArray:
    """Over the last fifth of each run."""
    return result.episode_return.sel(step=slice(0.8 * result.step[-1].item(), None)).mean("step")


def size_of_h(result: xr.Dataset) -> float:
    """The root mean square of the last h, at inputs as spread out as scaled observations are."""
    squares = []
    for seed in result.seed.values:
        w = gtd.state_of(result.sel(seed=seed), AGENTS[GRADIENT][0]).w
        inputs = jax.random.normal(jax.random.key(0), (256, len(w[0].matrix)))
        squares.append(jax.vmap(NETWORK.apply, (None, 0))(w, inputs) ** 2)
    return float(np.sqrt(np.mean(squares)))


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("gradient_ppo", "Gradient PPO against PPO", argv)
    tasks = TASKS[:1] if report.quick else TASKS
    results = {task.name: results_of(task, report.quick) for task in tasks}
    report.text(
        """Each agent has its defaults and 64-64 units, and runs on ten seeds that chose nothing.
        CartPole and Acrobot take 200,000 steps with γ = 0.99, and Pendulum 300,000 with γ = 0.95.
        Gradient PPO differs from PPO in more than its correction, so there are two controls. One is
        PPO with the same step size for its critic. The other is Gradient PPO with a penalty so
        large that it holds h near 0, which leaves the correction out. PQN runs where the actions
        are discrete.

        **The test, fixed before the run.** A score is the mean return over a whole run. Gradient
        PPO beats a rival if the paired 95% interval puts it ahead on at least two of the three
        tasks, and behind on none. It succeeds if it beats PPO. The correction gets the credit only
        if it also beats both controls. The intervals are not corrected for their number."""
    )
    verdict(report, results)
    late_returns(report, tasks, results)
    figure, axes = panels(list(results))
    for ax, by_agent in zip(axes, results.values(), strict=True):
        gtd.plot.learning_curves(by_agent, ax, legend=False)
    gtd.plot.legend(figure, columns=2 if report.quick else 5)
    report.figure(
        figure,
        "gradient_ppo",
        """Means over the seeds, with 95% intervals. Where all ten seeds tie, as they do at 500 on
        CartPole, an interval is wide, because it allows for rarer runs anywhere within the
        bounds.""",
    )
    report.write()


def verdict(report: Report, results: Mapping[str, Mapping[str, xr.Dataset]]) -> None:
    rows = []
    beats = {}
    for rival in PPO, FASTER, HELD:
        leads = [
            stats.compare(by_agent[GRADIENT], by_agent[rival]) for by_agent in results.values()
        ]
        signs = [lead.sign.item() for lead in leads]
        beats[rival] = signs.count(1) >= 2 and -1 not in signs
        cells = [
            "{} [{}, {}]".format(*(stats.text(lead[k].item()) for k in ("estimate", "low", "high")))
            for lead in leads
        ]
        rows.append([rival, *cells, "Yes" if beats[rival] else "No"])
    report.heading("Verdict")
    credit = "gets" if all(beats.values()) else "does not get"
    report.text(
        f"""**Gradient PPO {"beats" if beats[PPO] else "does not beat"} PPO by that test, and the
        correction {credit} the credit for any lead.**"""
    )
    report.table(["Its lead over", *results, "Beats it"], rows)
    report.text(
        """The next table has the root mean square of h after the last step, at standard normal
        inputs. It is in the units of the scaled rewards."""
    )
    sizes = [
        [label, *(stats.text(size_of_h(by_agent[label])) for by_agent in results.values())]
        for label in (GRADIENT, HELD)
    ]
    report.table(["Agent", *results], sizes)


def late_returns(
    report: Report, tasks: Sequence[Task], results: Mapping[str, Mapping[str, xr.Dataset]]
) -> None:
    report.heading("Returns")
    report.text("A late return is the mean over a run's last fifth. The targets were set ahead.")
    rows = []
    for task in tasks:
        for label, result in results[task.name].items():
            late = late_return(result)
            numbers = result.episode_return_mean.mean(), late.mean(), late.min()
            outcome = ""
            if (target := task.targets.get(label)) is not None:
                outcome = f"{stats.text(target)}, {'met' if late.mean() >= target else 'missed'}"
            rows.append([task.name, label, *(stats.text(x.item()) for x in numbers), outcome])
    report.table(["Task", "Agent", "Whole run", "Late", "Late, worst seed", "Late target"], rows)


if __name__ == "__main__":
    main()
