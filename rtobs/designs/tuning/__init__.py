"""Tuning on logs: the fit, its validation and report, and the comparison of kinds."""
