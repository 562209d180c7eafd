"""Functions of numbers in SQL: those of formulas, the bases of curves, and inverse links.

Each is guarded, so that a value out of its domain gives NULL in one row and does not stop a query.
"""

from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx
from sqlglot import exp

from betahat.base.arrays import Floats
from betahat.formula import Bound
from betahat.formula.functions.smooths import centred_splines
from betahat.formula.functions.splines import spline_pieces
from betahat.results.sql.query import Operand, Query, Sql
from betahat.results.sql.values import Combination, Inexpressible

# Stands for an infinite linear predictor, which SQLite cannot write.
FAR = 1e100

# PostgreSQL stops at an underflow, as at an overflow.
EXP = "CASE WHEN x < -700 THEN 0 WHEN x < 709.78 THEN EXP(x) END"
_EXPM1 = (
    "CASE WHEN x < -700 THEN -1 WHEN ABS(x) < 1e-4 THEN x * (1 + x / 2 * (1 + x / 3)) "
    "WHEN x < 709.78 THEN EXP(x) - 1 END"
)
_FLOORED_REMAINDER = "x - y * FLOOR(x / NULLIF(y, 0))"

OF_ONE_NUMBER = {
    "offset": "x",
    "-": "-x",
    "/": "1 / NULLIF(x, 0)",
    "log": "CASE WHEN x > 0 THEN LN(x) END",
    "log1p": "CASE WHEN 1 + x = 1 THEN x WHEN x > -1 THEN LN(1 + x) * (x / ((1 + x) - 1)) END",
    "sqrt": "CASE WHEN x >= 0 THEN SQRT(x) END",
    "exp": EXP,
    "expm1": _EXPM1,
    **{name: f"{name}(x)" for name in ("abs", "sin", "cos", "tan", "atan", "tanh", "asinh")},
    **{name: f"CASE WHEN ABS(x) <= 1 THEN {name}(x) END" for name in ("asin", "acos")},
    **{name: f"CASE WHEN ABS(x) < 710 THEN {name}(x) END" for name in ("sinh", "cosh")},
    "acosh": "CASE WHEN x >= 1 THEN ACOSH(x) END",
    "atanh": "CASE WHEN ABS(x) < 1 THEN ATANH(x) END",
    "floor": "FLOOR(x)",
    "ceiling": "CEIL(x)",
    "trunc": "SIGN(x) * FLOOR(ABS(x))",
    "sign": "CAST(SIGN(x) AS DOUBLE PRECISION)",
}
POWER = "CASE WHEN x > 0 OR (x = 0 AND y >= 0) OR (x < 0 AND y = FLOOR(y)) THEN POWER(x, y) END"


def logarithm(query: Query, x: Sql, base: Operand) -> Sql:
    """Take a logarithm, which is whole at a whole power of its base, as floor() needs."""
    template = "CASE WHEN x > 0 AND b > 0 AND b <> 1 THEN LN(x) / LN(b) END"
    x, base = query.step(x), query.as_float(base)
    exact = "CASE WHEN b IN (2, 10) AND POWER(b, ROUND(r)) = x THEN ROUND(r) ELSE r END"
    return query.sql(exact, x=x, b=base, r=query.sql(template, x=x, b=base))


def rounded(query: Query, x: Sql, digits: int) -> Sql:
    """Round to the nearer of two floats, or to the even one; SQL's ROUND goes away from zero."""
    x, unit = query.step(x), 10.0**digits
    scaled = query.step(query.sql("ABS(x) * unit", x=x, unit=unit))
    return query.sql(
        "CASE WHEN scaled >= 1e15 THEN x WHEN ABS(x) - below < above - ABS(x) OR (ABS(x) - below = "
        "above - ABS(x) AND FLOOR(scaled) = 2 * FLOOR(scaled / 2)) THEN SIGN(x) * below "
        "ELSE SIGN(x) * above END",
        x=x,
        scaled=scaled,
        below=query.sql("FLOOR(scaled) / unit", scaled=scaled, unit=unit),
        above=query.sql("CEIL(scaled) / unit", scaled=scaled, unit=unit),
    )


def remainder(query: Query, x: Sql, y: Sql, divisor: float | None) -> Sql:
    """Compute x %% y, with the sign of y. `divisor` is y, if that is a constant."""
    if divisor is not None and (divisor * 1024).is_integer():  # so that its multiples are exact
        return query.sql(_FLOORED_REMAINDER, x=x, y=y)
    if query.dialect == "postgres":
        raise Inexpressible("it has no exact remainder of floats, but by a constant such as 7")
    y = query.step(query.sql("NULLIF(y, 0)", y=y))
    truncated = exp.Anonymous(this="MOD", expressions=[x, y.copy()])
    return query.sql("CASE WHEN r * SIGN(y) < 0 THEN r + y ELSE r END", r=truncated, y=y)


