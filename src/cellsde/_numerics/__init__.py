"""Numerical routines that are independent of any model: sampling, distances, transport, search and training."""
