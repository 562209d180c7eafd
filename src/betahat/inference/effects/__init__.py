"""Adjusted means, their comparisons, and marginal effects."""
