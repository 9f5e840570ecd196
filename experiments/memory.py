"""Learned memory against none, and against two kinds of memory that learn nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import optax
import xarray as xr

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import networks, stats

ALPHAS = [3e-4, 1e-3, 3e-3]
FRAMES = 16
DECAYS = [0.5, 0.8, 0.95, 0.99]
RTU, NONE = "RTU", "No memory"
BASELINES = "Frame stack", "Traces"


class Trial(NamedTuple):
    """One rule on one task.

    Attributes:
        alpha: The RTU's step size. None for a rule whose step size needs no tuning.
        target: The score that the RTU is to reach.
    """

    name: str
    make: Callable[[gtd.Network], gtd.Algorithm]
    problem: gtd.problems.Problem
    steps: int
    alpha: float | None
    target: float


def with_adam(rule: Callable[[gtd.Network], gtd.Algorithm]) -> Callable[..., gtd.Algorithm]:
    return lambda network: gtd.with_optimizer(rule(network), optax.adam).with_defaults(lam=0.9)


def trials() -> Iterator[Trial]:
    from gymnax.environments.bsuite import memory_chain

    stream = gtd.problems.trace_conditioning()
    for name, rule in ("TD(λ)", gtd.deep.td), ("TDRC(λ)", gtd.deep.tdrc):
        yield Trial(f"Conditioning, {name}", with_adam(rule), stream, 100_000, 1e-3, 0.16)
    chain = gtd.problems.from_gymnax(
        "MemoryChain-bsuite", memory_chain.EnvParams(memory_length=32), discount=0.99
    )
    masked = gtd.problems.from_gymnax("CartPole-v1", discount=0.99, features=lambda x: x[::2])
    for task, problem, steps, for_qrc, for_stream_ac in [
        ("T-maze", gtd.problems.t_maze(), 100_000, 3.5, 3.5),
        ("MemoryChain", chain, 200_000, 0.85, 0.85),
        ("Masked CartPole", masked, 300_000, 200, 420),
    ]:
        yield Trial(f"{task}, QRC(λ)", gtd.deep.qrc, problem, steps, 3e-3, for_qrc)
        yield Trial(
            f"{task}, Stream AC(λ)", gtd.deep.stream_ac, problem, steps, None, for_stream_ac
        )


def late_score(result: xr.Dataset) -> xr.DataArray:
    """Over the last fifth of each run."""
    curve = result["return_error" if "return_error" in result else "episode_return"]
    late = curve.sel(step=slice(0.8 * result.step[-1].item() + 1, None))
    score = (late**2).mean("step") ** 0.5 if "return_error" in result else late.mean("step")
    return score.assign_attrs(curve.attrs)


def results_of(trial: Trial, quick: bool) -> dict[str, xr.Dataset]:
    predicts = isinstance(trial.problem, gtd.problems.Stream)
    hidden = [32] if predicts else [32, 32]
    rivals = {
        RTU: networks.rtu(16, hidden[1:]),
        BASELINES[0]: networks.frame_stack(FRAMES, hidden),
        BASELINES[1]: networks.observation_traces(DECAYS, hidden),
        NONE: networks.mlp(hidden),
    }
    steps = trial.steps // 50 if quick else trial.steps
    results = {}
    for label, network in rivals.items():
        algorithm = trial.make(network)
        hyper = {} if trial.alpha is None else {"alpha": trial.alpha}
        if hyper and label != RTU and not quick:
            tried = gtd.sweep(algorithm, trial.problem, {"alpha": ALPHAS}, seeds=3, steps=steps)
            scores = late_score(tried).mean("seed")
            hyper = {"alpha": (scores if predicts else -scores).idxmin("alpha").item()}
        seeds = range(100, 102 if quick else 110)
        results[label] = gtd.sweep(algorithm, trial.problem, hyper, seeds=seeds, steps=steps)
    return results


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("memory", "Memory against none", argv)
    report.text(
        f"""Four networks meet four tasks that need memory. One has 16 Recurrent Trace Units, with a
        head of 32 units for agents and a linear one on the stream. The others are MLPs, with 32-32
        units for agents and 32 on the stream. One reads a stack of the last {FRAMES} observations,
        one reads traces of them with the decays {", ".join(map(str, DECAYS))}, and one reads the
        present observation alone.

        The RTU has its α fixed ahead, at 0.001 with Adam on the stream and 0.003 for QRC(λ). Each
        MLP gets the best of {", ".join(map(str, ALPHAS))} on three seeds. Stream AC(λ) has its
        defaults throughout. A score covers the last fifth of a run, and is the mean of ten other
        seeds. It is the error against the true returns in conditioning, where lower is better, and
        otherwise the return.

        The test was fixed before the study ran. Memory succeeds if, in every row, the RTU reaches
        its target and the 95% interval of its lead over no memory excludes 0. The same interval
        compares it with each cheap baseline, and no claim was made ahead about those."""
    )
    chosen = list(trials())[:1] if report.quick else list(trials())
    figure, axes = panels([trial.name for trial in chosen], columns=min(2, len(chosen)))
    rows = []
    comparisons = []
    failed = []
    for trial, ax in zip(chosen, axes, strict=True):
        results = results_of(trial, report.quick)
        bounds = (-1, 1) if "MemoryChain" in trial.name else None  # gymnax does not declare them
        gtd.plot.learning_curves(results, ax, legend=False, bounds=bounds)
        scores = {label: late_score(result) for label, result in results.items()}
        sign = -1 if isinstance(trial.problem, gtd.problems.Stream) else 1
        leads = {
            label: sign * int(stats.compare(scores[RTU], scores[label]).sign)
            for label in (*BASELINES, NONE)
        }
        means = [score.mean().item() for score in scores.values()]
        worst = sign * (sign * scores[RTU]).min().item()
        rows.append([trial.name, *map(stats.text, [*means, worst]), f"{trial.target:g}"])
        comparisons.append(
            [trial.name, *(["Undecided", "Better", "Worse"][x] for x in leads.values())]
        )
        if sign * (means[0] - trial.target) < 0 or leads[NONE] != 1:
            failed.append(trial.name)
    report.table(["Task and rule", *scores, "The RTU's worst seed", "Its target"], rows)
    report.text(f"**The test fails for {'; '.join(failed)}.**" if failed else "**The test holds.**")
    report.table(["The RTU against", *leads], comparisons)
    gtd.plot.legend(figure, columns=4)
    report.figure(figure, "memory", "Means over ten seeds, with 95% intervals.")
    report.write()


if __name__ == "__main__":
    main()
