"""The moving-horizon estimator with acados as its solver."""
