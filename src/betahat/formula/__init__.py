"""R's formula language: text to terms and expression trees. Nothing is ever run as code."""

from betahat.formula.functions import FACTOR_FUNCTIONS, Setting, argument, setting
from betahat.formula.nodes import Call, Expr, Name, Number, Text, columns_of, walk
from betahat.formula.parser import Formula, parse, parse_expression
from betahat.formula.terms import Terms, full_coding

__all__ = [
    "FACTOR_FUNCTIONS",
    "Call",
    "Expr",
    "Formula",
    "Name",
    "Number",
    "Setting",
    "Terms",
    "Text",
    "argument",
    "columns_of",
    "full_coding",
    "parse",
    "parse_expression",
    "setting",
    "walk",
]
