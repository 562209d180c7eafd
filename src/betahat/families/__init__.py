"""Families, links, and the likelihoods that they give a block of rows."""
