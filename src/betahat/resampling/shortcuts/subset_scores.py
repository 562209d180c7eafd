"""Score least squares fits that use only some of a design's terms, all on the same rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from betahat.base import tolerances
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import DataError, FormulaError, counted
from betahat.design import Block, Encoding, Rows
from betahat.design.layout import Placed, Term
from betahat.design.subsets import with_terms
from betahat.formula import Terms, full_coding
from betahat.linalg.best_subsets import best_subsets
from betahat.resampling.interfaces import Refit, Score, Subset, SubsetScorer, no_likelihood
from betahat.solvers.absorb.fixed_effects import FixedEffects
from betahat.solvers.absorb.within import absorb
from betahat.solvers.basis import Span, find_basis


class _Problem(NamedTuple):
    """A few rows with the cross-products of them all, and what scores subsets from those."""

    columns: Floats  # of length one or zero
    response: Floats
    tolerance: float  # under which a column's residual is zero
    placed: Sequence[Placed]
    score_subsets: SubsetScorer


def least_squares_scorer(rows: Rows, refit: Refit, penalty: float) -> SubsetScorer:
    """Score subsets from one summary of the rows, without reading them again."""
    return _problem(rows).score_subsets


def least_squares_subsets(rows: Rows, needs: Sequence[Subset], kept: Subset) -> dict[Subset, Score]:
    """Find the best subset of the full rank, and of each other that beats all smaller ones."""
    _require_nested(rows.design)
    columns, response, tolerance, placed, score_subsets = _problem(rows)
    everything = frozenset(range(len(needs)))
    (largest,) = score_subsets(everything, [everything])
    if np.isnan(largest.minus_2_log_lik):
        raise DataError(
            f"An exhaustive search needs more rows than coefficients, and has {largest.rank:,} "
            f"for {counted(rows.census.nobs, 'row')}. Use direction='forward' with steps=, offer "
            "fewer terms, or let lasso choose the columns."
        )
    free, terms = sorted(everything - kept), np.full(columns.shape[1], -1)
    for place, term in enumerate(free):
        terms[placed[term].columns] = place
    among_free = [{free.index(other) for other in needs[term] - kept} for term in free]
    found = best_subsets(columns, response, terms, among_free, tolerance)
    subsets = [kept.union(free[place] for place in places) for places in found]
    scores = score_subsets(everything, subsets)
    best = dict(zip(subsets, scores, strict=True))
    return best if scores[-1].rank == largest.rank else best | {everything: largest}


def _require_nested(design: Encoding) -> None:
    """Refuse terms such as x:g + g:h, where R's coding lets one term take columns from another.

    Dropping a term could then improve the fit, which branch and bound takes to be impossible.
    """
    terms = [frozenset(term.variables) for term in design.terms]
    for place, term in enumerate(terms):
        for rest in (term - {index} for index in term if design.variables[index].levels):
            if rest and rest not in terms and any(rest < other for other in terms[:place]):
                lacking = ":".join(design.variables[index].expr.text for index in sorted(rest))
                raise FormulaError(
                    f"An exhaustive search needs the term {lacking}, without which the columns of "
                    f"{design.layout.terms[place].name} depend on the other terms. Add it."
                )


def _problem(rows: Rows) -> _Problem:
    design = rows.design
    if design.roles.sampled:
        raise no_likelihood("sampling weights")
    widest = [_widest(design, term) for term in design.terms]
    recoded = widest != list(design.terms)
    if recoded or not design.intercept:
        rows = replace(rows, design=with_terms(design, widest))
    most_rank = rows.census.nobs
    if design.absorbed:
        absorbed = absorb(rows)
        compressed, independent = _compress(absorbed.within, absorbed.solution.span)
        # Of a column that the effects explain, only rounding is left.
        left = np.linalg.norm(compressed, axis=0)
        compressed[:, left <= absorbed.noise] = 0.0
        most_rank -= FixedEffects.of(absorbed, 0.0).n_parameters
    else:
        compressed, independent = _compress(rows, find_basis(rows, response=True))
    lengths = np.linalg.norm(compressed, axis=0)
    columns = compressed[:, :-1] / np.where(lengths > 0, lengths, 1.0)[:-1]
    response, tolerance = compressed[:, -1], 0.0 if independent else tolerances.SUBSET_ALIASED
    least = max((tolerances.SUBSET_EXACT_FIT * lengths[-1]) ** 2, np.finfo(float).tiny)
    placed, nobs = rows.design.layout.terms, rows.census.nobs

    def columns_of(subset: Subset) -> set[int]:
        if recoded:
            pairs = zip(sorted(subset), coded(design, subset), strict=True)
            spans = [_narrowed(rows.design, placed[index], term) for index, term in pairs]
        else:
            spans = [placed[index].columns for index in subset]
        return set(range(design.intercept)).union(*spans)

    def score_subsets(current: Subset, subsets: Sequence[Subset]) -> list[Score]:
        near = _neighbourhood(columns, response, columns_of(current), tolerance)
        return [
            Score(rss, rank, nobs * float(np.log(max(rss, least))) if rank < most_rank else np.nan)
            for rss, rank in (near(columns_of(subset)) for subset in subsets)
        ]

    return _Problem(columns, response, tolerance, placed, score_subsets)


def _compress(rows: Rows, span: Span) -> tuple[Floats, bool]:
    """Return a few rows with the cross-products of [X, y], and whether X has full rank."""
    basis, found = span.basis, span.orthogonal
    products = span.gram[basis.kept]
    if len(basis.replaced):
        # Nearly collinear columns need their residuals taken row by row.
        def exactly(block: Block) -> Floats:
            residuals = block.dot(basis.combinations)
            weighted = residuals if block.total_weight is None else residuals * block.total_weight
            return block.with_response().tdot(weighted)

        products[basis.replaced] = rows.reserve(len(basis.replaced)).reduce(exactly)
    compressed = np.zeros((basis.rank + 1, basis.width + 1))
    compressed[:-1] = (found.combinations[:-1, :-1] / np.sqrt(found.squares[:-1])).T @ products
    compressed[-1, -1] = np.sqrt(found.squares[-1])
    return compressed, basis.rank == basis.width


def _factor(columns: Floats, tolerance: float) -> tuple[Floats, Floats, Ints]:
    """Return a pivoted QR factorisation, with only as many directions as the columns span."""
    if columns.shape[1] == 1:  # by far the commonest case, where LAPACK's overhead dominates
        r, order = np.sqrt(columns.T @ columns), np.zeros(1, np.intp)
        q = columns / (r[0, 0] or 1.0)
    else:
        q, r, order = linalg.qr(columns, mode="economic", pivoting=True, check_finite=False)
    rank = np.count_nonzero(np.abs(r.diagonal()) > tolerance)
    return q[:, :rank], r[:rank], order


def _regress(columns: Floats, response: Floats, tolerance: float) -> tuple[float, int]:
    q = _factor(columns, tolerance)[0]
    residuals = response - q @ (response @ q)
    return float(residuals @ residuals), q.shape[1]


def _neighbourhood(
    columns: Floats, response: Floats, used: set[int], tolerance: float
) -> Callable[[set[int]], tuple[float, int]]:
    """Factor one model, so that the RSS and rank of those a term away cost little."""
    inside = np.array(sorted(used), np.intp)
    q, r, order = _factor(columns[:, inside], tolerance)
    rank, effects = q.shape[1], response @ q
    residuals, unexplained = response - q @ effects, columns - q @ (q.T @ columns)
    rss = float(residuals @ residuals)
    inverse = np.zeros((columns.shape[1], rank))
    if rank == len(used):
        inverse[inside[order]] = linalg.solve_triangular(r, np.eye(rank), check_finite=False)

    def near(wanted: set[int]) -> tuple[float, int]:
        if wanted >= used:
            left, gained = _regress(unexplained[:, sorted(wanted - used)], residuals, tolerance)
            return left, rank + gained
        if wanted < used and rank == len(used):
            # Rows of the inverse span what only the dropped columns explain.
            lost = effects @ _factor(inverse[sorted(used - wanted)].T, 0.0)[0]
            return rss + float(lost @ lost), len(wanted)
        return _regress(columns[:, sorted(wanted)], response, tolerance)

    return near


def keeps_its_columns(design: Encoding) -> bool:
    """Whether a model of some of the terms is always a choice of the design's own columns."""
    return design.intercept and all(_widest(design, term) == term for term in design.terms)


