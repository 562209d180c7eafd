"""Run a pass over a table's batches: inline, on threads or on a cluster."""

from betahat.engine.passes import in_order, merge, reduce
from betahat.engine.threads import single_threaded_blas

__all__ = ["in_order", "merge", "reduce", "single_threaded_blas"]
