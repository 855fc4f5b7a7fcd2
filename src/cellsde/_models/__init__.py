"""The model registry, and a package per model with its settings, dynamics, initialization, losses and training."""
