"""Fit generalised linear models from per-time sums."""
