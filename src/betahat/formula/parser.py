"""What a syntax tree means as a formula: its response, terms, effects and instruments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from betahat.base.errors import FormulaError, listing
from betahat.formula.expressions import (
    is_list_syntax,
    read_call,
    read_expression,
    read_top_level,
)
from betahat.formula.functions import FACTOR_FUNCTIONS
from betahat.formula.nodes import (
    CONSTANTS,
    Call,
    Expr,
    Number,
    columns_of,
    with_constants,
)
from betahat.formula.random_terms import distinct, random_terms
from betahat.formula.syntax import COMPARISONS, INFIX, Node, Reader
from betahat.formula.terms import (
    DOT,
    Combination,
    Part,
    RandomTerm,
    Terms,
    expand,
    is_smooth,
    leaves,
    with_instruments,
)

_SHAPE = "A formula reads 'response ~ predictors', as in 'y ~ x + z'."
_IV_SHAPE = "For instruments, use iv, with y ~ w | x ~ z or y ~ w | firm | x ~ z."

ABSORBING = ("ols", "glm", "poisson", "logit", "iv")  # the models that take effects after a bar


@dataclass(frozen=True)
class Formula:
    """A parsed formula. `columns` lists every column it must have, removed ones too."""

    text: str
    response: Expr = field(compare=False, repr=False)
    has_dot: bool = field(compare=False, repr=False)
    columns: tuple[str, ...] = field(compare=False, repr=False)
    right: Part = field(compare=False, repr=False)
    # The columns of each factor after the bar.
    absorbed: tuple[tuple[str, ...], ...] = field(default=(), compare=False, repr=False)
    # Those factors that are also written out as terms, as ivreg's exogenous predictors are.
    repeated: tuple[str, ...] = field(default=(), compare=False, repr=False)
    random: tuple[RandomTerm, ...] = field(default=(), compare=False, repr=False)
    smoothed: tuple[Expr, ...] = field(default=(), compare=False, repr=False)  # what s() is of
    # The two sides of `x ~ z`, after the last bar: the endogenous terms, and their instruments.
    first_stage: tuple[Part, ...] = field(default=(), compare=False, repr=False)

    @property
    def first_stage_columns(self) -> list[str]:
        """The columns of the endogenous terms and of the instruments."""
        return [name for side in self.first_stage for x in leaves(side) for name in columns_of(x)]

    @property
    def group_columns(self) -> tuple[str, ...]:
        """The columns that give the groups of fixed and random effects, once each."""
        groupings = (*self.absorbed, *(term.columns for term in self.random))
        return tuple(dict.fromkeys(name for columns in groupings for name in columns))

    @property
    def model(self) -> str | None:
        """The model that its syntax calls for, if any."""
        if self.first_stage:
            return "iv"
        return "gam" if self.smoothed else "mixed" if self.random else None

    def require_suits(self, model: str) -> None:
        """Refuse the syntax that a model, or a verb that fits its own, does not take."""
        if self.first_stage and model != "iv":
            raise FormulaError(
                f"{model} cannot use the instruments after the second ~. Use iv, or leave them "
                "out and give the endogenous terms with the others."
            )
        if self.smoothed and model != "gam":
            raise FormulaError(
                f"{model} cannot fit a smooth such as s({self.smoothed[0].source}). Use gam, or "
                f"fix the curve's degrees of freedom, as in ns({self.smoothed[0].source}, df=4)."
            )
        if self.random and model not in ("mixed", "gam"):
            raise FormulaError(
                f"{model} cannot fit random effects such as (1 | g). Use mixed. For a fixed effect "
                "of each group, write C(g); for a logical 'or', I(a | b)."
            )

    def require_no_effects(self, action: str) -> None:
        """Refuse fixed effects on behalf of what does not absorb them."""
        if self.absorbed:
            raise effects_refused(action, f" Only {', '.join(ABSORBING)} absorb them.")

    def require_no_instruments(self) -> None:
        """Refuse ivreg's `y ~ x + w | z + w`, which would otherwise run as fixed effects."""
        if self.repeated:
            raise FormulaError(
                f"Both sides of the | have {listing(self.repeated)}. What follows it is absorbed "
                f"as fixed effects, so name each factor there only. {_IV_SHAPE}"
            )

    def __reduce__(self) -> tuple[object, ...]:
        return parse, (self.text,)

    def expand(self, dot: Sequence[str] = ()) -> Terms:
        """Multiply out the right side, with `.` standing for the columns `dot`."""
        return _expand(self, tuple(dot) if self.has_dot else ())


def effects_refused(action: str, detail: str = "") -> FormulaError:
    """Make the error for a model or verb that cannot handle fixed effects."""
    return FormulaError(
        f"{action} cannot allow for the fixed effects after the |.{detail} Give those factors as "
        "terms, as in y ~ x + C(firm)."
    )


@lru_cache(maxsize=64)
def _expand(formula: Formula, dot: tuple[str, ...]) -> Terms:
    terms = replace(expand(formula.right, formula.response, dot), random=formula.random)
    sides = [expand(side, formula.response, ()) for side in formula.first_stage]
    return with_instruments(terms, *sides) if sides else terms


