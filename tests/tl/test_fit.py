"""How every fit function reads, validates and modifies its AnnData."""

import random
import subprocess
import sys
import warnings

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import cellsde as cs
from tests.support import FIT_FUNCTIONS, MINIMAL_SETTINGS, assert_unchanged, fit_minimal_model

TIMES = (0, 0.5, 2, 4)


@pytest.fixture
def gaussian_adata(make_moving_gaussian):
    return make_moving_gaussian(TIMES, n=40)


@pytest.fixture(scope="module", params=FIT_FUNCTIONS)
def reference_fit(request, make_moving_gaussian):
    """A model kind, and the velocities that it estimates from a dense array with numeric times."""
    adata = fit_minimal_model(make_moving_gaussian(TIMES, n=40), kind=request.param, key_added="m")
    return request.param, adata.obsm["m_velocity_state"]


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
@pytest.mark.parametrize(("scale", "add_artifacts"), [(1e-3, False), (1e4, True)])
@pytest.mark.parametrize("kind", FIT_FUNCTIONS)
def test_fit_recovers_constant_velocity(make_moving_gaussian, kind, scale, add_artifacts):
    velocity = np.array([1.0, -0.5]) * scale
    adata = make_moving_gaussian(TIMES, velocity, width=0.5 * scale)
    adata.obs["label"] = adata.obs["time"].map({0: "D0", 0.5: "12h", 2: "day 2", 4: "4d"})
    rows = np.random.default_rng(0).permutation(adata.n_obs)
    if add_artifacts:  # Duplicates, a constant column, an outlier and an offset.
        rows, velocity = np.append(rows, rows[:300]), np.append(velocity, 0)
        adata.obsm["X_state"][rows[500], 0] += 1000 * scale
        adata.obsm["X_state"] = np.column_stack([adata.obsm["X_state"], np.ones(adata.n_obs)]) + 1e7 * scale
    adata = adata[rows].copy()
    FIT_FUNCTIONS[kind](adata, "label", "state", progress=False)
    relative_error = (adata.obsm[f"{kind}_velocity_state"] - velocity) / np.linalg.norm(velocity)
    assert np.linalg.norm(relative_error.mean(0)) < 0.15
    assert pd.Series(np.linalg.norm(relative_error, axis=1)).groupby(adata.obs["time"].to_numpy()).median().max() < 0.25
    assert cs.get.model(adata).converged


@pytest.mark.parametrize(
    ("labels", "units_per_day"),
    [
        (["0", "0,5", "2", "4"], 1),
        (["E8.5", "E9", "E10.5", "E12.5"], 1),
        (["6hpf", "18hpf", "54hpf", "102hpf"], 24),
        (["Day 00-01", "Day 1", "Day 02-03", "Day 04-05"], 1),
        (pd.to_timedelta(TIMES, unit="D"), 1),
    ],
)
def test_time_label_format_and_row_order_change_only_time_unit(gaussian_adata, reference_fit, labels, units_per_day):
    kind, velocity = reference_fit
    gaussian_adata.obs["label"] = pd.Categorical(np.repeat(labels, 40), labels[::-1])
    order = np.random.default_rng(1).permutation(gaussian_adata.n_obs)
    fitted = fit_minimal_model(gaussian_adata[order].copy(), "label", kind=kind, key_added="m")
    np.testing.assert_allclose(fitted.obsm["m_velocity_state"] * units_per_day, velocity[order], atol=1e-4)


@pytest.mark.parametrize("input_format", ["frame", "sparse", "dask", "genes", "layer", "masked", "wide"])
def test_fit_is_independent_of_input_format(gaussian_adata, reference_fit, input_format):
    kind, velocity = reference_fit
    x, options = gaussian_adata.obsm["X_state"], {}
    if input_format in {"genes", "layer"}:
        matrix = sparse.csc_matrix(np.column_stack([x[:, 0], x.sum(1), x[:, 1]]))
        gaussian_adata = ad.AnnData(
            matrix if input_format == "genes" else 0 * matrix, gaussian_adata.obs, layers={"log": matrix}
        )
        options = {"basis": "X", "mask_var": [True, False, True], "layer": "log" if input_format == "layer" else None}
    elif input_format == "masked":
        masked_cells = ad.AnnData(
            obs=pd.DataFrame({"time": [np.nan, 9]}, ["a", "b"]), obsm={"X_state": np.array([[0, 0], [np.nan, 1]])}
        )
        gaussian_adata, options = (
            ad.concat([gaussian_adata, masked_cells]),
            {"mask_obs": np.arange(len(x) + 2) < len(x)},
        )
    elif input_format == "wide":
        gaussian_adata.obsm["X_state"], options = np.column_stack([x, x + np.nan]), {"n_comps": 2}
    else:
        frame = pd.DataFrame(x, gaussian_adata.obs_names, ["a", "b"])
        gaussian_adata.obsm["X_state"] = {
            "frame": frame,
            "sparse": sparse.csr_matrix(x),
            "dask": da.array(x),
        }[input_format]
    fit_minimal_model(gaussian_adata, kind=kind, key_added="m", **options)
    actual = gaussian_adata.obsm[f"m_velocity_{options.get('basis', 'state')}"]
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual[: len(x)], velocity, atol=1e-3)


