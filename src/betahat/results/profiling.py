"""Make a model's `Profile` from the rows that its fit set aside."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from betahat.base.arrays import Array, Floats, Ints
from betahat.base.levels import Label, label_text
from betahat.design import Block, Census, Encoding, Scorer
from betahat.design.expressions import evaluate, unfilled
from betahat.design.missing.complete_cases import gap_causes
from betahat.design.profile import (
    Profile,
    Tally,
    bins_of,
    rounded_deciles,
    rounded_median,
    without_small_sums,
)
from betahat.design.reader import reader_of
from betahat.design.roles import amount
from betahat.design.variables import Variable
from betahat.sources.batch import Batch, Labels

_MOST_GROUPS = 50  # past this, a column is one of IDs, whose shares say little


def profile_of(
    design: Encoding, census: Census, score: Callable[[Batch], Mapping[str, Floats]]
) -> Profile | None:
    """Tally the census's sample, if it has one with the design's columns."""
    if not (sample := census.sample) or not sample.rows.columns.keys() >= set(design.inputs):
        return None
    rows = sample.rows
    own_counts = amount(rows, design.roles.counts if design.roles.counts in rows.columns else None)
    counts = np.ones(len(rows)) if own_counts is None else own_counts
    nobs = census.nobs + census.pruned.nobs
    n_rows = census.n_rows + census.pruned.n_singletons + census.pruned.n_separated
    is_sampled = len(rows) < n_rows
    scale = nobs / counts.sum() if is_sampled and len(rows) else 1.0
    exposure = None
    if sample.exposure is not None:
        exposure = np.asarray(evaluate(sample.exposure, rows, design.state), np.float64)

    def tally(codes: Ints, size: int, exposed: bool = True) -> Tally:
        """Count the rows by code, leaving out those of -1."""
        totals = np.bincount(codes + 1, counts, size + 1)[1:]
        shown = tuple((totals * scale).round().tolist() if is_sampled else totals.tolist())
        if exposure is None or not exposed:
            return Tally(shown)
        sums = np.bincount(codes + 1, counts * exposure, size + 1)[1:] * scale
        return Tally(shown, exposures=without_small_sums(sums, totals))

    def binned(column: Array, exposed: bool = True) -> Tally:
        values = np.asarray(column, np.float64)
        present = ~np.isnan(values)
        edges = rounded_deciles(values[present], counts[present])
        codes = np.where(present, bins_of(values, edges), -1)
        return tally(codes, len(edges) + 1, exposed)._replace(edges=edges)

    def dropped(*names: str) -> float:
        """Count the rows sure to lack one of `names`; the census does not say how gaps overlap."""
        per_row = census.nobs_dropped / max(census.n_dropped, 1)
        unexplained = census.n_dropped - sum(n for x, n in census.missing.items() if x not in names)
        return per_row * max(unexplained, *(census.missing.get(name, 0) for name in names))

    factors, numbers, raw = {}, {}, unfilled(rows).columns
    for variable in (own for own in design.variables if own.levels is not None):
        expr = variable.expr
        own = tally(variable.codes(evaluate(expr, rows, design.state)), len(variable.levels or ()))
        if is_sampled and expr in sample.counts:
            totals = _by_level(variable, sample.counts[expr])
            own = own._replace(counts=tuple(totals.tolist()))
            if expr in sample.exposures:
                sums = _by_level(variable, sample.exposures[expr])
                own = own._replace(exposures=without_small_sums(sums, totals))
        factors[expr.text] = own._replace(n_missing=dropped(*gap_causes(expr)))
    for name in design.inputs:
        field, is_label = design.fields[name], reader_of(design).uses[name].as_labels
        if field.kind in ("number", "date") and field.width is None and not is_label:
            values = np.asarray(raw[name], np.float64)
            n_kept = round(scale * counts[np.isnan(values)].sum())
            median = rounded_median(values, counts)
            numbers[name] = binned(values)._replace(n_missing=dropped(name) + n_kept, median=median)
    groups = {
        name: tally(key.codes(rows.columns[name]), len(key), False)._replace(
            n_missing=dropped(name)
        )
        for name, key in design.keys.items()
        if len(key) <= _MOST_GROUPS
    }
    scores = {name: binned(values, False) for name, values in score(rows).items()}
    summed = sample.exposure.text if sample.exposure else None
    return Profile(factors, numbers, groups, scores, summed, len(rows) if is_sampled else None)


def _by_level(variable: Variable, totals: Mapping[Label, float]) -> Floats:
    """Sum the totals of labels by level, since some may have been pooled."""
    codes = variable.codes(Labels(np.arange(len(totals)), list(totals)))
    size = len(variable.levels or ())
    return np.asarray(np.bincount(codes + 1, list(totals.values()), size + 1)[1:], np.float64)


def scores_of(
    design: Encoding, scorer: Scorer, positive_row: int, batch: Batch
) -> dict[str, Floats]:
    """Score rows without any offset, which is watched as an input; NaN where there is no score.

    Of two classes only the positive one is given, and of several quantiles the first.
    """
    compute = scorer.compute

    def without_offset(block: Block) -> Floats:
        if not design.by:
            return compute(replace(block, offset=None))
        # Each group's fit comes in as a further offset.
        own = sum(np.asarray(evaluate(x, block.batch, design.state)) for x in design.offsets)
        return compute(replace(block, offset=np.asarray(block.offset) - own))

    scorer = scorer.forgiving()._replace(compute=without_offset)
    step, pieces = scorer.batch_rows(), [np.empty((scorer.size, 0))]
    with np.errstate(all="ignore"):
        pieces += [scorer.score(batch[at : at + step])[0] for at in range(0, len(batch), step)]
    scores = np.hstack(pieces)
    if len(design.classes) <= 2:
        return {"(score)": scores[positive_row]}
    labels = map(label_text, design.classes)
    return {f"(score of {label})": row for label, row in zip(labels, scores, strict=True)}
