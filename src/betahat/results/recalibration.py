"""Reset a model's level and spread on other rows, keeping how it ranks them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.display import number
from betahat.base.errors import BetahatError, DataError, counted, warn
from betahat.base.soundness import require
from betahat.design import Block, Encoding, Rows, Unseen, replay
from betahat.design.layout import Term
from betahat.design.learn.prepare import recentred
from betahat.design.profile import Profile
from betahat.design.replaying import dropped_notes
from betahat.design.subsets import without_terms
from betahat.design.variables import Variable
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.response import first_constant, with_response
from betahat.formula import Name
from betahat.results.back_transform import smeared_on
from betahat.results.linear_model import LinearModel
from betahat.results.model import ClassModel, Model, as_classifier, has_classes
from betahat.results.parts import Part, Parts
from betahat.solvers.maximum_likelihood import maximize
from betahat.sources import Batch

_SCORE = " score"  # no column's name


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RecalibratedModel(LinearModel):
    """Another model's coefficients, times a slope and with a new intercept. It only predicts."""

    offers = ("recalibration",)

    original_title: str
    intercept: float  # of the line from the original linear predictor, offsets apart, to this one
    slope: float
    n_recalibrated: float  # the rows that chose the line; `census` is still of the training rows
    sampling_weights: bool = False
    penalized: bool = False

    @property
    def title(self) -> str:
        return f"{self.original_title}, recalibrated"

    @property
    def has_sampling_weights(self) -> bool:
        return self.sampling_weights

    @property
    def skips_zeros(self) -> bool:
        return self.penalized

    def require(self, verb: str, *parts: Part, way_out: str | None = None) -> None:
        if not all(map(self.has, parts)):
            raise _only_predicts(verb)

    def training_rows(self, data: object) -> AbstractContextManager[Rows]:
        raise _only_predicts("This")

    def require_sound(self) -> None:
        super().require_sound()
        require(self.has("family") and 0 < self.slope < np.inf, "its recalibration is impossible")

    def statistics(self) -> dict[str, Any]:
        line = {"calibration_intercept": self.intercept, "calibration_slope": self.slope}
        return super().statistics() | line

    def closing(self) -> list[tuple[str, str]]:
        line = f"{number(self.intercept)} + {number(self.slope)} x the original linear predictor"
        return [("Recalibrated", f"on {counted(self.n_recalibrated, 'row')}, to {line}")]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RecalibratedClassifier(RecalibratedModel, ClassModel):
    """The same, of two classes."""


def _only_predicts(verb: str) -> BetahatError:
    return BetahatError(
        f"{verb} is not for a recalibrated fit, which only predicts. Use the original."
    )


def recalibrated(
    model: LinearModel, data: object, *, slope: bool = True, unseen: Unseen = None
) -> Model:
    """Fit the model's own family to `data`, with its linear predictor as the one term."""
    _require_one_line(model)
    roles = model.design.roles.for_estimates()
    with replay(model.design, data, roles=roles, unseen=unseen) as rows:
        warn(*dropped_notes(rows.census, unseen), kind="dropped_rows")
        shift, factor = _line(model, rows, slope)
        found = _on_line(model, shift, factor, rows.census.nobs)
        return smeared_on(found, rows) if model.smearing else found


def _require_one_line(model: LinearModel) -> None:
    """Refuse a model whose prediction is not one sum of terms with a constant."""
    design, way_out = model.design, "Fit it again to the new rows."
    design.require_no_effects("recalibrate")
    model.require("recalibrate", "family", way_out=way_out)
    if model.has("random") or model.is_separated or not design.layout.unit:
        lack = "has no intercept"
        lack = "has infinite estimates" if model.is_separated else lack
        lack = "has random effects" if model.has("random") else lack
        raise BetahatError(f"recalibrate cannot rescale a fit that {lack}. {way_out}")


