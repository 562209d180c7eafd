"""A formula's expressions in SQL, as `design.expressions` computes them on a batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from sqlglot import exp

from betahat.base.levels import Label, label_text
from betahat.design import Encoding
from betahat.design.expressions import State, evaluate, field_of, value_sources, with_state
from betahat.design.reader import needed_labels, reader_of
from betahat.design.variables import Variable
from betahat.formula import Bound, Call, Expr, Name, Text, columns_of, walk
from betahat.formula.functions.conditions import days_of
from betahat.formula.functions.record import as_tuple
from betahat.formula.functions.values import whole_as_int
from betahat.results.sql import arithmetic
from betahat.results.sql.query import Operand, Query, Sql
from betahat.results.sql.values import (
    Combination,
    Inexpressible,
    Precision,
    Value,
    as_number,
    as_text,
    by_level,
    labels_of,
    read,
    spellings,
)
from betahat.sources.batch import EXACT_WHOLE, Batch, Column, Labels

_COMPARISONS = {"==": "=", "!=": "<>", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_CURVES = {"poly": arithmetic.polynomials, **dict.fromkeys(("ns", "bs", "s"), arithmetic.splines)}
_TO_NUMBER = ("as.numeric", "as.double", "as.integer")
_ANY_OTHER = "\0"  # a label that no database holds
_ONE_ROW = Batch({}, np.arange(1))
# What EXTRACT calls each part of a date, and how SQLite finds it from seconds since 1970.
_DATE_PARTS = {
    "year": ("YEAR", "STRFTIME('%Y', x, 'unixepoch')"),
    "quarter": ("QUARTER", "(STRFTIME('%m', x, 'unixepoch') + 2) / 3"),
    "month": ("MONTH", "STRFTIME('%m', x, 'unixepoch')"),
    "weekday": ("ISODOW", "(STRFTIME('%w', x, 'unixepoch') + 6) % 7 + 1"),
    "hour": ("HOUR", "STRFTIME('%H', x, 'unixepoch')"),
}


@dataclass(frozen=True, eq=False)
class Translator:
    """Turns the expressions of one design into steps of a query."""

    query: Query
    design: Encoding  # says how columns are read and filled
    state: State
    fills: bool = True
    log_of_zero: float | None = None
    _values: dict[Expr, Value] = field(default_factory=dict, init=False)

    def value(self, expr: Expr) -> Value:
        """Translate an expression that gives one value in each row."""
        if expr not in self._values:
            value = self._translated(expr)
            self._values[expr] = value._replace(sql=self.query.step(value.sql, expr.text))
        return self._values[expr]

    def number(self, expr: Expr) -> Sql:
        """Translate an expression, as a float."""
        return as_number(self.query, self.value(expr))

    def columns(self, expr: Expr) -> Combination:
        """Translate an expression that gives several columns."""
        if not isinstance(expr, Call):
            self.value(expr)  # which refuses an array
        elif (call := with_state(expr, self.state)).function.wraps(call):
            return self.columns(call.operands[0])
        elif expr.function in _CURVES:
            return _CURVES[expr.function](self.query, call, self.number(call.operands[0]))
        raise Inexpressible("it computes with several columns at once")

    def _translated(self, expr: Expr) -> Value:
        if isinstance(expr, Name):
            return self._column(expr.name)
        if (constant := self._constant(expr)) is not None:
            return self._literal(labels_of(constant)[0])
        assert isinstance(expr, Call)
        call = with_state(expr, self.state)
        if call.function.sees_gaps:
            inner = replace(self, fills=False).value(call.operands[0])
            return self._truth("CASE WHEN x IS NULL THEN 1 ELSE 0 END", x=inner.sql)
        values = list(map(self.value, call.operands))
        if call.function.wraps(call):
            return values[0]
        if call.function.compares or call.function.jumps:
            self._require_exact(call)
        table = as_tuple(call.settings.get("table") or ())
        if call.function.compares and (
            str in map(type, table) or "text" in (x.kind for x in values)
        ):
            values = list(map(self._as_labels, call.operands))
        if (found := self._of_labels(call, values) or self._of_any(call, values)) is not None:
            return found
        sql = self._of_numbers(call, [as_number(self.query, value) for value in values])
        is_date = expr.function in ("pmin", "pmax") and values[0].kind == "date"
        return Value(sql, "date" if is_date else "number")

    def _column(self, name: str) -> Value:
        query, filling = self.query, self.design.filling if self.fills else None
        cleaning = reader_of(self.design).cleanings[name]
        # A query is shared as a model file is, so it too leaves out the labels that it can.
        fitted = replace(cleaning.fitted, declared=needed_labels(self.design, name))
        value = read(query, replace(cleaning, fitted=fitted), self._words(name))
        if filling and name in filling.medians:
            (median,) = filling.medians[name]
            fill = Precision.of(query, [cleaning]).of_constant(median) if fitted.single else median
            sql = query.sql("COALESCE(x, fill)", x=as_number(query, value), fill=fill)
            kind = "number" if value.kind == "boolean" else value.kind
            return value._replace(sql=sql, kind=kind)
        if filling and name in filling.labels:
            label = filling.labels[name]
            fill = query.text(label_text(label)) if value.kind == "text" else int(label)
            sql = query.sql("COALESCE(x, fill)", x=value.sql, fill=fill)
            return value._replace(sql=sql, labels=value.labels and [*value.labels, label])
        return value

    def _as_labels(self, expr: Expr) -> Value:
        """Translate an operand that meets text, giving a factor of numbers by its labels."""
        value = self.value(expr)
        if value.kind in ("text", "date") or field_of(expr, self.design.fields).kind != "text":
            return value
        return Value(self.query.step(as_text(self.query, value)), "text", typed=True)

    def _words(self, name: str) -> Iterator[Label]:
        """Yield a column's levels, then the labels in the terms that use it."""
        yield from reader_of(self.design).uses[name].levels
        for variable in self.design.variables:
            if name in columns_of(variable.expr):
                yield from (x.value for x in walk(variable.expr) if isinstance(x, Text))
                yield from variable.levels or ()

    def _constant(self, expr: Expr) -> Column | None:
        """Compute an expression that is the same in every row; None for any other."""
        is_summary = isinstance(expr, Call) and with_state(expr, self.state).function.summary
        return evaluate(expr, _ONE_ROW, self.state) if is_summary or not columns_of(expr) else None

    def _literal(self, label: Label | None) -> Value:
        if isinstance(label, str):
            return Value(self.query.text(label), "text", [label])
        if label is None:
            return Value(self.query.sql("CAST(NULL AS DOUBLE PRECISION)"))
        kind = "boolean" if isinstance(label, bool) else "number"
        return Value(self.query.number(float(label)), kind)  # type: ignore[arg-type]

    def _truth(self, template: str, **operands: Operand) -> Value:
        return Value(self.query.sql(template, **operands), "boolean")

    def _test(self, condition: Sql) -> Value:
        return self._truth("CAST(x AS INTEGER)", x=condition)

    def _require_exact(self, call: Bound) -> None:
        for name in (x.name for x in call.operands if isinstance(x, Name)):
            if max(map(abs, self.design.ranges.get(name, (0,)))) >= EXACT_WHOLE:
                raise Inexpressible(f"it needs every digit of {name!r}, more than a float has")

    # Functions of text. The function itself says what it makes of each label that matters.

    def _of_labels(self, call: Bound, values: list[Value]) -> Value | None:
        name, constants = call.expr.function, list(map(self._constant, call.operands))
        varying = [x for x, constant in zip(values, constants, strict=True) if constant is None]
        if len(varying) != 1 or (value := varying[0]).kind != "text":
            return None
        listed = [x for own in constants if own is not None for x in labels_of(own)]
        listed += as_tuple(call.settings.get("table") or call.settings.get("levels") or ())
        names_labels = name in ("==", "!=", "%in%") or bool(call.settings.get("levels"))
        if not (names_labels or (value.labels and name in (*_TO_NUMBER, *_COMPARISONS))):
            return None
        known = spellings([*(whole_as_int(x) for x in listed if x is not None), *value.labels])

        def result(label: Label) -> Label | None:
            column = Labels(np.zeros(1, int), [label, *value.labels], value.typed)
            operands = (column if constant is None else constant for constant in constants)
            return labels_of(call.function.compute(call, *operands))[0]

        if not names_labels:
            known = spellings(value.labels)
        other = result(_ANY_OTHER) if names_labels else None
        results = {text: x for text, label in known.items() if (x := result(label)) != other}
        query, text = self.query, value.sql.copy()
        if call.function.as_labels:
            return self._labels(map(query.text, results), list(results.values()), of=text)
        numbers = ((query.text(k), np.nan if y is None else float(y)) for k, y in results.items())
        sql = query.case(numbers, None if other is None else float(other), of=text)
        if other is not None and call.missing != "never":
            sql = query.sql("CASE WHEN x IS NOT NULL THEN y END", x=value.sql, y=sql)
        sql = query.as_float(sql)
        return Value(sql, "boolean" if call.function.condition else "number")

    def _labels(
        self, keys: Iterable[Operand], labels: Sequence[Label | None], of: Sql | None = None
    ) -> Value:
        """Give each key's label, as text."""
        texts = (exp.Null() if x is None else self.query.text(label_text(x)) for x in labels)
        sql = self.query.case(zip(keys, texts, strict=True), of=of)
        return Value(sql, "text", [x for x in labels if x is not None])

    def _lower(self, value: Value) -> Value:
        """Lower the letters that the model knows; LOWER may know only those of ASCII."""
        levels = (label_text(x) for own in self.design.variables for x in own.levels or ())
        query, sql = self.query, value.sql
        for letter in sorted(set(self.design.formula).union(*levels)):
            if not letter.isascii() and (upper := letter.upper()).lower() == letter != upper:
                letters = {"a": query.text(upper), "b": query.text(letter)}
                sql = query.step(query.sql("REPLACE(x, a, b)", x=sql, **letters))
        return Value(query.sql("LOWER(x)", x=sql), "text", typed=value.typed)

    # Functions whose operands or results need not be numbers.

    def _of_any(self, call: Bound, values: list[Value]) -> Value | None:
        query, name, first = self.query, call.expr.function, values[0]
        if name in _COMPARISONS:
            return self._comparison(call, values)
        if name in ("&", "|"):
            tests = [query.sql("x <> 0", x=value.sql) for value in values]
            return self._test(query.chain(exp.And if name == "&" else exp.Or, tests))
        if call.settings.get("levels"):
            levels = tuple(map(whole_as_int, as_tuple(call.settings["levels"])))
            labels = list(map(whole_as_int, as_tuple(call.settings["labels"] or levels)))
            code = by_level(query, first, Variable(call.expr, levels), None)
            return self._labels(range(len(levels)), labels, of=code)
        match name:
            case "!":
                return self._test(query.sql("x = 0", x=first.sql))
            case "%in%":
                table = as_tuple(call.settings["table"])
                x, precision = self._compared(call.operands[0]), self._precision(call.operands[0])
                numbers = (days_of(x) if isinstance(x, str) else x for x in table)
                among = query.among(x, map(precision.of_constant, numbers))
                return self._truth("CASE WHEN x THEN 1 ELSE 0 END", x=among)
            case "ifelse":
                return self._ifelse(call, values)
            case "cut":
                return self._cut(call)
            case "lower":
                return self._lower(first) if first.kind == "text" else first
            case "as.character":
                return Value(as_text(query, first), "text", typed=first.typed)
            case "interaction":
                texts = [as_text(query, value, ("False", "True")) for value in values]
                joined = [x for text in texts for x in (query.text(call.settings["sep"]), text)]
                return Value(query.chain(exp.DPipe, joined[1:]), "text")
        return None

    def _comparison(self, call: Bound, values: list[Value]) -> Value:
        query, template = self.query, f"x {_COMPARISONS[call.expr.function]} y"
        if all(value.kind == "text" for value in values):
            if call.expr.function not in ("==", "!="):
                raise Inexpressible("it orders two columns of labels")
            return self._test(query.sql(template, x=values[0].sql, y=values[1].sql))
        sides: list[Operand] = []
        for operand, other in (call.operands, call.operands[::-1]):
            if isinstance(operand, Text):
                sides.append(days_of(operand.value))
            elif not columns_of(operand) and isinstance(x := self._constant(operand), np.ndarray):
                sides.append(self._precision(other).of_constant(float(x[0])))
            else:
                sides.append(self._compared(operand))
        return self._test(query.sql(template, x=sides[0], y=sides[1]))

    def _precision(self, expr: Expr) -> Precision:
        cleanings = reader_of(self.design).cleanings
        is_number = self.value(expr).kind == "number"
        return Precision.of(self.query, (cleanings[x] for x in value_sources(expr) if is_number))

    def _compared(self, expr: Expr) -> Sql:
        """Translate an operand of a comparison, rounded to the precision of its columns."""
        precision = self._precision(expr)
        is_as_stored = isinstance(expr, Name) and not self.design.filling
        if is_as_stored and precision.is_single is not True:
            return self.number(expr)
        return precision.of_value(self.number(expr))

    def _ifelse(self, call: Bound, values: list[Value]) -> Value:
        query, test = self.query, values[0]
        branches = list(map(self._as_labels, call.operands[1:]))
        is_given = [operand != Call("NA", ()) for operand in call.operands[1:]]
        kinds = {x.kind for x, given in zip(branches, is_given, strict=True) if given}
        convert = as_text if "text" in kinds else as_number
        yes, no = (
            convert(query, x) if given else exp.Null()
            for x, given in zip(branches, is_given, strict=True)
        )
        sql = query.sql("CASE WHEN x <> 0 THEN a WHEN x = 0 THEN b END", x=test.sql, a=yes, b=no)
        if "text" in kinds:
            return Value(sql, "text")
        return Value(sql, kinds.pop() if len(kinds) == 1 else "number")

    def _cut(self, call: Bound) -> Value:
        query, right = self.query, call.settings["right"]
        breaks = np.sort(call.settings["breaks"]) if call.learned is None else call.learned
        labels = labels_of(call.function.compute(call, breaks[1:] if right else breaks[:-1]))
        x, ends, tests = query.step(self._compared(call.operands[0])), breaks.tolist(), []
        if call.learned is None:
            ends = list(map(self._precision(call.operands[0]).of_constant, ends))
        for k in range(len(labels)):
            is_closed = call.settings["include.lowest"] and k == (0 if right else len(labels) - 1)
            above = "x > low" if right and not is_closed else "x >= low"
            below = "x <= high" if right or is_closed else "x < high"
            bounds = [above] * int(breaks[k] > -np.inf) + [below] * int(breaks[k + 1] < np.inf)
            template = " AND ".join(bounds) or "x IS NOT NULL"
            tests.append(query.sql(template, x=x, low=ends[k], high=ends[k + 1]))
        if call.settings["labels"] is False:
            sql = query.case((test, k) for k, test in enumerate(tests, start=1))
            return Value(query.as_float(sql))
        return self._labels(tests, labels)

    # Functions from numbers to numbers.

    def _of_numbers(self, call: Bound, numbers: list[Sql]) -> Sql:
        query, name, (x, *others) = self.query, call.expr.function, numbers
        if name in _DATE_PARTS:
            return self._date_part(name, x)
        if name in _TO_NUMBER:
            if call.learned is not None:
                raise Inexpressible("the fit keeps no list of the labels that it numbers")
            return query.sql(arithmetic.OF_ONE_NUMBER["trunc"], x=x) if name == "as.integer" else x
        match name:
            case "log" if not others and self.log_of_zero is not None:
                template = "CASE WHEN x > 0 THEN LN(x) WHEN x = 0 THEN least_log END"
                return query.sql(template, x=x, least_log=self.log_of_zero)
            case "log" if others:
                return arithmetic.logarithm(query, x, others[0])
            case "log2" | "log10":
                return arithmetic.logarithm(query, x, float(name.removeprefix("log")))
            case "+" | "*":
                return self._chain(call, numbers)
            case "^":
                return query.sql(arithmetic.POWER, x=x, y=others[0])
            case "round":
                return arithmetic.rounded(query, x, int(call.settings["digits"]))
            case "%%" | "%/%":
                constant = self._constant(call.operands[1])
                divisor = float(constant[0]) if isinstance(constant, np.ndarray) else None
                rest = arithmetic.remainder(query, x, others[0], divisor)
                quotient = "ROUND((x - r) / NULLIF(y, 0))"
                return rest if name == "%%" else query.sql(quotient, x=x, r=rest, y=others[0])
            case "pmin" | "pmax":
                sign = "<" if name == "pmin" else ">"
                return arithmetic.extreme(query, numbers, sign, call.settings["na.rm"])
            case "center":
                return query.sql("x - centre", x=x, centre=call.learned[0])
            case "scale":
                (centre,), (unit,) = call.learned
                return query.sql("(x - centre) / unit", x=x, centre=centre, unit=unit)
        if name not in arithmetic.OF_ONE_NUMBER:
            raise Inexpressible(f"it has nothing like {name}() there")
        return query.sql(arithmetic.OF_ONE_NUMBER[name], x=x)

    def _chain(self, call: Bound, numbers: list[Sql]) -> Sql:
        forward, backward = ("x + y", "x - y")
        if call.expr.function == "*":
            forward, backward = "x * y", "x / NULLIF(y, 0)"
        result = numbers[0]
        for k in range(1, len(numbers)):
            template = forward if call.expr.args[k] == call.operands[k] else backward
            result = self.query.sql(template, x=result, y=numbers[k])
            if k % 30 == 0:  # SQLite limits the depth of brackets
                result = self.query.step(result)
        return result

    def _date_part(self, name: str, days: Sql) -> Sql:
        part, in_sqlite = _DATE_PARTS[name]
        templates = {
            "postgres": f"EXTRACT({part} FROM TIMESTAMP '1970-01-01' + x * INTERVAL '1 second')",
            "duckdb": f"EXTRACT({part} FROM MAKE_TIMESTAMP(CAST(x AS BIGINT) * 1000000))",
            "sqlite": in_sqlite,
        }
        seconds = self.query.sql("FLOOR(ROUND(x * 86400000) / 1000)", x=days)
        return self.query.as_float(self.query.sql(templates, x=seconds))
