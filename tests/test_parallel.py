"""A fixed seed produces identical results for any `n_jobs`, and on a Dask cluster."""

import os
from functools import partial

import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import cellsde as cs
from tests.processes import LinearDynamics, make_process
from tests.support import MINIMAL_SETTINGS


def compute_scores_and_endpoints(adata, n_jobs):
    options = {"settings": MINIMAL_SETTINGS["fbsde"], "n_cells": 30, "baselines": "straight OT", "progress": False}
    scores = cs.tl.cross_validate(adata, times=[1, 3], n_jobs=n_jobs, **options)
    return scores, cs.tl.simulate(adata, 2, n_paths=5000, n_jobs=n_jobs, device="cpu").obsm["X_pca"]


def assert_results_equal(actual, expected):
    pd.testing.assert_frame_equal(actual[0], expected[0])
    np.testing.assert_array_equal(actual[1], expected[1])


@pytest.fixture(scope="module")
def serial_results(_fbsde):
    return compute_scores_and_endpoints(_fbsde, 1)


@pytest.fixture(scope="module")
def dask_cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster):
        yield cluster


def test_two_processes_reproduce_serial_results(fbsde, serial_results):
    assert_results_equal(compute_scores_and_endpoints(fbsde, 2), serial_results)


@pytest.mark.usefixtures("dask_cluster")
def test_dask_cluster_reproduces_serial_results(fbsde, serial_results):
    with joblib.parallel_config(backend="dask"):
        assert_results_equal(compute_scores_and_endpoints(fbsde, -1), serial_results)


def terminate_first_worker(marker_path, previous_state, next_state):
    """Exit the first worker process that calls this solver hook. Later calls return `next_state` unchanged."""
    try:
        marker_path.touch(exist_ok=False)
    except FileExistsError:
        return next_state
    os._exit(1)


@pytest.mark.usefixtures("dask_cluster")
def test_worker_termination_does_not_change_paths(tmp_path):
    def simulate_paths(**options):
        process = make_process(LinearDynamics(sigma=1.0))
        return process.simulate_paths(np.zeros((20_000, 1)), 0, [1], rng=np.random.default_rng(0), **options).x

    marker_path = tmp_path / "terminated"
    with joblib.parallel_config(backend="dask"):
        actual = simulate_paths(hook=partial(terminate_first_worker, marker_path), n_jobs=-1)
    assert marker_path.exists()
    np.testing.assert_array_equal(actual, simulate_paths())
