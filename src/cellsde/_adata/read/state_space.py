"""The state space of a fit: the first columns of an `.obsm` entry, or a set of genes."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from anndata import AnnData
from scipy import sparse
from scipy.spatial.distance import cdist

from cellsde._checks import format_values, require_count

from .expression import find_var_indices, format_matrix_name, has_expression, read_expression
from .expression_reader import ExpressionReader
from .fields import Mask, find_obsm_key, load_into_memory, read_mask, read_obsm, resolve_obsm_key

logger = logging.getLogger(__name__)

#: The value of `basis` that selects the genes themselves.
GENE_BASIS = "X"
MAX_BASIS_DIMENSION_COUNT = 2000
#: With at most this many genes, `sc.pp.neighbors` uses `.X` instead of a PCA.
MAX_GENE_COUNT_WITHOUT_PCA = 50
#: An `.obsm` entry with at most this many columns is assumed to be a layout for visualization.
MAX_LAYOUT_DIMENSION_COUNT = 3
#: The metrics of `sc.pp.neighbors` whose distances are recomputed, with their names in SciPy.
SCIPY_METRICS = {
    "euclidean": "euclidean",
    "l2": "euclidean",
    "manhattan": "cityblock",
    "cityblock": "cityblock",
    "l1": "cityblock",
    "cosine": "cosine",
    "correlation": "correlation",
}


class Representation(NamedTuple):
    """The input of `sc.pp.neighbors`: the first `n_pcs` columns of `obsm[basis]`, or the genes of `.X` or `layer`."""

    basis: str | None
    n_pcs: int | None = None
    layer: str | None = None


@dataclass(frozen=True)
class StateSpace:
    """The location of a model's coordinates. It stores names, which stay valid when genes are subset or reordered."""

    basis: str  #: The exact `.obsm` key, or `GENE_BASIS`.
    n_comps: int
    layer: str | None = None
    genes: np.ndarray | None = None  #: The gene names, of shape (n_comps,), if `basis` is `GENE_BASIS`.

    @classmethod
    def from_arguments(
        cls, adata: AnnData, basis: str | None, *, n_comps: int | None, layer: str | None, mask_var: Mask | None
    ) -> Self:
        """Return the state space that a fit's arguments select. `basis=None` selects the input of `sc.pp.neighbors`."""
        has_expression(adata, layer)  # Validates `layer`.
        gene_names = np.asarray(adata.var_names[read_mask(adata, mask_var, "mask_var", "var")], dtype=object)
        is_default = basis is None
        basis, n_pcs, graph_layer = _find_default_representation(adata) if basis is None else (basis, None, None)
        if layer is None and (layer := graph_layer) is not None and layer not in adata.layers:
            raise KeyError(
                f"`basis` defaults to the input of `sc.pp.neighbors`, but `.layers` has no {layer!r}. "
                "Restore that layer, or pass `basis`."
            )
        key = GENE_BASIS if isinstance(basis, str) and basis == GENE_BASIS else resolve_obsm_key(adata, basis)
        column_count = len(gene_names) if key == GENE_BASIS else _count_obsm_columns(adata, key)
        if not column_count:
            raise ValueError(f"`basis` {key!r} has no columns; expected at least one. Choose another basis.")
        if n_comps is not None:
            require_count("n_comps", n_comps, 1, column_count)
        n_comps = int(n_comps or min(n_pcs or column_count, column_count))
        if n_comps > MAX_BASIS_DIMENSION_COUNT:
            raise ValueError(
                f"`basis` {key!r} has {n_comps:,} dimensions; expected at most {MAX_BASIS_DIMENSION_COUNT:,}. "
                "Fit on a PCA, or reduce the dimensions with `n_comps` or `mask_var`."
            )
        if key == GENE_BASIS:
            space = cls(key, n_comps, layer, gene_names[:n_comps])
        else:
            space = cls(key, n_comps, _find_pca_layer(adata, key) if layer is None else layer)
        logger.info("Using %d columns of `.%s` as the %sbasis.", n_comps, space.field_name, "default " * is_default)
        return space

    @property
    def field_name(self) -> str:
        """The name of the matrix that contains the coordinates, for a message."""
        return format_matrix_name(self.layer) if self.genes is not None else f"obsm[{self.basis!r}]"

    def read_coordinates(self, adata: AnnData) -> np.ndarray:
        """Return the coordinates of all cells, with shape (cells, n_comps)."""
        if self.genes is not None:
            gene_indices = find_var_indices(adata, self.genes, "basis")
            return read_expression(adata, self.layer, np.arange(adata.n_obs), gene_indices)
        if self.basis not in adata.obsm:
            raise KeyError(f"The model was fitted on `{self.field_name}`, which is missing. Restore it, or refit.")
        return read_obsm(adata, self.basis, self.n_comps)

    def create_expression_reader(self, adata: AnnData) -> ExpressionReader:
        """Return a reader of the expression that states are decoded into. A fit on genes keeps their scaling."""
        return ExpressionReader.from_adata(adata, self.layer, keep_scaling=self.genes is not None)


