"""Conversion of entries from earlier releases to the current format. No other module depends on an earlier format.

A migration contains every old and new key and every constant as a literal, so that no code change alters its meaning.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_VERSION_1_ARRAY_KEYS = {
    "times": "snapshot_times",
    "sigma": "sigma",
    "bounds": "state_bounds",
    "scale": "network_scale",
    "waves": "network_waves",
    "harmonics": "network_harmonics",
    "network.weights": "network_weights",
    "network.biases": "network_biases",
    "mixture.weights": "component_weights",
    "mixture.means": "component_means",
    "mixture.variances": "component_variances",
    "mixture.detours": "component_midpoint_shifts",
    "mixture.signal": "component_signal",
    "trend": "velocity_constant",
    "slope": "velocity_slope",
    "spread": "state_spread",
    "focus": "signal_axes",
    "law.log_rate": "jump_log_rate",
    "law.mean": "jump_mean",
    "law.deviation": "jump_deviation",
    "law.stretch": "jump_stretch",
}


def infer_type_tag(entry: Mapping[str, Any]) -> str | None:
    """Return the type tag of the current format for an entry of format 1, or `None` for any other entry."""
    if str(entry.get("package")) == "cellsde":
        return "cellsde model"
    if entry.keys() == {"groupby", "time", "groups", "fit"}:
        return "cellsde probabilities"
    if entry.keys() >= {"key", "kind", "checksum", "basis", "time_label"}:
        return "cellsde simulation"
    return None


def migrate_simulation_record(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a simulation's `record` in the current format. In format 1, a model's checksum served as its id."""
    return record if "mark" in record else {**record, "fit": record["checksum"]}


def migrate_model_entry(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a model's `entry` in the current format, without modifying the argument."""
    return _migrate_version_1(entry) if entry["format_version"] == 1 else entry


def _migrate_version_1(old_entry: Mapping[str, Any]) -> dict[str, Any]:
    config, settings = json.loads(old_entry["config"]), json.loads(old_entry["settings"])
    settings["learn_growth"] = False
    arrays = {}
    for name, value in old_entry["parameters"].items():
        base_name = re.sub(r"\.\d+$", "", name)
        arrays[_VERSION_1_ARRAY_KEYS[base_name] + name.removeprefix(base_name).replace(".", "_")] = value
    migrate_dynamics = {
        "fbsde": _migrate_fbsde_version_1,
        "jump_diffusion": _migrate_jump_diffusion_version_1,
        "ou": _migrate_ou_version_1,
    }[old_entry["kind"]]
    constants = migrate_dynamics(config, settings, arrays)

    new_entry = {name: value for name, value in old_entry.items() if name not in {"config", "parameters", "growth"}}
    new_entry |= {"format_version": 2, "id": old_entry["checksum"], "settings": json.dumps(settings)}
    new_entry["dynamics"] = {"constants": json.dumps(constants), "arrays": arrays}
    missing_values = np.full(len(old_entry["match"]["time"]), np.nan)
    new_entry["match"] = {
        **old_entry["match"],
        "far": missing_values,
        "share_error": missing_values,
        "cause": [""] * len(missing_values),
    }
    if growth := old_entry.get("growth"):
        new_entry["growth"] = {
            "landmarks": growth["cells"],
            "landmark_snapshots": growth["snapshot"],
            "landmark_rates": growth["rates"],
            "snapshot_times": growth["times"],
            "snapshot_gap": 0.5,
            "n_neighbors": 5,
        }
    return new_entry


def _migrate_fbsde_version_1(
    config: dict[str, Any], settings: dict[str, Any], arrays: dict[str, Any]
) -> dict[str, Any]:
    """Update an FBSDE's `settings` and `arrays` in place, and return the constants of its dynamics."""
    settings["n_euler_steps"], settings["n_updates"] = settings.pop("n_steps"), settings.pop("steps")
    for name in ("pooled", "warm_steps", "n_bundles", "n_pairs", "imbalance"):
        del settings[name]
    settings["mixing"] = 0.0
    # Each interval stored the same number of components. Their weights were constant in time, and 0 for padding.
    weights = np.asarray(arrays.pop("component_weights"))[:, 0]
    is_used = weights > 0
    arrays["component_log_weights"] = np.tile(np.log(weights[is_used]), (config["n_steps"] + 1, 1))
    for name in ("component_means", "component_variances"):
        arrays[name] = np.swapaxes(arrays[name], 0, 1)[:, is_used]
    del arrays["component_midpoint_shifts"], arrays["component_signal"]  # Only the reported velocity used them.
    return {
        "n_dimensions": config["dim"],
        "steps_per_interval": config["n_steps"],
        "components_per_interval": is_used.sum(1).tolist(),
        "warm_start": config["n_bundles"] > 0,
        "components_grow": False,
        "max_renewal": 1.0,
        "matches_variance": False,
        "hidden_units": config["hidden"],
        "activation": config["activation"],
        "shared_network": config["shared"],
        "runs_backward": config["backward"],
        "n_waves": 16,
        "n_harmonics": 4,
        "osmotic_gain": 0.3,
        "velocity_window": 0.25,
        "ticks_per_step": 16,
    }


def _migrate_jump_diffusion_version_1(
    config: dict[str, Any], settings: dict[str, Any], arrays: dict[str, Any]
) -> dict[str, Any]:
    """Update a jump diffusion's `settings` and `arrays` in place, and return the constants of its dynamics."""
    settings |= {"n_updates": settings.pop("n_steps"), "switches": False, "support": 0.0, "anchor": 0.0}
    origin = np.zeros((1, config["dim"]), np.float32)  # One center, with zero velocity and a noise fraction of 1.
    arrays |= {"centres": origin, "centre_velocities": origin, "centre_noise_shares": [[1.0]], "centre_bandwidth": 1.0}
    arrays["signal_slopes"] = np.zeros_like(arrays["signal_axes"]).T
    return {
        "n_dimensions": config["dim"],
        "hidden_units": config["hidden"],
        "jump_law": config["jumps"],
        "full_matrices": config["full"],
        "n_signal_axes": arrays["signal_axes"].shape[1],
        "n_centres": 1,
        "restraint": 0.0,
        "input_gain": 4.0,
        "noise_axis_gain": 0.1,
        "velocity_gain": 3.0,
    }


def _migrate_ou_version_1(config: dict[str, Any], settings: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    """Update an OU model's `settings` and `arrays` in place, and return the constants of its dynamics."""
    settings["n_updates"] = settings.pop("n_steps")
    del settings["restraint"]
    del arrays["signal_axes"], arrays["state_bounds"]  # Only its training used them.
    return {"n_dimensions": config["dim"], "velocity_gain": 3.0}
