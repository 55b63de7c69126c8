"""Standard errors and intervals, for every estimator."""
