import numpy as np
import pytest
from scipy import sparse

from cellsde._numerics.regression import fit_gene_regression


@pytest.mark.parametrize("convert_block", [np.asarray, sparse.csr_array])
def test_blockwise_regression_matches_numpy_least_squares(convert_block):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3)) * [1e-3, 1, 50] + 7
    expression = rng.poisson(np.exp((x - 7) / [1e-3, 1, 50] @ rng.normal(size=(3, 6)) / 3))
    design = np.column_stack([x, np.ones(200)])
    expected, residuals, *_ = np.linalg.lstsq(design, expression, rcond=None)
    regression = fit_gene_regression(x, map(convert_block, np.array_split(expression, 3)))
    np.testing.assert_allclose(regression.slopes, expected[:3], rtol=1e-6)
    np.testing.assert_allclose(regression.r2, 1 - residuals / 200 / expression.var(0), rtol=1e-6)
