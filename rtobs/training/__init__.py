"""Fitting the numbers of an estimator to data."""
