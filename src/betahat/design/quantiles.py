"""Exact quantiles of rows, for models and folds."""

from betahat.formula.functions.quantiles import quantiles

__all__ = ["quantiles"]
