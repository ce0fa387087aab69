"""Recorded and simulated data, one row per step."""
