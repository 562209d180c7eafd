"""Whether what a formula learned from its rows has any bearing on an unpenalised fit."""

from typing import cast

from betahat.design.encoding import Encoding
from betahat.formula import Call, Expr, bind
from betahat.formula.nodes import walk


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
