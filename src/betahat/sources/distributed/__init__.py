"""Dask and Spark frames, whose rows stay on the cluster."""
