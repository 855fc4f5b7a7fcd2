"""Readers for columns, masks and `.obsm` entries, whose errors name the parameter and the field."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.experimental.backed import Dataset2D
from scipy import sparse

from cellsde._checks import format_values, require_memory

#: A boolean array or Series, or the name of a boolean column.
type Mask = str | np.ndarray | pd.Series | list[bool]
type Axis = Literal["obs", "var"]
#: The value of R's `NA_integer_` after conversion by reticulate or rpy2.
R_INTEGER_NA = -(2**31)
#: The embeddings for visualization, in order of preference, with the prefixes of their axis labels.
LAYOUT_AXIS_PREFIXES = {"umap": "UMAP", "phate": "PHATE", "tsne": "tSNE", "draw_graph_fa": "FA"}


def to_list(values: Any) -> list[Any]:
    """Return `values` as a list. A string or a scalar becomes one element, and `None` an empty list."""
    if values is None:
        return []
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def require_loaded_annotations(adata: AnnData) -> None:
    """Raise `ValueError` if `.obs` or `.var` is not in memory."""
    if not (isinstance(adata.obs, pd.DataFrame) and isinstance(adata.var, pd.DataFrame)):
        raise ValueError(
            "`adata` comes from `read_lazy`, so its `.obs` and `.var` aren't in memory. Load it with `.to_memory()`, "
            "or leave only the expression on disk with `anndata.read_h5ad(path, backed='r')`."
        )


def read_column(adata: AnnData, key: str, parameter_name: str, axis: Axis = "obs") -> pd.Series:
    """Return the column `key` of `.obs` or `.var`, with `R_INTEGER_NA` replaced by a missing value."""
    require_loaded_annotations(adata)
    frame = getattr(adata, axis)
    if not isinstance(key, str):
        raise TypeError(
            f"`{parameter_name}` must be the name of a column of `.{axis}`, not {type(key).__name__}. "
            f"Choose from {format_values(frame, limit=20)}."
        )
    if key not in frame:
        raise KeyError(
            f"`{parameter_name}`: there is no column {key!r} in `.{axis}`. "
            f"Choose from {format_values(frame, limit=20)}."
        )
    return mask_r_integer_na(frame[key])


def mask_r_integer_na(column: pd.Series) -> pd.Series:
    """Return `column` with `R_INTEGER_NA`, as a number, a string or a category, replaced by a missing value.

    An integer column that contains it becomes nullable, so that its labels are still formatted without decimals.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = column.cat.categories
        is_na = _is_r_integer_na(categories.to_series())
        return column.cat.set_categories(categories[~is_na]) if is_na.any() else column
    if not (is_na := _is_r_integer_na(column)).any():
        return column
    return (column.convert_dtypes() if column.dtype.kind == "i" else column).mask(is_na)


