"""Score least squares fits that use only some of a design's terms, all on the same rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import linalg

from betahat.base import tolerances, tuning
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
    placed: Mapping[int, Placed]  # by term
    score_subsets: SubsetScorer


def least_squares_scorer(rows: Rows, refit: Refit, penalty: float) -> SubsetScorer:
    """Score subsets from a summary of the rows, without reading them again.

    A large factor would make that summary as large. So there is one in which it is partialled out,
    for the subsets that have it, and another without it.
    """
    design = rows.design
    least = max(tuning.ELIMINATED_LEVELS, design.width / 4)  # so that there are only a few
    large = frozenset(
        index
        for index, item in enumerate(design.layout.terms)
        if len(item.columns) >= least
        and (len(item.variables) == 1 or _widest(design, item.term) == item.term)
    )
    problem = cache(partial(_problem, rows, large))

    def score_subsets(current: Subset, subsets: Sequence[Subset]) -> list[Score]:
        scores: dict[Subset, Score] = {}
        for given in {subset & large for subset in subsets}:
            alike = [subset for subset in subsets if subset & large == given]
            found = problem(given).score_subsets(current - large | given, alike)
            scores.update(zip(alike, found, strict=True))
        return [scores[subset] for subset in subsets]

    return score_subsets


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


def _problem(rows: Rows, settled: Subset = frozenset(), given: Subset = frozenset()) -> _Problem:
    """Pose it for the subsets that have, of the `settled` terms, just those `given`."""
    design = rows.design
    if design.roles.sampled:
        raise no_likelihood("sampling weights")
    widest = [_widest(design, term) for term in design.terms]
    recoded = widest != list(design.terms)
    order = [*sorted(given), *(index for index in range(len(widest)) if index not in settled)]
    if recoded or settled or not design.intercept:
        rows = replace(rows, design=with_terms(design, [widest[index] for index in order]))
    placed = dict(zip(order, rows.design.layout.terms, strict=True))
    first = placed[max(given)].columns.stop if given else 0  # of the columns that are in question
    most_rank = rows.census.nobs
    if design.absorbed:
        absorbed = absorb(rows)
        shown, span, noise = absorbed.within, absorbed.solution.span, absorbed.noise
        most_rank -= FixedEffects.of(absorbed, 0.0).n_parameters
    else:
        shown, span = rows, find_basis(rows, response=True)
        noise = np.zeros(len(span.gram))
    compressed, lengths = _compress(shown, span, first), np.sqrt(span.gram.diagonal()[first:])
    # Of a column that the effects explain, only rounding is left.
    is_gone = lengths <= noise[first:]
    compressed[:, is_gone] = lengths[is_gone] = 0.0
    columns, response = compressed[:, :-1] / np.where(is_gone, 1.0, lengths)[:-1], compressed[:, -1]
    tolerance = tolerances.SUBSET_ALIASED if span.basis.aliased[first:].any() else 0.0
    least = max((tolerances.SUBSET_EXACT_FIT * lengths[-1]) ** 2, np.finfo(float).tiny)
    nobs, given_rank = rows.census.nobs, int(np.count_nonzero(span.basis.kept < first))

    def columns_of(subset: Subset) -> set[int]:
        if recoded:
            pairs = zip(sorted(subset), coded(design, subset), strict=True)
            spans = [_narrowed(rows.design, placed[k], term) for k, term in pairs if k not in given]
        else:
            spans = [placed[index].columns for index in subset - given]
        return {j - first for j in chain(range(design.intercept), *spans) if j >= first}

    def score(rss: float, rank: int) -> Score:
        rank += given_rank
        return Score(
            rss, rank, nobs * float(np.log(max(rss, least))) if rank < most_rank else np.nan
        )

    def score_subsets(current: Subset, subsets: Sequence[Subset]) -> list[Score]:
        near = _neighbourhood(columns, response, columns_of(current), tolerance)
        return [score(*near(columns_of(subset))) for subset in subsets]

    return _Problem(columns, response, tolerance, placed, score_subsets)


def _compress(rows: Rows, span: Span, first: int) -> Floats:
    """Return a few rows with the cross-products of [X, y], its `first` columns partialled out."""
    basis, found = span.basis, span.orthogonal
    products = span.gram[basis.kept, first:]
    if len(basis.replaced):
        # Nearly collinear columns need their residuals taken row by row.
        def exactly(block: Block) -> Floats:
            residuals = block.dot(basis.combinations)
            weighted = residuals if block.total_weight is None else residuals * block.total_weight
            return block.with_response().tdot(weighted)[:, first:]

        products[basis.replaced] = rows.reserve(len(basis.replaced)).reduce(exactly)
    later = np.flatnonzero(basis.kept >= first)
    compressed = np.zeros((len(later) + 1, products.shape[1]))
    compressed[:-1] = (
        found.combinations_of(later)[:-1] / np.sqrt(found.squares[later])
    ).T @ products
    compressed[-1, -1] = np.sqrt(found.squares[-1])
    return compressed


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
