"""Each fit and analysis logs, at INFO, the values that it chose and the entries that it wrote."""

import logging

import anndata as ad
import numpy as np
import pytest

import cellsde as cs
from tests.support import FIT_FUNCTIONS, MINIMAL_SETTINGS, fit_minimal_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ENTRY_SLOTS = ("uns", "obs", "obsm", "var", "layers")
OU_OPTIONS = {"model": "ou", "settings": {"warm_steps": 2, "n_updates": 1}, "progress": False}


@pytest.fixture(scope="module")
def unfitted_adata(make_moving_gaussian):
    """80 cells at each of the times 0, 1 and 3, with two genes and two final groups."""
    adata = make_moving_gaussian((0, 1, 3), velocity=(1.0, 0.0), n=80)
    x = adata.obsm["X_state"]
    adata = ad.AnnData(x + 5, adata.obs, {"var_names": ["a", "b"]}, obsm={"X_state": x, "X_umap": np.tanh(x / 4)})
    adata.obs["side"] = np.where(adata.obs["time"] < 3, "early", np.where(x[:, 1] > 0, "up", "down"))
    adata.obs["condition"] = np.tile(["control", "drug"], 120)
    return adata


@pytest.fixture(scope="module")
def _fitted_adata(unfitted_adata):
    adata = fit_minimal_model(unfitted_adata.copy())
    cs.tl.fates(adata, "side", n_paths=200)
    return adata


@pytest.fixture
def adata(_fitted_adata):
    return _fitted_adata.copy()


@pytest.fixture
def capture_log(caplog):
    """A function that runs a call and returns the text that `tl` and `get` logged during it."""

    def run_call(function, *args, **kwargs):
        caplog.clear()
        with caplog.at_level(logging.INFO, "cellsde"):
            function(*args, **kwargs)
        records = [record for record in caplog.records if record.name.startswith(("cellsde.tl.", "cellsde.get."))]
        assert {record.levelno for record in records} == {logging.INFO}
        return "\n".join(record.getMessage() for record in records)

    return run_call


def list_entries(adata):
    return {f"{slot}[{key!r}]" for slot in ENTRY_SLOTS for key in getattr(adata, slot)}


@pytest.mark.parametrize("kind", FIT_FUNCTIONS)
def test_fit_logs_input_size_and_written_entries(unfitted_adata, capture_log, kind):
    options = {"settings": MINIMAL_SETTINGS[kind], "key_added": "m", "progress": False, "copy": True}
    text = capture_log(FIT_FUNCTIONS[kind], unfitted_adata, "time", "state", **options)
    assert f"{kind!r} model to 240 cells at 3 times of obs['time'], in 2 dimensions of obsm['X_state']" in text
    assert "of 2 snapshots; wrote uns['m'], obsm['m_velocity_state'], obs['m_growth']" in text


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (cs.tl.fates, {"groupby": "side", "n_paths": 200, "key_added": "f"}, "obs['side'] at time 3;"),
        (cs.tl.ancestors, {"groupby": "side", "n_paths": 200}, "obs['side'] at time 0;"),
        (cs.tl.commitment, {}, "2 fates of model 'fbsde' at threshold 0.5"),
        (cs.tl.velocity, {}, "into 2 genes"),
        (cs.tl.velocity, {"basis": "umap"}, "onto obsm['X_umap']"),
        (cs.tl.resample, {"n_resamples": 2, "progress": False}, "2 times on halves of the cells"),
    ],
)
def test_analysis_logs_defaults_and_every_new_result(adata, capture_log, function, arguments, expected):
    previous_entries = list_entries(adata)
    text = capture_log(function, adata, **arguments)
    assert expected in text
    logged_entries = set(text.partition("; wrote ")[2].split(", "))
    assert logged_entries == list_entries(adata) - previous_entries - {"uns['cellsde_outputs']"}


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (cs.tl.simulate, {"times": [1, 2], "n_paths": 10}, "10 paths of model 'fbsde' at 2 times from 1 to 2"),
        (cs.tl.attractors, {}, "of model 'fbsde' at time 3, near 80 cells"),
        (cs.tl.most_probable_path, {"start": [0, 0], "end": [3, 0], "n_steps": 4}, "from time 0 to 3 in 4 steps"),
        (cs.tl.couplings, {"n_paths": 200}, "2 transition matrices of model 'fbsde', from 200 paths"),
        (cs.tl.evaluate, {"n_cells": 10, "baselines": []}, "at times '1', '3', simulated from the first snapshot"),
        (cs.tl.drivers, {"n_resamples": 0, "max_probability": 1}, "2 genes of X for the fates 'down', 'up'"),
        (
            cs.tl.perturb,
            {"genes": "a", "groupby": "side", "n_paths": 20, "n_matched": 0, "n_resamples": 0},
            "'a' jointly in model 'fbsde', and read obs['side'] at time 3, with 20 paths and 0 refits",
        ),
        (cs.tl.cross_validate, {"n_cells": 10, **OU_OPTIONS}, "'ou' on obsm['X_state'] in 1 folds"),
        (
            cs.tl.compare,
            {"time_key": "time", "basis": "state", "condition_key": "condition", "n_resamples": 2, **OU_OPTIONS},
            "'speed' of 'drug' with the reference 'control', over cells",
        ),
        (cs.get.composition, {"groupby": "side", "n_paths": 100}, "obs['side'] at 3 times, from 100 paths"),
        (cs.get.transitions, {"groupby": "side", "n_paths": 200}, "obs['side'] from time 0 to 3, from 200 paths"),
        (
            cs.get.trends,
            {"genes": "a", "groupby": "side", "times": [0, 3], "n_paths": 200},
            "1 genes at 2 times, for the fates 'down', 'up'",
        ),
    ],
)
def test_analysis_that_returns_its_result_logs_defaults(adata, capture_log, function, arguments, expected):
    assert expected in capture_log(function, adata, **arguments)


def test_cluster_paths_logs_features_and_column(adata, capture_log):
    text = capture_log(cs.tl.cluster_paths, cs.tl.simulate(adata, [1, 2], n_paths=10, divide=False), 2)
    assert text == "Clustered 10 paths into 2 groups by obsm['X_state']; wrote obs['cluster']"


def test_ingest_logs_coordinate_source_and_entries(adata, capture_log):
    query = ad.AnnData(obs=adata.obs[[]][::10], obsm={"X_state": adata.obsm["X_state"][::10]})
    text = capture_log(cs.tl.ingest, query, adata, keep_basis=True, n_paths=200)
    assert "24 query cells onto model 'fbsde' by their existing coordinates" in text
    assert set(text.partition("; wrote ")[2].split(", ")) >= {"obsm['X_umap']", "obsm['fbsde_fates']", "uns['fbsde']"}


def test_jump_evidence_logs_verdict_and_entries(unfitted_adata, capture_log):
    adata = fit_minimal_model(unfitted_adata.copy(), kind="jump_diffusion", key_added="m")
    text = capture_log(cs.tl.jump_evidence, adata, progress=False)
    assert "verdict 'no evidence'; wrote uns['m_jump_evidence'], obs['m_jump_rate'], obs['m_jump_share']" in text


def test_default_log_level_emits_no_records(adata, caplog):
    cs.tl.velocity(adata)
    assert not caplog.records
    assert not logging.getLogger("cellsde").handlers
