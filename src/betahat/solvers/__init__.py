"""Numerical methods. They work on rows and likelihoods, and know no model."""
