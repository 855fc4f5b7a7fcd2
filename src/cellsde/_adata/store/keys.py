"""The keys under which the results of a model are stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

#: The `.obs` columns that are written as `{model}_{name}`.
OBS_RESULT_NAMES = (
    "growth",
    "growth_sd",
    "velocity_confidence",
    "entropy",
    "jump_rate",
    "jump_share",
    "time",
    "outside",
)


def validate_storage_key(parameter: str, key: Any) -> None:
    """Raise an error unless `key`, the argument of `parameter`, is a string that h5ad and zarr can store as a key."""
    if not isinstance(key, str):
        raise TypeError(f"`{parameter}` must be a non-empty string, not {key!r} of type {type(key).__name__}.")
    if not key.strip(". ") or "/" in key or "\\" in key:
        raise ValueError(
            f"`{parameter}` must be a non-empty string without slashes, which h5ad and zarr can store, not {key!r}."
        )


def remove_basis_prefix(basis: str) -> str:
    """Return `basis` without its `X_` prefix, as scanpy's and scVelo's arguments take it."""
    return basis.removeprefix("X_")


@dataclass(frozen=True)
class ResultKeys:
    """The keys of the results of one model, which all start with the key `model`."""

    model: str

    def get_key(self, name: str) -> str:
        """Return the key of the result `name`, such as `"fates"`."""
        return f"{self.model}_{name}"

    def get_velocity_key(self, basis: str | None = None) -> str:
        """Return the `.obsm` key of the velocity on `basis`, or by default the key of the gene velocity layer."""
        return self.get_key("velocity" if basis is None else f"velocity_{remove_basis_prefix(basis)}")

    @property
    def velocity_genes(self) -> str:
        """The key of the boolean `.var` column that marks the genes with a velocity."""
        return self.get_key("velocity_genes")

    @property
    def refits(self) -> str:
        """The `.uns` key of the model's refits."""
        return self.get_key("refits")

    def get_default_result_paths(self, bases: Iterable[str]) -> set[str]:
        """Return the default `slot/key` of each result of this model, with a velocity for each of `bases`."""
        tables = [self.get_key(name) for name in ("fates", "ancestors", "fates_sd", "ancestors_sd")]
        return _join_paths(
            obsm=[*map(self.get_velocity_key, [*bases, "X"]), *tables],
            layers=[self.get_velocity_key()],
            var=[self.velocity_genes, self.get_key("velocity_r2")],
            obs=[self.get_key(name) for name in OBS_RESULT_NAMES],
            uns=[self.refits, self.get_key("jump_evidence"), self.get_key("ingested")],
        )

    def get_scvelo_paths(self, bases: Iterable[str] = ()) -> set[str]:
        """Return the `slot/key` of each result that scVelo derives from the velocity layer, projected on `bases`."""
        velocity = self.get_velocity_key()
        obs_names = ("self_transition", "length", "confidence", "confidence_transition", "pseudotime")
        return _join_paths(
            obsm=map(self.get_velocity_key, bases),
            obs=[f"{velocity}_{name}" for name in obs_names],
            uns=[f"{velocity}_{name}" for name in ("graph", "graph_neg", "graph_uncertainties", "params")],
        )


def _join_paths(**keys_by_slot: Iterable[str]) -> set[str]:
    return {f"{slot}/{key}" for slot, keys in keys_by_slot.items() for key in keys}
