"""Store a small model of every variant in the current format version, with its reference outputs.

Run `python -m tests.stored.generate_fixtures`.
"""

import warnings
from pathlib import Path

import anndata as ad
import numpy as np

import cellsde as cs
from cellsde._adata.store.schema import FORMAT_VERSION
from tests.stored.reference_outputs import compute_coefficients, compute_moments

output_directory = Path(__file__).with_name(f"format_{FORMAT_VERSION}")
if output_directory.exists():
    raise SystemExit(f"{output_directory.name} exists and represents users' files. Increment FORMAT_VERSION first.")

rng = np.random.default_rng(0)
time, side = np.repeat([0.0, 1.0, 2.5], 150), np.tile([1, -1, -1], 150)
has_switched = rng.exponential(2, len(time)) < time
x = np.column_stack([time, 0.8 * side * time, 3 * has_switched]) + rng.normal(0, 0.3, (len(time), 3))
obs = {"time": time, "growth": 0.3 * np.tanh(x[:, 1]) + 0.1 * time, "side": np.where(side > 0, "up", "down")}
adata = ad.AnnData(x @ rng.normal(size=(3, 4)), obs | {"donor": np.tile(["a", "b"], 225)}, obsm={"X_state": x})

# High learning rates make every network contribute substantially to its model's outputs.
fbsde_settings = {"width": 8, "n_euler_steps": 12, "n_updates": 30, "learning_rate": 0.05, "anchor": 0}
jump_settings = {"width": 8, "depth": 2, "warm_steps": 50, "n_updates": 30, "learning_rate": 0.02}
ou_settings = {"warm_steps": 50, "n_updates": 30}
growth_options = {"growth_key": "growth", "sample_key": "donor"}
paper_settings = cs.FBSDESettings.paper(width=8, depth=2, n_euler_steps=12, n_updates=30, learning_rate=0.02)
fits = {
    "fbsde": (cs.tl.fit_fbsde, fbsde_settings, {}),
    "fbsde_growing": (cs.tl.fit_fbsde, fbsde_settings, growth_options),
    "fbsde_lineage": (cs.tl.fit_fbsde, fbsde_settings, {"lineage_key": "side", "lineage": {"up": [], "down": []}}),
    "fbsde_forward": (cs.tl.fit_fbsde, fbsde_settings | {"backward": False}, {}),
    "fbsde_paper": (cs.tl.fit_fbsde, paper_settings, {}),
    "jump_diffusion": (cs.tl.fit_jump_diffusion, jump_settings, {"intensity": 0.8}),
    "jump_diffusion_growing": (cs.tl.fit_jump_diffusion, jump_settings, growth_options),
    "jump_diffusion_switches": (cs.tl.fit_jump_diffusion, jump_settings, {}),
    "jump_diffusion_full": (
        cs.tl.fit_jump_diffusion,
        jump_settings | {"full_matrices": True},
        {"jumps": "exponential"},
    ),
    "jump_diffusion_cycle": (cs.tl.fit_jump_diffusion, jump_settings, {"jumps": None, "period": 4}),
    "ou": (cs.tl.fit_ou, ou_settings, {}),
    "ou_growing": (cs.tl.fit_ou, ou_settings, growth_options),
}
warnings.simplefilter("ignore", cs.FitWarning)
expected = {}
for key, (fit_function, settings, options) in fits.items():
    fit_function(adata, "time", "state", settings=settings, key_added=key, progress=False, **options)
    for part, compute_outputs in {"coefficients": compute_coefficients, "moments": compute_moments}.items():
        expected |= {f"{key}.{part}.{name}": value for name, value in compute_outputs(adata, key).items()}
assert "switches" in adata.uns["jump_diffusion_switches"]
cs.tl.fates(adata, "side", key="fbsde_growing")
cs.tl.ancestors(adata, "side", time=1, key="ou")

output_directory.mkdir()
adata.write_h5ad(output_directory / "course.h5ad")
cs.tl.simulate(adata, [0, 1, 2.5], n_paths=20, genes=True, key="fbsde_growing").write_h5ad(
    output_directory / "simulation.h5ad"
)
np.savez_compressed(output_directory / "answers.npz", **expected)
