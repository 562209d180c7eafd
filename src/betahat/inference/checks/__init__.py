"""`check`, and the diagnostics that it runs."""

from betahat.inference.checks.all_checks import check

__all__ = ["check"]
