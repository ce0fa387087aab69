"""The compiler: an estimator is written once as a `Program`, then printed as C or for Numba."""
