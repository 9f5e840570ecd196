"""Where does Damped TD break? Problems outside the suite, long runs, changes, and networks."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import problems, stats

FIRST_SEED = 6_000_000  # the rule was designed on lower seeds
DAMPS = gtd.Metric(lambda params, state, t: state.statistics.damping > 0, of_transition=True)


def star(points: int, on_policy: bool = False, noise: float = 0.0) -> problems.Problem:
    """Baird's counterexample with another number of outer states, and perhaps with rewards."""
    states, outer = points + 1, np.arange(points)
    transitions, features = np.zeros((states, 2, states)), np.zeros((states, states + 1))
    transitions[:, 0, outer], transitions[:, 1, points] = 1 / points, 1
    features[outer, outer], features[outer, -1], features[points, -2:] = 2, 1, (1, 2)
    behaviour = np.tile([points / states, 1 / states], (states, 1))
    target = behaviour if on_policy else np.ones(states, int)
    rewards = noise * np.random.RandomState(0).normal(size=(states, 2))
    weights = np.where(np.arange(states + 1) == points, 10, 1)
    start = np.full(states, 1 / states)
    return problems.from_arrays(
        transitions, rewards, 0.99, behaviour, target, features, start, initial_weights=weights
    )


def near_the_edge(spirals: bool) -> Iterator[problems.Problem]:
    """Tiny MDPs on which TD converges, although its matrix A is not positive definite.

    They start far from the solution. With `spirals`, a mode turns over six times as fast as it
    decays, and the rewards are small. Otherwise no mode does, and there are no rewards.
    """
    ring = np.arange(3)
    for seed in itertools.count(FIRST_SEED):
        generator = np.random.RandomState(seed)
        reached = generator.randint(3, size=(3, 2))
        reached[ring, generator.randint(2, size=3)] = (ring + 1) % 3
        moves, behaviour = np.eye(3)[reached], 0.8 * generator.dirichlet([1, 1], 3) + 0.1
        target, phi = behaviour.argmin(axis=1), generator.normal(size=(3, 2, 4)) / 2
        lazy_chain = (np.einsum("sa,sat->st", behaviour, moves) + np.eye(3)) / 2
        visits = np.linalg.matrix_power(lazy_chain, 500)[0][:, None] * behaviour
        a = np.einsum("sa,sai,saj->ij", visits, phi, phi - 0.99 * phi[ring, target][reached])
        decay = min(mode.real / abs(mode) for mode in np.linalg.eigvals(a))
        if decay > 0 > np.linalg.eigvalsh(a + a.T).min() and (decay < 0.15) == spirals:
            rewards, weights = (
                0.1 * spirals * generator.normal(size=(3, 2)),
                generator.normal(size=4),
            )
            yield problems.from_arrays(
                moves, rewards, 0.99, behaviour, target, phi, 0, initial_weights=3 * weights
            )


def opposite(count: int, **sizes: Any) -> list[problems.Problem]:
    options: Any = {"branching": 1, "policy_distance": 1, "discount": 0.99} | sizes
    return [problems.random_mdp(FIRST_SEED + i, **options) for i in range(count)]


