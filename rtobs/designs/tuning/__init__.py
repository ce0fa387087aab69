"""Tuning on logs: the fit, its validation and its report."""
