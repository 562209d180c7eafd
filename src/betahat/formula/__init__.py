"""R's formula language: text to terms and expression trees. Nothing is ever run as code."""

from betahat.formula.calls import bind, is_steep_in, setting, span_of, unwrapped, wrappers
from betahat.formula.expressions import parse_expression
from betahat.formula.functions import FACTOR_FUNCTIONS
from betahat.formula.functions.record import Bound
from betahat.formula.nodes import (
    CONSTANTS,
    Call,
    Expr,
    Name,
    Number,
    Text,
    columns_of,
    walk,
    with_constants,
)
from betahat.formula.parser import ABSORBING, Formula, effects_refused, parse, parse_variables
from betahat.formula.terms import Terms, full_coding, is_smooth

__all__ = [
    "ABSORBING",
    "CONSTANTS",
    "FACTOR_FUNCTIONS",
    "Bound",
    "Call",
    "Expr",
    "Formula",
    "Name",
    "Number",
    "Terms",
    "Text",
    "bind",
    "columns_of",
    "effects_refused",
    "full_coding",
    "is_smooth",
    "is_steep_in",
    "parse",
    "parse_expression",
    "parse_variables",
    "setting",
    "span_of",
    "unwrapped",
    "walk",
    "with_constants",
    "wrappers",
]
