"""Results are independent of the user's torch, joblib and tqdm configuration, and memory limits are enforced."""

import io
import re
import sys
from contextlib import ExitStack, contextmanager, redirect_stderr
from types import SimpleNamespace

import anndata as ad
import joblib
import numpy as np
import pytest
import torch

import cellsde as cs
from cellsde._numerics.devices import limit_threads
from cellsde._numerics.execution import show_progress
from tests.support import fit_minimal_model

USER_THREAD_COUNT = 3


@contextmanager
def apply_nondefault_torch_settings():
    """Change torch's global settings, and assert that they are unchanged at the end of the block."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.float32)
        torch.set_num_threads(USER_THREAD_COUNT)
        torch.set_default_dtype(torch.float64)
        for context in (torch.device("meta"), torch.inference_mode(), torch.autocast("cpu")):
            stack.enter_context(context)
        yield
        assert (torch.get_num_threads(), torch.get_default_dtype()) == (USER_THREAD_COUNT, torch.float64)
        assert torch.ones(1).is_meta
        assert torch.is_inference_mode_enabled()


def simulate_endpoints(adata, **options):
    return cs.tl.simulate(adata, 1, n_paths=2100, device="cpu", **options).obsm["X_state"]


def get_max_thread_count(library):
    (thread_count,) = re.findall(rf"{library}_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info())
    return int(thread_count)


@pytest.fixture(scope="module")
def fitted_adata(make_moving_gaussian):
    return fit_minimal_model(make_moving_gaussian(times=(0, 1), n=30))


@pytest.mark.parametrize("kind", ["fbsde", "jump_diffusion"])
def test_global_torch_settings_do_not_affect_results_and_are_restored(make_moving_gaussian, kind):
    def fit_and_simulate():
        adata = fit_minimal_model(
            make_moving_gaussian(times=(0, 1), velocity=np.ones(8), n=30), kind=kind, device="cpu"
        )
        return simulate_endpoints(adata)

    expected = fit_and_simulate()
    with apply_nondefault_torch_settings():
        np.testing.assert_array_equal(fit_and_simulate(), expected)


@pytest.mark.parametrize(
    "library",
    [
        pytest.param("omp", marks=pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="no OpenMP")),
        pytest.param("mkl", marks=pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="no MKL")),
    ],
)
def test_threading_library_is_limited_to_one_thread_and_restored(library):
    with apply_nondefault_torch_settings():
        assert get_max_thread_count(library) == USER_THREAD_COUNT
        with limit_threads():
            assert get_max_thread_count(library) == 1
        assert get_max_thread_count(library) == USER_THREAD_COUNT


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("backend", ["threading", "multiprocessing", "sequential"])
def test_paths_are_independent_of_joblib_backend(fitted_adata, backend):
    expected = simulate_endpoints(fitted_adata)
    with joblib.parallel_config(backend=backend), apply_nondefault_torch_settings():
        np.testing.assert_array_equal(simulate_endpoints(fitted_adata, n_jobs=2), expected)


def test_container_memory_limit_bounds_available_memory(fitted_adata, monkeypatch):
    monkeypatch.setattr("proclimits.get_memory_budget", lambda: SimpleNamespace(available=1e8))
    with pytest.raises(ValueError, match=r"0\.1 GB are free"):
        cs.tl.simulate(fitted_adata, 1, n_paths=10**6)


@pytest.mark.parametrize(
    ("is_terminal", "tqdm_disable", "expected_visible"), [(True, "", True), (False, "", False), (True, "1", False)]
)
def test_progress_bar_is_visible_only_on_terminal_without_tqdm_disable(
    monkeypatch, is_terminal, tqdm_disable, expected_visible
):
    monkeypatch.setenv("TQDM_DISABLE", tqdm_disable)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    with redirect_stderr(stream):
        assert list(show_progress(range(3), "work", 3, "step", enabled=True)) == [0, 1, 2]
    assert bool(stream.getvalue()) == expected_visible


@pytest.mark.filterwarnings("ignore")
def test_lazy_anndata_raises_value_error_that_names_to_memory(fitted_adata, tmp_path):
    path = tmp_path / "fitted.h5ad"
    adata = ad.AnnData(fitted_adata.obsm["X_state"], fitted_adata.obs, obsm=fitted_adata.obsm, uns=fitted_adata.uns)
    adata.write_h5ad(path)
    lazy_adata = ad.experimental.read_lazy(path)
    for function in (cs.tl.simulate, fit_minimal_model, lambda adata: cs.pp.parse_time(adata, "time")):
        with pytest.raises(ValueError, match=r"read_lazy.*to_memory"):
            function(lazy_adata)
    np.testing.assert_array_equal(simulate_endpoints(lazy_adata.to_memory()), simulate_endpoints(fitted_adata))
