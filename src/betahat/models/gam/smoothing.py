"""What a penalised fit's smooths cost in degrees of freedom, and their tests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from betahat.base import tuning
from betahat.base.arrays import Floats
from betahat.design import Encoding
from betahat.results.smooths import Smooths
from betahat.solvers.reml.estimate import Estimate
from betahat.vcov.smooth_tests import SmoothTest, fractional_rank_test, zero_variance_test
from betahat.vcov.wald import Wald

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
    design: Encoding, found: Estimate, shrinkage: Shrinkage, wald: Wald, comparison_df: float
) -> Smooths:
    """Test each smooth."""
    uncentred = found.basis.to_working(design.to_centred(np.eye(design.width)))
    gram = uncentred @ found.system.products.gram @ uncentred.T
    bayesian, tests = _in_design_columns(found, found.unscaled), []
    contrasts = found.basis.to_design(np.eye(found.basis.rank)).T
    for smooth in design.smooths:
        own = np.intersect1d(smooth.columns, found.basis.kept)
        square, rank = np.ix_(own, own), shrinkage.unbiased[own].sum()
        df_scale = max(np.rint(_denominator_df(wald, contrasts[own], gram[square], rank)), 1.0)
        with np.errstate(divide="ignore", invalid="ignore"):
            coef = found.centred[own] / np.sqrt(wald.scale)
        if not len(own) or not np.isfinite(coef).all():
            test = SmoothTest(np.nan, np.nan, np.nan)
        elif len(own) <= smooth.rank:  # it is cyclic, or an earlier term has its straight line
            test = zero_variance_test(coef, bayesian[square], shrinkage.sampling[square], df_scale)
        else:
            test = fractional_rank_test(coef, bayesian[square], gram[square], rank, df_scale)
        tests.append(test)
    chi_squared, df, p_values = np.array(tests, np.float64).reshape(-1, 3).T
    edf = np.array([shrinkage.kept[smooth.columns].sum() for smooth in design.smooths]).clip(0)
    statistics = chi_squared if np.isinf(wald.df) else chi_squared / df
    return Smooths(edf, df, statistics, p_values, comparison_df)


def _denominator_df(wald: Wald, contrasts: Floats, gram: Floats, rank: float) -> float:
    """Return F's second degrees of freedom, for the `rank` components of a curve that vary most."""
    if not wald.satterthwaite or not gram.any():
        return wald.df
    sizes, axes = np.linalg.eigh(gram)
    values = (axes * np.sqrt(np.maximum(sizes, 0.0))).T @ contrasts
    components = np.linalg.eigh(values @ wald.covariance @ values.T)[1].T[::-1]
    return wald.for_test(components[: max(round(rank), 1)] @ values).df


def df_for_choosing_penalties(found: Estimate, shrinkage: Shrinkage, df_scale: float) -> float:
    """Return what AIC adds to the effective degrees of freedom, as the penalties are estimates.

    Without it, AIC prefers needless smooths. Following Wood, Pya and Säfken (2016, JASA 111,
    1548-1575), doubt about a penalty moves both the coefficients and the root of their covariance.
    """
    # In the coordinates of an upper triangular root of the covariance, the penalised Hessian is I.
    root = linalg.rq(found.system.fixed_inverse_root, mode="r")
    root *= np.where(root.diagonal() < 0, -1.0, 1.0)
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

    precisions, axes = np.linalg.eigh(hessian)
    precisions, is_curved = np.maximum(precisions, 0.0), precisions > _FLAT
    of_coefficients, of_root = (
        (axes.T @ products @ axes).diagonal()
        for products in (
            moves @ information @ moves.T,
            _root_products(whitened, information, found.system.parameters.penalized),
        )
    )
    added = (of_coefficients[is_curved] / precisions[is_curved]).sum()
    added += (of_root / (precisions + _PRIOR_PRECISION)).sum()
    return float(min(added, (shrinkage.unbiased - shrinkage.kept).sum()))


def _root_products(whitened: Floats, information: Floats, places: Sequence[slice]) -> Floats:
    """Return tr(Uᵢ' information Uⱼ), where Uⱼ is how the root moves with the jth log penalty.

    Uⱼ is the `_half_triangle` of Wⱼ'Wⱼ, for that smooth's rows of `whitened`. Summing over each
    triangle of `information` in turn keeps to those few rows, and so no Uⱼ is multiplied out.
    """
    carried, width = whitened @ _half_triangle(information), len(information)
    step = max(tuning.BLOCK_VALUES // (len(places) * width), 1)
    products = np.zeros((len(places), len(places)))
    for start in range(0, width, step):
        run = slice(start, start + step)
        moves, weighted = (
            np.array([left[own, : run.stop].T @ whitened[own, run] for own in places])
            for left in (whitened, carried)
        )
        moves[:, run] = _half_triangle(moves[:, run])
        products += np.tensordot(moves, weighted, ((1, 2), (1, 2)))
    diagonals = np.array([np.square(whitened[own]).sum(axis=0) for own in places])
    twice_counted = diagonals * information.diagonal() @ diagonals.T / 4
    return np.asarray(products + products.T - twice_counted)


def _half_triangle(matrices: Floats) -> Floats:
    """Keep the upper triangle, with half the diagonal."""
    return (np.triu(matrices) + np.triu(matrices, 1)) / 2
