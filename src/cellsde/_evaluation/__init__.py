"""Evaluation of fits: goodness of fit, prediction scores, cross-validation, refits and comparisons."""
