"""Checksums of stored entries and of the inputs of a fit. They are invariant to an h5ad or zarr round trip."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cellsde._data.observations import Observations

from .cells import hash_states


def compute_checksum(value: Any) -> int:
    """Return the CRC-32 of a nested mapping of arrays, numbers and strings.

    It ignores what serialization changes: the order of keys, and the types of scalars and strings.
    """
    if isinstance(value, Mapping):
        return zlib.crc32(repr(sorted((str(name), compute_checksum(item)) for name, item in value.items())).encode())
    array = np.asarray(value)
    is_binary = array.ndim > 0 and array.dtype.kind in "biuf"
    content = np.ascontiguousarray(array).data if is_binary else repr(array.tolist()).encode()
    return zlib.crc32(content, zlib.crc32(repr(array.shape).encode()))


def compute_input_checksums(observations: Observations) -> dict[str, int]:
    """Return a checksum for each of `growth_key`, `velocity_key` and `clone_key` that has values in `observations`.

    A checksum is invariant to the order and the names of the cells, to the names of the clones, and to a conversion of
    the values to single precision.
    """
    inputs = {"growth_key": observations.growth, "velocity_key": observations.velocity, "clone_key": observations.clone}
    checksums = {}
    for parameter, values in inputs.items():
        if values is None:
            continue
        cell_hashes = pd.util.hash_array(hash_states(observations.x))
        if parameter == "clone_key":  # A clone is identified by the smallest hash among its cells.
            clone_hashes = pd.Series(cell_hashes).groupby(values).transform("min").to_numpy()
            value_hashes = np.where(values >= 0, clone_hashes, 0)
        else:  # NaN has several bit patterns. A fit rejects infinite values, so infinity can represent it.
            value_hashes = hash_states(np.nan_to_num(values.astype(np.float32), nan=np.inf).reshape(len(values), -1))
        checksums[parameter] = int(pd.util.hash_array(cell_hashes + value_hashes).sum() >> np.uint64(32))
    return checksums
