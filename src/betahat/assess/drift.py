"""Compare new rows with the profile that a fit kept of its training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special

from betahat import engine
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.display import Displayed, Grid, Summary, frame
from betahat.base.errors import BetahatError, DataError, listing, require_choice
from betahat.base.keywords import checks_keywords
from betahat.base.levels import date_text, label_text
from betahat.base.notes import unsaid
from betahat.design import Encoding
from betahat.design.expressions import evaluate
from betahat.design.missing.complete_cases import either, gap_causes
from betahat.design.profile import Profile, Tally, bins_of
from betahat.design.reader import open_for
from betahat.design.roles import amount
from betahat.design.variables import Variable
from betahat.formula import Name, columns_of, unwrapped
from betahat.results.fit import Fit, model_of
from betahat.results.group_names import key_values
from betahat.results.model import Model
from betahat.sources import as_source
from betahat.sources.batch import Batch, is_missing

if TYPE_CHECKING:
    import polars as pl

# The customary limits of the population stability index, and how rare by chance it must also be.
MODERATE_PSI, LARGE_PSI, _CHANCE = 0.1, 0.25, 0.01
# Codes that count back from the end, where every column has these two bins.
_UNSEEN, _MISSING = -2, -1
_EXTRA_BINS = ("(new level)", "(no value)")


class Shift(NamedTuple):
    """One column's rows by bin, in training and now. The last two bins are `_EXTRA_BINS`."""

    kind: str  # "score", "number", "date" or "factor"
    bins: Sequence[str]
    training: Floats
    new: Floats
    sampled_share: float = 1.0  # of the training rows, from which `training` was scaled up

    @property
    def shares(self) -> tuple[Floats, Floats]:
        """The training and the new rows' shares of each bin."""
        with np.errstate(invalid="ignore"):
            return self.training / self.training.sum(), self.new / self.new.sum()

    @property
    def psi(self) -> float:
        """The population stability index. An empty bin counts as holding half a row."""
        if not (self.training.sum() and self.new.sum()):
            return np.nan
        then, now = (own[self.training + self.new > 0] for own in self.shares)
        n_then = self.training.sum() * self.sampled_share
        then = np.where(then > 0, then, np.minimum(0.5 / n_then, now))
        now = np.where(now > 0, now, np.minimum(0.5 / self.new.sum(), then))
        return float((now - then) @ np.log(now / then))

    @property
    def p_value(self) -> float:
        """Of Pearson's test that both sets of rows come from one distribution."""
        table = np.array([self.training * self.sampled_share, self.new])
        table = table[:, table.sum(axis=0) > 0]
        if table.shape[1] < 2 or not table.sum(axis=1).all():
            return np.nan
        expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
        return float(special.chdtrc(table.shape[1] - 1, ((table - expected) ** 2 / expected).sum()))

    @property
    def verdict(self) -> str:
        """How far the column has moved, in a word or two."""
        psi = self.psi
        if np.isnan(psi) or (self.kind != "factor" and len(self.bins) == 3 and psi < MODERATE_PSI):
            return "not compared"
        if psi < MODERATE_PSI:
            return "stable"
        if not self.p_value < _CHANCE:
            return "too few rows"
        return "moderate" if psi < LARGE_PSI else "large"

    @property
    def has_drifted(self) -> bool:
        """Whether the verdict is of drift. Dates always move on, so only their gaps can drift."""
        judged = self
        if self.kind == "date":
            then, now = (
                np.array([x[:_MISSING].sum(), x[_MISSING]]) for x in (self.training, self.new)
            )
            judged = self._replace(kind="factor", training=then, new=now)
        return judged.verdict in ("moderate", "large")

    @property
    def largest_change(self) -> str:
        """The bin whose share has changed most."""
        then, now = self.shares
        if not (change := np.abs(now - then)).max() > 0:
            return ""
        place = int(np.argmax(change.round(12) + 1e-13 * (now > then)))
        return f"{self.bins[place]}: {then[place]:.1%} to {now[place]:.1%}"


