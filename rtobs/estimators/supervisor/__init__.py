"""A certified observer that runs beside any estimator, and limits how far it may stray."""
