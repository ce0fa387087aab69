"""Solve a staged least-squares problem with acados, from C."""
