"""Measures of predictions, each built on a small summary of rows that merges."""
