"""Minimal fits, for tests that do not depend on fit quality, and an assertion that an AnnData is unmodified."""

import warnings
from contextlib import contextmanager

import joblib

import cellsde as cs

FIT_FUNCTIONS = {"fbsde": cs.tl.fit_fbsde, "jump_diffusion": cs.tl.fit_jump_diffusion}
MINIMAL_SETTINGS = {
    "fbsde": {"n_updates": 2, "n_euler_steps": 6},
    "jump_diffusion": {"warm_steps": 5, "n_updates": 3, "n_paths": 96},
}


def fit_minimal_model(adata, time_key="time", basis="state", kind="fbsde", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cs.FitWarning)
        FIT_FUNCTIONS[kind](
            adata, time_key, basis, **{"settings": MINIMAL_SETTINGS[kind], "progress": False, **options}
        )
    return adata


def hash_adata(adata):
    slots = (dict(getattr(adata, slot)) for slot in ("obsm", "varm", "obsp", "layers", "uns"))
    return joblib.hash([adata.X, adata.obs.to_csv(), str(adata.obs.dtypes), adata.var.to_csv(), *slots])


@contextmanager
def assert_unchanged(adata):
    initial_hash = hash_adata(adata)
    yield
    assert hash_adata(adata) == initial_hash