def parse(text: str) -> Formula:
    """Read a formula.

    Examples
    --------
    >>> terms = parse("y ~ a * log(x+1)").expand().terms
    >>> [":".join(variable.text for variable in term) for term in terms]
    ['a', 'log(x + 1)', 'a:log(x + 1)']
    """
    if not isinstance(text, str):
        raise FormulaError(f"The formula must be text, not {type(text).__name__}. {_SHAPE}")
    return _parse(text)


def parse_variables(text: str) -> Formula:
    """Read a formula that may have no left side, as "~ a + b". Its response is then a constant."""
    reader = Reader(text)
    if reader.ahead.kind != "~":
        return parse(text)
    reader.expect("~", "")
    right = _part(reader.expression(INFIX["|"]))
    reader.expect("end", "")
    variables = [with_constants(x, CONSTANTS) for x in leaves(right)]
    columns = dict.fromkeys(name for variable in variables for name in columns_of(variable))
    return Formula(text, Number(0.0), DOT in variables, tuple(columns), right)


@lru_cache(maxsize=64)
def _parse(text: str) -> Formula:
    reader = Reader(text)
    if reader.ahead.kind in ("~", "end"):
        raise reader.ahead.error(f"The response is missing. {_SHAPE}")
    left = reader.expression()
    reader.expect("~", f"The ~ is missing. {_SHAPE}")
    right_syntax = reader.expression(INFIX["|"])
    absorbed, first_stage = _after_the_bar(reader)
    reader.expect("end", "")
    response = read_top_level(left)
    if not columns_of(response):
        raise left.token.error(f"The response must name a column. {_SHAPE}")
    right, bars = _without_random(right_syntax)
    random = distinct(term for bar in bars for term in _random(bar, response))
    if absorbed and (random or any(map(is_smooth, leaves(right)))):
        raise effects_refused("A model with random effects or smooths")
    staged = [variable for side in first_stage for variable in leaves(side)]
    if staged and (random or any(map(is_smooth, (*leaves(right), *staged)))):
        raise FormulaError(
            "Instruments cannot be combined with random effects or smooths. Use cluster= or fixed "
            "effects for groups, and ns() for curves."
        )
    if DOT in staged:
        raise FormulaError("A dot stands only for exogenous terms. Name the others.")
    slopes = (variable for own in random for term in own.effects.terms for variable in term)
    inputs = (*leaves(right), *slopes, *staged)
    variables = [response, *(with_constants(x, CONSTANTS) for x in inputs)]
    columns = dict.fromkeys(name for variable in variables for name in columns_of(variable))
    groupings = (*absorbed.values(), *(term.columns for term in random))
    columns |= dict.fromkeys(name for grouping in groupings for name in grouping)
    summands = _operands(right_syntax, "+")
    written = {frozenset(map(_bare_column, _operands(term, ":"))) for term in summands}
    return Formula(
        text=text,
        response=response,
        has_dot=DOT in variables,
        columns=tuple(columns),
        right=right,
        absorbed=tuple(absorbed.values()),
        repeated=tuple(":".join(names) for key, names in absorbed.items() if key in written),
        random=random,
        smoothed=tuple(variable.args[0] for variable in variables if is_smooth(variable)),
        first_stage=first_stage,
    )


def _after_the_bar(
    reader: Reader,
) -> tuple[dict[frozenset[str], tuple[str, ...]], tuple[Part, ...]]:
    """Read what follows a bar outside any brackets: the absorbed factors, then any `x ~ z`."""
    absorbed: dict[frozenset[str], tuple[str, ...]] = {}
    first_stage: tuple[Part, ...] = ()
    while reader.ahead.kind == "|":
        bar = reader.ahead
        reader.expect("|", "")
        section = reader.expression(INFIX["|"])
        if first_stage or (absorbed and reader.ahead.kind != "~"):
            raise bar.error(f"Another | cannot go here. {_IV_SHAPE}")
        if reader.ahead.kind == "~":
            reader.expect("~", "")
            first_stage = _part(section), _part(reader.expression(INFIX["|"]))
            continue
        for factor in _operands(section, "+"):
            names = dict.fromkeys(_absorbed_column(part) for part in _operands(factor, ":"))
            absorbed.setdefault(frozenset(names), tuple(names))
    return absorbed, first_stage


def _without_random(node: Node) -> tuple[Part, list[Node]]:
    """Read the right side, setting aside the random terms that are added to it."""
    if node.kind == "chain" and node.token.text == "|" and not _is_condition(node):
        return Combination(None, ()), [node]
    if node.kind != "chain" or node.token.text not in ("+", "-"):
        return _part(node), []
    parts, bars = [], []
    for sign, child in zip(("+", *(op.text for op in node.operators)), node.children, strict=True):
        part, own = _without_random(child) if sign == "+" else (_part(child), [])
        parts.append((sign, part))
        bars += own
    return Combination(parts[0][1], tuple(parts[1:])), bars


