"""What lme4's (x | g) stands for: terms that each have one covariance matrix."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from betahat.base.errors import FormulaError
from betahat.formula.functions import FACTOR_FUNCTIONS
from betahat.formula.nodes import Call, Expr, Name
from betahat.formula.syntax import Token
from betahat.formula.terms import DOT, Part, RandomTerm, Terms, expand, is_smooth, leaves


def random_terms(bar: Token, left: Part, right: Part, response: Expr) -> Iterator[RandomTerm]:
    """Multiply out both sides of a bar. A double bar gives each effect a term of its own."""
    if DOT in (*leaves(left), *leaves(right)):
        raise bar.error("'.' cannot go in a random term. Name the columns, as in (x | g).")
    if response in (*leaves(left), *leaves(right)):
        raise bar.error("The response cannot go in a random term.")
    effects, groups = expand(left, response, ()), expand(right, response, ())
    if effects.offsets or any(map(is_smooth, leaves(left))):
        raise bar.error(
            "Neither offset() nor s() can go in a random term. For a curve in each group, write "
            "s(x, by=g) or (ns(x, df=3) | g)."
        )
    if not (effects.intercept or effects.terms):
        raise bar.error("This random term has no effects. For an intercept, write (1 | g).")
    groupings = [tuple(dict.fromkeys(map(_column, term))) for term in groups.terms]
    if groups.offsets or not groupings or any("" in columns for columns in groupings):
        raise bar.error(
            "Groups are columns, combined by : or nested by /, as in (1 | school/class). Compute "
            "anything else as a column first."
        )
    apart = [effects]
    if bar.is_doubled:
        apart = [replace(effects, intercept=False, terms=(term,)) for term in effects.terms]
        apart = [Terms(True, ())] * effects.intercept + apart
    return (RandomTerm(columns, own) for columns in groupings for own in apart)


def _column(expr: Expr) -> str:
    """Name the column that a variable is, alone or as in C(g); empty if it is anything else."""
    if isinstance(expr, Call) and expr.function in FACTOR_FUNCTIONS and not expr.options:
        expr = expr.args[0] if len(expr.args) == 1 else expr
    return expr.name if isinstance(expr, Name) else ""


def distinct(terms: Iterable[RandomTerm]) -> tuple[RandomTerm, ...]:
    """Spell each grouping one way, drop repeated terms, and refuse an effect with two variances."""
    spellings: dict[frozenset[str], tuple[str, ...]] = {}
    respelled = (
        term._replace(columns=spellings.setdefault(frozenset(term.columns), term.columns))
        for term in terms
    )
    kept, seen = tuple(dict.fromkeys(respelled)), set()
    for columns, effects in kept:
        for effect in [()] * effects.intercept + [*effects.terms]:
            if (key := (columns, frozenset(effect))) in seen:
                name = ":".join(variable.text for variable in effect) or "The intercept"
                raise FormulaError(
                    f"{name} is in two random terms of {':'.join(columns)}, whose variances could "
                    "not be told apart. Keep it in one. (x | g) has an intercept, and (0 + x | g) "
                    "has none."
                )
            seen.add(key)
    return kept
