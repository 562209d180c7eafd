"""What a penalised fit's smooths cost in degrees of freedom, and their tests."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from betahat.base.arrays import Floats
from betahat.design import Encoding
from betahat.results.smooths import Smooths
from betahat.solvers.reml.estimate import Estimate
from betahat.vcov.smooth_tests import SmoothTest, fractional_rank_test, zero_variance_test

# Precisions of a log penalty: one that is only rounding, and that of mgcv's vague prior.
_FLAT, _PRIOR_PRECISION = 1e-7, 0.1


class Shrinkage(NamedTuple):
    """The traces that count degrees of freedom. F takes unpenalised estimates to penalised ones."""

    kept: Floats  # the diagonal of F, by column of the design
    unbiased: Floats  # that of 2F − F², which counts the fit once its bias is corrected
    sampling: Floats  # the covariance of the coefficients over samples, for a dispersion of one

    @classmethod
    def of(cls, found: Estimate) -> "Shrinkage":
        """Measure the shrinkage of a fit."""
        basis, shrink = found.basis, found.unscaled @ found.information

        def diagonal(matrix: Floats) -> Floats:
            return basis.to_design((matrix @ _in_working_columns(found).T).T).diagonal()

        sampling = _in_design_columns(found, shrink @ found.unscaled)
        return cls(diagonal(shrink), diagonal(2 * shrink - shrink @ shrink), sampling)


def _in_working_columns(found: Estimate) -> Floats:
    """Return (width, rank): the working coefficients that stand for each of the design's."""
    return found.basis.to_working(np.eye(found.basis.width))


def _in_design_columns(found: Estimate, covariance: Floats) -> Floats:
    return found.basis.to_design(found.basis.to_design(covariance).T)


def describe_smooths(
    design: Encoding, found: Estimate, shrinkage: Shrinkage, dispersion: float, df_scale: float
) -> Smooths:
    """Test each smooth, given the dispersion and its degrees of freedom."""
    uncentred = found.basis.to_working(design.to_centred(np.eye(design.width)))
    gram = uncentred @ found.system.products.gram @ uncentred.T
    bayesian, tests = _in_design_columns(found, found.unscaled), []
    df_scale = max(np.rint(df_scale), 1.0)
    for smooth in design.smooths:
        own = np.intersect1d(smooth.columns, found.basis.kept)
        square = np.ix_(own, own)
        with np.errstate(divide="ignore", invalid="ignore"):
            coef = found.centred[own] / np.sqrt(dispersion)
        if not len(own) or not np.isfinite(coef).all():
            test = SmoothTest(np.nan, np.nan, np.nan)
        elif len(own) <= smooth.rank:  # it is cyclic, or an earlier term has its straight line
            test = zero_variance_test(coef, bayesian[square], shrinkage.sampling[square], df_scale)
        else:
            rank = shrinkage.unbiased[own].sum()
            test = fractional_rank_test(coef, bayesian[square], gram[square], rank, df_scale)
        tests.append(test)
    chi_squared, df, p_values = np.array(tests, np.float64).reshape(-1, 3).T
    edf = np.array([shrinkage.kept[smooth.columns].sum() for smooth in design.smooths]).clip(0)
    return Smooths(edf, df, chi_squared if np.isinf(df_scale) else chi_squared / df, p_values)


def df_for_choosing_penalties(found: Estimate, shrinkage: Shrinkage, df_scale: float) -> float:
    """Return what AIC adds to the effective degrees of freedom, as the penalties are estimates.

    Without it, AIC prefers needless smooths. Following Wood, Pya and Säfken (2016, JASA 111,
    1548-1575), doubt about a penalty moves both the coefficients and the root of their covariance.
    """
    # In the coordinates of an upper triangular root of the covariance, the penalised Hessian is I.
    root = linalg.cholesky(found.unscaled[::-1, ::-1], lower=True)[::-1, ::-1]
    information = root.T @ found.information @ root
    penalty_roots = found.system.parameters.scaled_roots(found.point)
    owners = np.repeat(np.eye(len(penalty_roots)), list(map(len, penalty_roots)), axis=1)
    stacked = np.vstack(penalty_roots)
    whitened, bends = stacked @ root, stacked @ found.working / np.sqrt(found.dispersion)
    moves = owners * bends @ whitened  # of the coefficients, with each log penalty

    # The Hessian of the negative log likelihood in the log penalties, with the weights held fixed.
    overlaps, squares = whitened @ whitened.T, owners @ bends**2
    hessian = np.diag(squares + owners @ overlaps.diagonal()) - owners @ overlaps**2 @ owners.T
    hessian = (hessian - np.outer(squares, squares) / df_scale) / 2 - moves @ moves.T

    added = 0.0
    precisions, axes = np.linalg.eigh(hessian)
    for precision, axis in zip(np.maximum(precisions, 0.0), axes.T, strict=True):
        if precision > _FLAT:
            added += axis @ moves @ information @ (axis @ moves) / precision
        of_root = np.triu(whitened.T * (axis @ owners) @ whitened)
        of_root[np.diag_indices_from(of_root)] /= 2
        added += np.vdot(of_root, information @ of_root) / (precision + _PRIOR_PRECISION)
    return float(min(added, (shrinkage.unbiased - shrinkage.kept).sum()))