@pytest.mark.parametrize(
    ("input_dtype", "expected_dtype"), [("float32", "float32"), ("float64", "float64"), ("int32", "float64")]
)
def test_result_dtype_follows_input_dtype(gaussian_adata, input_dtype, expected_dtype):
    gaussian_adata.obsm["X_state"] = (10 * gaussian_adata.obsm["X_state"]).astype(input_dtype)
    fit_minimal_model(gaussian_adata)
    assert (
        gaussian_adata.obsm["fbsde_velocity_state"].dtype
        == cs.tl.simulate(gaussian_adata, 1).obsm["X_state"].dtype
        == expected_dtype
    )


def test_default_basis_is_neighbors_representation_then_pca(gaussian_adata):
    gaussian_adata.obsm["X_pca"] = gaussian_adata.obsm["state"] = gaussian_adata.obsm["X_state"]
    assert fit_minimal_model(gaussian_adata, basis=None).uns["fbsde"]["space"]["basis"] == "X_pca"
    gaussian_adata.uns["neighbors"] = {"params": {"use_rep": "state"}}
    assert fit_minimal_model(gaussian_adata, basis=None).uns["fbsde"]["space"]["basis"] == "state"


@pytest.mark.filterwarnings("ignore::cellsde.FitWarning", "ignore::anndata.ImplicitModificationWarning")
def test_fitting_copy_or_view_leaves_original_unchanged(gaussian_adata):
    fit_minimal_model(gaussian_adata)
    with assert_unchanged(gaussian_adata):
        copy = cs.tl.fit_fbsde(
            gaussian_adata, "time", "state", settings=MINIMAL_SETTINGS["fbsde"], rng=1, copy=True, progress=False
        )
        view = fit_minimal_model(gaussian_adata[::2])
        cs.tl.velocity(gaussian_adata[1::2], "state")
    assert len({adata.uns["fbsde"]["checksum"] for adata in (gaussian_adata, copy, view)}) == 3


@pytest.mark.parametrize("kind", FIT_FUNCTIONS)
def test_fit_preserves_global_state_and_is_silent_without_progress(gaussian_adata, kind, capsys, monkeypatch):
    def get_global_state():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return (
            torch.get_rng_state().tolist(),
            numpy_state[1].tolist(),
            numpy_state[2],
            random.getstate(),
            torch.get_num_threads(),
        )

    state_before = get_global_state()
    cs.tl.simulate(fit_minimal_model(gaussian_adata, kind=kind), 1)
    assert get_global_state() == state_before
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    fit_minimal_model(gaussian_adata, kind=kind, progress=True)
    assert "step" in capsys.readouterr().err


def make_value_setter(slot, key, rows, value):
    def set_values(adata):
        values = np.array(getattr(adata, slot)[key], dtype=type(value) if slot == "obsm" else object)
        values[rows] = value
        getattr(adata, slot)[key] = values

    return set_values


