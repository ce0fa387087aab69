"""Intervals, the exact check and LMIs. Nothing here knows of a plant or an estimator."""
