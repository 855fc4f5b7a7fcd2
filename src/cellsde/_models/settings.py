"""The declarations that every model makes without torch: its settings and its storage schema."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

from cellsde._checks import format_values, require_choice, require_number

#: The lower bound of `growth_price`. The upper bound is its reciprocal.
MIN_GROWTH_PENALTY = 1e-3


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything except the data that determines a fit. Fields are plain values, validated in `__post_init__`."""

    #: The model's key in the registry.
    kind: ClassVar[str]

    learn_growth: bool = True
    growth_price: float = 1.0

    def __post_init__(self) -> None:
        require_choice("learn_growth", self.learn_growth, (True, False))
        require_number("growth_price", self.growth_price, MIN_GROWTH_PENALTY, 1 / MIN_GROWTH_PENALTY)

    def for_refit(self, *, noise: float, growth_price: float) -> Self:
        """Return the settings of a refit. Both arguments are multipliers; each subclass applies `noise`."""
        growth_penalty = min(max(growth_price * self.growth_price, MIN_GROWTH_PENALTY), 1 / MIN_GROWTH_PENALTY)
        return replace(self, growth_price=growth_penalty)

    @classmethod
    def from_argument(cls, settings: Settings | Mapping[str, Any] | None = None, /, **changes: Any) -> Self:
        """Return the settings for a public `settings` argument, with the fields in `changes` replaced."""
        if isinstance(settings, Mapping):
            return cls.from_argument(None, **{**settings, **changes})
        if settings is not None and not isinstance(settings, cls):
            raise TypeError(f"`settings` must be a dict or {cls.__name__}, not {type(settings).__name__}.")
        field_names = [field.name for field in fields(cls)]
        if unknown_names := [name for name in changes if name not in field_names]:
            raise ValueError(
                f"`settings` has no {format_values(unknown_names)}. "
                f"Choose from {format_values(field_names, limit=len(field_names))}."
            )
        return cls(**changes) if settings is None else replace(settings, **changes)


class Schema(NamedTuple):
    """Mappings from the stored names of a model's constants and arrays to their names in the code.

    The keys are the file format and never change. After a rename in the code, change only the values.
    """

    constants: Mapping[str, str]  #: The values are constructor parameters.
    arrays: Mapping[str, str]  #: The values are `state_dict()` keys. A `ParameterList` has one entry.
