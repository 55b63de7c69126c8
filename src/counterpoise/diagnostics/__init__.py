"""Show whether the weights worked."""
