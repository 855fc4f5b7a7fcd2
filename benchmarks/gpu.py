"""Wall-clock seconds on a CPU thread and on a GPU, at 1,000,000 cells × 50: `python -m benchmarks.gpu`."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import torch
from anndata import AnnData
from threadpoolctl import threadpool_limits

import cellsde as cs

from .report import print_table
from .scale import generate_branches


def build_calls(adata: AnnData) -> dict[str, Callable[..., Any]]:
    """Return the calls by name. Each takes the keyword argument `device`."""
    model = {"key": "fbsde"}
    return {
        "tl.fit_fbsde": partial(cs.tl.fit_fbsde, adata, "time", progress=False),
        "tl.fit_jump_diffusion": partial(cs.tl.fit_jump_diffusion, adata, "time", progress=False),
        **{
            f"tl.simulate, {n_paths:,} paths": partial(
                cs.tl.simulate, adata, 7, n_paths=min(n_paths, adata.n_obs), **model
            )
            for n_paths in (1000, 10_000, 100_000)
        },
        "tl.velocity, on UMAP": partial(cs.tl.velocity, adata, "umap", **model),
        "tl.fates": partial(cs.tl.fates, adata, "kind", **model),
    }


def main() -> None:
    """Print the table. Start-up and imports are not timed."""
    for call in build_calls(generate_branches(2000, 50)).values():
        call(device="cuda")
    seconds: dict[str, dict[str, float]] = {"cpu": {}, "cuda": {}, "auto": {}}
    with threadpool_limits(1):
        for name, call in build_calls(generate_branches(1_000_000, 50)).items():
            for device, column in seconds.items():
                start = time.perf_counter()
                call(device=device)
                column[name] = time.perf_counter() - start
                print(name, device, f"{column[name]:.2f} s", file=sys.stderr, flush=True)
    print_table(torch.cuda.get_device_name(), pd.DataFrame(seconds), 2)


if __name__ == "__main__":
    main()
