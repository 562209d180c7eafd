"""The algebra of terms, and the rule for coding factors within them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeGuard

from betahat.base import limits
from betahat.base.errors import FormulaError, LimitError
from betahat.formula.nodes import Call, Expr, Name

DOT = Call(".", ())


@dataclass(frozen=True, eq=False)
class Combination:
    """Terms joined by operators: `first`, then each of `rest` in turn, all raised to `power`."""

    first: "Part | None"
    rest: tuple[tuple[str, "Part"], ...]
    power: int = 1


Part: TypeAlias = Combination | Expr | bool  # True and False are the terms 1 and 0
_Term: TypeAlias = frozenset[int]  # the indices of its variables
_TermSet: TypeAlias = dict[_Term, None]  # ordered


@dataclass(frozen=True)
class Terms:
    """The right side of a formula, multiplied out and in R's order."""

    intercept: bool
    terms: tuple[tuple[Expr, ...], ...]
    offsets: tuple[Expr, ...] = ()  # the arguments of offset()
    powered: tuple[Expr, ...] = ()  # written as x^2, which is just x
    removed: tuple[Expr, ...] = ()  # written as - x
    random: tuple["RandomTerm", ...] = ()
    n_endogenous: int = 0  # the last of `terms`
    instruments: tuple[tuple[Expr, ...], ...] = ()  # those that are not among `terms`


class RandomTerm(NamedTuple):
    """Effects that vary by group, with one covariance matrix."""

    columns: tuple[str, ...]  # whose combinations are the groups
    effects: Terms


def is_smooth(expr: Expr) -> TypeGuard[Call]:
    """Whether a variable is a call of s()."""
    return isinstance(expr, Call) and expr.function == "s"


def leaves(part: Part | None) -> Iterator[Expr]:
    """Yield the variables in the order written, with `DOT` for a dot."""
    pending = [part]
    while pending:
        part = pending.pop()
        if isinstance(part, Combination):
            pending.extend(reversed([part.first, *(operand for _, operand in part.rest)]))
        elif part is not None and not isinstance(part, bool):
            yield part


def expand(right: Part, response: Expr, dot: Sequence[str]) -> Terms:
    """Multiply out the right side of a formula."""
    expansion = _Expansion(response, dot)
    found = expansion.terms_of(right, adding=True)
    found.pop(frozenset([0]), None)  # the response
    variables = list(expansion.indices)
    terms, offsets = [], []
    for indices in sorted(found, key=len):
        term = tuple(variables[index] for index in sorted(indices))
        if any(map(is_smooth, term)):
            term = _smooth_first(term)
        inside = [v.args[0] for v in term if isinstance(v, Call) and v.function == "offset"]
        if inside and len(term) > 1:
            raise FormulaError("An offset cannot be in an interaction. Add it alone: + offset(x).")
        if inside:
            offsets += inside
        else:
            terms.append(term)
    powered = tuple(variables[index] for index in sorted(expansion.powered))
    removed = tuple(variables[index] for index in sorted(expansion.removed))
    return Terms(expansion.intercept, tuple(terms), tuple(offsets), powered, removed)


def with_instruments(exogenous: Terms, endogenous: Terms, instruments: Terms) -> Terms:
    """Join the three parts of `y ~ w | x ~ z`. An exogenous term is its own instrument already."""
    sides = (endogenous, instruments)
    if any(side.offsets or not side.intercept for side in sides):
        raise FormulaError("Offsets, and a 0 or -1 for no intercept, go before the first |.")
    if not endogenous.terms:
        raise FormulaError("No endogenous term comes before the second ~. Write y ~ w | x ~ z.")
    own = set(map(frozenset, exogenous.terms))
    others = own.union(map(frozenset, instruments.terms))
    if twice := [term for term in endogenous.terms if frozenset(term) in others]:
        raise FormulaError(
            f"{':'.join(variable.text for variable in twice[0])} is endogenous, so it cannot also "
            "be an exogenous term or an instrument. In y ~ w | x ~ z, name it in one place."
        )
    return replace(
        exogenous,
        terms=exogenous.terms + endogenous.terms,
        powered=exogenous.powered + endogenous.powered + instruments.powered,
        n_endogenous=len(endogenous.terms),
        instruments=tuple(term for term in instruments.terms if frozenset(term) not in own),
    )


