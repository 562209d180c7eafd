"""Find new rows that lie far along a polynomial or spline, where its curve is only a guess."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import DataError, counted, listing
from betahat.design.encoding import Encoding
from betahat.design.expressions import UNFILLED, evaluate
from betahat.formula import Call, Expr, Number, bind, columns_of
from betahat.sources.batch import Batch, is_missing

# Distances beyond the training range, as multiples of its width.
_FAR, _VERY_FAR = 0.5, 2.0
# A long tail puts some rows far out. They are passed over if that many would be by this chance.
_BY_CHANCE = 0.05
_GRID_POINTS, _MOST_COLUMNS = 64, 6
_NO_ROWS = Batch({}, range(0))


def _bent(expr: Expr) -> Iterator[Expr]:
    """Yield the operands that an expression raises to a power or puts through a spline."""
    if not isinstance(expr, Call):
        return
    call, name = bind(expr), expr.function
    operands, settings = call.operands, call.settings
    is_spline = name in ("ns", "bs", "s") and not settings.get("cyclic")
    is_power = name == "^" and isinstance(operands[1], Number) and operands[1].value > 1
    if is_spline or is_power or (name == "poly" and settings["degree"] != 1):
        yield operands[0]
    for operand in operands:
        if name == "*" and operands.count(operand) > 1:
            yield operand
        yield from _bent(operand)


class Curve(NamedTuple):
    """What a polynomial or spline runs along: log(x), in poly(log(x), 3)."""

    along: Expr
    term: str
    ranges: Mapping[str, tuple[float, float]]  # of its columns
    low: float
    high: float

    def count_far(self, design: Encoding, batch: Batch) -> tuple[int, int]:
        """Count the complete rows that are far outside the training range, and very far."""
        for name in self.ranges if design.filling else ():
            # What fills a gap can be far from a group's own values, which its mark makes up for.
            if UNFILLED + name in batch.columns:
                gaps = is_missing(batch.columns[UNFILLED + name])
                batch = batch[~(gaps & design.marks_gaps(name, batch))]
        try:
            batch, low, high = self._suspects(design, batch) if len(batch) else (batch, 0, 0)
            if not len(batch):
                return 0, 0
            values = _values(design, self.along, batch)
        except DataError:  # it is undefined in some rows, for which ifelse() uses something else
            return 0, 0
        beyond, width = (
            np.maximum(low - values, values - high),
            np.where(low < high, high - low, np.inf),
        )
        return int((beyond > _FAR * width).sum()), int((beyond > _VERY_FAR * width).sum())

    def _suspects(self, design: Encoding, batch: Batch) -> tuple[Batch, Any, Any]:
        """Return the rows that may be outside the range of their own fit, and the ends of that."""
        if design.by and (by_group := design.ranges_by_group).keys() >= self.ranges.keys():
            codes, outside = design.by.codes(batch), np.zeros(len(batch), bool)
            for name in self.ranges:
                x, (low, high) = np.asarray(batch.columns[name]), by_group[name][:, codes]
                outside |= (x < low) | (x > high)
            outside &= codes >= 0  # a new group has no curve
            groups, places = np.unique(codes[outside], return_inverse=True)
            if len(groups):
                ranges = {name: by_group[name][:, groups] for name in self.ranges}
                low, high = _ends(design, self.along, ranges)
                return batch[outside], low[places], high[places]
        else:
            for name, (low, high) in self.ranges.items():
                x = np.asarray(batch.columns[name])
                least, most = (x.item(),) * 2 if x.size == 1 else (x.min(), x.max())
                if least < low or most > high:
                    return batch, self.low, self.high
        return _NO_ROWS, self.low, self.high


def _values(design: Encoding, expr: Expr, batch: Batch) -> Floats:
    return np.asarray(evaluate(expr, batch, design.state), np.float64)


def _ends(design: Encoding, along: Expr, ranges: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the least and the most of an expression over its columns' ranges, or many such."""
    n_points = round(_GRID_POINTS ** (1 / len(ranges)))
    corners = np.indices([n_points] * len(ranges)).reshape(len(ranges), -1)
    axes = [
        np.linspace(low, high, n_points)[own]
        for (low, high), own in zip(ranges.values(), corners, strict=True)
    ]
    columns = {name: axis.ravel() for name, axis in zip(ranges, axes, strict=True)}
    values = _values(design, along, Batch(columns, range(axes[0].size))).reshape(axes[0].shape)
    return values.min(axis=0), values.max(axis=0)


def curves_of(design: Encoding) -> list[Curve]:
    """List a design's curves. Their ranges follow from the columns', which a saved fit has too."""
    curves: dict[Expr, Curve] = {}
    for expr in (variable.expr for variable in design.variables if not variable.levels):
        for along in _bent(expr):
            names = columns_of(along)
            is_plain = all(x in design.ranges and design.fields[x].width is None for x in names)
            if along in curves or not (is_plain and 0 < len(names) <= _MOST_COLUMNS):
                continue
            ranges = {name: design.ranges[name] for name in names}
            with suppress(DataError):  # it is undefined somewhere between the training values
                low, high = _ends(design, along, ranges)
                if low < high:
                    curves[along] = Curve(along, expr.text, ranges, low, high)
    return list(curves.values())


class FarRows(NamedTuple):
    """How many rows lie far along each curve."""

    counts: Ints  # (curves, far and very far)

    @classmethod
    def of(cls, design: Encoding, curves: Sequence[Curve], batch: Batch) -> "FarRows | None":
        """Count them in a batch of complete rows, if there are any."""
        counts = [curve.count_far(design, batch) for curve in curves]
        return cls(np.array(counts)) if any(n_far for n_far, _ in counts) else None

    def notes(
        self, design: Encoding, curves: Sequence[Curve], new_share: float, told: Sequence[str]
    ) -> list[str]:
        """Warn of the curves, unless their columns are among those already `told` of.

        `new_share` is the scored rows' share of those and the training rows together. If all are
        alike, it is the chance that the most extreme row is a new one.
        """
        found = [
            (curve, n_far)
            for curve, (n_far, n_very_far) in zip(curves, self.counts.tolist(), strict=True)
            if n_very_far or (n_far and new_share**n_far < _BY_CHANCE)
            if curve.ranges.keys().isdisjoint(told)
        ]
        if not found:
            return []
        (curve, n_far), others = found[0], [other.along.text for other, _ in found[1:]]
        is_dated = any(design.fields[name].kind == "date" for name in curve.ranges)
        ends = "" if is_dated else f" ({curve.low:.6g} to {curve.high:.6g})"
        ends = " in the row's own group" if design.by else ends
        also = f" The same goes for {listing(others)}." if others else ""
        return [
            f"In {counted(n_far, 'row')}, {curve.along.text!r} is far outside its training range"
            f"{ends}. No data supports the curve of {curve.term} there, so do not rely on those "
            f"predictions.{also}"
        ]