def _is_r_integer_na(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "if":
        return column.to_numpy(np.float64, na_value=np.nan) == R_INTEGER_NA
    if column.dtype.kind == "O":
        return column.astype(str).isin([str(R_INTEGER_NA), str(float(R_INTEGER_NA))]).to_numpy()
    return np.zeros(len(column), dtype=bool)


def require_no_missing(is_missing: np.ndarray | pd.Series, field_name: str, description: str) -> None:
    """Raise `ValueError` if `is_missing` is true for any cell. `description` names the invalid values."""
    if missing_count := int(is_missing.sum()):
        raise ValueError(
            f"`{field_name}` has {description} in {missing_count:,} cells. Replace them, or exclude those cells with "
            "`mask_obs`."
        )


def read_finite_column(adata: AnnData, key: str, parameter_name: str, mask: np.ndarray) -> np.ndarray:
    """Return `obs[key]` as float64 of shape (masked cells,). Raise `ValueError` unless all these values are finite."""
    column = read_column(adata, key, parameter_name)[mask]
    values = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    require_no_missing(~np.isfinite(values), f"obs[{key!r}]", "NaN, infinite or non-numeric values")
    return values


def is_mask_argument(adata: AnnData, selection: Any, axis: Axis) -> bool:
    """Return whether `selection` is a mask or the name of a boolean column, as opposed to names of cells or genes."""
    frame = getattr(adata, axis)
    values = frame.get(selection, selection) if isinstance(selection, str) else selection
    return pd.api.types.infer_dtype(np.ravel(values)) == "boolean"


def read_mask(adata: AnnData, mask: Mask | None, parameter_name: str = "mask_obs", axis: Axis = "obs") -> np.ndarray:
    """Return `mask` as a boolean array of shape (cells,) or (genes,). `None` selects all rows of `axis`."""
    require_loaded_annotations(adata)
    names = getattr(adata, axis).index
    if mask is None:
        return np.ones(len(names), dtype=bool)
    values = read_column(adata, mask, parameter_name, axis) if isinstance(mask, str) else mask
    if isinstance(values, pd.Series) and not isinstance(values.index, pd.RangeIndex) and not values.index.equals(names):
        if not (values.index.is_unique and names.isin(values.index).all()):
            raise ValueError(
                f"`{parameter_name}` is a Series whose index doesn't match `.{axis}_names`: expected each name exactly "
                "once. Pass its values as an array."
            )
        values = values.reindex(names)
    flags = np.asarray(values)
    if flags.shape != names.shape or pd.api.types.infer_dtype(flags, skipna=False) != "boolean":
        raise ValueError(
            f"`{parameter_name}` must contain True or False for each of the {len(names):,} rows of `.{axis}`, or name "
            f"such a column. It contains {flags.size:,} values of type {flags.dtype}."
        )
    if not flags.any():
        raise ValueError(f"`{parameter_name}` selects nothing. Set at least one entry to True.")
    return flags.astype(bool)


def find_name_indices(names: pd.Index, requested_names: Any, parameter_name: str, description: str) -> np.ndarray:
    """Return the index in `names` of each requested name, which must occur exactly once.

    `requested_names` is one name or several. `description` identifies `names` in error messages.
    """
    labels = pd.Index([str(name) for name in to_list(requested_names)])
    if labels.empty:
        raise ValueError(f"`{parameter_name}` is empty. Pass at least one name.")
    if len(unknown_labels := labels[~labels.isin(names)]):
        case_variants = names[names.astype(str).str.lower().isin(unknown_labels.str.lower())]
        hint = f" Did you mean {format_values(case_variants)}?" if len(case_variants) else ""
        raise KeyError(
            f"`{parameter_name}` has names that aren't among {description}: {format_values(unknown_labels)}.{hint}"
        )
    if len(duplicates := labels[labels.isin(names[names.duplicated()])].unique()):
        raise ValueError(
            f"`{parameter_name}` has names that occur twice among {description}: {format_values(duplicates)}. "
            "Make them unique."
        )
    return names.get_indexer_for(labels)


def find_obsm_key(adata: AnnData, basis: str) -> str | None:
    """Return the `.obsm` key of `basis`, or `None`.

    The exact name takes precedence over the name with or without `X_`, and that over a converter's spelling, such as
    `X_UMAP`, `PCA` or `t-SNE`.
    """
    for key in (basis, f"X_{basis}", basis.removeprefix("X_")):
        if key in adata.obsm:
            return key
    keys = [key for key in adata.obsm if normalize_basis_name(key) == normalize_basis_name(basis)]
    if len(keys) > 1:
        raise KeyError(f"`.obsm` has several spellings of {basis!r}: {format_values(keys)}. Pass the exact key.")
    return keys[0] if keys else None


def normalize_basis_name(key: str) -> str:
    """Return the form common to all spellings of a basis: `umap` for `X_UMAP`, `graphfa` for `X_draw_graph_fa`.

    scanpy 2.0 writes `graph_{layout}` where scanpy 1 writes `X_draw_graph_{layout}`.
    """
    return re.sub(r"^(x_)?draw_(?=graph_)|^x_|[\W_]", "", key.lower())


def resolve_obsm_key(adata: AnnData, basis: str, parameter_name: str = "basis") -> str:
    """Return the `.obsm` key of `basis`. Raise `KeyError` if there is none."""
    if not isinstance(basis, str):
        raise TypeError(
            f"`{parameter_name}` must be a key of `.obsm`, not {type(basis).__name__}. Store the coordinates in "
            "`.obsm` first."
        )
    if (key := find_obsm_key(adata, basis)) is None:
        embedding_keys = [name for name in adata.obsm if re.match(r"X_|graph_|(pca|umap|tsne|diffmap)$", name)]
        raise KeyError(
            f"`{parameter_name}`: `.obsm` has neither {basis!r} nor {f'X_{basis}'!r}. "
            f"Compute it first, or choose from {format_values(embedding_keys or adata.obsm, limit=20)}."
        )
    return key


def find_default_layout(adata: AnnData) -> str | None:
    """Return the `.obsm` key of the first layout of `LAYOUT_AXIS_PREFIXES` that exists, or `None`."""
    return next(filter(None, (find_obsm_key(adata, f"X_{name}") for name in LAYOUT_AXIS_PREFIXES)), None)


def get_axis_label_prefix(key: str) -> str:
    """Return the part of the axis labels of `obsm[key]` that precedes the axis number, such as `UMAP` or `PC`."""
    prefixes = {normalize_basis_name(name): prefix for name, prefix in {**LAYOUT_AXIS_PREFIXES, "pca": "PC"}.items()}
    return prefixes.get(normalize_basis_name(key), f"{key.removeprefix('X_')} ")


def load_into_memory(array: Any) -> Any:
    """Return a dask array, a lazily read table or a nested dict of them in memory, and any other value unchanged."""
    if isinstance(array, Dataset2D):
        return array.to_memory()
    if isinstance(array, Mapping):
        return {key: load_into_memory(value) for key, value in array.items()}
    return array.compute() if hasattr(array, "compute") else array  # dask is optional, so its class is not imported.


def to_dense_floats(array: Any, field_name: str) -> np.ndarray:
    """Return `array` as a dense array of the same shape: float32 if it is float32, and float64 otherwise."""
    array = load_into_memory(array)
    if sparse.issparse(array):
        byte_count = 8 * np.prod(array.shape, dtype=float)
        require_memory(f"`{field_name}` as a dense array", byte_count, "Choose fewer columns.")
        array = array.toarray()
    values = np.asarray(array)
    try:
        return values if values.dtype == np.float32 else values.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{field_name}` must contain numbers only ({error}). Convert or remove its non-numeric columns."
        ) from None


def read_obsm(adata: AnnData, key: str, n_comps: int | None = None) -> np.ndarray:
    """Return the first `n_comps` columns of `obsm[key]`, or all, as a dense array of shape (cells, columns)."""
    entry = adata.obsm[key]
    if isinstance(entry, Dataset2D):
        entry = entry.to_memory()
    if entry.ndim == 1:
        entry = entry[:, None]
    if entry.ndim != 2 or not entry.shape[1]:
        raise ValueError(f"`obsm[{key!r}]` must be a matrix with a row per cell, but its shape is {entry.shape}.")
    if n_comps is not None and n_comps < entry.shape[1]:
        entry = entry.iloc[:, :n_comps] if isinstance(entry, pd.DataFrame) else entry[:, :n_comps]
    values = to_dense_floats(entry, f"obsm[{key!r}]")
    return np.where(is_na, np.nan, values) if (is_na := values == R_INTEGER_NA).any() else values


def read_finite_obsm(adata: AnnData, key: str, mask: np.ndarray, n_comps: int | None = None) -> np.ndarray:
    """Return `obsm[key]` with shape (cells, columns). Raise `ValueError` unless the rows in `mask` are finite."""
    values = read_obsm(adata, key, n_comps)
    require_no_missing(~np.isfinite(values).all(1) & mask, f"obsm[{key!r}]", "NaN or infinite values")
    return values
