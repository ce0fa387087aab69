"""The guards, status flags and stores that all kinds of estimator share."""
