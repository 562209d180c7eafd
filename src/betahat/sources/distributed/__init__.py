"""Dask and Spark frames, whose rows stay where they are."""