@pytest.mark.parametrize(
    ("modify_adata", "options", "message"),
    [
        (None, {"basis": "umap"}, "neither 'umap' nor 'X_umap'.*'X_state'"),
        (None, {"time_key": "day"}, "no column 'day'.*'time'"),
        (None, {"basis": "X"}, "no columns"),
        (None, {"layer": "counts"}, "no 'counts'"),
        (None, {"n_comps": 3}, "`n_comps`.*1 to 2"),
        (None, {"mask_obs": np.ones(160)}, "True or False"),
        (None, {"mask_obs": np.zeros(160, bool)}, "selects nothing"),
        (None, {"mask_obs": np.arange(160) < 40}, "only one time point"),
        (None, {"sample_key": "donor"}, "`sample_key`.*'donor'"),
        (None, {"key_added": "a/b"}, "slashes"),
        (None, {"device": "gpu"}, "`device`"),
        (None, {"rng": -1}, "`rng`"),
        (None, {"settings": {"epochs": 3}}, "no 'epochs'"),
        (None, {"settings": {"n_steps": 3}}, "no 'n_steps'.*n_updates"),
        (None, {"settings": {"steps": 3}}, "no 'steps'.*n_updates"),
        (lambda adata: adata.uns.update(pca={"variance": 1}), {"key_added": "pca"}, "something other than a model"),
        (lambda adata: adata.obs.insert(0, "g", 1e3), {"growth_key": "g"}, "160 cells.*ln 2"),
        (make_value_setter("obs", "time", slice(3), np.nan), {}, r"obs\['time'\].*3 cells.*mask_obs"),
        (make_value_setter("obs", "time", slice(5), "early"), {}, r"'early' \(5 cells\).*parse_time"),
        (make_value_setter("obs", "time", slice(None), np.linspace(0, 1, 160)), {}, "pseudotime.*bin_time"),
        (make_value_setter("obsm", "X_state", slice(4), np.nan), {}, r"obsm\['X_state'\].*4 cells"),
        (make_value_setter("obsm", "X_state", slice(2), np.inf), {}, "infinite values in 2 cells"),
        (make_value_setter("obsm", "X_state", slice(None), 1.0), {}, "same coordinates"),
    ],
)
@pytest.mark.parametrize("kind", FIT_FUNCTIONS)
def test_fit_rejects_invalid_input_without_modifying_adata(gaussian_adata, kind, modify_adata, options, message):
    if modify_adata:
        modify_adata(gaussian_adata)
    with assert_unchanged(gaussian_adata), pytest.raises((ValueError, KeyError), match=message):
        fit_minimal_model(gaussian_adata, kind=kind, **options)


def test_import_and_validation_do_not_load_torch_or_pot():
    script = """
import sys, anndata, numpy, scanpy
slow_modules = {"torch", "ot"} - set(sys.modules)  # Old releases of anndata import torch themselves.
import cellsde as cs
adata = anndata.AnnData(obs={"t": [0.0, 1.0] * 5}, obsm={"X_pca": numpy.full((10, 2), numpy.inf)})
for fit in (cs.tl.fit_fbsde, cs.tl.fit_jump_diffusion, cs.tl.fit_ou, cs.tl.cross_validate):
    try:
        fit(adata, "t")
    except ValueError:
        print("rejected")
for module in (cs.pp, cs.tl, cs.pl, cs.get, cs.datasets):
    [getattr(module, name) for name in module.__all__]
print(slow_modules & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["rejected"] * 4 + ["set()"]


@pytest.mark.parametrize("kind", FIT_FUNCTIONS)
def test_failed_fit_preserves_previous_model(gaussian_adata, kind, monkeypatch):
    fit_minimal_model(gaussian_adata, kind=kind)
    monkeypatch.setattr(
        torch.optim.Adam,
        "step",
        lambda self: [parameter.data.fill_(np.nan) for parameter in self.param_groups[0]["params"]],
    )
    with (
        assert_unchanged(gaussian_adata),
        pytest.raises(FloatingPointError, match=r"diverged.*mask_obs.*learning_rate"),
    ):
        fit_minimal_model(gaussian_adata, kind=kind)

    def raise_interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.optim.Adam, "step", raise_interrupt)
    with assert_unchanged(gaussian_adata), pytest.raises(KeyboardInterrupt):
        fit_minimal_model(gaussian_adata, kind=kind)


def test_failed_fit_check_emits_fit_warning_that_can_be_raised(make_moving_gaussian):
    adata = make_moving_gaussian((0, 1, 2), velocity=(0.0,), width=0.1)
    adata.obsm["X_state"][300:450] += 5  # A linear SDE cannot make a Gaussian bimodal at one time.
    with assert_unchanged(adata), warnings.catch_warnings():
        warnings.simplefilter("error", cs.FitWarning)
        with pytest.raises(cs.FitWarning, match=r"at 1, \d+% of them lie far.*fit_fbsde"):
            cs.tl.fit_ou(adata, "time", "state", progress=False)
