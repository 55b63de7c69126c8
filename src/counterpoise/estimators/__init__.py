"""Each estimator solves for given weights, and supplies its estimating equations."""
