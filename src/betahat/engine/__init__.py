"""Run a pass over a table's batches: inline, on threads or on a cluster."""

from betahat.engine.passes import in_order, inline, merge, reduce, require_local
from betahat.engine.threads import single_threaded_blas

__all__ = ["in_order", "inline", "merge", "reduce", "require_local", "single_threaded_blas"]
