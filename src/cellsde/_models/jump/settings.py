"""The settings and the storage schemas of the jump diffusion and of the Ornstein–Uhlenbeck process."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np

from cellsde._checks import require_choice, require_count, require_number, require_positive
from cellsde._data.observations import Observations
from cellsde._models.settings import Schema, Settings

#: The cost of full matrices per path and step is quadratic in the number of dimensions.
MAX_FULL_DIMENSIONS = 30
#: The valid range of `intensity` times the duration of the time course.
MIN_JUMP_COUNT, MAX_JUMP_COUNT = 1e-6, 1e6
MAX_MIXING = MAX_RESTRAINT = 100


@dataclass(frozen=True, kw_only=True)
class TransportSettings(Settings):
    """The fields common to both models, with the OU process's defaults. :class:`JumpSettings` describes them."""

    period: float | None = None
    n_updates: int = 200
    warm_steps: int = 200
    n_paths: int = 1024
    steps_per_interval: int = 12
    learning_rate: float = 1e-2
    support: float = 0.0
    bending: float = 0.0
    parsimony: float = 0.0
    anchor: float = 0.0
    mixing: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.period is not None:
            require_positive("period", self.period)
        require_count("n_updates", self.n_updates)
        require_count("warm_steps", self.warm_steps, minimum=0)
        require_count("n_paths", self.n_paths, 32, 65_536)
        require_count("steps_per_interval", self.steps_per_interval, maximum=1000)
        require_positive("learning_rate", self.learning_rate)
        for name in ("support", "bending", "parsimony", "anchor"):
            require_number(name, getattr(self, name), minimum=0)
        require_number("mixing", self.mixing, 0, MAX_MIXING)

    def for_refit(self, *, noise: float, growth_price: float) -> Self:
        """Return the base class's refit settings, with `mixing` multiplied by `noise` squared."""
        settings = super().for_refit(noise=noise, growth_price=growth_price)
        return replace(settings, mixing=min(noise**2 * self.mixing, MAX_MIXING))

    @property
    def seeks_switches(self) -> bool:
        """Whether the model may have jumps whose rate depends on the state."""
        return False

    @property
    def total_updates(self) -> int:
        """`n_updates`, doubled for a periodic model, whose errors accumulate over the periods."""
        return self.n_updates * (1 if self.period is None else 2)

    @property
    def descent_rate(self) -> float:
        """The peak learning rate of the updates on the transport distance."""
        return self.learning_rate


@dataclass(frozen=True, kw_only=True)
class JumpSettings(TransportSettings):
    """The settings of :func:`cellsde.tl.fit_jump_diffusion`. The defaults are meant for all data.

    Attributes
    ----------
    learn_growth, jumps, intensity, loss, period
        As in :func:`cellsde.tl.fit_jump_diffusion`.
    growth_price
        The penalty on explaining a change in proportions by growth. Values above 1 favor motion, and values below 1
        favor growth.
    switches
        Whether the jump rate may depend on the state, so that cells switch from one population to another. `False`
        keeps the paper's constant rate, as does setting `intensity`.
    full_matrices
        Whether σ(x) and c(x) are full matrices instead of diagonal ones. This supports up to 30 dimensions.
    width, depth
        The number of units in each hidden layer of the network, and the number of those layers.
    n_updates
        The number of gradient updates on the transport distance. With `period`, it is doubled.
    warm_steps
        The number of earlier updates that regress the network on the coupling. The other velocity terms are regressed
        in closed form, so these updates rarely improve the fit.
    n_paths
        The number of paths per update, divided among up to four intervals.
    steps_per_interval
        The number of Euler–Maruyama steps from one snapshot to the next.
    learning_rate
        Adam's peak learning rate for the network. Constant coefficients use ten times this rate. With `period`, both
        are divided by 4.
    support
        The weight of the penalty on the paths' distance from the nearest observed cells. Higher values keep paths out
        of the gaps between populations. It is ignored with `period`.
    bending
        The weight of the penalty on changes of the cells' mean velocity within an interval. Higher values keep their
        mean on a straight line. It is ignored with `period`.
    parsimony
        The weight of the penalty on the standard deviation that jumps add. It applies only if `intensity` is set and
        the snapshots show no jumps.
    restraint
        The strength of the restoring force on paths outside the range of the cells. It is ignored with `period`, and
        if constant noise or a constant mean velocity explains the snapshots.
    anchor
        The weight of the penalty on deviations from the initial velocity and noise. Higher values keep the paths closer
        to the coupling's.
    mixing
        A factor on the initial noise variance, where the snapshots do not determine it. Higher values make fates less
        certain.
    wgan_steps, critic_steps
        With `loss="wgan"`, the number of model updates, and the number of critic updates before each.
    """

    kind: ClassVar[str] = "jump_diffusion"

    jumps: Literal["gaussian", "exponential"] | None = "gaussian"
    intensity: float | None = None
    loss: Literal["transport", "wgan"] = "transport"
    switches: bool = True
    full_matrices: bool = False
    width: int = 64
    depth: int = 3
    n_updates: int = 120
    warm_steps: int = 0
    n_paths: int = 512
    steps_per_interval: int = 6
    learning_rate: float = 1.2e-2
    support: float = 6.0
    bending: float = 0.08
    parsimony: float = 0.15
    anchor: float = 1.0
    restraint: float = 1.0
    wgan_steps: int = 600
    critic_steps: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("jumps", self.jumps, ("gaussian", "exponential", None))
        require_choice("loss", self.loss, ("transport", "wgan"))
        require_choice("switches", self.switches, (False, True))
        require_choice("full_matrices", self.full_matrices, (False, True))
        if self.intensity is not None:
            if self.jumps is None:
                raise ValueError(
                    f"`intensity` is {self.intensity!r}, but `jumps` is None. A jump rate requires `jumps` to be "
                    "'gaussian' or 'exponential'. Omit one of the two arguments."
                )
            require_positive("intensity", self.intensity)
        require_number("restraint", self.restraint, 0, MAX_RESTRAINT)
        require_count("width", self.width, maximum=4096)
        require_count("depth", self.depth, maximum=16)
        require_count("wgan_steps", self.wgan_steps)
        require_count("critic_steps", self.critic_steps)

    @property
    def seeks_switches(self) -> bool:
        """Whether the model may have jumps whose rate depends on the state."""
        return self.switches and self.jumps is not None and self.intensity is None

    @property
    def descent_rate(self) -> float:
        """`learning_rate`, divided by 4 for a periodic model, whose phase is sensitive to gradient noise."""
        return self.learning_rate / (1 if self.period is None else 4)