@dataclass(frozen=True, eq=False, repr=False)
class Drift(Displayed):
    """How far new rows have moved from a fit's training rows, in each input and in the score.

    Attributes
    ----------
    formula : str
        The fit's formula.
    nobs : float
        The number of new rows, each as often as its count.
    notes : tuple of str
        What the summary says below its table.
    """

    formula: str
    nobs: float
    notes: tuple[str, ...]
    _shifts: Mapping[str, Shift]  # the scores, then the inputs from the most moved

    @property
    def drifted(self) -> list[str]:
        """The columns whose drift is moderate or large; a date only by its share of gaps."""
        return [name for name, own in self._shifts.items() if own.has_drifted]

    def tidy(self) -> "pl.DataFrame":
        """Return a row for the score and for each input.

        The columns are `column`, `kind`, `psi`, `p_value`, `drift`, `largest_change`, and the
        shares of new rows that are `missing` or have an `unseen` level.
        """
        return frame(self.tidy_columns())

    def tidy_columns(self) -> dict[str, Any]:
        shifts = self._shifts.values()
        return {
            "column": list(self._shifts),
            "kind": [own.kind for own in shifts],
            "psi": [own.psi for own in shifts],
            "p_value": [own.p_value for own in shifts],
            "drift": [own.verdict for own in shifts],
            "largest_change": [own.largest_change for own in shifts],
            "missing": [float(own.shares[1][_MISSING]) for own in shifts],
            "unseen": [float(own.shares[1][_UNSEEN]) for own in shifts],
        }

    def bins(self, column: str | None = None) -> "pl.DataFrame":
        """Return each bin's share of the rows, for one column or all.

        The columns are `column`, `bin`, `training` and `new`.
        """
        return frame(self.bin_columns(column))

    def bin_columns(self, column: str | None = None) -> dict[str, Any]:
        if column is not None:
            require_choice("column", column, list(self._shifts))
        rows = [
            (name, own.bins[place], float(then[place]), float(now[place]))
            for name, own in self._shifts.items()
            if column in (None, name)
            for then, now in [own.shares]
            for place in np.flatnonzero(own.training + own.new).tolist()
        ]
        names = ("column", "bin", "training", "new")
        return {name: [row[place] for row in rows] for place, name in enumerate(names)}

    def summary(self) -> Summary:
        """Describe the drift as `print` shows it."""
        columns = self.tidy_columns()
        shown = {name: columns[name] for name in ("column", "psi", "drift", "largest_change")}
        shown["psi"] = [f"{psi:.3f}" for psi in columns["psi"]]
        facts = [("New rows", f"{self.nobs:,.15g}")]
        facts.append(
            ("Drifted", listing(self.drifted) if self.drifted else "none of those compared")
        )
        return Summary(f"Drift: {self.formula}", facts, [Grid(shown)], (), self.notes)


