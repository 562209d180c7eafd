"""Nearest neighbours, and the exact search beneath them."""
