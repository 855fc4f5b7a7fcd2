"""Selection of the model from other arguments, and the errors for missing results."""

import pytest

import cellsde as cs
from tests.analytic import make_brownian_time_course, store_analytic_model
from tests.support import fit_minimal_model


def test_fates_key_and_jump_analyses_select_their_model():
    adata = fit_minimal_model(store_analytic_model(make_brownian_time_course(40)), basis="X", kind="jump_diffusion")
    cs.tl.fates(adata, "side", key="exact", key_added="sides", n_paths=400)
    cs.tl.commitment(adata, fates_key="sides")
    assert "exact_entropy" in adata.obs
    cs.pl.fates(adata, fates_key="sides")
    cs.pl.jumps(adata)
    assert cs.tl.jump_evidence(adata, progress=False).name == "jump_diffusion"
    with pytest.raises(ValueError, match="several models"):
        cs.pl.fates(adata)


def test_missing_result_error_names_function_that_writes_it():
    adata = store_analytic_model(make_brownian_time_course(40))
    with pytest.raises(KeyError, match=r"then `tl\.velocity`"):
        cs.pl.velocity_arrows(adata, color="exact_velocity_confidence")
    with pytest.raises(KeyError, match=r"Run `tl\.ancestors`"):
        cs.pl.fates(adata, fates_key="exact_ancestors")
