"""Stepwise selection of terms."""