def _smooth_first(term: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Order a smooth and its `by`, so that each level's columns lie together."""
    smooth, *by = sorted(term, key=is_smooth, reverse=True)
    if len(by) > 1 or any(map(is_smooth, by)):
        raise FormulaError(
            f"{':'.join(variable.text for variable in term)} is not a smooth that can be fitted. "
            "A smooth varies by one factor or number, as in s(x, by=g) or "
            "s(x, by=interaction(a, b))."
        )
    return (smooth, *by)


class _Expansion:
    """The state kept while terms are multiplied out."""

    def __init__(self, response: Expr, dot: Sequence[str]) -> None:
        self.indices = {response: 0}
        self.intercept = True
        self.powered: set[int] = set()
        self.removed: set[int] = set()
        self._dot = dot
        self._work = 0

    def terms_of(self, part: Part | None, adding: bool) -> _TermSet:
        if isinstance(part, bool):
            self.intercept = part == adding
            return {}
        if part is None:
            return {}
        if not isinstance(part, Combination):
            return self._variables(part, adding)
        terms = self.terms_of(part.first, adding)
        for operator, operand in part.rest:
            others = self.terms_of(operand, adding != (operator == "-"))
            terms = self._combine(terms, operator, others)
        return self._power(terms, part.power)

    def _variables(self, variable: Expr, adding: bool) -> _TermSet:
        if not adding and isinstance(variable, Call) and variable.function == "offset":
            raise FormulaError("An offset cannot be removed. To subtract x, write + offset(-x).")
        variables = [Name(name) for name in self._dot] if variable == DOT else [variable]
        indices = [self.indices.setdefault(each, len(self.indices)) for each in variables]
        terms = {frozenset([index]): None for index in indices}
        self._count_work(30 * len(terms), terms)  # a new term costs as much as 30 products
        return terms

    def _combine(self, left: _TermSet, operator: str, right: _TermSet) -> _TermSet:
        match operator:
            case ":":
                return self._products(left, right)
            case "%in%":
                return self._products(left, [frozenset().union(*right)])
            case "-":
                for term in right:
                    left.pop(term, None)
                self.removed.update(*(term for term in right if len(term) == 1))
            case "+":
                left |= right
            case "*":
                left |= right | self._products(left, right)
            case "/":
                self._count_work(sum(map(len, left)), left)
                left |= self._products([frozenset().union(*left)], right)
        self._count_work(len(right), left)
        return left

    def _power(self, base: _TermSet, order: int) -> _TermSet:
        if order > 1 and sum(map(len, base)) == 1:
            self.powered.update(*base)
        terms = base
        for _ in range(min(order, len(base)) - 1):
            terms = self._products(base, terms)
        return terms

    def _products(self, left: Collection[_Term], right: Collection[_Term]) -> _TermSet:
        products: _TermSet = {}
        size = sum(map(len, right))
        for term in left:
            self._count_work(size + len(right) * (len(term) + 2), products)
            products |= {term | other: None for other in right}
        self._count_work(0, products)
        return products

    def _count_work(self, work: int, terms: _TermSet) -> None:
        self._work += work
        # Columns that `.` merely lists do not count here, as the model limits those itself.
        listed = len(self._dot) if len(self._dot) > limits.FORMULA_TERMS else 0
        if (
            len(terms) > limits.FORMULA_TERMS + listed
            or self._work > limits.FORMULA_WORK + 40 * listed
        ):
            raise LimitError(
                f"The formula multiplies out past the limit of {limits.FORMULA_TERMS:,} terms. Use "
                "fewer columns or interactions: (a + b + c)^2 stops at pairs, where a*b*c does not."
            )


def full_coding(terms: Terms, is_factor: Callable[[Expr], bool]) -> tuple[tuple[bool, ...], ...]:
    """Mark, in each term, the factors that get an indicator for every level.

    As in R, a factor drops its baseline only where the rest of its term lies within an earlier
    term. With no intercept, the first factor in the model keeps every level. A smooth sums to
    zero, so it stands in for no other term, and has a curve for every level.
    """
    variables = dict.fromkeys(variable for term in terms.terms for variable in term)
    factors = set(filter(is_factor, variables))
    # Terms come in order of size, so an earlier term that contains the rest of this one has at most
    # one more variable.
    covered: set[frozenset[Expr]] = {frozenset()}
    lacks_constant = not terms.intercept
    coding = []
    for term in terms.terms:
        if is_smooth(term[0]):
            coding.append(tuple(variable in factors for variable in term))
            continue
        whole = frozenset(term)
        rests = [whole - {variable} for variable in term]
        full = []
        for variable, rest in zip(term, rests, strict=True):
            full.append(variable in factors and (lacks_constant or rest not in covered))
            lacks_constant = lacks_constant and variable not in factors
        covered.update(rests, [whole])
        coding.append(tuple(full))
    return tuple(coding)