@dataclass(frozen=True, kw_only=True)
class OUSettings(TransportSettings):
    """The settings of :func:`cellsde.tl.fit_ou`. The fields have the same meaning as in :class:`JumpSettings`."""

    kind: ClassVar[str] = "ou"


def validate_period(settings: TransportSettings, observations: Observations) -> None:
    """Raise `ValueError` unless `settings.period` is `None` or exceeds the time range of `observations`."""
    if settings.period is not None and settings.period <= (duration := np.ptp(observations.times)) * (1 + 1e-6):
        raise ValueError(
            f"`period` is {settings.period:g}, but the snapshots already span {duration:g}, and `period` must be "
            "greater. Pass the time after which the first snapshot recurs, and exclude later snapshots with `mask_obs`."
        )


def validate_jump_settings(settings: JumpSettings, observations: Observations) -> None:
    """Raise `ValueError` if `period`, `full_matrices` or `intensity` is incompatible with `observations`."""
    validate_period(settings, observations)
    if settings.full_matrices and (dimension_count := observations.x.shape[1]) > MAX_FULL_DIMENSIONS:
        raise ValueError(
            f"`full_matrices=True` supports at most {MAX_FULL_DIMENSIONS} dimensions, but the basis has "
            f"{dimension_count}. Reduce `n_comps`, or use `full_matrices=False`."
        )
    if settings.intensity is None:
        return
    jump_count = settings.intensity * np.ptp(observations.times)
    if not MIN_JUMP_COUNT <= jump_count <= MAX_JUMP_COUNT:
        raise ValueError(
            f"`intensity` is {settings.intensity:g}, which implies {jump_count:.3g} jumps per cell over the time "
            f"course; expected {MIN_JUMP_COUNT:g} to {MAX_JUMP_COUNT:g}. Pass a rate per unit of the time column, or "
            "None to learn it."
        )


ORNSTEIN_UHLENBECK_SCHEMA = Schema(
    constants={"n_dimensions": "dimension_count", "velocity_gain": "velocity_gain"},
    arrays={
        "velocity_constant": "intercept",
        "velocity_slope": "slope",
        "sigma": "sigma",
        "state_spread": "axis_rms",
    },
)

JUMP_DIFFUSION_SCHEMA = Schema(
    constants={
        **ORNSTEIN_UHLENBECK_SCHEMA.constants,
        "hidden_units": "hidden_sizes",
        "jump_law": "jump_distribution_name",
        "full_matrices": "full_matrices",
        "n_signal_axes": "signal_axis_count",
        "n_centres": "center_count",
        "restraint": "restoring_rate",
        "input_gain": "input_gain",
        "noise_axis_gain": "noise_gain",
    },
    arrays={
        **ORNSTEIN_UHLENBECK_SCHEMA.arrays,
        "state_bounds": "bounds",
        "signal_axes": "signal_axes",
        "signal_slopes": "signal_slopes",
        "centres": "radial_basis.centers",
        "centre_bandwidth": "radial_basis.bandwidth",
        "centre_noise_shares": "radial_basis.noise_fractions",
        "centre_velocities": "radial_basis.velocities",
        "network_weights": "network.weights",
        "network_biases": "network.biases",
        "jump_log_rate": "jump_distribution.log_rate",
        "jump_mean": "jump_distribution.mean",
        "jump_deviation": "jump_distribution.diagonal_deviation",
        "jump_stretch": "jump_distribution.rank_one_factor",
    },
)
