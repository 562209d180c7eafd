"""Which columns a penalised model has, and the penalty factor of each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import BetahatError, listing, suggestion
from betahat.design import Block, Encoding, Rows
from betahat.design.block import times
from betahat.design.layout import Placed, Term
from betahat.design.learn.centres import Centres, SpreadSample
from betahat.design.subsets import with_terms
from betahat.formula import Name, unwrapped
from betahat.solvers.elastic_net.data import Moments, PenaltyFactors, TrainingSets
from betahat.solvers.elastic_net.in_memory import InMemory
from betahat.solvers.elastic_net.streamed import Streamed
from betahat.solvers.elastic_net.ties import Ties

# An indicator is penalised as one of a level that half the rows have, so rare levels shrink most.
_INDICATOR_SCALE = 0.5
# A matrix counts as sparse, however it is stored, if no more than this share of it is not zero.
_SPARSE_SHARE = 0.1
# A column's scale is its spread times this power of its rarity. At 0, a word seen once is fitted
# too freely; at 1/2, it is treated as a level is. Halfway predicted best on real texts.
_RARITY_POWER = 0.25


class Scales(NamedTuple):
    """What multiplies each coefficient in the penalty."""

    sizes: Floats  # zero where there is no penalty
    in_spreads: Bools  # which sizes are multiples of their column's standard deviation

    def at(self, column_spreads: Floats) -> Floats:
        """Return the multipliers, given the standard deviations."""
        return np.where(self.in_spreads, column_spreads, 1.0) * self.sizes


def recoded(rows: Rows, unpenalized: Sequence[str]) -> Rows:
    """Code the factors so that no baseline matters, and let them meet unseen levels."""
    design = rows.design
    free = named_terms(design, unpenalized)
    terms = []
    for item in design.layout.terms:
        sizes = [len(design.variables[index].levels or ()) for index in item.term.variables]
        # One column serves two levels only where an intercept takes up the other.
        as_it_is = item in free or (sizes == [2] and design.intercept)
        terms.append(item.term if as_it_is else Term(item.term.variables, tuple(map(bool, sizes))))
    if terms != list(design.terms):
        design = with_terms(design, terms)
    variables = tuple(replace(v, takes_unseen=v.levels is not None) for v in design.variables)
    # Only an intercept can take up the centring for free.
    centre = design.centre if design.intercept else np.empty(0)
    return replace(rows, design=replace(design, variables=variables, centre=centre))


def named_terms(design: Encoding, names: Sequence[str]) -> list[Placed]:
    """Find terms by name, whatever the spacing and the order within an interaction."""

    def key(name: str) -> frozenset[str]:
        return frozenset("".join(name.replace("`", "").split()).split(":"))

    if not names:
        return []
    known = {key(item.name): item for item in design.layout.terms}
    for name in names:
        if key(name) not in known:
            terms = [item.name for item in design.layout.terms]
            raise BetahatError(
                f"unpenalized names {name!r}, which is not a term of the formula."
                f"{suggestion(name, terms)} Its terms are {listing(terms) or 'none'}."
            )
    return [known[key(name)] for name in names]


def scales_of(design: Encoding, unpenalized: Sequence[str], standardize: bool | None) -> Scales:
    """Return the scales that the options ask for, before any `rarity_factors`."""
    in_units, sizes = standardize is False, np.ones(design.width)
    in_spreads = np.full(design.width, not in_units)
    sizes[: design.intercept] = 0.0
    for item in design.layout.terms:
        if not in_units and all(item.n_levels) and all(item.term.full):
            sizes[item.columns], in_spreads[item.columns] = _INDICATOR_SCALE, False
        elif in_units and item.n_summed == (2,):  # charge for the gap between the levels
            sizes[item.columns.start] = np.ptp(item.variables[0].level_effects(np.ones(1)))
    for item in named_terms(design, unpenalized):
        sizes[item.columns] = 0.0
    return Scales(sizes, in_spreads & (sizes > 0))


def rarity_factors(rows: Rows, standardize: bool | None, trainings: TrainingSets) -> Floats:
    """Return what raises the scales of a sparse matrix's rare columns, as (training sets, width).

    It is one for all others. A matrix is sparse by its values, so that storage changes no answer.
    That is judged on all the rows, since a penalty tuned under one rule would not suit the other.
    """
    design, rarities = rows.design, np.ones((len(trainings.held), rows.design.width))
    matrices = [
        slice(item.columns.start, item.columns.stop)
        for item in design.layout.terms
        if len(item.variables) == 1 and isinstance(unwrapped(item.variables[0].expr), Name)
        if item.variables[0].width is not None
    ]
    if not design.roles.weight_columns():
        # Columns are centred at plain medians, which show without a pass that most are not sparse.
        matrices = [own for own in matrices if np.mean(design.column_centres[own] != 0) <= 0.5]
    if standardize is not None or not matrices:
        return rarities
    totals = trainings.includes @ rows.uncentred().reduce(partial(_nonzero_weights, trainings))
    for own in matrices:
        shares = totals[:, own] / totals[:, -1:]
        if shares[0].mean() <= _SPARSE_SHARE:
            rarities[:, own] = np.maximum(0.5 / np.where(shares > 0, shares, 1.0), 1.0)
    return rarities**_RARITY_POWER


def _nonzero_weights(trainings: TrainingSets, block: Block) -> Floats:
    """For each fold, return the weight of the rows in which each column is not zero, and of all."""
    weights, n_folds = (
        times(block.ones, block.total_weight, block.trials),
        len(trainings.includes.T),
    )
    cells = trainings.folds_of(block), np.arange(len(block))
    by_fold = csr_array((weights, cells), shape=(n_folds, len(block)))
    totals = np.zeros((n_folds, block.width + 1))
    totals[:, block.places] = by_fold @ (block.dense != 0).T
    totals[:, :-1] += (by_fold @ (block.sparse_columns() != 0)).toarray()
    totals[:, -1] = by_fold.sum(axis=1)
    return totals


def factor_ties(
    design: Encoding, data: InMemory | Streamed, factors: PenaltyFactors
) -> Ties | None:
    """Find where a lasso could move an effect among factors; None if they have no indicators."""
    terms = [item for item in design.layout.terms if all(v.levels for v in item.variables)]
    whole = [item.columns for item in terms if all(item.n_levels) and all(item.term.full)]
    if not whole:
        return None
    chosen = np.concatenate([np.arange(int(design.intercept)), *(item.columns for item in terms)])
    columns = np.flatnonzero(np.isin(data.places, chosen))
    largest = max(whole, key=len)
    disjoint = np.isin(data.places[columns], largest) & (not design.column_centres[largest].any())
    # `settle_ties` does for factors that share nothing but the constant.
    is_simple = design.intercept and data.likelihood.shape[0] == 1
    return Ties(data, factors, columns, disjoint, len(whole) if is_simple else 0)


def settle_ties(design: Encoding, scales: Floats, centred: Floats) -> None:
    """Choose among a lasso's equal optima, in place, so that rounding does not.

    Shifting all the levels of a factor, or all the classes of a column, changes no fitted value.
    If they are even in number, it changes no penalty either while zero lies between the middle two.
    """
    used = np.flatnonzero(centred.any(axis=0) & (scales != 0))
    centred[:, used] -= _middle(centred[:, used].T)
    for item in design.layout.terms if design.intercept else ():
        columns = slice(item.columns.start, item.columns.stop)
        if all(item.n_levels) and all(item.term.full) and scales[columns].all():
            shifts = _middle(centred[:, columns])
            centred[:, columns] -= shifts[:, None]
            centred[:, 0] += shifts * (1 - design.column_centres[columns].sum())


def _middle(effects: Floats) -> Floats:
    """Return that of each row's two middle values which is nearer its mean; zero if it has one."""
    half, is_odd = divmod(effects.shape[1], 2)
    if is_odd:
        return np.zeros(len(effects))
    low, high = np.sort(effects)[:, half - 1 : half + 1].T
    midway = (low + high) / 2 + tolerances.TIED_MIDDLE * (high - low)
    return np.asarray(np.where(effects.mean(axis=1) < midway, low, high))