@checks_keywords
def drift(fit: Fit, data: object) -> Drift:
    """Compare new rows with those that a model was fitted on, in each input and in the score.

    The fit has kept rounded deciles and level shares, so neither the training rows nor the new
    responses are needed. A population stability index under 0.1 is stable, and from 0.25 large.

    Parameters
    ----------
    fit : Fit
        Any fitted model, or one from `load`.
    data : frame, dict, path or source
        The new rows, which are read once. New levels and missing values are counted.

    Returns
    -------
    Drift

    Examples
    --------
    >>> import betahat as bh
    >>> import polars as pl
    >>> cards = bh.example("default")
    >>> fit = bh.logit("default ~ balance + income", cards)
    >>> bh.drift(fit, cards.with_columns(pl.col("income") / 12)).drifted
    ['income']
    """
    model = fit._model if isinstance(fit, Fit) else model_of(fit, "drift")
    if (profile := model.profile) is None:
        raise BetahatError(
            "This fit has no profile of its training rows: it was saved by an earlier release, or "
            "is one group's fit. Fit it again, or pass all the fits from by= together."
        )
    scorer, source = model.scorer(), as_source(data)
    design, counts = scorer.reads, model.design.roles.counts
    counts = counts if counts and source.find(counts) else None
    names = list(dict.fromkeys([*design.inputs, *filter(None, [counts])]))
    count = partial(_count_bins, model, design, profile, counts)
    with open_for(design, source, names) as table:
        nobs, found, gaps = engine.reduce(table, count, scorer.batch_rows()) or (0, {}, {})
    if not nobs:
        raise DataError("The data has no rows. Check that the file or filter is the one you meant.")
    census = model.census
    sampled_share = (profile.n_sampled or census.n_rows) / census.n_rows
    n_given = census.nobs + census.pruned.nobs + census.nobs_dropped

    def shift(name: str, own: _Watched) -> Shift:
        n_missing = own.tally.n_missing
        causes = census.missing.keys() & own.causes(name)
        n_dropped = n_missing * bool(causes)
        kept = np.array([*own.tally.counts, 0.0, n_missing - n_dropped])
        n_lacking, n_gaps = gaps[name]
        if n_gaps and causes:
            # The census does not say how columns' gaps overlap, so take it to be as they do now.
            likely = sum(census.missing[x] for x in causes) * n_lacking / n_gaps
            n_dropped = max(n_dropped, census.nobs_dropped * min(likely / census.n_dropped, 1))
        then, now = _with_gaps(kept, n_dropped, n_given), _with_gaps(found[name], n_lacking, nobs)
        share = 1.0 if own.variable else min(sampled_share, 1.0)
        return Shift(own.kind, [*own.bins, *_EXTRA_BINS], then, now, share)

    watched = _watched(design, profile)
    shifts = {name: shift(name, own) for name, own in watched.items()}
    order = sorted(shifts, key=lambda x: (shifts[x].kind != "score", -np.nan_to_num(shifts[x].psi)))
    notes = _notes(design, watched, shifts)
    reading = unsaid(table.notes, set(model.notes) - {rule.note for rule in source.rules})
    return Drift(model.formula, nobs, (*notes, *reading), {x: shifts[x] for x in order})


class _Watched(NamedTuple):
    """A score or an input that the profile has a tally of."""

    kind: str
    tally: Tally
    bins: Sequence[str]
    variable: Variable | None = None

    def causes(self, name: str) -> list[str]:
        """Name the columns and calls whose gaps leave it with no value."""
        return gap_causes(self.variable.expr) if self.variable else [name]


def _with_gaps(complete: Floats, n_gaps: float, n_rows: float) -> Floats:
    """Add a column's gaps to its counts of complete rows, as the share of all rows that they are.

    Otherwise the gaps of another column, by leaving fewer rows complete, would raise that share.
    """
    counts, n_present = complete.copy(), n_rows - n_gaps
    counts[_MISSING] += n_gaps * (complete.sum() / n_present if n_present > 0 else 1.0)
    return counts


def _watched(design: Encoding, profile: Profile) -> dict[str, _Watched]:
    """Choose what to compare: each column once, though several terms may be made from it."""
    found = {name: _Watched("score", own, _ranges(own)) for name, own in profile.scores.items()}
    for name in filter(profile.numbers.__contains__, design.inputs):
        kind, own = design.fields[name].kind, profile.numbers[name]
        found[name] = _Watched(kind, own, _ranges(own, kind == "date"))
    for variable in design.variables:
        tally, columns = profile.factors.get(variable.expr.text), columns_of(variable.expr)
        if tally and not found.keys() >= set(columns):
            name = columns[0] if isinstance(unwrapped(variable.expr), Name) else variable.expr.text
            levels = list(map(label_text, variable.levels or ()))
            found[name] = _Watched("factor", tally, levels, variable)
    for name, key in design.keys.items():
        if name in profile.groups and name not in found:
            found[name] = _Watched("factor", profile.groups[name], [*map(str, key_values(key))])
    return found


def _ranges(tally: Tally, dated: bool = False) -> list[str]:
    """Name the bins of a number."""
    edges = [date_text(edge) if dated else f"{edge:.12g}" for edge in tally.edges]
    short = [f"{edge:.4g}" for edge in tally.edges]
    if any(float(f"{x:.11g}") != x for x in tally.edges) and len(set(short)) == len(short):
        edges = edges if dated else short  # recalibration leaves a score's edges unrounded
    if not edges:
        return ["any value"]
    between = (f"({low}, {high}]" for low, high in pairwise(edges))
    return [f"<= {edges[0]}", *between, f"> {edges[-1]}"]


