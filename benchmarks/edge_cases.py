"""Both models on a Gaussian of known velocity, with one edge case at a time: `python -m benchmarks.edge_cases`."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from anndata import AnnData

import cellsde as cs

from .report import print_table

VELOCITY, STANDARD_DEVIATION = np.array([1.0, -0.5]), 0.5


def sample_moving_gaussian(cell_counts: dict[float, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return coordinates of shape (cells, 2) and times of shape (cells,), with `cell_counts[time]` cells per time."""
    time = np.repeat(list(cell_counts), list(cell_counts.values())).astype(float)
    return np.outer(time, VELOCITY) + np.random.default_rng(0).normal(0, STANDARD_DEVIATION, (len(time), 2)), time


def iter_cases() -> Iterator[tuple[str, np.ndarray, np.ndarray | pd.Categorical, np.ndarray]]:
    """Yield a name, coordinates, times and the true velocity."""
    x, time = sample_moving_gaussian(dict.fromkeys([0, 0.5, 2, 4], 400))
    with_outlier = x.copy()
    with_outlier[500] += 1000 * x.std(0)
    yield "clean", x, time, VELOCITY
    yield "scaled by 1e-3", x * 1e-3, time, VELOCITY * 1e-3
    yield "scaled by 1e4", x * 1e4, time, VELOCITY * 1e4
    yield "an offset of 1e7", x + 1e7, time, VELOCITY
    yield "a constant column", np.column_stack([x, np.ones(len(x))]), time, np.append(VELOCITY, 0)
    yield "one dimension", x[:, :1], time, VELOCITY[:1]
    yield "every cell four times", x[::4].repeat(4, axis=0), time, VELOCITY
    yield "a cell 1,000 SD out", with_outlier, time, VELOCITY
    yield "unused categories", x, pd.Categorical(time, [9, 4, 2, 1, 0.5, 0]), VELOCITY
    yield "8 cells, then 50,000", *sample_moving_gaussian({0: 8, 4: 50_000}), VELOCITY


def main() -> None:
    """Print the table."""
    rows = {}
    for name, x, time, true_velocity in iter_cases():
        adata = AnnData(obs=pd.DataFrame({"time": time}).rename(index=str), obsm={"X_pca": x})
        for fit_function in (cs.tl.fit_fbsde, cs.tl.fit_jump_diffusion):
            fit_function(adata, "time", key_added="model", progress=False)
            relative_error = (adata.obsm["model_velocity_pca"] - true_velocity) / np.linalg.norm(true_velocity)
            median_errors = pd.Series(np.linalg.norm(relative_error, axis=1)).groupby(np.asarray(time)).median()
            endpoints = cs.tl.simulate(adata, 4).obsm["X_pca"]
            rows[f"{name}: {cs.get.model(adata).kind}"] = {
                "error of the mean, %": 100 * np.linalg.norm(relative_error.mean(0)),
                "median error at the worst time, %": 100 * median_errors.max(),
                "final width, % of true": 100 * endpoints[:, 0].std() / (STANDARD_DEVIATION * true_velocity[0]),
                "snapshots matched": cs.get.model(adata).converged,
            }
    print_table("Velocity of a moving Gaussian", pd.DataFrame(rows).T, 0)


if __name__ == "__main__":
    main()
