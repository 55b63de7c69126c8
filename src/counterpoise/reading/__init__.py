"""Turn files and tables into columns."""
