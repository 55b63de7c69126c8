"""Odds ratios, tests, intercepts and reference values of a fitted model."""
