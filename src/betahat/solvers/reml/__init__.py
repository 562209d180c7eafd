"""Columns under quadratic penalties of unknown size: random effects and smooths.

`fitting.estimate` is the way in. A pass gives the `products` of the columns that `structure` lays
out. At any value of the variance `parameters`, `system` solves the penalised least squares problem
from those alone, and `search` moves the parameters to the maximum of the likelihood.
"""
