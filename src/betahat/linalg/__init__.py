"""Factoring cross-products, and arithmetic in twice the working precision."""
