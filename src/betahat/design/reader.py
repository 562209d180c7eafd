"""Open columns for a fit, or as a fitted model read them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import DataError, counted
from betahat.base.levels import Label
from betahat.design.cleaning import Cleaning, Step
from betahat.design.encoding import Encoding
from betahat.design.expressions import field_of, value_sources
from betahat.design.extrapolation import Curve, curves_of
from betahat.formula import Call, Expr, Name, Text, bind, columns_of, unwrapped, walk
from betahat.sources import as_source
from betahat.sources.batch import Batch, Convention, Field, Use
from betahat.sources.csv.text_dates import with_text_dates
from betahat.sources.table import Source, Table

_KIND_WORDS = {"number": "numbers", "date": "dates", "boolean": "true or false", "text": "text"}


def columns_valued(exprs: Iterable[Expr]) -> set[str]:
    """Name the columns whose values matter, unlike those that only `C()` takes as labels."""
    valued: set[str] = set()
    for expr in exprs:
        if isinstance(expr, Call) and (call := bind(expr)).function.as_labels:
            valued |= columns_valued(x for x in call.operands if not isinstance(x, Name))
        else:
            valued.update(columns_of(expr))
    return valued


def _columns_compared(expr: Expr) -> Iterable[str]:
    if not isinstance(expr, Call):
        return ()
    if (call := bind(expr)).function.compares:
        return value_sources(expr)
    return (name for operand in call.operands for name in _columns_compared(operand))


def as_response(expr: Expr, classes: bool) -> list[Expr]:
    """List a response for `columns_valued`, unless it is a column of classes."""
    return [] if classes and isinstance(expr, Name) else [expr]


_AS_VALUES, _AS_LABELS = Use(), Use(as_labels=True)


def open_to_learn(source: Source, names: Collection[str], valued: Collection[str]) -> Table:
    """Open columns for a fit. Those not in `valued` serve only as labels."""
    uses = {name: _AS_VALUES if name in valued else _AS_LABELS for name in names}
    table = source.open(names, uses=uses)
    if isinstance(source, Table):
        return table  # whoever opened it has settled the types, for every fit that shares it
    try:
        return with_text_dates(table, {name: uses[name] for name in names if name in valued})
    except BaseException:
        table.close()
        raise


def open_for(design: Encoding, data: object, names: Sequence[str]) -> Table:
    """Open columns as they were read for a fit, refusing any whose type has changed."""
    return reader_of(design).open(as_source(data), names)


def uses_of(design: Encoding) -> Mapping[str, Use]:
    """Describe what a design does with each of its columns."""
    return reader_of(design).uses


def needed_labels(design: Encoding, name: str) -> tuple[Label, ...]:
    """List the labelled levels of a column that scoring needs: all, if it is more than a factor."""
    declared, reader = design.fields[name].declared, reader_of(design)
    used = set(reader.uses[name].levels) if declared else ()
    return tuple(level for level in declared if name in reader.computed_with or level in used)


class TrainingRanges(NamedTuple):
    """The ranges of the numeric inputs that are more than labels, and are not dates."""

    names: Sequence[str]  # single columns, then 2-D arrays
    n_single: int
    ends: Floats  # (low and high, names, 1)
    far_ends: Floats  # twice the range further out

    @classmethod
    def of(cls, design: Encoding, valued: Collection[str]) -> "TrainingRanges":
        """Take those of the columns that are `valued`."""
        names = [name for name in design.inputs if name in design.ranges and name in valued]
        names = [name for name in names if design.fields[name].kind != "date"]  # time moves on
        single = [name for name in names if design.fields[name].width is None]
        names = list(dict.fromkeys([*single, *names]))
        ends = np.array([design.ranges[name] for name in names]).reshape(-1, 2).T[..., None]
        return cls(names, len(single), ends, 3 * ends - 2 * ends[::-1])


@dataclass(frozen=True, eq=False)
class Reader:
    """All that reading new rows needs of an encoding, worked out once."""

    uses: Mapping[str, Use]
    cleanings: Mapping[str, Cleaning]
    other: Cleaning  # for a column that the model does not read, such as one of groups
    computed_with: Collection[str]  # the columns that are more than a plain term or factor
    calls: Sequence[tuple[Expr, Sequence[str]]]  # that a prediction needs, with their columns
    ranges: TrainingRanges
    curves: Sequence[Curve]

    def open(self, source: Source, names: Sequence[str]) -> Table:
        """See `open_for`."""
        known = self.cleanings
        expect = {name: known[name].fitted.kind for name in names if name in known}
        table = source.open(names, expect, self.uses)
        try:
            if dates := {name: self.uses[name] for name in expect if expect[name] == "date"}:
                table = with_text_dates(table, dates, list(dates))
            return self._cleaned(table, names)
        except BaseException:
            table.close()
            raise

    def _cleaned(self, table: Table, names: Sequence[str]) -> Table:
        steps: list[tuple[str, Step]] = []
        fields, retyped = dict(table.fields), set()
        for name in names:
            cleaning = self.cleanings.get(name, self.other)
            found, own = cleaning.steps(fields[name])
            fields[name], fitted = found, cleaning.fitted
            for step in own:
                steps.append((name, step))
            # What a function makes of text depends on its levels too.
            if found.kind != fitted.kind or found.kind == "text" or found.width != fitted.width:
                retyped.add(name)
        for name in filter(retyped.__contains__, self.cleanings):
            _require_same_type(self.cleanings[name], fields[name])
        for call, columns in self.calls:
            if not retyped.isdisjoint(columns):
                field_of(call, fields)
        if not steps:
            return table
        return replace(table, fields=fields, steps=(*table.steps, partial(_clean, steps)))


def _clean(steps: Sequence[tuple[str, Step]], batch: Batch) -> Batch:
    columns = dict(batch.columns)
    for name, step in steps:
        columns[name] = step(columns[name], batch)
    return Batch(columns, batch.rows)


def _require_same_type(cleaning: Cleaning, found: Field) -> None:
    name, fitted = cleaning.name, cleaning.fitted
    changed = found.kind != fitted.kind and fitted.kind in ("number", "date")
    # Numbers that serve only as labels may come as text.
    if changed and not (found.kind == "text" and cleaning.use.as_labels):
        raise DataError(
            f"The model was fitted with {_KIND_WORDS[fitted.kind]} in {name!r}, but here it "
            f"holds {_KIND_WORDS[found.kind]}. Convert the column."
        )
    if found.width != fitted.width:
        raise DataError(
            f"The model was fitted with {counted(fitted.width or 1, 'column')} in {name!r}, "
            f"but here it has {found.width or 1}. Pass an array of the same shape."
        )


_readers = WeakKeyDictionary[Encoding, Reader]()


def reader_of(design: Encoding) -> Reader:
    """Return an encoding's reader, which is kept for as long as the encoding is."""
    return _readers.get(design) or _readers.setdefault(design, _new_reader(design))


