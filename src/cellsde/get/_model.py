"""The public interface of a fitted model."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from cellsde._adata.store.entries import load_fit
from cellsde._adata.store.fit import Fit
from cellsde._models.registry import MODEL_REGISTRY


class Model:
    """A fitted model, as :func:`cellsde.get.model` returns it. To simulate it, use :func:`cellsde.tl.simulate`.

    States, times and results are in the units of the data that it was fitted on. `x` is one state or an array with a
    state per row. `t` is one time or a time per row; a time-independent model doesn't need it. `condition` must be
    `None` for a model that was fitted without conditions.

    Attributes
    ----------
    kind
        `"fbsde"`, `"jump_diffusion"` or `"ou"`.
    times
        The times of the snapshots.
    history
        The `value` of each `term` of the loss at each `step` of each training `stage`.
    match
        For each snapshot but the first, how well cells simulated from the first one match it: `w1` and its sampling
        `floor`, the `energy` distance, their `width` relative to the observed one, the fraction of them that lie `far`
        from every observed cell, and the largest `share_error` of a population. If the snapshot was `missed`, the
        `cause` is `"gaps"`, `"shares"` or `"width"`.
    """

    def __init__(self, fit: Fit) -> None:
        self.kind: str = fit.kind
        self.times: np.ndarray = fit.time_range.times.copy()
        self.history: pd.DataFrame = fit.history
        self.match: pd.DataFrame = fit.goodness_of_fit
        self._process = fit.process

    def __repr__(self) -> str:
        parts = [
            f"{MODEL_REGISTRY[self.kind].title} in {len(self._process.units.centre)} dimensions",
            f"{len(self.times)} times from {self.times[0]:g} to {self.times[-1]:g}",
            *([f"{self.intensity:.3g} jumps per time unit"] if self.intensity else []),
            *(["no jumps"] if self.kind == "jump_diffusion" and not self.intensity else []),
            *([] if self._process.dynamics.growth is None else ["with growth"]),
            "reproduces every fitted snapshot"
            if self.converged
            else f"misses {self.match['missed'].sum()} of the snapshots",
        ]
        return f"<{', '.join(parts)}>"

    @property
    def converged(self) -> bool:
        """Whether simulated cells lie where the observed ones do at every snapshot, in the observed proportions."""
        return not self.match["missed"].any()

    @property
    def intensity(self) -> float:
        """The expected number of jumps per cell and time unit, as a mean over the cells of the fit.

        It is 0 unless the fit found jumps or was given their rate. :func:`cellsde.tl.jump_evidence` tests them, and
        writes each cell's rate.
        """
        return self._process.intensity

    def drift(
        self, x: ArrayLike, t: ArrayLike | None = None, *, condition: Hashable | None = None, backward: bool = False
    ) -> np.ndarray:
        """Return the drift with the shape of `x`: the forward drift, or the displacement per unit of reversed time."""
        self._validate_condition(condition)
        return self._process.compute_drift(x, t, backward=backward)

    def diffusion(self, x: ArrayLike, t: ArrayLike | None = None, *, condition: Hashable | None = None) -> np.ndarray:
        """Return σ per square root of the time unit: its diagonal with the shape of `x`, or a full matrix per state."""
        self._validate_condition(condition)
        return self._process.compute_diffusion(x, t)

    def velocity(
        self, x: ArrayLike, t: ArrayLike | None = None, *, condition: Hashable | None = None, device: str = "cpu"
    ) -> np.ndarray:
        """Return the velocity that :func:`cellsde.tl.velocity` reports, with the shape of `x`."""
        self._validate_condition(condition)
        return self._process.compute_velocity(x, t, device=device)

    def compute_jacobian(
        self, x: ArrayLike, t: ArrayLike | None = None, *, condition: Hashable | None = None, device: str = "cpu"
    ) -> np.ndarray:
        """Return the Jacobian of :meth:`velocity` per time unit, with shape (cells, dimensions, dimensions).

        Entry `[c, i, j]` is the derivative of velocity component `i` with respect to coordinate `j` at state `c`. One
        state returns one matrix. Switching rates are piecewise constant, so they contribute nothing.

        Examples
        --------
        >>> cs.get.model(adata).compute_jacobian(adata.obsm["X_pca"][:5], t=1.0).shape[0]
        5
        """
        self._validate_condition(condition)
        return self._process.compute_jacobian(x, t, device=device)

    def growth_rate(self, x: ArrayLike, t: ArrayLike | None = None, *, condition: Hashable | None = None) -> np.ndarray:
        """Return birth rate minus death rate per state, where ln 2 doubles in one time unit. Growth requires `t`."""
        self._validate_condition(condition)
        return self._process.compute_growth_rate(x, t)

    def _validate_condition(self, condition: Hashable | None) -> None:
        if condition is not None:
            raise ValueError(
                f"`condition` is {condition!r}, but this {self.kind!r} model was fitted without conditions, so it "
                "must be None. Omit `condition`, or fit a model on the cells of that condition with `mask_obs`."
            )


def model(adata: AnnData, key: str | None = None) -> Model:
    """Load a fitted model, to evaluate it at any state or to inspect its training history.

    Parameters
    ----------
    adata
        A time course with a fitted model in `.uns`.
    key
        The key of the model, if there are several.

    Returns
    -------
    The :class:`~cellsde.Model`, in the units of the data.

    Examples
    --------
    >>> model = cs.get.model(adata)
    >>> model.velocity(adata.obsm["X_pca"][:5], t=1.0).shape[0]
    5
    """
    return Model(load_fit(adata, key))
