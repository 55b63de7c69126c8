"""Turn treatment and censoring models into weights."""
