"""Fit with absorbed fixed effects, without making their indicators."""
