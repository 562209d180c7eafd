"""A SELECT under construction, in named steps, and how each dialect arranges them.

Templates are this package's own text. Whatever comes from a user enters a syntax tree as a quoted
identifier or a literal, and is never parsed.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from sqlglot import exp, parse_one

from betahat.base import limits
from betahat.base.errors import BetahatError, LimitError
from betahat.base.levels import Label

Sql: TypeAlias = exp.Expr
Operand: TypeAlias = Sql | float

DIALECTS = ("postgres", "duckdb", "sqlite")
_ROW = "data"  # the table's alias
_PRIVATE = "_bh"  # starts the name of every step
_POSTGRES_NAME_BYTES = 63
_FLAT_OPERANDS = 40  # longer sums are bracketed in runs, since databases limit a tree's depth


class _Step(NamedTuple):
    sql: Sql
    needs: frozenset[str]
    depth: int


@cache
def _parsed(template: str, dialect: str) -> Sql:
    (parsed,) = parse_one(f"SELECT {template}", dialect=dialect).expressions
    return cast(Sql, parsed)


def _bracketed(sql: Sql) -> Sql:
    is_open = isinstance(sql, exp.Binary | exp.Predicate | exp.Not | exp.Neg)
    return exp.Paren(this=sql) if is_open else sql


def _steps_in(sql: Sql) -> frozenset[str]:
    return frozenset(column.name for column in sql.find_all(exp.Column) if not column.table)


@dataclass(eq=False)
class Query:
    """The values worked out so far for each row."""

    dialect: str
    steps: dict[str, _Step] = field(default_factory=dict)
    _names: dict[str, str] = field(default_factory=dict)  # of the steps, by their SQL
    _columns: dict[bytes, str] = field(default_factory=dict)  # by their names in lower case

    # Leaves.

    def name(self, name: str) -> exp.Identifier:
        """Quote a name, refusing one that the database would not keep as it is."""
        self._require_storable(name)
        too_long = self.dialect == "postgres" and len(name.encode()) > _POSTGRES_NAME_BYTES
        if too_long or not name:
            size = f"1 to {_POSTGRES_NAME_BYTES} bytes" if too_long else "at least one character"
            raise BetahatError(f"A name in {self.dialect} has {size}, unlike {name!r}. Rename it.")
        return exp.Identifier(this=name, quoted=True)

    def column(self, name: str) -> Sql:
        """Read a column of the table. Unqualified, SQLite would take a wrong name for text."""
        identifier = self.name(name)
        other = self._columns.setdefault(name.encode().lower(), name)
        if other != name and self.dialect != "postgres":
            raise BetahatError(
                f"{self.dialect} cannot tell the columns {other!r} and {name!r} apart. Rename one."
            )
        return exp.Column(this=identifier, table=exp.to_identifier(_ROW))

    def text(self, text: str) -> Sql:
        """Write a string."""
        self._require_storable(text)
        if self.dialect != "postgres" or "\\" not in text:
            return exp.Literal.string(str(text))
        # What a backslash means within quotes depends on a setting of the server.
        first, *others = map(exp.Literal.string, text.split("\\"))
        pieces = [piece for other in others for piece in (self.sql("CHR(92)"), other)]
        return self.chain(exp.DPipe, [first, *pieces])

    def number(self, value: Operand) -> Sql:
        """Write a float with all its digits, an int as it is, and NULL for what is not finite."""
        if isinstance(value, exp.Expr):
            return value
        if not isinstance(value, int) and not np.isfinite(value):
            return exp.Null()
        digits = str(abs(value)) if isinstance(value, int) else repr(abs(float(value)))
        if self.dialect == "duckdb" and "." in digits and "e" not in digits:
            digits += "e0"  # or it would be a decimal, of fixed width
        literal = exp.Literal(this=digits, is_string=False)
        return exp.Neg(this=literal) if value < 0 else literal

    def label(self, label: Label) -> Sql:
        """Write a label in its own type."""
        if isinstance(label, bool):
            return exp.Boolean(this=label)
        return self.text(label) if isinstance(label, str) else self.number(label)

    def _require_storable(self, text: str) -> None:
        if re.search("[\0\ud800-\udfff]", text):
            raise BetahatError(f"{text!r} has a character that SQL cannot hold. Rename it.")

    # Branches.

    def sql(self, template: str | Mapping[str, str], **operands: Operand) -> Sql:
        """Fill in a template, or this dialect's. An operand that it repeats becomes a step."""
        text = template if isinstance(template, str) else template[self.dialect]
        tree = exp.Paren(this=_parsed(text, self.dialect).copy())
        places = [column for column in tree.find_all(exp.Column) if column.name in operands]
        for name, operand in operands.items():
            own = [place for place in places if place.name == name]
            value = self.step(operand) if len(own) > 1 else self.number(operand)
            for place in own:
                placed = value.copy() if value.parent else value
                is_operand = isinstance(place.parent, exp.Binary | exp.Predicate | exp.Unary)
                place.replace(_bracketed(placed) if is_operand else placed)
        filled: Sql = tree.this.pop()
        return filled

    def as_float(self, value: Operand) -> Sql:
        """Cast a value to a float."""
        return self.sql("CAST(x AS DOUBLE PRECISION)", x=value)

    def chain(self, operator: type[exp.Binary], operands: Sequence[Sql]) -> Sql:
        """Join operands by an associative operator."""
        if len(operands) > _FLAT_OPERANDS:
            starts = range(0, len(operands), _FLAT_OPERANDS)
            runs = [self.chain(operator, operands[k : k + _FLAT_OPERANDS]) for k in starts]
            return self.chain(operator, runs)
        if len(operands) == 1:
            return operands[0]
        own = (x if isinstance(x, exp.Mul) else _bracketed(x) for x in operands)
        return reduce(lambda left, right: operator(this=left, expression=right), own)

    def total(self, operands: Iterable[Operand]) -> Sql:
        """Add up any number of operands."""
        return self.chain(exp.Add, list(map(self.number, operands)) or [self.number(0.0)])

    def case(
        self,
        branches: Iterable[tuple[Operand, Operand]],
        default: Operand | None = None,
        *,
        of: Sql | None = None,
    ) -> Sql:
        """Take the first branch whose condition holds, or whose key equals `of`."""
        ifs = [exp.If(this=self.number(key), true=self.number(x)) for key, x in branches]
        otherwise = None if default is None else self.number(default)
        if not ifs:
            return otherwise or self.sql("CAST(NULL AS DOUBLE PRECISION)")
        return exp.Case(this=of, ifs=ifs, default=otherwise)

    def among(self, value: Sql, options: Iterable[Operand]) -> Sql:
        """Test whether a value is one of some others."""
        return exp.In(this=_bracketed(value), expressions=list(map(self.number, options)))

    def polynomial(self, x: Sql, coefficients: Iterable[float]) -> Sql:
        """Write a polynomial by Horner's rule, given its coefficients from the constant up."""
        *lower, highest = list(np.trim_zeros(np.array(coefficients), "b")) or [0.0]
        x, result = self.step(x), self.number(highest)
        for coefficient in reversed(lower):
            result = self.sql("a * x + b", a=result, x=x, b=coefficient)
        return result

    def step(self, value: Operand, title: str = "") -> Sql:
        """Work a value out once for each row, and return a reference to it."""
        sql = self.number(value)
        if isinstance(sql, exp.Column) or not sql.find(exp.Column):
            return sql.copy()
        if (key := sql.sql(self.dialect)) not in self._names:
            if len(self.steps) >= limits.SQL_STEPS:
                raise LimitError(
                    f"This model needs over {limits.SQL_STEPS:,} values for each row, which is "
                    "past what databases allow. Use fewer terms, as lasso would choose."
                )
            words = re.findall("[a-z0-9]+", title.lower())
            name = "_".join([f"{_PRIVATE}{len(self.steps) + 1}", *words])[:40]
            needs = _steps_in(sql)
            depth = 1 + max((self.steps[other].depth for other in needs), default=0)
            self._names[key], self.steps[name] = name, _Step(sql.copy(), needs, depth)
        return exp.column(self._names[key])

    # The whole.

    def select(
        self, table: Sequence[str], results: Mapping[str, Sql], keep: Sequence[str] | None
    ) -> str:
        """Write the SELECT of a table's columns, or those to `keep`, and then the results.

        The steps must stay out of the result, though the table's columns are not known. DuckDB
        can exclude them, PostgreSQL hides them in a lateral join, and SQLite in subqueries.
        """
        parts = dict(zip(("this", "db", "catalog"), map(self.name, table[::-1]), strict=False))
        source: Sql = exp.Table(**parts, alias=exp.TableAlias(this=exp.to_identifier(_ROW)))
        named: list[Sql] = [exp.Alias(this=x, alias=self.name(k)) for k, x in results.items()]
        everything = exp.Column(this=exp.Star(), table=exp.to_identifier(_ROW))
        kept = [everything] if keep is None else list(map(self.column, keep))
        if self.dialect == "duckdb":
            hidden = [exp.column(name) for name in self._needed(named)]
            shown = [exp.Star(except_=hidden)] if keep is None else kept
            query = self._in_steps([*shown, *named], source)
        elif self.dialect == "postgres":
            scores = exp.Lateral(
                this=exp.Subquery(this=self._in_steps(named)),
                alias=exp.TableAlias(this=exp.to_identifier("scores")),
            )
            query = exp.Select(expressions=[*kept, self.sql("scores.*")]).from_(source)
            query.set("joins", [exp.Join(this=scores, kind="CROSS")])
        else:
            for result in named:
                result.set("this", exp.Subquery(this=self._in_steps([result.this])))
            query = exp.Select(expressions=[*kept, *named]).from_(source)
        return query.sql(self.dialect, pretty=True, copy=False)

    def _needed(self, results: Iterable[Sql]) -> list[str]:
        needed = {name for result in results for name in _steps_in(result)}
        for name in reversed(self.steps):
            if name in needed:
                needed |= self.steps[name].needs
        return [name for name in self.steps if name in needed]

    def _in_steps(self, results: list[Sql], source: Sql | None = None) -> exp.Select:
        """Select from a chain of common table expressions, which starts at any `source`."""
        layers: dict[int, list[Sql]] = {}
        for name in self._needed(results):
            sql, _, depth = self.steps[name]
            layers.setdefault(depth, []).append(exp.alias_(sql, name))
        query, is_correlated = exp.Select(expressions=results), source is None
        for depth, columns in sorted(layers.items()):
            layer = exp.Select(expressions=[exp.Star(), *columns] if source else columns)
            if source:
                layer = layer.from_(source, copy=False)
            if is_correlated:  # an offset keeps the planner from pasting a step into its every use
                layer = layer.limit(1, copy=False).offset(0, copy=False)
            query = query.with_(f"{_PRIVATE}_step{depth}", layer, copy=False)
            source = exp.table_(f"{_PRIVATE}_step{depth}", alias=None if is_correlated else _ROW)
        return query.from_(source, copy=False) if source else query
