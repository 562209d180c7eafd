"""A model of only some of a design's terms: as a design, or as a formula to fit afresh."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from betahat.design.frozen import Design
from betahat.design.layout import Term


def with_terms(design: Design, terms: Sequence[Term]) -> Design:
    """Lay out other terms over a design's variables, keeping all that it learned."""
    used = sorted({index for term in terms for index in term.variables})
    places = {index: place for place, index in enumerate(used)}
    changed = replace(
        design,
        variables=tuple(design.variables[index] for index in used),
        terms=tuple(Term(tuple(places[i] for i in term.variables), term.full) for term in terms),
        centre=np.empty(0),
    )
    if not (design.intercept or design.absorbed):  # a factor that stood in for it may have gone
        return changed
    known = dict(zip(design.names, design.column_centres, strict=True))
    centres = np.array([*(known.get(name, 0.0) for name in changed.names), design.response_centre])
    return replace(changed, centre=centres[changed.layout.places])


def formula_of(design: Design, terms: Sequence[Term], intercept: bool) -> str:
    """Write the formula of the design's response and offsets, with only `terms`."""
    parts = [":".join(design.variables[i].expr.source for i in term.variables) for term in terms]
    if not (intercept and parts):
        parts.insert(0, "1" if intercept else "0")
    parts += [f"offset({offset.source})" for offset in design.offsets]
    return f"{design.response.expr.source} ~ {' + '.join(parts)}"