def spreads(means: Floats, squares: Floats) -> Floats:
    """Return standard deviations with divisor n, which are exactly zero for constants."""
    variances = squares - means**2
    return np.sqrt(np.where(variances > tolerances.CONSTANT_VARIANCE * squares, variances, 0.0))


def by_training_set(
    moments: Moments, scales: Scales, mix: float, intercept: bool, least_squares: bool
) -> PenaltyFactors:
    """Learn each training set's factors from its own rows. The intercept comes first."""
    own = spreads(moments.columns, moments.squares)
    # A constant adds nothing to an intercept. With none, it counts if it can be scaled.
    barred = (own == 0) & (intercept | scales.in_spreads)
    barred[:, :intercept] = False
    sizes, units = scales.at(own), np.ones(1)
    if least_squares:  # as in glmnet, so that the response's units do not matter
        units = spreads(moments.responses * intercept, moments.response_squares)
    parts = sizes, mix * sizes, (1 - mix) / np.where(units > 0, units, 1.0) * sizes**2, barred
    return PenaltyFactors._make(np.tile(part, moments.responses.shape[1]) for part in parts)


def without_duplicates(
    factors: PenaltyFactors, data: InMemory | Streamed, intercept: bool
) -> PenaltyFactors:
    """Hold at zero each column that a lasso cannot tell from an earlier one in a training set.

    Any split between the two would be a minimum, and rounding would choose it. Yet it decides the
    prediction for a row in which they differ, such as one in an empty cell of an interaction.
    """
    rng, width = np.random.default_rng(0), len(data.places)
    # Columns are equal if their products with two random ones are.
    products = np.array([data.random_products(rng) for _ in range(2)])
    if intercept:
        products -= products[..., :1] * data.moments.columns
    scales = np.where(factors.barred, 0.0, factors.scales)[:, :width]
    products /= np.where(scales > 0, scales, np.nan)
    products *= np.sign(products[0])  # a column's negative serves as well
    repeated = _are_repeats(products, data.places)
    return factors._replace(barred=factors.barred | np.tile(repeated, data.likelihood.shape[0]))