def other_problems(report: Report) -> None:
    few, many = (2, 2) if report.quick else (30, 150)
    hard = {
        "2 states, action values": opposite(many, states=2, features=3, action_values=True),
        "4 states, 3 actions": opposite(many, states=4, actions=3, features=3),
    }
    slow = {
        "spirals": list(itertools.islice(near_the_edge(True), few)),
        "no rewards": list(itertools.islice(near_the_edge(False), few)),
    }
    rivals = [gtd.td, gtd.gtd2]
    report.heading("Problems outside the suite")
    report.text(
        """Each cell is the error against TD's, from `gtd.rank`. The first families have opposite
        policies at γ = 0.99, and are tuned for 500 steps: without traces, and then with λ = 0.5."""
    )
    for hyper in [{}] if report.quick else [{}, {"lam": 0.5}]:
        ranking = gtd.rank(gtd.damped_td, problems=hard, rivals=rivals, hyper=hyper, steps=500)
        report.results(stats.table(ranking))
    if report.quick:
        return
    report.text(
        """On the next two families TD converges but is near its edge of stability, and runs start
        far from the solution and last 5,000 steps. In "spirals" a mode turns far faster than it
        decays. In the second table, `min_damping` is tuned too."""
    )
    report.results(stats.table(gtd.rank(gtd.damped_td, problems=slow, rivals=rivals, steps=5000)))
    tuned = {"min_damping": gtd.log_uniform(2**-8, 2**4)}
    ranking = gtd.rank(gtd.damped_td, problems=slow, rivals=[], hyper=tuned, steps=5000)
    report.results(stats.table(ranking))
    report.text("These are Baird's counterexample with other numbers of states, against GTD2.")
    stars = {f"{points + 1} states": star(points) for points in (4, 9, 14)}
    ranking = gtd.rank(gtd.damped_td, problems=stars, rivals=[], baseline=gtd.gtd2, steps=5000)
    report.results(stats.table(ranking))


def long_runs(report: Report) -> None:
    steps, rows = 1000 if report.quick else 10**8, []
    cases = {
        "A star of 10 states": star(9),
        "The same with rewards": star(9, noise=1),
        "The same on-policy": star(9, True, 1),
    }
    metrics: Any = {"rmspbe": "rmspbe", "damps": DAMPS}
    options: Any = {"seeds": 2, "steps": steps, "curve_points": 1001, "errors_at": "curve_points"}
    result = gtd.sweep(gtd.damped_td, cases, {"alpha": 0.003}, metrics=metrics, **options)
    gtd2 = gtd.sweep(gtd.gtd2, cases, {"alpha": 0.003}, **options)
    for name in cases:
        runs = result.sel(problem=name)
        early, late = runs.rmspbe.isel(step=slice(10, 100)), runs.rmspbe.isel(step=slice(-90, None))
        numbers = early.median(), late.median(), late.max()
        rival = gtd2.rmspbe.sel(problem=name).isel(step=slice(-90, None)).median()
        share = f"{runs.damps_mean.mean().item():.0%}"
        rows.append([name, *(stats.text(x.item()) for x in (*numbers, rival)), share])
    report.heading("Long runs in float32")
    report.text(f"The RMSPBE of two runs of {steps:,} steps, at α = 0.003.")
    header = "Median, first tenth", "Median, last tenth", "Highest, last tenth"
    report.table(["Problem", *header, "GTD2's median, last tenth", "Steps that damp"], rows)


def changing_task(report: Report) -> None:
    scale, stages, state = 1 if report.quick else 1000, [], None
    metrics: Any = {"rmspbe": "rmspbe", "damps": DAMPS}
    for on_policy, steps in (True, 10_000), (False, 200), (True, 200):
        options: Any = {"seeds": 10, "steps": steps * scale, "keep_state": True, "state": state}
        problem = star(9, on_policy, 1)
        state = gtd.sweep(gtd.damped_td, problem, {"alpha": 0.003}, metrics=metrics, **options)
        stages.append(state)
    report.heading("A task that changes")
    report.text(
        f"""The star with rewards is on-policy for {10_000 * scale:,} steps. Then the target turns
        to the policy on which TD diverges, and later it turns back."""
    )
    figure, axes = panels(["After the change", "After the change back"] + [""] * 2, columns=2)
    for column, stage in enumerate(stages[1:]):
        gtd.plot.learning_curves(stage, axes[column], legend=False)
        ax = gtd.plot.learning_curves(
            stage, axes[2 + column], metric="damps", legend=False, bounds=(0, 1)
        )
        ax.set(ylabel="Share of steps that damp", ylim=(-0.05, 1.05))
    report.figure(figure, "change", "Means over ten seeds, with 95% intervals.")