def coded(design: Encoding, subset: Subset) -> list[Term]:
    """Code some terms' factors as a formula of only those terms would."""
    chosen = [design.terms[index].variables for index in sorted(subset)]
    factors = {variable.expr for variable in design.variables if variable.levels}
    exprs = tuple(tuple(design.variables[index].expr for index in term) for term in chosen)
    coding = full_coding(Terms(_has_constant(design), exprs), factors.__contains__)
    return list(map(Term, chosen, coding))


def _has_constant(design: Encoding) -> bool:
    return design.intercept or bool(design.absorbed)


def _widest(design: Encoding, term: Term) -> Term:
    """Keep the baseline's column for each factor that needs it in some subset of the terms."""

    def may_be_full(index: int) -> bool:
        rest = tuple(other for other in term.variables if other != index)
        has_margin = not rest or any(other.variables == rest for other in design.terms)
        return not (_has_constant(design) and has_margin)

    full = (bool(design.variables[i].levels) and may_be_full(i) for i in term.variables)
    return Term(term.variables, tuple(full))


def _narrowed(design: Encoding, wide: Placed, term: Term) -> Iterable[int]:
    """List the columns of `wide` that remain when it is coded as `term`."""
    parts = zip(wide.term.variables, wide.n_levels, wide.term.full, strict=True)
    shape = [n - (not full) if n else design.variables[i].width or 1 for i, n, full in parts]
    cuts = zip(wide.term.full, term.full, strict=True)
    grid = np.reshape(wide.columns, shape, order="F")
    return map(int, grid[tuple(slice(was and not full, None) for was, full in cuts)].flat)