def extreme(query: Query, operands: list[Sql], sign: str, skips_missing: bool = False) -> Sql:
    """Take the least ("<") or greatest (">"). Databases disagree on NULL in LEAST and GREATEST."""
    if len(operands) == 1:
        return operands[0]
    half = len(operands) // 2
    x, y = (extreme(query, own, sign, skips_missing) for own in (operands[:half], operands[half:]))
    otherwise = "ELSE COALESCE(x, y) " * skips_missing
    return query.sql(
        f"CASE WHEN x {sign} y THEN x WHEN y {sign}= x THEN y {otherwise}END", x=x, y=y
    )


def polynomials(query: Query, call: Bound, x: Sql) -> Combination:
    """Give the columns of poly(), by their recurrence unless they are raw."""
    if call.settings["raw"]:
        return lambda weights: query.sql("x * p", x=x, p=query.polynomial(x, weights))
    centre, unit, shifts, norms = call.learned
    scaled = query.step(query.sql("(x - centre) / unit", x=x, centre=centre, unit=unit))
    columns = [query.number(0.0), query.number(1 / norms[0])]
    for degree, shift in enumerate(shifts):
        column = query.sql(
            "((x - shift) * p1 - norm * p0) / next_norm",
            x=scaled,
            shift=shift,
            p1=columns[-1],
            p0=columns[-2],
            norm=norms[degree],
            next_norm=norms[degree + 1],
        )
        columns.append(query.step(column, f"degree {degree + 1}"))
    return lambda weights: query.total(
        query.sql("b * x", b=b, x=column) for b, column in zip(weights, columns[2:], strict=True)
    )


def splines(query: Query, call: Bound, x: Sql) -> Combination:
    """Give the columns of ns(), bs() or s(). Their weighted sum is one polynomial in each piece."""
    if call.expr.function == "s":
        knots, pieces = call.learned.knots, centred_splines(call.learned).pieces
    else:
        knots, settings = call.learned, call.settings
        pieces = spline_pieces(tuple(knots.tolist()), settings.get("degree"), settings["intercept"])
    low, span = knots[0], knots[-1] - knots[0]
    if call.settings.get("cyclic"):
        x = query.sql("x - span * FLOOR((x - low) / span)", x=x, low=low, span=span)
    x = query.step(x)

    def by_piece(values: list[Operand]) -> Sql:
        below = (query.sql("x < knot", x=x, knot=knot) for knot in knots)
        last = query.sql("x >= knot", x=x, knot=knots[-1])
        return query.case(zip([*below, last], values, strict=True))

    past = query.sql("(x - knot) / span", x=x, knot=by_piece([low, *knots]), span=span)
    distance = query.step(past, "past knot")
    return lambda weights: by_piece(
        [query.polynomial(distance, own) for own in np.tensordot(weights, pieces, axes=1).T]
    )


@cache
def _normal_tail() -> Floats:
    """Fit Φ(-z) (z + 4) exp(z²/2) by a polynomial in (z - 4)/(z + 4), to 13 digits."""

    def smooth_part(u: Floats) -> Floats:
        z = 4 * (1 + u) / (1 - u)
        return np.asarray(erfcx(z / np.sqrt(2)) * (z + 4) / 2)

    return np.asarray(Chebyshev.interpolate(smooth_part, 20).convert(kind=Polynomial).coef)


def _normal_probability(query: Query, x: Sql) -> Sql:
    """Compute Φ(x), for which these databases have no function."""
    smooth = query.polynomial(query.sql("(ABS(x) - 4) / (ABS(x) + 4)", x=x), _normal_tail())
    template = "CASE WHEN ABS(x) > 37 THEN 0 ELSE EXP(-x * x / 2) * p / (ABS(x) + 4) END"
    tail = query.sql(template, x=x, p=query.step(smooth))
    return query.sql("CASE WHEN x < 0 THEN tail ELSE 1 - tail END", x=x, tail=tail)


_INVERSE_LINKS = {
    "identity": "x",
    "log": EXP,
    "inverse": "1 / NULLIF(x, 0)",
    "sqrt": "x * ABS(x)",
    "logit": "CASE WHEN x < -700 THEN 0 WHEN x > 700 THEN 1 ELSE 1 / (1 + EXP(-x)) END",
}


def inverse_link(query: Query, link: str, eta: Sql, *, complement: bool = False) -> Sql:
    """Give the mean; or one less the mean, keeping its digits."""
    if complement and link in ("logit", "probit"):
        return inverse_link(query, link, query.sql("-x", x=eta))
    if link == "probit":
        return _normal_probability(query, query.step(eta))
    if link == "cloglog":
        template = "CASE WHEN x < -700 THEN 0 WHEN x > 7 THEN -1000 ELSE -EXP(x) END"
        log_survival = query.sql(template, x=eta)
        if complement:
            return query.sql(EXP, x=log_survival)
        return query.sql("0 - x", x=query.sql(_EXPM1, x=log_survival))
    if link not in _INVERSE_LINKS:
        raise Inexpressible(f"it has no inverse of the {link} link")
    mean = query.sql(_INVERSE_LINKS[link], x=eta)
    return query.sql("1 - x", x=mean) if complement else mean
