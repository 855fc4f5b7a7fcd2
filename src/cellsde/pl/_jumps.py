"""Jump rates and sampled jumps on an embedding."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from cellsde._adata.read.fields import Mask
from cellsde._adata.results.model_lookup import load_jump_fit
from cellsde._checks import Seed, create_rng, require_count

from ._annotations import add_arrow
from ._canvas import Canvas, Save, Title
from ._colors import BACKGROUND_COLOR, FOREGROUND_COLOR, HIGHLIGHT_COLOR, ColorOptions
from ._docs import insert_plot_parameters
from ._scatter import CellScatter
from ._view import EmbeddingView

MAX_ARROWS = 1000
#: A jump rate of 0 has the background colour.
JUMP_RATE_COLORMAP = LinearSegmentedColormap.from_list("jumps", [BACKGROUND_COLOR, HIGHLIGHT_COLOR])


@insert_plot_parameters
def jumps(
    adata: AnnData,
    basis: str | None = None,
    *,
    color: str | None = None,
    n_arrows: int = 25,
    mask_obs: Mask | None = None,
    gene_symbols: str | None = None,
    key: str | None = None,
    rng: Seed = 0,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **options: Any,
) -> Axes:
    """Colour each cell by its jump rate, and draw sampled jumps as arrows from a cell to its destination.

    Cells are sampled in proportion to their rates. The plot shows the fitted model, and
    :func:`cellsde.tl.jump_evidence` tests whether the data support its jumps.

    Parameters
    ----------
    {adata}
    {basis}
    color
        The `.obs` column or gene to colour cells by, instead of their jump rate.
    n_arrows
        The number of jumps to draw.
    {mask_obs}
    {gene_symbols}
    {key}
    rng
        The random seed.
    {output}
    {options}

    Returns
    -------
    The axes.

    Examples
    --------
    >>> switch = cs.datasets.switching(500)
    >>> cs.tl.fit_jump_diffusion(switch, "time", "state", settings={"n_updates": 10}, progress=False)
    >>> ax = cs.pl.jumps(switch, "state")
    """
    canvas = Canvas("jumps", ax, title, save, show)
    require_count("n_arrows", n_arrows, 0, MAX_ARROWS)
    generator, colors = create_rng(rng), ColorOptions.extract_from(options)
    view = EmbeddingView(adata, fit := load_jump_fit(adata, key), basis, mask_obs)
    rows = view.select_rows()

    from cellsde._sde.process import compute_jump_rates, sample_jumps

    x, rates = view.cells.x[rows], pd.Series(np.zeros(adata.n_obs), name="jumps per cell and time unit")
    rates[rows] = compute_jump_rates(fit.process, x)
    has_jumps = bool(rates.any())
    scatter = CellScatter(view, rows, rates if color is None else color, colors, options, gene_symbols)

    ax = canvas.create_axes()
    scatter.draw_cells(ax, JUMP_RATE_COLORMAP, **({"vmin": 0, "vmax": rates.max() or 1} if color is None else {}))
    ax.set_title("" if has_jumps else "the fit has no jumps")
    if has_jumps and n_arrows:
        source_indices, displacements = sample_jumps(fit.process, x, n_arrows, generator)
        source_rows = rows[source_indices]
        tips = view.project_states(x[source_indices] + displacements, view.cells.time[source_rows])
        ax.update_datalim(tips)
        ax.autoscale_view()
        for tail, tip in zip(view.xy[source_rows], tips, strict=True):
            add_arrow(
                ax, tail, tip, 9, color=FOREGROUND_COLOR, linewidth=0.8, connectionstyle="arc3,rad=0.15", zorder=3
            )
    return canvas.finalize_plot(ax)