def _find_default_representation(adata: AnnData) -> tuple[str, int | None, str | None]:
    """Return the basis, `n_pcs` and the layer that `sc.pp.neighbors` used, or the PCA if there is no neighbor graph."""
    graphs = {
        key: entry
        for key, entry in adata.uns.items()
        if isinstance(entry, Mapping) and (key == "neighbors" or "connectivities_key" in entry)
    }
    if "neighbors" in graphs:
        graphs = {"neighbors": graphs["neighbors"]}
    representations = {_find_graph_representation(adata, graph) for graph in graphs.values() or [{}]}
    if len(representations) > 1:
        raise ValueError(
            f"`basis` defaults to the input of `sc.pp.neighbors`, but the graphs {format_values(graphs)} were built on "
            "different coordinates. Pass `basis`."
        )
    basis, n_pcs, layer = representations.pop()
    if basis is None:
        raise KeyError(
            "`basis` defaults to the PCA, but `.obsm` has no 'X_pca'. Run `sc.pp.pca` on log-normalised expression, "
            f"or pass `basis`: 'X' for genes, or an `.obsm` key ({format_values(adata.obsm)})."
        )
    return basis, n_pcs, layer


def _find_graph_representation(adata: AnnData, graph: Mapping[str, Any]) -> Representation:
    """Return the input of the `sc.pp.neighbors` call that wrote the `.uns` entry `graph`, by scanpy's precedence."""
    parameters = _get_scanpy_parameters(graph)
    use_rep, n_pcs = parameters.get("use_rep"), parameters.get("n_pcs")
    if layer := parameters.get("layer"):
        return Representation(GENE_BASIS, layer=layer)
    if use_rep == GENE_BASIS or (not use_rep and n_pcs == 0):
        return Representation(GENE_BASIS)
    basis = find_obsm_key(adata, use_rep or "X_pca") or use_rep or None
    # scanpy ignores the PCA if there are few genes, but the genes may have been subset after the graph was built.
    if not use_rep and parameters and adata.n_vars <= MAX_GENE_COUNT_WITHOUT_PCA:
        has_only_layouts = all(_count_obsm_columns(adata, key) <= MAX_LAYOUT_DIMENSION_COUNT for key in adata.obsm)
        if (basis is None and has_only_layouts) or _has_expression_distances(adata, graph):
            return Representation(GENE_BASIS)
    return Representation(basis, n_pcs if n_pcs and n_pcs > 0 else None)  # R's integer NA is negative.


def _has_expression_distances(adata: AnnData, graph: Mapping[str, Any]) -> bool:
    """Return whether `.X` reproduces the distances in `graph` between one cell and its neighbors."""
    distances = adata.obsp.get(str(graph.get("distances_key", "distances")))
    metric = SCIPY_METRICS.get(_get_scanpy_parameters(graph).get("metric", "euclidean"))
    if metric is None or not sparse.issparse(distances) or not distances.nnz or not has_expression(adata, None):
        return False
    distances = sparse.csr_array(distances)
    row = np.diff(distances.indptr).argmax()
    stored = distances[[row]].sorted_indices()
    cell, neighbors = (
        read_expression(adata, None, rows, np.arange(adata.n_vars)) for rows in (np.array([row]), stored.indices)
    )
    return np.allclose(cdist(cell, neighbors, metric)[0], stored.data, rtol=1e-3, atol=1e-3 * stored.data.max())


def _count_obsm_columns(adata: AnnData, key: str) -> int:
    return int(np.prod(adata.obsm[key].shape[1:]))


def _find_pca_layer(adata: AnnData, basis: str) -> str | None:
    """Return the layer from which `basis` was computed. A basis without a `.uns` entry usually derives from the PCA."""
    layer = _get_scanpy_parameters(adata.uns.get(basis, adata.uns.get("pca"))).get("layer")
    return layer if layer is not None and layer in adata.layers else None


def _get_scanpy_parameters(entry: Any) -> dict[str, Any]:
    """Return the `params` of a `.uns` entry. Files converted from R store each scalar as an array of length 1."""
    parameters = entry.get("params") if isinstance(entry, Mapping) else None
    if not isinstance(parameters, Mapping):
        return {}
    return {
        name: value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
        for name, value in load_into_memory(parameters).items()
    }
