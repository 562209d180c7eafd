"""Exact quantile regression, on any number of rows."""
