"""Instrumental variables, by two-stage least squares."""
