"""An online identifier as an estimator."""
