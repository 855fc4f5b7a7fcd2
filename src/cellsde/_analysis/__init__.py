"""Model-independent analyses of a fitted process, on arrays."""
