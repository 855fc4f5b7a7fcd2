import anndata as ad
import pytest

import cellsde as cs
from tests.support import assert_unchanged, fit_minimal_model


def compute_burst_evidence(rate):
    adata = cs.datasets.bursts(600, (0, 1, 2), rate=rate, diffusion=0.5)
    settings = {"n_updates": 10}
    cs.tl.fit_jump_diffusion(adata, "time", "state", settings=settings, progress=False)
    return adata, cs.tl.jump_evidence(adata, progress=False)


def test_bursts_yield_evidence_that_is_stored_until_next_fit(tmp_path):
    adata, result = compute_burst_evidence(rate=0.3)
    assert result["verdict"] == "jumps"
    assert 0 < result["low"] < result["gain"] < result["high"]
    assert result["n_cells"] == 1200
    jump_variance = 0.3 * (5**2 + 2 * 0.5**2)
    assert adata.obs["jump_diffusion_jump_share"].mean() == pytest.approx(
        jump_variance / (jump_variance + 2 * 0.5**2), abs=0.1
    )

    adata.write_h5ad(tmp_path / "bursts.h5ad")
    assert ad.read_h5ad(tmp_path / "bursts.h5ad").uns["jump_diffusion_jump_evidence"] == result.to_dict()
    fit_minimal_model(adata, kind="jump_diffusion")
    assert "jump_diffusion_jump_evidence" not in adata.uns
    assert "jump_diffusion_jump_share" not in adata.obs


def test_pure_diffusion_yields_no_evidence():
    _, result = compute_burst_evidence(rate=0)
    assert result["verdict"] == "no evidence"
    assert abs(result["gain"]) < 0.02


def test_switch_on_one_branch_is_detected_and_localized(tmp_path):
    adata = cs.datasets.switching(900, (0, 1, 2, 3), rate=0.4, n_dims=4, branching=True)
    cs.tl.fit_jump_diffusion(adata, "time", "state", settings={"n_updates": 15}, progress=False)
    result = cs.tl.jump_evidence(adata, "state", progress=False)
    assert result["verdict"] == "jumps"
    # At time 0, the cells of the two branches are indistinguishable.
    rates = adata.obs.query("time > 0").groupby("state", observed=True)["jump_diffusion_jump_rate"].mean()
    assert rates.to_dict() == pytest.approx({"off": 0.4, "on": 0, "other": 0}, abs=0.08)
    between = result["between"]
    assert between.loc["off", "on"] > 0.8 * between.loc["off"].sum() > 0.2
    assert between.loc["on"].sum() < 0.01

    adata.write_h5ad(tmp_path / "switch.h5ad")
    restored = ad.read_h5ad(tmp_path / "switch.h5ad").uns["jump_diffusion_jump_evidence"]["between"]
    assert restored.to_dict() == between.to_dict()


def test_jump_evidence_rejects_invalid_input(make_moving_gaussian):
    adata = fit_minimal_model(make_moving_gaussian(n=3), kind="jump_diffusion")
    for dataset, options, message in [
        (adata, {"n_folds": 1}, "`n_folds` must be"),
        (adata, {"n_folds": 4}, "only 3 cells"),
        (adata[1:].copy(), {}, "no longer in `adata`"),
        (fit_minimal_model(make_moving_gaussian(n=3), kind="jump_diffusion", jumps=None), {}, "no jumps to test"),
    ]:
        with assert_unchanged(dataset), pytest.raises(ValueError, match=message):
            cs.tl.jump_evidence(dataset, **options)
    with assert_unchanged(adata), pytest.raises(KeyError, match="`groupby`"):
        cs.tl.jump_evidence(adata, "absent")
