"""Compare treatment models, and search for their interactions. Nothing here sees the outcome."""