def compositions(report: Report) -> None:
    network, alphas = gtd.networks.mlp([32, 32]), 2.0 ** np.arange(-12, 1)
    uses: dict[str, tuple[Any, ...]] = {
        "A horde on Rooms (RMSPBE)": (lambda rule: rule, problems.rooms(), {"lam": 0.5}, 5000),
        "ACE's critic (objective)": (
            lambda rule: gtd.actor_critic(rule, gtd.networks.aliased(), off_policy=True),
            problems.off_pac_counterexample(),
            {"actor_alpha": 0.1, "emphasis": 1},
            5000,
        ),
    }
    if not report.quick:
        tiles = gtd.features.tile_coding([-1.2, -0.07], [0.6, 0.07])
        car = problems.from_gymnax(
            "MountainCar-v0",
            discount=0.99,
            time_limit=1000,
            features=gtd.features.per_action(tiles, 3),
        )
        pole = problems.from_gymnax("CartPole-v1", discount=0.99)
        deep = {gtd.td: gtd.deep.td(network), gtd.damped_td: gtd.deep.damped_td(network)}
        curved = deep | {gtd.damped_td: gtd.deep.damped_td(network, curvature=True)}
        uses |= {
            "Q-learning on Mountain Car, with tiles (return)": (
                lambda rule: gtd.agent(rule, target=gtd.policies.greedy),
                car,
                {},
                50_000,
            ),
            "Q(λ) on CartPole, with a network (return)": (
                lambda rule: gtd.deep.control(deep[rule]),
                pole,
                {"lam": 0.8},
                100_000,
            ),
            "The same with curvature": (
                lambda rule: gtd.deep.control(curved[rule]),
                pole,
                {"lam": 0.8},
                100_000,
            ),
        }
    rows = []
    for name, (compose, problem, fixed, steps) in uses.items():
        row = [name]
        for learner in map(compose, (gtd.td, gtd.damped_td)):
            length = 100 if report.quick else steps
            swept = gtd.sweep(learner, problem, {"alpha": alphas, **fixed}, seeds=5, steps=length)
            fresh = gtd.rerun(stats.best(swept), learner, problem, seeds=20)
            largest = swept.alpha[~swept.diverged.any("seed")].max().item()
            row += [stats.text(stats.interval(fresh)), stats.text(largest)]
        rows.append(row)
    report.heading("In other roles")
    report.text(
        """Five seeds choose α among the powers of 2 up to 1, and twenty others score it. The
        largest α is the largest at which none of the five diverged."""
    )
    report.table(["Use", "TD", "Largest α", "Damped TD", "Largest α"], rows)
    spiral(report)


def spiral(report: Report) -> None:
    network = gtd.networks.spiral()
    options: Any = {"seeds": 10, "steps": 100 if report.quick else 10**6, "metrics": "rmsve"}
    damped = [gtd.deep.damped_td(network, curvature=flag) for flag in (False, True)]
    learners = [gtd.deep.td(network), *damped, gtd.deep.maei_gtd2(network)]
    results = gtd.sweep(learners, problems.spiral(), {"alpha": 2e-7}, **options)
    figure, (ax,) = panels(["Tsitsiklis and Van Roy's spiral"])
    gtd.plot.learning_curves(results, ax).set_ylim(20, 500)
    report.figure(figure, "spiral", "A network of one weight, at α = 2·10⁻⁷, on ten seeds.")


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("damped_td", "Trying to break Damped TD", argv)
    report.text(
        """**The targets, fixed before the run.** [Damped TD](../../damped_td.md) should have at
        most 1.03 times TD's error wherever TD is stable, be unstable on no more problems than GTD2,
        and have at most 1.35 times GTD2's error on Baird's problem. The later sections have no
        target.

        The rule was designed on problems of the same kinds as these. It was changed once after a
        first run of this study, whose long runs were too noisy and whose spiral diverged: it gained
        the cap on its allowance for noise, and the option `curvature`. The random problems were
        then drawn anew, but the stars and the problems of the later sections are the same."""
    )
    for section in other_problems, long_runs, changing_task, compositions:
        section(report)
    report.write()


if __name__ == "__main__":
    main()
