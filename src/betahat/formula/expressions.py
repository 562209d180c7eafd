"""What a syntax tree means as arithmetic: inside functions, and in the response."""

import math
import re

from betahat.formula.calls import call_problem, name_problem, takes_constant
from betahat.formula.nodes import (
    TRUTHS,
    Call,
    Expr,
    Name,
    Number,
    Text,
)
from betahat.formula.syntax import COMPARISONS, Node, Reader

_WORDS = {
    "T": "TRUE",
    "F": "FALSE",
    "Inf": "Inf",
    **dict.fromkeys(("contr.poly", "poly", "Poly"), "contr.poly"),
    **dict.fromkeys(("contr.sum", "sum", "Sum"), "contr.sum"),
    **dict.fromkeys(("contr.treatment", "treatment", "Treatment"), "contr.treatment"),
}
_OTHER_CONTRASTS = re.compile(r"contr\..*|poly|Poly|helmert|Helmert|SAS|Diff")
_ONLY_CONTRASTS = (
    "The only contrasts are contr.treatment, contr.sum and contr.poly, written without brackets. "
    "Others, such as contr.helmert, give the same fit, and means(...).contrast tests any. To "
    'choose the baseline, write C(g, ref="label").'
)


def parse_expression(text: str, *, smooth: bool = False) -> Expr:
    """Read arithmetic, such as `2*TV - radio`. With `smooth`, the whole may be a call of s()."""
    reader = Reader(text)
    node = reader.expression()
    reader.expect("end", "")
    is_smooth = smooth and node.kind == "call" and node.token.text == "s"
    return read_call(node) if is_smooth else read_top_level(node)


def read_top_level(node: Node) -> Expr:
    """Read a top-level expression, such as the response, where cbind() is allowed."""
    is_pair = node.kind == "call" and node.token.text == "cbind"
    return read_call(node) if is_pair else read_expression(node)


def is_list_syntax(node: Node) -> bool:
    """Whether syntax is c(...), seq(...) or a range such as 1:3."""
    if node.kind == "call":
        return node.token.text in ("c", "seq")
    ends = [child.kind in ("number", "prefix") for child in node.children]
    return node.kind == "chain" and node.token.text == ":" and ends == [True, True]


def read_expression(node: Node) -> Expr:
    """Read syntax as arithmetic."""
    word = node.token.text
    match node.kind:
        case "number":
            if math.isinf(float(word)):
                raise node.token.error("This number is too large.")
            is_rounded = (
                word.isdecimal()
                and float(word) <= 2**64
                and int(word.lstrip("0") or 0) != float(word)
            )
            return Number(int(word.lstrip("0")) if is_rounded else float(word))
        case "text":
            return Text(word)
        case "name" if word in TRUTHS:
            return Call(TRUTHS[word], ())
        case "name" if word == ".":
            raise node.token.error("'.' stands for columns only as a term on the right side.")
        case "name" | "quoted":
            return Name(word)
        case "prefix":
            operand = read_expression(node.children[0])
            return operand if word == "+" else Call(word, (operand,))
        case "call" if word in ("offset", "s"):
            raise node.token.error(f"{word}() is a term of its own, on the right side.")
        case "call" if word == "cbind":
            raise node.token.error("cbind(successes, failures) serves only as the whole response.")
        case "call":
            return read_call(node)
    if word == ":":
        problem = "The : combines terms, so it cannot go in a function or in the response. "
        raise node.token.error(problem + "Multiply with *, or use interaction().")
    if word in ("%in%", "%%", "%/%"):
        return _nested(node)
    if word in COMPARISONS and len(node.operators) > 1:
        raise node.operators[1].error("Join comparisons with &, as in a < x & x < b.")
    operands = [read_expression(child) for child in node.children]
    for index, operator in enumerate(node.operators, start=1):
        if operator.text in ("-", "/"):
            operands[index] = Call(operator.text, (operands[index],))
    return Call({"-": "+", "/": "*"}.get(word, word), tuple(operands))


def _nested(node: Node) -> Expr:
    """Read a chain of left-associative operators as nested calls."""
    left = read_expression(node.children[0])
    for operator, child in zip(node.operators, node.children[1:], strict=True):
        is_list = takes_constant(operator.text, 1)
        if is_list and operator is not node.operators[-1]:
            raise operator.error("Put this %in% and its two sides in brackets.")
        left = Call(operator.text, (left, (_constant if is_list else read_expression)(child)))
        if problem := call_problem(left):
            raise operator.error(problem)
    return left


def read_call(node: Node) -> Call:
    function = node.token.text
    if problem := name_problem(function):
        raise node.token.error(problem)
    args: list[Expr] = []
    options = []
    for child in node.children:
        if child.kind == "option":
            name = child.token.text
            read = _constant if takes_constant(function, name) else read_expression
            options.append((name, read(child.children[0])))
        else:
            read = _constant if takes_constant(function, len(args)) else read_expression
            args.append(read(child))
    call = Call(function, tuple(args), tuple(options))
    if problem := call_problem(call):
        raise node.token.error(problem)
    return call


def _constant(node: Node) -> Expr:
    """Read an argument that is the same in every row, where c(), seq(), 1:3 and Inf may appear."""
    word, children = node.token.text, node.children
    if node.kind == "name" and word in _WORDS:
        return Call(_WORDS[word], ())
    if node.kind in ("name", "call") and _OTHER_CONTRASTS.fullmatch(word):
        raise node.token.error(_ONLY_CONTRASTS)
    if node.kind == "prefix" and word == "-":
        return Call("-", (_constant(children[0]),))
    if is_list_syntax(node):
        args = tuple(_constant(child) for child in children if child.kind != "option")
        named = (child for child in children if child.kind == "option")
        return Call(word, args, tuple((n.token.text, _constant(n.children[0])) for n in named))
    return read_expression(node)
