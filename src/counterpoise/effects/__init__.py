"""Marginal structural models and the effects that they imply."""
