"""An argument of the wrong type raises `TypeError`, and an invalid value of the right type raises `ValueError`."""

import pytest

import cellsde as cs
from tests.support import assert_unchanged, fit_minimal_model


@pytest.fixture(scope="module")
def adata(make_moving_gaussian):
    return fit_minimal_model(make_moving_gaussian(n=10))


@pytest.mark.parametrize(
    ("function", "parameter", "wrong_type", "wrong_value"),
    [
        (cs.tl.simulate, "n_paths", "10", 0),
        (cs.tl.simulate, "n_jobs", 1.5, 0),
        (cs.tl.simulate, "rng", "seed", -1),
        (cs.tl.evaluate, "n_cells", 10.5, 1),
        (cs.tl.resample, "n_resamples", "4", -1),
        (cs.tl.cross_validate, "grid", ["width"], {"width": [0]}),
    ],
)
def test_exception_class_distinguishes_type_from_value(adata, function, parameter, wrong_type, wrong_value):
    with assert_unchanged(adata):
        with pytest.raises(TypeError, match=f"`{parameter}` must be"):
            function(adata, **{parameter: wrong_type})
        with pytest.raises(ValueError, match="must be"):
            function(adata, **{parameter: wrong_value})


def test_ingest_rejects_array_as_query_with_type_error(adata):
    with pytest.raises(TypeError, match="`query` must be an AnnData of new cells, not ndarray"):
        cs.tl.ingest(adata.obsm["X_state"], adata)


def test_string_for_boolean_raises_type_error(adata):
    with assert_unchanged(adata):
        with pytest.raises(TypeError, match="`throughout` must be one of False, True, not 'no'"):
            cs.tl.perturb(adata, "a", "time", throughout="no")
        with pytest.raises(TypeError, match="`curved` must be one of True, False, not 'no'"):
            cs.tl.fit_fbsde(adata, "time", "state", settings={"curved": "no"})
