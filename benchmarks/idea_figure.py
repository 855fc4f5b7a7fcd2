"""Draw the figure of docs/guide/idea.md from a generated bifurcation: `python -m benchmarks.idea_figure`."""

from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt

import cellsde as cs

from .data import BASIS, build_dataset

COLORS = ("#440154", "#21918c", "#d8b600")


def main() -> None:
    """Fit a bifurcation whose upper branch grows, and draw each component of the model."""
    rng, time = np.random.default_rng(0), np.repeat([0.0, 1, 2], 500)
    side = np.where(rng.random(len(time)) < np.where(time < 2, 0.5, 0.75), 1, -1)
    x = rng.normal(np.column_stack([3 * time, side * np.interp(time, [0, 1, 2], [0, 2, 2.6])]), 0.4)
    adata = build_dataset(x, time)
    cs.tl.fit_fbsde(adata, "time", BASIS, progress=False)

    figure, grid = plt.subplots(2, 3, figsize=(10, 5.6), sharex=True, sharey=True, layout="constrained")
    panels = dict(zip(("Snapshots", "Coupling", "Growth", "Drift", "Noise", "Jumps"), grid.flat, strict=True))
    for title, ax in panels.items():
        ax.set(title=title, xticks=[], yticks=[])
        if title != "Jumps":
            ax.scatter(*x.T, s=4, color="#dddddd", linewidths=0)
    for day, color in enumerate(COLORS):
        panels["Snapshots"].scatter(*x[time == day].T, s=5, color=color, linewidths=0, label=f"day {day}")
    panels["Snapshots"].legend(frameon=False, markerscale=3, loc="upper left")

    def simulate_paths(times: np.ndarray, **arguments: object) -> np.ndarray:
        return cs.tl.simulate(adata, times, divide=False, **arguments).obsm[BASIS].reshape(-1, len(times), 2).T

    panels["Coupling"].plot(
        *simulate_paths(np.arange(3), n_paths=16), "o-", color=COLORS[0], linewidth=0.6, markersize=2.5
    )
    growth_scatter = panels["Growth"].scatter(
        *x.T, s=5, c=adata.obs["fbsde_growth"], cmap="coolwarm", vmin=-0.8, vmax=0.8
    )
    figure.colorbar(growth_scatter, cax=panels["Growth"].inset_axes((0.05, 0.66, 0.03, 0.28)), ticks=[-0.7, 0.7])
    growth_scatter.colorbar.set_ticklabels(["shrinks", "grows"])
    positions, velocities = x[::25].T, adata.obsm["fbsde_velocity_state"][::25].T
    panels["Drift"].quiver(*positions, *velocities, color=COLORS[0], angles="xy", scale_units="xy", scale=4)
    panels["Noise"].plot(*simulate_paths(np.linspace(0, 2, 61), start=[0, 0], n_paths=6), linewidth=0.9)

    jump_path = np.column_stack(
        [np.linspace(0, 6, 61), np.where(np.arange(61) < 30, -2, 2) + rng.normal(0, 0.07, 61).cumsum()]
    )
    for segment, style in ((jump_path[:30], "-"), (jump_path[29:31], ":"), (jump_path[30:], "-")):
        panels["Jumps"].plot(*segment.T, style, color=COLORS[0])
    figure.savefig(Path(__file__).parents[1] / "docs/_static/idea.png", dpi=90)


if __name__ == "__main__":
    main()