def _random(bar: Node, response: Expr) -> Iterator[RandomTerm]:
    if len(bar.operators) > 1:
        raise bar.operators[1].error("A random term has one bar. Write (1 | a) + (1 | b).")
    effects, groups = map(_part, bar.children)
    return random_terms(bar.token, effects, groups, response)


def _smooth(node: Node) -> Part:
    """Read s(). With by=g, it is the term s(x):g."""
    options = [child for child in node.children if child.kind == "option"]
    unnamed = [child for child in node.children if child.kind != "option"]
    if len(unnamed) > 1 and unnamed[1].kind != "number":
        raise unnamed[1].token.error("A smooth takes one column. Write s(x) + s(z), or s(x, by=z).")
    for option in options:
        if option.token.text == "bs":
            raise option.token.error(
                'Smooths are cubic regression splines, so leave out bs="cr". For bs="cc", write '
                'cyclic=TRUE; for bs="re", (1 | g).'
            )
    by = [option for option in options if option.token.text == "by"]
    if len(by) > 1:
        raise by[1].token.error("s() is given the same option twice.")
    smooth = read_call(node._replace(children=tuple(x for x in node.children if x not in by)))
    variables = [smooth, *(read_expression(option.children[0]) for option in by)]
    if not all(map(columns_of, variables)):
        raise node.token.error("A smooth and its by= must name columns, with no quotes.")
    return Combination(smooth, tuple((":", variable) for variable in variables[1:]))


def _operands(node: Node, operator: str) -> tuple[Node, ...]:
    """List the operands of a chain of `operator`, or else the node alone."""
    is_chain = node.kind == "chain" and all(own.text == operator for own in node.operators)
    return node.children if is_chain else (node,)


def _bare_column(node: Node) -> str | None:
    """Return the column that syntax names, alone or as in C(g); None if it is anything else."""
    if node.kind == "call" and node.token.text in FACTOR_FUNCTIONS and len(node.children) == 1:
        node = node.children[0]
    is_column = node.kind == "quoted" or (node.kind == "name" and node.token.text != ".")
    return node.token.text if is_column else None


def _absorbed_column(node: Node) -> str:
    if (name := _bare_column(node)) is None:
        raise node.token.error(
            "Fixed effects are columns, joined by + or combined by :, as in | firm + state:year. "
            f"Compute anything else as a column first. {_IV_SHAPE}"
        )
    return name


def _part(node: Node) -> Part:
    """Read syntax on the right side, where operators combine terms."""
    word = node.token.text
    if node.kind == "number":
        if float(word) not in (0, 1):
            problem = "The only numbers that are terms are 0 and 1. Arithmetic goes inside I(), "
            raise node.token.error(problem + "and a column named by a number in backticks.")
        return float(word) == 1
    is_operation = node.kind in ("prefix", "chain")
    if is_operation and not _is_variable(node):
        return _combination(node)
    if node.kind == "name" and word == ".":
        return DOT
    if node.kind == "call" and word == "s":
        return _smooth(node)
    is_offset = node.kind == "call" and word == "offset"
    variable = read_call(node) if is_offset else read_expression(node)
    if not is_offset and not columns_of(variable):
        raise node.token.error("A term must name a column. Names go in backticks, not quotes.")
    return Call("I", (variable,)) if is_operation else variable


def _is_variable(node: Node) -> bool:
    """Whether an operation among terms can only be a value, as (x > 0) and x %% 2 are."""
    if any(operator.text in ("%%", "%/%") for operator in node.operators):
        return True
    return _is_condition(node) and (node.bracketed or node.token.text == "%in%")


def _is_condition(node: Node) -> bool:
    if node.kind not in ("prefix", "chain"):
        return False
    if node.token.text == "%in%":
        last = node.children[-1]
        return last.kind == "text" or is_list_syntax(last)
    if node.token.text == "|":  # unlike (1 | g) and (x | g), which ask for random effects
        return any(_is_condition(child) or child.token.text == "is.na" for child in node.children)
    return node.token.text in (*COMPARISONS, "&", "!")


def _combination(node: Node) -> Combination:
    operator = node.token.text
    if operator == "|":
        raise node.token.error(
            "A random term is added on its own, as in y ~ x + (x | g). A logical 'or' goes inside "
            "I()."
        )
    if operator in (*COMPARISONS, "&", "!"):
        raise node.token.error("A condition goes in brackets or inside I(), as in I(x > 0).")
    if node.kind == "prefix":
        return Combination(None, ((operator, _part(node.children[0])),))
    if operator == "^":
        base, power = node.children
        order = float(power.token.text) if power.kind == "number" else 0.0
        if order < 1 or not order.is_integer():
            problem = "Outside I(), ^ takes a whole number: the highest order of interaction. "
            raise node.token.error(problem + "For a power, write I(x^0.5).")
        return Combination(_part(base), (), int(order))
    first, *rest = [_part(child) for child in node.children]
    return Combination(first, tuple(zip((op.text for op in node.operators), rest, strict=True)))
