"""Validate the panel, split people into partitions, and map over them."""
