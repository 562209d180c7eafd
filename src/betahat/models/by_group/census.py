"""Find the groups, and count the rows that each can use."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat import engine
from betahat.base import limits
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import LimitError, listing
from betahat.design import Encoding, Rows
from betahat.design.census import fingerprinted, usable
from betahat.design.checksums import row_hashes
from betahat.design.expressions import unfilled
from betahat.design.extrapolation import curves_of
from betahat.design.groups import Grouping
from betahat.design.learn.groups import learn_groupings
from betahat.design.missing.complete_cases import either
from betahat.design.roles import amount
from betahat.engine.passes import survey_rows
from betahat.formula import columns_of
from betahat.results.group_stack import GroupCensus
from betahat.sources import Batch


def count_groups(rows: Rows, design: Encoding) -> tuple[Grouping, GroupCensus]:
    """Count rows by group, given one group's `design`. Those with no usable row are included."""
    grouping, whole = rows.design.groups[0].grouping, None
    columns = grouping.columns
    if rows.census.n_dropped or rows.census.n_unweighted:
        assert rows.unfiltered is not None
        whole = rows.unfiltered.where(lambda batch: usable(batch, columns))
        (grouping,) = learn_groupings(whole, [columns], {})
    if len(grouping) > limits.FITS_BY_GROUP:
        raise LimitError(
            f"Grouping by {listing(columns)} gives {len(grouping):,} groups, past the limit of "
            f"{limits.FITS_BY_GROUP:,} fits. Use coarser groups, or fit some at a time with where=."
        )
    n_rows, totals, fingerprints = rows.reduce_batches(
        partial(_used, design, grouping), survey_rows(rows.table)
    )
    left_out = whole and engine.reduce(whole, partial(_left_out, design, grouping))
    none = np.zeros(len(grouping), np.intp)
    n_dropped, n_unweighted, missing = left_out or (none, none, {})
    ranges = {}
    if names := [name for curve in curves_of(design) for name in curve.ranges]:
        summarize = partial(_Ranges.of, names, grouping)
        found = rows.reduce_batches(summarize, survey_rows(rows.table)).ends
        ranges = {
            name: np.where(np.isnan(ends), np.array(design.ranges[name])[:, None], ends)
            for name, ends in found.items()
        }
    return grouping, GroupCensus(
        n_rows, totals, fingerprints, n_dropped, n_unweighted, missing, ranges
    )


class _Ranges(NamedTuple):
    """Some columns' least and greatest values in each group; NaN in one that has none."""

    ends: dict[str, Floats]

    @classmethod
    def of(cls, names: Sequence[str], grouping: Grouping, batch: Batch) -> "_Ranges":
        codes, ends = (
            grouping.codes(batch),
            {name: np.full((2, len(grouping)), np.nan) for name in names},
        )
        given = unfilled(batch)  # as the median of all rows may be far from a group's own
        for name, (low, high) in ends.items():
            values = np.asarray(given.columns[name], np.float64)
            np.fmin.at(low, codes, values)
            np.fmax.at(high, codes, values)
        return cls(ends)

    def merge(self, other: "_Ranges") -> "_Ranges":
        both = ((name, own, other.ends[name]) for name, own in self.ends.items())
        return _Ranges(
            {name: np.array([np.fmin(a, b)[0], np.fmax(a, b)[1]]) for name, a, b in both}
        )


def _used(design: Encoding, grouping: Grouping, batch: Batch) -> tuple[Ints, Floats, Ints]:
    codes, counts = grouping.codes(batch), amount(batch, design.roles.counts)
    hashes = row_hashes(batch, fingerprinted(columns_of(design.response.expr), design.roles))
    fingerprints = np.zeros(len(grouping), np.uint64)
    np.add.at(fingerprints, codes, hashes if counts is None else hashes * counts.astype(np.uint64))
    n_classes = design.n_classes or 1
    cells = codes * n_classes + design.outcome(batch) if design.n_classes else codes
    totals = np.bincount(cells, counts, len(grouping) * n_classes).astype(np.float64)
    return np.bincount(codes, minlength=len(grouping)), totals.reshape(-1, n_classes), fingerprints


def _left_out(
    design: Encoding, grouping: Grouping, batch: Batch
) -> tuple[Ints, Ints, dict[str, Ints]]:
    codes, absent = grouping.codes(batch), design.completeness(design.roles).absent(batch)
    dropped = either(absent.values(), len(batch))
    unweighted = ~(dropped | usable(batch, (), design.roles.weight_columns().values()))
    n_dropped, n_unweighted, *by_cause = (
        np.bincount(codes[marks], minlength=len(grouping))
        for marks in (dropped, unweighted, *absent.values())
    )
    return n_dropped, n_unweighted, dict(zip(absent, by_cause, strict=True))
