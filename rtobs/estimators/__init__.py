"""The estimators. Each is written once, as the steps of a `Frame`."""
