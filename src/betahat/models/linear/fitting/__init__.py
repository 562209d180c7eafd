"""Fitting a generalised linear model, with any θ or absorbed fixed effects."""
