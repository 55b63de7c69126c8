"""Parse formulas and turn them into a time part times a predictor part."""
