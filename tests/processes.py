"""Processes with analytic coefficients, whose distributions are known in closed form."""

import numpy as np
import torch

from cellsde._data.units import Units
from cellsde._sde.dynamics import Coefficients, Dynamics
from cellsde._sde.process import Process


class FixedJumps:
    """A Poisson process with a constant jump size."""

    def __init__(self, rate, size):
        self.rate, self.size = torch.tensor(rate), torch.tensor(size)

    def sample_jump_sum(self, counts, generator):
        return counts * self.size


class LinearDynamics(Dynamics):
    """dX = (`constant_drift` − `decay_rate` X) dt + σ dW + dJ."""

    autonomous = reversible = True

    def __init__(self, decay_rate=0.0, constant_drift=0.0, sigma=0.0, jumps=None):
        super().__init__()
        self.decay_rate, self.constant_drift = decay_rate, constant_drift
        self.sigma, self._jumps = torch.tensor(sigma), jumps

    @property
    def jumps(self):
        return self._jumps

    def compute_coefficients(self, x, t, condition=None, *, backward=False):
        return Coefficients((-1 if backward else 1) * self.compute_velocity(x, t), self.sigma, torch.tensor(1.0))

    def compute_velocity(self, x, t, condition=None):
        return self.constant_drift - self.decay_rate * x


def make_process(dynamics, dimension_count=1, step_count=50, growth=None):
    """Return a process on the times 0 to 1 whose user units equal the model units."""
    units = Units(np.zeros(dimension_count), 1.0, 0.0, 1.0)
    dynamics.growth = growth
    return Process(dynamics, units, np.array([0.0, 1.0]), np.linspace(0, 1, step_count + 1))
