"""Experiments on simulated data, where the truth is known."""