def _are_repeats(keys: Floats, places: Ints) -> Bools:
    """Given (keys, sets, columns), mark the columns that match one with a lower place."""
    order = keys[0].argsort(axis=1)
    keys = np.take_along_axis(keys, order[None], axis=2)
    gaps, sizes = np.abs(np.diff(keys)).sum(axis=0), np.abs(keys[..., 1:]).sum(axis=0)
    starts_run = np.ones(order.shape, bool)
    starts_run[:, 1:] = ~(gaps < tolerances.DUPLICATE_COLUMNS * sizes)  # NaN matches nothing
    first_places = np.minimum.reduceat(places[order].ravel(), np.flatnonzero(starts_run))
    repeats = np.empty(order.shape, bool)
    is_later = places[order] > first_places[starts_run.cumsum() - 1].reshape(order.shape)
    np.put_along_axis(repeats, order, is_later, axis=1)
    return repeats


def with_sparse_centred(rows: Rows) -> tuple[Rows, Floats]:
    """Centre the sparse columns that are mostly not zero, and return the rows and those centres.

    Such a column may lie far from zero, as a date does, and its spread is then lost in its squares.
    It takes no more room when dense. A column that is mostly zero has its median there already.
    """
    design, centres = rows.design, np.zeros(rows.design.width)
    if not design.intercept or not any(variable.sparse for variable in design.variables):
        return rows, centres
    sample = design.encode(rows.reduce_batches(SpreadSample.of).rows()).sparse_columns()
    filled = np.flatnonzero(2 * (sample != 0).sum(axis=0) >= sample.shape[0])
    if len(filled):
        centres[filled] = Centres.of(sample[:, filled].toarray().T).values
    if not len(moved := np.flatnonzero(centres)):
        return rows, centres
    return rows.map_blocks(partial(_centred, moved, centres[moved]), len(moved)), centres


def _centred(moved: Ints, centres: Floats, block: Block) -> Block:
    columns = block.sparse_columns()[:, moved].toarray().T - centres[:, None]
    return block.with_replaced(moved, columns)
