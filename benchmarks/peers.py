"""Other packages as methods for `benchmarks.protocols`. Install them with `pip install --group benchmarks`."""

import os
import pickle
import subprocess
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from anndata import AnnData
from torch import nn

from cellsde._numerics.sampling import sample_systematic

from .data import BASIS
from .protocols import Method, Predictor, sample_snapshot


def fit_ot_cfm(adata: AnnData) -> Predictor:
    """Return OT-CFM, fitted as in torchcfm's single-cell tutorial: 10,000 updates on 256 pairs per interval."""
    from torchcfm.conditional_flow_matching import ExactOptimalTransportConditionalFlowMatcher
    from torchcfm.models import MLP

    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002  torchcfm samples its pairs from the global generator.
    snapshot_times = np.unique(adata.obs["time"])
    snapshots = [torch.tensor(sample_snapshot(adata, time), dtype=torch.float32) for time in snapshot_times]
    time_origin, time_unit = (
        snapshot_times[0],
        np.diff(snapshot_times).min(),
    )  # The tutorial's time is a snapshot index.
    intervals = list(pairwise((snapshot_times - time_origin) / time_unit))
    network = MLP(dim=snapshots[0].shape[1], time_varying=True, w=64)
    optimizer, matcher = torch.optim.Adam(network.parameters(), 1e-4), ExactOptimalTransportConditionalFlowMatcher(0.1)
    for _ in range(10_000):
        inputs, targets = [], []
        for snapshot_pair, (start, end) in zip(pairwise(snapshots), intervals, strict=True):
            interval_fraction, x, displacement = matcher.sample_location_and_conditional_flow(
                *(snapshot[torch.randint(len(snapshot), (256,))] for snapshot in snapshot_pair)
            )
            inputs.append(torch.column_stack([x, start + interval_fraction * (end - start)]))
            targets.append(displacement / (end - start))
        optimizer.zero_grad()
        nn.functional.mse_loss(network(torch.cat(inputs)), torch.cat(targets)).backward()
        optimizer.step()

    @torch.no_grad()
    def integrate_flow(states: np.ndarray, start_time: float, end_time: float, n_steps: int = 100) -> np.ndarray:
        x = torch.tensor(states, dtype=torch.float32)
        start, end = (start_time - time_origin) / time_unit, (end_time - time_origin) / time_unit
        for t in np.linspace(start, end, n_steps, endpoint=False):
            x = x + network(nn.functional.pad(x, (0, 1), value=t)) * (end - start) / n_steps
        return x.numpy()

    return lambda x, start_time, times: np.stack([integrate_flow(x, start_time, time) for time in times])


def can_run_moscot() -> bool:
    """Return whether uv, which creates moscot's environment, is installed beside cellsde."""
    return find_spec("uv") is not None


@cache
def get_moscot_worker() -> subprocess.Popen[bytes]:
    """Return the process of `moscot_worker.py`. The first call starts it and waits until it has imported moscot."""
    worker = subprocess.Popen(
        [sys.executable, "-m", "uv", "run", "--quiet", "--script", Path(__file__).with_name("moscot_worker.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Without PYTHONSAFEPATH, benchmarks/statistics.py would shadow the standard library's module.
        env=os.environ | {"PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
    pickle.load(worker.stdout)
    return worker


def solve_moscot_plans(x: np.ndarray, time: np.ndarray, **solver_arguments: Any) -> list[np.ndarray]:
    """Return moscot's transport plan for each interval of `time`, with shape (source cells, target cells)."""
    worker = get_moscot_worker()
    pickle.dump((x, time, solver_arguments), worker.stdin)
    worker.stdin.flush()
    return pickle.load(worker.stdout)


def fit_moscot(adata: AnnData) -> Predictor:
    """Return the linear interpolation along the plans of moscot's temporal problem, solved with its defaults."""
    states, cell_times = adata.obsm[BASIS], adata.obs["time"].to_numpy()
    plans = dict(zip(pairwise(np.unique(cell_times)), solve_moscot_plans(states, cell_times), strict=True))

    # moscot's own interpolation needs far more memory than its plan.
    def interpolate_snapshot(time: float, n_cells: int) -> np.ndarray:
        before, after = next(interval for interval in plans if interval[0] < time <= interval[1])
        plan = plans[before, after]
        rows, columns = np.divmod(sample_systematic(plan.ravel(), n_cells, np.random.default_rng(0)), plan.shape[1])
        source, target = states[cell_times == before][rows], states[cell_times == after][columns]
        return source + (time - before) / (after - before) * (target - source)

    return lambda x, _, times: np.stack([interpolate_snapshot(time, len(x)) for time in times])


def load_peer_methods() -> dict[str, Method]:
    """Return the methods of the installed peers, and import them so that the timings exclude their imports."""
    methods: dict[str, Method] = {}
    if find_spec("torchcfm"):
        import_module("torchcfm")
        methods["OT-CFM"] = fit_ot_cfm
    if can_run_moscot():
        get_moscot_worker()
        methods["moscot"] = fit_moscot
    return methods