def _new_reader(design: Encoding) -> Reader:
    response, fields = design.response, design.fields
    predictors = [*(variable.expr for variable in design.variables), *design.offsets]
    valued_inputs = columns_valued(predictors)
    valued = valued_inputs | set(design.roles.weight_columns().values())
    valued |= columns_valued(as_response(response.expr, response.levels is not None))
    variables = design.with_instruments.variables
    valued |= columns_valued([variable.expr for variable in variables])
    levels = {name: dict.fromkeys(key.labels) for name, key in design.keys.items()}
    computed = list(design.offsets)
    for variable in (response, *variables):
        if isinstance(column := unwrapped(variable.expr), Name):
            levels.setdefault(column.name, {}).update(dict.fromkeys(variable.levels or ()))
        else:
            computed.append(variable.expr)
    for expr in computed:
        # A file's reader must not strip or blank a cell that a frame's condition would match.
        texts = dict.fromkeys(part.value for part in walk(expr) if isinstance(part, Text))
        for name in columns_of(expr):
            if fields[name].kind == "text" and not fields[name].typed:
                levels.setdefault(name, {}).update(texts)
    computed_with = {name for expr in computed for name in columns_of(expr)}
    compared = {name for expr in computed for name in _columns_compared(expr)}

    def cleaning(name: str, field: Field) -> Cleaning:
        use = Use(name not in valued, tuple(levels.get(name, ())), field.convention)
        # A frame's labels were taken as they stood. Respelling must leave those alone, so it needs
        # all of them to be levels.
        all_known = not design.roles.lump and name not in computed_with
        respells = field.typed or (all_known and bool(use.levels))
        return Cleaning(name, field, use, respells, field.single and name in compared)

    cleanings = {name: cleaning(name, field) for name, field in fields.items()}
    any_column = next(iter(fields.values()), Field("text"))
    missing = Convention((any_column.convention or Convention()).missing)
    return Reader(
        {name: own.use for name, own in cleanings.items()},
        cleanings,
        Cleaning("", Field("text", typed=any_column.typed, convention=missing), Use()),
        computed_with,
        [(expr, columns_of(expr)) for expr in predictors if not isinstance(expr, Name)],
        TrainingRanges.of(design, valued_inputs),
        curves_of(design),
    )
