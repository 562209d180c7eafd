"""Least squares and robust regression."""