def _count_bins(
    model: Model, design: Encoding, profile: Profile, counted_by: str | None, raw: Batch
) -> tuple[float, dict[str, Floats], dict[str, Floats]]:
    """Count a batch: its rows, the complete ones by bin, and the rows with a gap and their gaps."""
    counts = amount(raw, counted_by)
    counts = np.ones(len(raw)) if counts is None else np.nan_to_num(counts)
    if not ((counts >= 0) & (counts < 1e300)).all():
        raise DataError(f"The counts in {counted_by!r} must be finite and not negative.")
    filled = design.filling.fill(raw) if design.filling else raw
    absent = design.scorable.absent(filled)
    # `impute` scores a row that has no group, but such training rows were left out.
    grouped = filter(model.census.missing.__contains__, design.keys)
    absent |= {name: is_missing(raw.columns[name]) for name in grouped}
    is_complete = ~either(absent.values(), len(raw))
    complete, scores = filled[is_complete], model.profiled_scores(raw)
    found, gaps = {}, {}
    for name, own in _watched(design, profile).items():
        n_gaps = sum((absent[x] for x in absent.keys() & own.causes(name)), np.zeros(len(raw)))
        gaps[name] = np.array([counts @ (n_gaps > 0), counts @ n_gaps])
        codes, is_counted = np.full(len(raw), _MISSING), is_complete
        if own.kind != "factor":
            values = np.asarray(scores[name] if name in scores else raw.columns[name], np.float64)
            codes = np.where(np.isnan(values), _MISSING, bins_of(values, own.tally.edges))
            if name in scores:  # the inputs say why a row has none
                is_counted = is_complete & (codes >= 0)
        elif len(complete) and own.variable:
            columns = columns_of(own.variable.expr)
            blanks = either((is_missing(raw.columns[x]) for x in columns), len(raw))
            codes[is_complete] = _levels(design, own.variable, complete, blanks[is_complete])
        elif len(complete):
            known = design.keys[name].codes(groups := complete.columns[name])
            # With `impute`, a row needs no group to be scored, and so may be complete without one.
            codes[is_complete] = np.select(
                [is_missing(groups), known < 0], [_MISSING, _UNSEEN], known
            )
        size = len(own.bins) + len(_EXTRA_BINS)
        found[name] = np.bincount(codes % size, counts * is_counted, size).astype(np.float64)
    return float(counts.sum()), found, gaps


def _levels(design: Encoding, variable: Variable, rows: Batch, is_blank: Bools) -> Ints:
    """Code a factor, telling apart the rows that `impute` would put in its commonest level."""
    column = evaluate(variable.expr, rows, design.state)
    codes = variable.codes(column)
    if not variable.has_rare_labels:
        codes[variable.is_unseen(column)] = _UNSEEN
    # Any gaps in training were counted in the level that these go to, which may be (other).
    if design.filling and not any(map(design.filling.n_filled.get, columns_of(variable.expr))):
        codes[is_blank & (variable.own_codes(column) < 0)] = _MISSING
    return codes


def _notes(
    design: Encoding, watched: Mapping[str, _Watched], shifts: Mapping[str, Shift]
) -> list[str]:
    def where(verdict: str) -> list[str]:
        return [name for name, own in shifts.items() if own.verdict == verdict]

    notes = []
    if unseen := [name for name, own in shifts.items() if own.new[_UNSEEN]]:
        notes.append(f"Some rows have a level of {listing(unseen)} that training did not.")
    if few := where("too few rows"):
        notes.append(f"With so few rows, chance could explain the index of {listing(few)}.")
    if skipped := where("not compared"):
        notes.append(
            f"Could not compare {listing(skipped)}: no new row is complete, or the training "
            "values were too few or too alike to put in bins."
        )
    seen = {x for own in watched.values() if own.variable for x in columns_of(own.variable.expr)}
    if others := [name for name in design.inputs if name not in watched and name not in seen]:
        notes.append(f"Arrays and IDs are watched only through the score: {listing(others)}.")
    if dates := [name for name, own in shifts.items() if own.kind == "date"]:
        notes.append(
            f"Dates move on, so only their missing values count as drift: {listing(dates)}."
        )
    if design.offsets:
        notes.append("The score leaves out the offset.")
    return notes
