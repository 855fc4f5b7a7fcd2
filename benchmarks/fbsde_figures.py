"""Figures 3, 4 and 6 of Zhang et al. 2024, written to docs/benchmarks: `python -m benchmarks.fbsde_figures`."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

import cellsde as cs

from .data import BASIS, load_dataset
from .fbsde import FBSDE_LABEL, SHORT_TRAINING_SETTINGS, make_fbsde_method
from .protocols import STRAIGHT_OT, make_baseline_method, sample_snapshot, sample_start_states
from .report import print_table

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs" / "benchmarks"


def _draw_cells(ax: Axes, title: str, x: np.ndarray, time: np.ndarray) -> None:
    order = np.random.default_rng(0).permutation(len(x))
    ax.scatter(*x[order].T, c=time[order], s=2, linewidths=0, cmap="viridis")
    ax.set(title=title, aspect="equal", xticks=[], yticks=[])


def plot_ring() -> None:
    """Draw the paths from a Gaussian to a ring at several crowding weights, and print their radii over time."""
    adata, times = cs.datasets.ring(), np.array([0.1, 0.25, 0.5, 0.75, 1])
    # With `anchor=0` and more updates, the cost function determines the paths instead of the warm start.
    settings = {"kinetic": 0.1, "anchor": 0, "n_updates": 150, "learning_rate": 1e-2, "n_euler_steps": 20}
    methods = {f"crowding {weight:g}": make_fbsde_method(crowding=weight, **settings) for weight in (0, 0.1, 0.3, 1)}
    methods[STRAIGHT_OT] = make_baseline_method(STRAIGHT_OT)
    figure, axes = plt.subplots(1, len(methods), figsize=(15, 3.3), sharex=True, sharey=True, layout="constrained")
    rows = {}
    for ax, (name, method) in zip(axes, methods.items(), strict=True):
        paths = method(adata)(sample_snapshot(adata, 0), 0, times)
        _draw_cells(ax, name, np.concatenate(paths), np.repeat(times, paths.shape[1]))
        radii = np.linalg.norm(paths, axis=2)
        rows[name] = {f"t = {t:g}": f"{r.mean():.2f} ± {r.std():.2f}" for t, r in zip(times, radii, strict=True)}
    figure.savefig(OUTPUT_DIRECTORY / "fbsde_ring.png", dpi=90)
    print_table("The ring's radius", pd.DataFrame(rows).T)


def plot_time_courses() -> None:
    """Draw the observed cells beside each method's cells at 100 evenly spaced times."""
    methods = {
        "Waddington-OT": make_baseline_method("Waddington-OT"),
        "TrajectoryNet": make_fbsde_method(**vars(cs.FBSDESettings.paper("TrajectoryNet", **SHORT_TRAINING_SETTINGS))),
        FBSDE_LABEL: make_fbsde_method(),
    }
    figure, axes = plt.subplots(2, 4, figsize=(14, 7.4), sharex="row", sharey="row", layout="constrained")
    for row_axes, name in zip(axes, ("eb_phate", "root"), strict=True):
        adata = load_dataset(name)
        time = adata.obs["time"].to_numpy()
        times = np.linspace(time.min(), time.max(), 101)[1:]
        _draw_cells(row_axes[0], f"{name}, observed", adata.obsm[BASIS], time)
        for ax, (title, method) in zip(row_axes[1:], methods.items(), strict=True):
            paths = method(adata)(sample_start_states(adata, time.min(), 150), time.min(), times)
            _draw_cells(ax, title, np.concatenate(paths), np.repeat(times, paths.shape[1]))
    figure.savefig(OUTPUT_DIRECTORY / "fbsde_courses.png", dpi=90)


if __name__ == "__main__":
    warnings.simplefilter("ignore", cs.FitWarning)
    plot_ring()
    plot_time_courses()
