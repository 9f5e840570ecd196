"""Why QRC(λ) collapses on CartPole with a layer norm on both layers, and what prevents it."""

import dataclasses
from collections.abc import Sequence

import jax

import gtd_jax as gtd
from experiments.report import Report, panels
from gtd_jax import stats

ALPHA, HELD = 3e-3, 450


def without_biases(network: gtd.Network) -> gtd.Network:
    """With biases that start at 0, as the published networks' do."""

    def init(key: jax.Array, x: jax.Array, outputs: int) -> object:
        return jax.tree.map(lambda leaf: leaf * (leaf.ndim > 1), network.init(key, x, outputs))

    return dataclasses.replace(network, init=init)


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("layer_norm", "QRC(λ) on CartPole, and its layer norms", argv)
    seeds, steps = (2, 2000) if report.quick else (100, 100_000)
    cartpole = gtd.problems.from_gymnax("CartPole-v1", discount=0.99)
    both = gtd.networks.mlp([32, 32], layer_norm=True)
    agents = {
        "Both norms, biases 0": gtd.deep.qrc(zero := without_biases(both)),
        "The same, observations raw": gtd.deep.qrc(zero, scale_observations=False),
        "Both norms, biases drawn": gtd.deep.qrc(both),
        "Default: first norm, biases drawn": gtd.deep.qrc(gtd.networks.mlp([32, 32])),
    }
    results, rows = {}, []
    for label, agent in list(agents.items())[:: 3 if report.quick else 1]:
        results[label] = gtd.sweep(agent, cartpole, {"alpha": ALPHA}, seeds=seeds, steps=steps)
        late = results[label].episode_return.sel(step=slice(steps // 2, None)).mean("step")
        first = gtd.run(agent, {"alpha": ALPHA}, cartpole, jax.random.key(0), steps=1).state.theta
        held = f"{(late >= HELD).sum().item()} of {seeds}"
        rows.append(
            [
                label,
                stats.text(abs(first[0].bias).max().item()),
                stats.text(late.mean().item()),
                held,
            ]
        )
    report.text(
        f"""Observations are standardised by their running mean, so the first is exactly 0. With
        biases of 0, every layer's input is then 0, and a layer norm divides by √10⁻⁵. Two of them
        multiply the first gradient by 10⁵. That one step makes the first layer's biases so large
        that its norm hides the observation from then on. The weights stay finite.

        Each row is `gtd.deep.qrc` at α = {ALPHA:g} with 32-32 units, on {seeds} seeds of {steps:,}
        steps. The default was chosen among such variants beforehand, on other seeds."""
    )
    header = ["Network", "Largest first-layer bias after one step, seed 0"]
    report.table([*header, "Mean return, second half", f"Seeds with at least {HELD}"], rows)
    figure, (ax,) = panels([""])
    figure.set_size_inches(7.5, 4.2)
    gtd.plot.learning_curves(results, ax)
    gtd.plot.legend(figure, columns=2)
    report.figure(figure, "layer_norm", "Means over seeds, with 95% intervals.")
    report.write()


if __name__ == "__main__":
    main()
