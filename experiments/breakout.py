"""QRC(λ) on MinAtar's Breakout, at its published settings (Elelimy et al. 2025)."""

from collections.abc import Sequence

import xarray as xr

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import stats

CLEAR = 3  # times a random policy's return


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("breakout", "MinAtar Breakout", argv, full="run the published 5 million steps")
    seeds, steps = (
        (2, 1000) if report.quick else (6, 5_000_000 if report.options.full else 2_000_000)
    )
    game = gtd.problems.from_gymnax("Breakout-MinAtar", discount=0.99)

    def returns(network: gtd.Network, hyper: dict[str, float]) -> xr.Dataset:
        agent = gtd.deep.qrc(network)
        return gtd.sweep(agent, game, hyper, seeds=seeds, steps=steps, curve_points=41)

    results = {
        "QRC(λ)": returns(gtd.networks.minatar(), {"alpha": 1e-4, "epsilon_steps": steps / 5}),
        "Random": returns(gtd.networks.linear(), {"alpha": 0, "epsilon": 1}),
    }
    late = {
        label: stats.interval(
            result.episode_return.sel(step=slice(0.9 * steps + 1, None)).mean("step")
        )
        for label, result in results.items()
    }
    report.text(
        f"""`gtd.deep.qrc(gtd.networks.minatar())` at α = 10⁻⁴, with ε falling over the first fifth
        of {steps:,} steps, on {seeds} seeds. Nothing was tuned. The test, fixed beforehand: over
        the last tenth, the return's 95% interval lies above {CLEAR} times the top of a random
        policy's.

        A return is the mean over the episodes of a fortieth of the run. We leave out gymnax's
        `StickyActionWrapper`, and gymnax stops an episode after 1,000 steps, so the scores cannot
        be set beside the papers'."""
    )
    rows = [[label, stats.text(interval)] for label, interval in late.items()]
    report.table(["Policy", "Return over the last tenth"], rows)
    clear = late["QRC(λ)"].low > CLEAR * late["Random"].high
    ratio = stats.text((late["QRC(λ)"].estimate / late["Random"].estimate).item(), 2)
    report.text(f"**The test {'holds' if clear else 'fails'}**, at {ratio} times a random return.")
    figure, (ax,) = panels([""])
    gtd.plot.learning_curves(results, ax)
    report.figure(figure, "breakout", "Means over a fortieth of the run, with 95% intervals.")
    report.write()


if __name__ == "__main__":
    main()