def _score(design: Encoding, linear: Callable[[Block], Floats], batch: Batch) -> Floats:
    (score,) = linear(replace(design.encode(batch, response=False), offset=None))
    if np.isnan(score).any():
        raise DataError(
            f"The fit has no prediction for {batch.row_name(int(np.isnan(score).argmax()))}, which "
            "breaks a dependency among the training columns. Leave such rows out."
        )
    return np.asarray(score)


def _line(model: LinearModel, rows: Rows, with_slope: bool) -> tuple[float, float]:
    """Find the intercept and slope of the response on the linear predictor, by its likelihood."""
    table = rows.table.with_numbers(_SCORE, partial(_score, rows.design, model.linear))
    plain = without_terms(replace(rows, table=table))
    if with_slope:
        one_term = {"variables": (Variable(Name(_SCORE)),), "terms": (Term((0,), (False,)),)}
        scored = recentred(replace(plain, design=replace(plain.design, **one_term)))  # type: ignore[arg-type]
    else:
        offsets = (*plain.design.offsets, Name(_SCORE))
        scored = plain = replace(plain, design=replace(plain.design, offsets=offsets))
    likelihood, tally = with_response(plain, FamilyLikelihood(model.family, model.success))
    found = maximize(scored, likelihood, first_constant(plain, likelihood, tally))
    if found.separation or found.basis.rank < scored.design.width:
        why = (
            "separates these rows' outcomes"
            if found.separation
            else "is the same in all these rows"
        )
        raise DataError(f"The score {why}, so it has no slope. Use more rows, or slope=False.")
    shift, *slopes = scored.design.uncentre(found.basis.to_design(found.parameters)).tolist()
    if slopes and slopes[0] <= 0:
        raise DataError(
            f"The slope on these rows is {number(slopes[0])}, so the fit ranks them backwards or "
            "not at all. Check the response's coding, fit it again, or pass slope=False."
        )
    return shift, slopes[0] if slopes else 1.0


def _on_line(model: LinearModel, shift: float, factor: float, nobs: float) -> RecalibratedModel:
    """Return the model whose linear predictor is `shift + factor` times this one's."""
    constant = shift * (np.arange(model.design.width) < len(model.design.layout.unit))
    before = model if isinstance(model, RecalibratedModel) else None
    changed: dict[str, Any] = {
        "coef": factor * model.coef + constant,
        "centred": factor * model.centred + constant,
        "parts": Parts(family=model.family),
        "notes": model.caveats,
        "saved_profile": _with_moved_scores(model, shift, factor),
        "census": replace(model.census, sample=None),
    }
    found = RecalibratedModel(
        **{own.name: getattr(model, own.name) for own in fields(LinearModel)} | changed,
        original_title=before.original_title if before else model.title,
        intercept=shift + factor * before.intercept if before else shift,
        slope=factor * before.slope if before else factor,
        n_recalibrated=nobs,
        sampling_weights=model.has_sampling_weights,
        penalized=model.skips_zeros,
    )
    if not has_classes(model):
        return found
    classifier = as_classifier(found, RecalibratedClassifier, model.event)
    if model.threshold is None:
        return classifier
    note = "The threshold is the original fit's, and now applies to the recalibrated probability."
    return classifier.with_threshold(model.threshold, note)


def _with_moved_scores(model: LinearModel, shift: float, factor: float) -> Profile | None:
    """Carry the edges of the training scores along the line, which keeps their order."""
    if (profile := model.profile) is None:
        return None
    ((name, tally),) = profile.scores.items()
    is_of_failure = model.success is not None and model.success != model.positive_row
    edges = np.array(tally.edges)
    with np.errstate(all="ignore"):
        eta = model.link.apply(1 - edges if is_of_failure else edges)
        means = model.inverse_link(shift + factor * eta)
    edges = 1 - means if is_of_failure else means
    if np.isfinite(edges).all() and (np.diff(edges) > 0).all():
        return replace(profile, scores={name: tally._replace(edges=tuple(edges.tolist()))})
    return replace(profile, scores={name: tally._replace(counts=(sum(tally.counts),), edges=())})
