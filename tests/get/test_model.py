import numpy as np
import pytest

import cellsde as cs
from tests.support import FIT_FUNCTIONS, fit_minimal_model


def test_model_exposes_only_documented_attributes(fitted):
    public_names = {name for name in dir(cs.get.model(fitted)) if not name.startswith("_")}
    attribute_names = {"kind", "times", "history", "match", "converged", "intensity"}
    assert public_names == attribute_names | {"drift", "diffusion", "velocity", "compute_jacobian", "growth_rate"}


@pytest.mark.parametrize("kind", FIT_FUNCTIONS)
def test_growth_rate_equals_declared_rate_per_time_unit(make_moving_gaussian, kind):
    adata = make_moving_gaussian((0, 24, 48), velocity=(0.0,), n=60)
    adata.obs["rate"] = 0.01
    model = cs.get.model(fit_minimal_model(adata, kind=kind, growth_key="rate"))
    assert model.growth_rate(adata.obsm["X_state"], 12).mean() == pytest.approx(0.01, rel=0.05)
    with pytest.raises(ValueError, match="pass `t`"):
        model.growth_rate(np.zeros(1))
