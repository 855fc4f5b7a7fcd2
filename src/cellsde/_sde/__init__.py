"""The interface of every model, the SDE solver, and simulation."""
