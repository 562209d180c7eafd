"""The terms that a model must have along with a term: its margins, and its indicators."""

from collections.abc import Sequence

from betahat.base.errors import BetahatError, FormulaError, listing, quoted, suggestion
from betahat.design import Encoding
from betahat.design.layout import Term
from betahat.design.subsets import indicators_of
from betahat.formula import parse
from betahat.resampling.interfaces import Subset


def margins_by_term(design: Encoding) -> list[Subset]:
    """For each term, find its margins: the terms whose variables are a subset of its own."""
    terms = [frozenset(term.variables) for term in design.terms]
    return [
        frozenset(index for index, other in enumerate(terms) if other < term)
        if len(term) > 1
        else frozenset()
        for term in terms
    ]


def indicators_by_term(design: Encoding) -> list[Subset]:
    """For each term, find the missing-value indicators that `impute` added for its columns."""
    return [term_positions(design, indicators_of(design, term)) for term in design.terms]


def needs_by_term(design: Encoding) -> list[Subset]:
    """For each term, find all that a model must have with it: its margins and indicators."""
    return [a | b for a, b in zip(margins_by_term(design), indicators_by_term(design), strict=True)]


def term_positions(design: Encoding, terms: Sequence[Term]) -> Subset:
    """Find the places of some terms in a design."""
    return frozenset(map(design.terms.index, terms))


def named_terms(design: Encoding, given: str | Sequence[str], option: str) -> Subset:
    """Find the terms that a user named, and their margins."""
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise BetahatError(
            f"Give {option} as terms, such as 'x + g' or ['x', 'g'], not {quoted(given)}."
        )
    names = [item.name for item in design.layout.terms]
    places = {
        frozenset(design.variables[index].expr for index in term.variables): place
        for place, term in enumerate(design.terms)
    }
    found = {names.index(text) for text in texts if text in names}
    for text in texts:
        if text in names:
            continue
        right = parse(f"{design.response.expr.source} ~ {text}")
        for term in right.expand(design.inputs).terms:
            if frozenset(term) not in places:
                name = ":".join(expr.text for expr in term)
                raise FormulaError(
                    f"{option} names {name!r}, which is not a term of the formula."
                    f"{suggestion(name, names)} Its terms are {listing(names)}."
                )
            found.add(places[frozenset(term)])
    margins = margins_by_term(design)
    return frozenset(found).union(*(margins[term] for term in found))
