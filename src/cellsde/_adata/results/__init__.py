"""Results that are derived from a stored model: fates, simulations, velocities and refits."""
