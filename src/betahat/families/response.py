"""What a generalised linear model needs to know of its response before it is fitted."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Bools, Floats
from betahat.base.errors import BetahatError, DataError, listing
from betahat.base.levels import Label, positive_index
from betahat.design import Block, Rows
from betahat.design.block import times, total
from betahat.design.learn.drop_separating import without_separating_columns
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.loss import Objective


@dataclass(frozen=True)
class _Range:
    low: float = 0.0
    high: float = 0.0

    def merge(self, other: "_Range") -> "_Range":
        return _Range(min(self.low, other.low), max(self.high, other.high))


class ResponseTotals(NamedTuple):
    """What one look at the response finds."""

    total_weight: float  # the total weight, trials included
    weight: float  # the total weight without them
    total: float  # of the weighted response
    squares: float
    n_on_boundary: int = 0
    offset_total: float = 0.0
    offsets: _Range = _Range()
    n_negative: int = 0
    n_not_binary: int = 0  # responses other than 0 and 1

    @property
    def mean(self) -> float:
        """The weighted mean of the response."""
        return self.total / self.total_weight


def event_of(rows: Rows, positive: Label | None) -> int | None:
    """Return the class code of a success; None for a response of numbers."""
    design = rows.design
    if design.roles.trials:
        return 1
    if not design.n_classes:
        return None
    if len(classes := design.classes) > 2:
        raise DataError(
            f"This model needs two classes, but {design.response.expr.text!r} has {len(classes)}: "
            f"{listing(classes)}. Use multinomial; or, for counts of successes, give trials=."
        )
    return positive_index(classes, positive)


def require_one_outcome(positive: Label | None, trials: str | None) -> None:
    """Refuse a positive class for a response that counts successes."""
    if trials is not None and positive is not None:
        raise BetahatError("With trials=, the response counts successes. Leave positive out.")


def at_ends(likelihood: FamilyLikelihood, block: Block) -> list[Bools]:
    """Mark the responses at each end of the possible means."""
    y = likelihood.response(block)
    return [y == end for end in likelihood.family.means if np.isfinite(end)]


def without_separating(rows: Rows, family: Family) -> Rows:
    """Leave out what `impute` and `lump` added for rows that are all at one end of the means."""
    likelihood = FamilyLikelihood(family, event_of(rows, None))
    return without_separating_columns(
        rows, lambda block: [~at_end for at_end in at_ends(likelihood, block)]
    )


def tally_response(plain: Rows, likelihood: FamilyLikelihood, whole_counts: bool) -> ResponseTotals:
    """Check the response and sum it up, given the rows with no terms."""
    design = plain.design
    if design.n_classes and not (design.offsets or design.roles.weights):
        assert likelihood.event is not None
        nobs, events = plain.census.nobs, plain.census.class_totals[likelihood.event]
        return ResponseTotals(nobs, nobs, events, events, len(likelihood.family.boundary))
    name = design.response.expr.text

    def look(block: Block) -> ResponseTotals:
        y, total_weight = likelihood.response(block) + 0.0, times(block.total_weight, block.trials)
        _require_possible(likelihood.family, name, block, y, whole_counts)
        ones, offset = block.ones, np.zeros(1) if block.offset is None else block.offset
        return ResponseTotals(
            total(ones, total_weight),
            total(ones, block.total_weight),
            total(y, total_weight),
            total(y * y, total_weight),
            sum(int((y == end).sum()) for end in likelihood.family.boundary),
            0.0 if block.offset is None else total(offset, total_weight),
            _Range(float(offset.min()), float(offset.max())),
            int(np.count_nonzero(y < 0)),
            int(np.count_nonzero((y != 0) & (y != 1))),
        )

    return plain.reduce(look)


def _require_possible(family: Family, name: str, block: Block, y: Floats, whole: bool) -> None:
    """Refuse a response that the family cannot give, naming a row."""
    words, possible = family.responses
    if block.trials is not None:
        if (wrong := ~possible(y) | (block.y != np.floor(block.y))).any():
            index = int(wrong.argmax())
            raise DataError(
                f"With trials=, {name!r} must count successes, from 0 to the number of trials, but "
                f"{block.batch.row_name(index)} has {block.y[index]:g} of "
                f"{block.trials[index]:g}. For a proportion, multiply it by the trials."
            )
    elif (wrong := ~possible(y)).any():
        index = int(wrong.argmax())
        raise DataError(
            f"The {family.name} family needs a response that is {words}, but {name!r} is "
            f"{y[index]:g} in {block.batch.row_name(index)}. Correct it, or choose another family."
        )
    elif (
        whole
        and not family.estimates_dispersion
        and (wrong := are_not_counts(y, block.weights)).any()
    ):
        index = int(wrong.argmax())
        quasi = "quasipoisson" if family.counts_events else "quasibinomial"
        raise DataError(
            f"The {family.name} family's standard errors need counts, but {name!r} is "
            f"{y[index]:g} in {block.batch.row_name(index)}. For a share or a rate, name its "
            f"denominator in weights=. Otherwise use glm with family={quasi!r} or vcov='HC0'."
        )


def are_not_counts(y: Floats, weights: Floats | None) -> Bools:
    """Mark the responses that count nothing."""
    if not (fractions := y != np.floor(y)).any():
        return np.asarray(fractions)
    # A rate or a share will do, if its weight is the exposure or the number of trials.
    counts = times(y, weights)
    return np.asarray(fractions & (np.abs(counts - np.rint(counts)) > 1e-3))


def with_response(
    plain: Rows, likelihood: FamilyLikelihood, *, whole_counts: bool = False
) -> tuple[FamilyLikelihood, ResponseTotals]:
    """Do as `tally_response`, and tell the likelihood what a solver needs to know of it."""
    tally = tally_response(plain, likelihood, whole_counts)
    typical = typical_mean(likelihood.family, tally, plain.design.response.expr.text)
    return replace(likelihood, typical_mean=typical, meets_boundary=tally.n_on_boundary > 0), tally


def typical_mean(family: Family, tally: ResponseTotals, name: str) -> float:
    """Return the response's mean; or its size, where the link has no value for that mean."""
    mean, size = tally.mean, float(np.sqrt(tally.squares / tally.total_weight))
    if not family.means[0] < mean < family.means[1]:
        if family.means[1] == 1:
            raise DataError("Every trial has the same outcome, so there is only 1 class to model.")
        raise DataError(f"{name!r} is 0 in every row, so there is nothing to model.")
    with np.errstate(all="ignore"):
        usable = np.isfinite(family.link.apply(np.array(mean))) and abs(mean) > size / 1e3
    return mean if usable or np.isfinite(family.means[0]) else size or 1.0


def first_constant(plain: Rows, likelihood: FamilyLikelihood, tally: ResponseTotals) -> Floats:
    """Return a constant that, with any offsets, gives every row a possible mean."""
    eta = likelihood.family.link.apply(np.array([likelihood.typical_mean]))
    constants = [
        eta - shift
        for shift in (
            tally.offset_total / tally.total_weight,
            tally.offsets.low,
            tally.offsets.high,
        )
    ]
    if plain.design.offsets and likelihood.is_restricted:
        objective = Objective(plain.reduce, likelihood)
        return min(constants, key=lambda constant: objective(constant, False).loss)
    return constants[0]
