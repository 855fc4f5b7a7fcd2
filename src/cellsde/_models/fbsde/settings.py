"""The settings and the storage schema of the FBSDE."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, override

from cellsde._checks import require_choice, require_count, require_memory, require_number, require_positive
from cellsde._data.observations import Observations
from cellsde._models.settings import Schema, Settings

#: The minimum number of Euler steps per interval, for any number of intervals.
MIN_STEPS_PER_INTERVAL = 4

FBSDE_SCHEMA = Schema(
    constants={
        "n_dimensions": "dimension_count",
        "steps_per_interval": "steps_per_interval",
        "components_per_interval": "component_counts",
        "warm_start": "has_warm_start",
        "components_grow": "has_component_growth",
        "max_renewal": "max_noise_fraction",
        "matches_variance": "matches_variance",
        "hidden_units": "hidden_sizes",
        "activation": "activation",
        "shared_network": "is_network_shared",
        "runs_backward": "reversible",
        "n_waves": "wave_count",
        "n_harmonics": "harmonic_count",
        "osmotic_gain": "osmotic_gain",
        "velocity_window": "velocity_window",
        "ticks_per_step": "ticks_per_step",
    },
    arrays={
        "snapshot_times": "times",
        "sigma": "sigma",
        "state_bounds": "bounds",
        "network_scale": "output_scale",
        "network_waves": "wave_vectors",
        "network_harmonics": "time_frequencies",
        "network_weights": "network.weights",
        "network_biases": "network.biases",
        "component_log_weights": "mixture.log_weights",
        "component_means": "mixture.means",
        "component_variances": "mixture.variances",
    },
)

_LOSS_WEIGHT_FIELDS = (
    "kinetic",
    "crowding",
    "likelihood",
    "precision",
    "recall",
    "reference",
    "sliced",
    "anchor",
    "velocity",
)
_PAPER_SETTINGS: dict[str, Any] = {
    "learn_growth": False,
    **{"sigma": 0.1, "n_euler_steps": 200, "width": 128, "depth": 3, "activation": "relu", "shared": False},
    **{"warm_start": False, "horizon": None, "n_updates": 800, "learning_rate": 1e-3, "n_paths": 100, "bandwidth": 1.0},
    **{"kinetic": 1, "crowding": 1, "likelihood": 1, "precision": 5, "recall": 5, "reference": 1, "sliced": 0},
}
_PAPER_ABLATIONS: dict[str, dict[str, Any]] = {
    "FBSDE": {},
    "FBSDE_minus": {"recall": 0.0},
    "TrajectoryNet": {"recall": 0.0, "backward": False},
    "TrajectoryNet_plus": {"backward": False},
}


@dataclass(frozen=True, kw_only=True)
class FBSDESettings(Settings):
    """Settings of :func:`cellsde.tl.fit_fbsde`. The defaults are intended for any time course.

    Loss weights apply after scaling the total duration to 1 and the cells to a mean variance of 1 per axis. A weight of
    0 disables its term. Equation numbers refer to Zhang et al. 2024.

    Attributes
    ----------
    learn_growth
        As in :func:`cellsde.tl.fit_fbsde`.
    growth_price
        The penalty on explaining a change in proportions by growth rather than by motion. Values above 1 favor motion,
        and values below 1 favor growth.
    sigma
        The standard deviation of the noise that a cell accumulates over the whole time course, as a fraction of the
        snapshots' standard deviation along each axis.
    mixing
        Additional noise for the warm start, which mixes cells that the data cannot distinguish. Over the time course,
        the variance of each axis gains this multiple of the squared distance between such cells. It is small in few
        dimensions.
    n_euler_steps
        The number of Euler–Maruyama steps over the time course. Every interval has the same number, and at least four.
    width, depth, activation
        The number of units per hidden layer, the number of hidden layers, and `"silu"` or `"relu"`.
    shared
        Whether the two drifts use the same hidden layers. The paper uses a network for each.
    backward
        Whether to learn the backward drift. Without it, the model only runs forward and reports its drift as velocity.
    warm_start
        Whether to initialize the drifts from the coupling, or with random weights as the paper does.
    curved
        Whether the warm start's paths follow the trend of the snapshots, or are straight lines at constant speed.
    n_updates, learning_rate, n_paths
        The number of updates of Algorithm 1, their peak learning rate, and the number of paths per direction and
        update. Above 50 dimensions the path count is reduced in proportion, to a minimum of 32.
    horizon
        The maximum number of intervals that one update simulates. In a longer time course each update selects a random
        segment. `None` selects all intervals.
    bandwidth
        The bandwidth of the kernel density estimates, as a fraction of the snapshots' standard deviation. By default it
        follows Scott's rule.
    n_neighbors
        The number of neighbors in precision and recall (Z in Eq. 8).
    kinetic, crowding
        The weights of the kinetic energy and of the paths' own log density (α_F) in Eq. 3.
    likelihood, precision, recall
        The weights α₁, α₂ and α₃ in Eq. 8.
    reference
        The weight β of the distance to the reference paths in Eq. 13 and 15.
    sliced
        The weight of the sliced Wasserstein distance to each snapshot.
    anchor
        The weight of the kinetic energy of the correction that Algorithm 1 adds to the warm start's drifts.
    velocity
        The weight of the cosine distance to measured velocities, for a fit with a `velocity_key`. It also determines
        how far the warm start's paths are aligned with them.

    Examples
    --------
    >>> settings = cs.FBSDESettings(sigma=0.2, crowding=0.1)
    >>> cs.FBSDESettings.paper("TrajectoryNet").backward
    False
    """

    kind = "fbsde"

    sigma: float = 0.5
    mixing: float = 1.0
    n_euler_steps: int = 60
    width: int = 64
    depth: int = 2
    activation: Literal["silu", "relu"] = "silu"
    shared: bool = True
    backward: bool = True

    warm_start: bool = True
    curved: bool = True

    n_updates: int = 8
    learning_rate: float = 4e-3
    horizon: int | None = 12
    n_paths: int = 128
    bandwidth: float | None = None
    n_neighbors: int = 5

    kinetic: float = 0.0
    crowding: float = 0.0
    likelihood: float = 0.0
    precision: float = 0.02
    recall: float = 0.02
    reference: float = 0.0
    sliced: float = 1.0
    anchor: float = 0.05
    velocity: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, minimum, maximum in (
            ("n_euler_steps", 2, 10**6),
            ("width", 1, 4096),
            ("depth", 1, 32),
            ("n_updates", 0, 10**7),
            ("n_paths", 8, 4096),
            ("n_neighbors", 1, 256),
        ):
            require_count(name, getattr(self, name), minimum, maximum)
        for name in _LOSS_WEIGHT_FIELDS:
            require_number(name, getattr(self, name), 0, 1e6)
        for name in ("shared", "backward", "warm_start", "curved"):
            require_choice(name, getattr(self, name), (True, False))
        require_choice("activation", self.activation, ("silu", "relu"))
        require_positive("sigma", self.sigma, 10)
        require_number("mixing", self.mixing, 0, 100)
        require_positive("learning_rate", self.learning_rate, 1)
        if self.horizon is not None:
            require_count("horizon", self.horizon)
        if self.bandwidth is not None:
            require_number("bandwidth", self.bandwidth, 1e-3, 100)
        if not self.warm_start and not self.n_updates:
            raise ValueError(
                "`warm_start` is False and `n_updates` is 0, so nothing would be fitted. Set `warm_start` to True, or "
                "`n_updates` to at least 1."
            )
        if self.n_updates and not (self.likelihood or self.precision or self.recall or self.sliced):
            raise ValueError(
                "`likelihood`, `precision`, `recall` and `sliced` are all 0, so Algorithm 1 would ignore the "
                "snapshots. Make one of them positive, or set `n_updates` to 0."
            )

    @override
    def for_refit(self, *, noise: float, growth_price: float) -> Self:
        """Return the settings of a refit. A warm start uses half the steps, and skips at most the default updates."""
        skips_updates = self.warm_start and self.n_updates <= FBSDESettings.n_updates
        return replace(
            super().for_refit(noise=noise, growth_price=growth_price),
            sigma=min(noise * self.sigma, 10),
            mixing=min(noise**2 * self.mixing, 100),
            n_euler_steps=max(2, self.n_euler_steps // 2) if self.warm_start else self.n_euler_steps,
            n_updates=0 if skips_updates else self.n_updates,
        )

    @classmethod
    def paper(
        cls, model: Literal["FBSDE", "FBSDE_minus", "TrajectoryNet", "TrajectoryNet_plus"] = "FBSDE", /, **changes: Any
    ) -> Self:
        """Return the paper's settings: only Algorithm 1, from random weights. A fit with them takes minutes.

        Parameters
        ----------
        model
            A row of the paper's Table 1: `"FBSDE"`, `"FBSDE_minus"` (no recall), `"TrajectoryNet"` (forward only, no
            recall) or `"TrajectoryNet_plus"` (forward only).
        changes
            Fields that replace the paper's values.
        """
        require_choice("model", model, _PAPER_ABLATIONS)
        return cls.from_argument(_PAPER_SETTINGS | _PAPER_ABLATIONS[model] | changes)


def validate_fbsde_memory(settings: FBSDESettings, observations: Observations) -> None:
    """Raise `ValueError` if the estimated memory of the fit exceeds the available memory."""
    interval_count, dimension_count = len(observations.times) - 1, observations.x.shape[1]
    settings = scale_settings_to_data(settings, interval_count, dimension_count)
    # Each of at most a few hundred coupled pairs of components has a mean and a variance at every grid node.
    floats_per_node = min(dimension_count, max(100, dimension_count // 8)) * 2048
    warm_start_floats = settings.warm_start * (settings.n_euler_steps + interval_count) * floats_per_node
    # Autograd keeps the activations of each simulated state, and at each snapshot its pairwise distances.
    floats_per_step = 20 * dimension_count + 3 * settings.width * settings.depth
    floats_per_interval = settings.n_euler_steps // interval_count * floats_per_step + 12 * settings.n_paths
    rollout_floats = (
        2 * min(interval_count, settings.horizon or interval_count) * settings.n_paths * floats_per_interval
    )
    require_memory(
        "The fit",
        4 * max(warm_start_floats, bool(settings.n_updates) * rollout_floats),
        "Fit on fewer columns (`n_comps`), or lower `n_euler_steps`, `n_paths` or `horizon` in `settings`.",
    )


def scale_settings_to_data(settings: FBSDESettings, interval_count: int, dimension_count: int) -> FBSDESettings:
    """Return `settings` with equally many steps per interval, and fewer paths in high dimensions."""
    steps_per_interval = max(MIN_STEPS_PER_INTERVAL, round(settings.n_euler_steps / interval_count))
    return replace(
        settings,
        n_euler_steps=steps_per_interval * interval_count,
        n_paths=max(min(settings.n_paths, 32), round(settings.n_paths * min(1, 50 / dimension_count))),
    )
