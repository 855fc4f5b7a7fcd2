"""Forward-backward stochastic differential equations (Zhang et al. 2024)."""
