"""An encoding for some of a model's terms or rows, without learning it again."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from betahat.base.arrays import Floats
from betahat.design.encoding import Encoding, Instruments
from betahat.design.layout import Term
from betahat.design.missing.filling import computed_with
from betahat.design.rows import Rows
from betahat.design.variables import Variable
from betahat.formula import Call, Expr, bind
from betahat.formula.nodes import walk


def with_terms(
    design: Encoding, terms: Sequence[Term], variables: Sequence[Variable] = ()
) -> Encoding:
    """Lay out other terms over a design's variables, or these, keeping all that it learned."""
    slopes = (term for group in design.groups for term in group.slopes)
    used = sorted({index for term in (*terms, *slopes) for index in term.variables})
    places = {index: place for place, index in enumerate(used)}

    def renumbered(some: Sequence[Term]) -> tuple[Term, ...]:
        return tuple(Term(tuple(places[i] for i in term.variables), term.full) for term in some)

    changed = replace(
        design,
        variables=tuple((variables or design.variables)[index] for index in used),
        terms=renumbered(terms),
        groups=tuple(replace(group, slopes=renumbered(group.slopes)) for group in design.groups),
        centre=np.empty(0),
        instruments=None,
    )
    if not (design.intercept or design.absorbed):  # a factor that stood in for it may have gone
        return changed
    known = dict(zip(design.names, design.column_centres, strict=True))
    centres = np.array([*(known.get(name, 0.0) for name in changed.names), design.response_centre])
    return replace(changed, centre=centres[changed.layout.places])


def instruments_apart(joint: Encoding, n_instruments: int, n_endogenous: int) -> Encoding:
    """Undo `Encoding.with_instruments`, given the numbers of terms in its last two runs."""
    stop = len(joint.terms) - n_endogenous
    start = stop - n_instruments
    first, last = (joint.layout.terms[place].columns.start for place in (start, stop))
    design = with_terms(joint, joint.terms[:start] + joint.terms[stop:])
    own = Instruments(joint.variables, joint.terms, (first, last), joint.column_centres[first:last])
    return replace(design, instruments=own)


def without_random(design: Encoding) -> Encoding:
    """Drop the random terms, and the variables that only they read. The columns stay the same."""
    others = tuple(term for term in design.groups if term.kind != "random")
    return replace(with_terms(replace(design, groups=others), design.terms), centre=design.centre)


def indicators_of(design: Encoding, term: Term) -> list[Term]:
    """List the terms that mark gaps which `impute` adds to any formula that has `term`."""
    if not design.filling:
        return []
    exprs = (design.variables[index].expr for index in term.variables)
    return _indicator_terms(design, computed_with(exprs, design.fields))


def offset_indicators(design: Encoding) -> list[Term]:
    """List the terms that mark gaps in the offsets, and so are in every model."""
    if not design.filling:
        return []
    return _indicator_terms(design, computed_with(design.offsets, design.fields))


def _indicator_terms(design: Encoding, names: Collection[str]) -> list[Term]:
    assert design.filling
    marks = [(mark,) for name, mark in design.filling.indicators.items() if name in names]
    return [
        t for t in design.terms if tuple(design.variables[i].expr for i in t.variables) in marks
    ]


def _removed_indicators(design: Encoding, terms: Sequence[Term]) -> list[Call]:
    """List the marks of gaps that `impute` would add to `terms`, but the design goes without."""
    if not design.filling:
        return []
    exprs = [*(design.variables[i].expr for term in terms for i in term.variables), *design.offsets]
    names = computed_with(exprs, design.fields)
    return [
        mark
        for name, mark in design.filling.indicators.items()
        if name in names and not _indicator_terms(design, [name])
    ]


def formula_of(design: Encoding, terms: Sequence[Term], intercept: bool) -> str:
    """Write the formula of the design's response, offsets and random terms, with only `terms`."""
    implied = {mark for term in terms for mark in indicators_of(design, term)}
    implied.update(offset_indicators(design))
    written = (term for term in terms if term not in implied)
    parts = [_written(design, term) for term in written]
    if not (intercept and parts):
        parts.insert(0, "1" if intercept else "0")
    parts += [f"offset({offset.source})" for offset in design.offsets]
    for group in design.random:
        effects = [str(int(group.intercept)), *(_written(design, term) for term in group.slopes)]
        parts.append(f"({' + '.join(effects)} | {group.grouping.name})")
    removed = "".join(f" - {mark.source}" for mark in _removed_indicators(design, terms))
    return f"{design.response.expr.source} ~ {' + '.join(parts)}{removed}"


def _written(design: Encoding, term: Term) -> str:
    return ":".join(design.variables[index].expr.source for index in term.variables)


def without_terms(rows: Rows) -> Rows:
    """Return the same rows with a constant as their only column, for passes over the response."""
    design = replace(
        rows.design, variables=(), terms=(), intercept=True, groups=(), centre=np.empty(0)
    )
    return Rows(design, rows.table, rows.census)


def has_fixed_span(design: Encoding) -> bool:
    """Whether the columns would span the same functions, whichever rows they were learned from.

    So they do if all that learns is `scale` or `poly`, and other terms take up their shifts.
    """
    if not design.state:
        return True

    def learns(expr: Expr) -> bool:
        return any(isinstance(part, Call) and part.source in design.state for part in walk(expr))

    def is_polynomial(expr: Expr, width: int) -> bool:
        if not isinstance(expr, Call) or (span := (call := bind(expr)).function.span) is None:
            return False
        powers = cast(list[tuple[Expr, float]], span(call, width).parts)
        return not any(learns(base) for base, _ in powers)

    learned = {index: own for index, own in enumerate(design.variables) if learns(own.expr)}
    terms = {frozenset(term.variables) for term in design.terms}
    margins = {term - {index} for term in terms for index in term.intersection(learned)}
    return (
        design.intercept
        and not any(map(learns, (design.response.expr, *design.offsets)))
        and all(is_polynomial(own.expr, own.width or 1) for own in learned.values())
        and margins <= terms | {frozenset()}
    )


def idle_variables(design: Encoding, coef: Floats) -> frozenset[int]:
    """Return the places of the variables that are only in terms whose coefficients are all zero."""
    is_used = np.count_nonzero(coef, axis=0)
    terms = (x.term for x in design.layout.terms if is_used[x.columns.start : x.columns.stop].any())
    used = {place for term in terms for place in term.variables}
    # A sparse matrix is read regardless, since dense zeros in its place might not fit.
    return frozenset(k for k, own in enumerate(design.variables) if not own.sparse) - used
