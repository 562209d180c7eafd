"""Saving fits as JSON, and replacing files safely."""
