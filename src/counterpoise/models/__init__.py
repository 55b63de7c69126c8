"""Treatment and censoring models."""
