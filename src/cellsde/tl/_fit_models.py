"""The public fit function of each model."""

from collections.abc import Mapping
from typing import Any, Literal

from anndata import AnnData

from cellsde._adata.read.fields import Mask
from cellsde._adata.read.lineage import Lineage
from cellsde._checks import Seed
from cellsde._models.fbsde.settings import FBSDESettings
from cellsde._models.jump.settings import JumpSettings, OUSettings

from ._fit import add_fit_docs, fit_and_store_model


@add_fit_docs
def fit_fbsde(
    adata: AnnData,
    time_key: str,
    basis: str | None = None,
    *,
    n_comps: int | None = None,
    layer: str | None = None,
    mask_var: Mask | None = None,
    mask_obs: Mask | None = None,
    sample_key: str | None = None,
    growth_key: str | None = None,
    learn_growth: bool | None = None,
    lineage_key: str | None = None,
    lineage: Lineage | None = None,
    clone_key: str | None = None,
    velocity_key: str | None = None,
    settings: FBSDESettings | Mapping[str, Any] | None = None,
    key_added: str = "fbsde",
    device: str = "auto",
    rng: Seed = 0,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Fit a forward and a backward drift that transport cells through every snapshot (Zhang et al. 2024).

    Choose this model to interpolate between snapshots, or to trace cells back. Its drifts change with time, so it
    doesn't run beyond the first or the last snapshot.

    Parameters
    ----------
    {parameters}
    velocity_key
        Measured velocities, such as RNA velocity, whose direction the fit is drawn toward: an `.obsm` key with the
        basis's columns or, for a fit on genes, a layer.
    settings
        The noise, the penalties' weights, the network and the training: a :class:`~cellsde.FBSDESettings`, or a dict of
        its fields.

    Returns
    -------
    {returns}

    Examples
    --------
    >>> cs.tl.fit_fbsde(adata, "day", "pca")  # doctest: +SKIP

    A quick, rough fit beside it:

    >>> cs.tl.fit_fbsde(adata, "day", "pca", settings={"n_updates": 0}, key_added="rough")
    """
    return fit_and_store_model(
        adata,
        time_key,
        basis,
        FBSDESettings.from_argument(settings),
        n_comps=n_comps,
        layer=layer,
        mask_var=mask_var,
        mask_obs=mask_obs,
        sample_key=sample_key,
        growth_key=growth_key,
        learn_growth=learn_growth,
        lineage_key=lineage_key,
        lineage=lineage,
        clone_key=clone_key,
        velocity_key=velocity_key,
        key_added=key_added,
        device=device,
        rng=rng,
        progress=progress,
        copy=copy,
    )


class _DefaultValue(str):
    """A default that prints as its value in a signature, but is distinguishable from an explicit equal argument."""


_DEFAULT_JUMPS: Any = _DefaultValue("gaussian")
_DEFAULT_LOSS: Any = _DefaultValue("transport")


@add_fit_docs
def fit_jump_diffusion(
    adata: AnnData,
    time_key: str,
    basis: str | None = None,
    *,
    jumps: Literal["gaussian", "exponential"] | None = _DEFAULT_JUMPS,
    intensity: float | None = None,
    loss: Literal["transport", "wgan"] = _DEFAULT_LOSS,
    period: float | None = None,
    settings: JumpSettings | Mapping[str, Any] | None = None,
    n_comps: int | None = None,
    layer: str | None = None,
    mask_var: Mask | None = None,
    mask_obs: Mask | None = None,
    sample_key: str | None = None,
    growth_key: str | None = None,
    learn_growth: bool | None = None,
    lineage_key: str | None = None,
    lineage: Lineage | None = None,
    clone_key: str | None = None,
    key_added: str = "jump_diffusion",
    device: str = "auto",
    rng: Seed = 0,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Fit the jump diffusion of Gao et al., dX = b(X) dt + σ(X) dW + c(X) dJ, to a time course.

    The coefficients depend on a cell's state and not on time, so the model can be simulated beyond the last snapshot,
    but not backward. Its velocity is b + λ c E[ξ], where jumps ξ arrive at the rate λ. That rate is constant as in the
    paper, or depends on the state where cells switch from one population to another. It is 0 if the snapshots show no
    evidence of jumps. :func:`jump_evidence` tests the jumps that a fit has found.

    Parameters
    ----------
    {parameters}
    jumps
        The distribution of jump sizes, or `None` for a plain diffusion.
    intensity
        A constant number of jumps per cell and time unit, which the model then keeps even if its jumps shrink to size
        0. By default the rate is learned, and is 0 where the fit finds no jumps.
    loss
        `"transport"` minimises the Wasserstein distance directly. `"wgan"` estimates it with a critic for each
        interval, as the paper does, and is slower.
    period
        For a cycle, the time after the first snapshot at which the last one leads back to it.
    settings
        Rarely needed settings: a :class:`cellsde.JumpSettings`, or a dict of some of its fields. The four arguments
        above override it where they are given.

    Returns
    -------
    {returns}

    Examples
    --------
    >>> bursts = cs.datasets.bursts(rate=0.4)
    >>> cs.tl.fit_jump_diffusion(bursts, "time", "state", settings={"n_updates": 30, "warm_steps": 50}, progress=False)
    >>> round(cs.get.model(bursts).intensity, 1)
    0.4
    """
    choices = {
        name: value for name, value in {"jumps": jumps, "loss": loss}.items() if not isinstance(value, _DefaultValue)
    }
    numbers = {name: value for name, value in {"intensity": intensity, "period": period}.items() if value is not None}
    return fit_and_store_model(
        adata,
        time_key,
        basis,
        JumpSettings.from_argument(settings, **choices, **numbers),
        n_comps=n_comps,
        layer=layer,
        mask_var=mask_var,
        mask_obs=mask_obs,
        sample_key=sample_key,
        growth_key=growth_key,
        learn_growth=learn_growth,
        lineage_key=lineage_key,
        lineage=lineage,
        clone_key=clone_key,
        key_added=key_added,
        device=device,
        rng=rng,
        progress=progress,
        copy=copy,
    )


@add_fit_docs
def fit_ou(
    adata: AnnData,
    time_key: str,
    basis: str | None = None,
    *,
    period: float | None = None,
    settings: OUSettings | Mapping[str, Any] | None = None,
    n_comps: int | None = None,
    layer: str | None = None,
    mask_var: Mask | None = None,
    mask_obs: Mask | None = None,
    sample_key: str | None = None,
    growth_key: str | None = None,
    learn_growth: bool | None = None,
    lineage_key: str | None = None,
    lineage: Lineage | None = None,
    clone_key: str | None = None,
    key_added: str = "ou",
    device: str = "auto",
    rng: Seed = 0,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Fit an Ornstein–Uhlenbeck process, dX = θ (μ − X) dt + σ dW, with a matrix θ and a diagonal σ.

    It can translate, rotate, stretch and diffuse a population, but not split it, so it is the baseline that shows what
    a nonlinear model adds.

    Parameters
    ----------
    {parameters}
    period
        For a cycle, the time after the first snapshot at which the last one leads back to it.
    settings
        Rarely needed settings, as a dict: `n_updates`, `warm_steps`, `n_paths`, `steps_per_interval` and
        `learning_rate`, which :class:`cellsde.JumpSettings` describes.

    Returns
    -------
    {returns}

    Examples
    --------
    >>> gaussian = cs.datasets.bursts(rate=0)
    >>> cs.tl.fit_ou(gaussian, "time", "state", settings={"n_updates": 20, "warm_steps": 20}, progress=False)
    >>> gaussian.obsm["ou_velocity_state"].shape
    (4000, 2)
    """
    return fit_and_store_model(
        adata,
        time_key,
        basis,
        OUSettings.from_argument(settings, **({} if period is None else {"period": period})),
        n_comps=n_comps,
        layer=layer,
        mask_var=mask_var,
        mask_obs=mask_obs,
        sample_key=sample_key,
        growth_key=growth_key,
        learn_growth=learn_growth,
        lineage_key=lineage_key,
        lineage=lineage,
        clone_key=clone_key,
        key_added=key_added,
        device=device,
        rng=rng,
        progress=progress,
        copy=copy,
    )
