"""Generalised linear models, and the fitting that `logit` shares with them."""
