"""Docstring sections for the parameters that several plots have."""

from cellsde._docstrings import insert_docstring_sections

insert_plot_parameters = insert_docstring_sections(
    adata="""
    adata
        A time course with a fitted model.
    """,
    basis="""
    basis
        The `.obsm` key to draw on. By default the fitted basis if it has two dimensions, else a UMAP, PHATE or t-SNE,
        else the first two fitted dimensions.
    """,
    mask_obs="""
    mask_obs
        The cells to draw, over all others in grey: a boolean array, or the name of an `.obs` column. By default, the
        fitted cells.
    """,
    gene_symbols="""
    gene_symbols
        The `.var` column in which to look up genes, instead of `.var_names`.
    """,
    key="""
    key
        The key of the model, if there are several.
    """,
    output="""
    title
        The title. For a plot of several panels, one for all or a list with one per panel.
    ax
        The axes to draw in: one, or for a plot of several panels an array of them.
    save
        A file to write, such as `"plot.pdf"`. As in scanpy, a bare suffix such as `".pdf"`, or `True`, writes a file
        named after the plot into `sc.settings.figdir`. The default is `sc.settings.autosave`.
    show
        Whether to open a window. Notebooks always show the plot.
    """,
    style="""
    **style
        `cmap` or `color_map`, a colour map; and `palette`, the groups' colours as a list, a dict or a colour map.
    """,
    options="""
    **options
        `cmap` or `color_map` for numeric values, and `palette` for groups. Others are passed to
        :func:`scanpy.pl.embedding` for the cells: `size`, `legend_loc`, `frameon` and so on.
    """,
)
