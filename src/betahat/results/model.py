"""A fitted model as the other layers see it. Users see it through `fit.Fit`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, TypeVar, cast

import numpy as np

from betahat.base import limits, tolerances
from betahat.base.arrays import Array, Floats
from betahat.base.display import Grid, Summary
from betahat.base.errors import BetahatError, counted, require_share, warn
from betahat.base.levels import Label, label_array, label_text, positive_index
from betahat.base.notes import in_order
from betahat.base.soundness import require
from betahat.design import Block, Census, Encoding, Rows, Scorer, Unseen, training_rows
from betahat.design.profile import Profile
from betahat.results.parts import Part, refusal
from betahat.results.profiling import profile_of, scores_of
from betahat.sources.batch import EXACT_WHOLE, Batch

if TYPE_CHECKING:
    from typing_extensions import TypeIs

# Each includes those before it. "response" includes any trials, and "training" is a row that the
# fit used, with its count.
Needs: TypeAlias = Literal["inputs", "response", "weights", "training"]


class Columns(NamedTuple):
    """Some of the columns that a model adds to each row; see `Model.row_columns`."""

    names: Sequence[str]
    compute: Callable[[Block], Floats | Sequence[Floats]]  # a vector for each name
    needs: Needs = "inputs"
    labels: Callable[[Floats], Array] | None = None  # turns the first vector's codes into classes


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """A fitted model. It holds no rows, so whatever needs rows takes `data` again."""

    holds_rows: ClassVar[bool] = False
    is_back_transformed: ClassVar[bool] = False  # so its errors are not those that were fitted
    offers: ClassVar[tuple[Part, ...]] = ()  # the parts that are methods of its class

    name: str  # of the function that fits it
    design: Encoding
    census: Census  # of the training rows
    options: Mapping[str, Any]  # the keywords that fit the same model again
    notes: tuple[str, ...]
    caveats: tuple[str, ...] = ()  # those of the notes that hold for anything computed from it
    # After log(y) or sqrt(y): what the residuals add to a prediction before the transform is
    # undone, and for sqrt their variance, which is added after. See `back_transform`.
    smearing: tuple[float, float] | None = None
    saved_profile: Profile | None = None  # stands in for `census.sample`, outside this process

    def __post_init__(self) -> None:
        object.__setattr__(self, "notes", in_order(self.notes))  # now, so that a file keeps it

    @cached_property
    def profile(self) -> Profile | None:
        """How the training rows were spread. An older file has none, nor has one group's fit."""
        return self.saved_profile or profile_of(self.design, self.census, self.profiled_scores)

    def profiled_scores(self, batch: Batch) -> dict[str, Floats]:
        """Score rows as they are for `profile`, by the names that it gives its scores."""
        return scores_of(self.design, self.scorer(), self.predictor.positive_row, batch)

    def __getstate__(self) -> dict[str, object]:
        return {"saved_profile": self.profile} | {
            name: value for name, value in vars(self).items() if name != "saved_profile"
        }

    @property
    def positive_row(self) -> int:
        """The row of `score` that stands for all, if it has only one or two."""
        return 0

    @property
    def title(self) -> str:
        """What heads the summary."""
        raise NotImplementedError

    @property
    def formula(self) -> str:
        """The formula, as it was given."""
        return self.design.formula

    @property
    def terms(self) -> list[str]:
        """The names of the design's columns."""
        return list(self.design.names)

    @property
    def nobs(self) -> float:
        """The number of rows used, each as often as its count."""
        nobs = self.census.nobs
        return int(nobs) if float(nobs).is_integer() else nobs

    @property
    def has_sampling_weights(self) -> bool:
        """Whether weights say how many a row stands for in a population, and not its precision."""
        return self.design.roles.sampled

    @property
    def tau(self) -> float | None:
        """The quantile that it predicts; None for a mean or a class."""
        return None

    @property
    def is_separated(self) -> bool:
        """Whether some estimates are infinite, so that some outcomes are held to be impossible."""
        return False

    @property
    def predictor(self) -> "Model":
        """The model that predicts rows, which is another only for fits by group."""
        return self

    def has(self, part: Part) -> bool:
        """Whether it has an optional part."""
        return part in self.offers

    def require(self, verb: str, *parts: Part, way_out: str | None = None) -> None:
        """Refuse a verb unless the model has all the parts that it needs."""
        for part in parts:
            if not self.has(part):
                raise refusal(verb, self.name, part, way_out)

    def has_option(self, name: str) -> bool:
        """Whether it can be refitted with another value of this option, as advice may suggest."""
        return name in self.options

    def training_rows(self, data: object) -> AbstractContextManager[Rows]:
        """Give the rows that the model was fitted on, refusing data that holds others."""
        return training_rows(self, data)

    def inner_models(self) -> dict[str, tuple["Model", ...]]:
        """Find the fields that hold whole models, such as one for each quantile."""
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, tuple) and value and isinstance(value[0], Model)
        }

    def require_sound(self) -> None:
        """Check a record read from a file. A model adds what a trial prediction would miss."""
        census = self.census
        require(census.n_rows > 0 and 0 < census.nobs < np.inf, "it was fitted on no rows")
        n_totals = len(census.class_totals)
        require(n_totals == self.design.n_classes, "class_totals has the wrong length")
        if self.saved_profile:
            n_levels = {own.expr.text: len(own.levels or ()) for own in self.design.variables}
            n_values = {name: len(key) for name, key in self.design.keys.items()}
            self.saved_profile.require_sound(n_levels, n_values)

    def with_note(self, note: str) -> Self:
        """Return the same model with one more note in its summary."""
        return replace(self, notes=(*self.notes, note))

    def with_warning(self, note: str, kind: str | None = None) -> Self:
        """Do as `with_note`, and warn of it now."""
        return self.with_note(*warn(note, kind=kind))

    def with_caveat(self, note: str) -> Self:
        """Return the same model with a note that also follows it into whatever it is used for."""
        return replace(self.with_note(note), caveats=(*self.caveats, note))

    def summary(self) -> Summary:
        """Describe the fit as `print` shows it."""
        title = f"{self.title}: {self.formula}"
        dropped = self.census.dropped_note()  # which the line on rows tells of
        notes = [note for note in self.notes if not note.startswith(dropped)]
        return Summary(title, self.facts(), self.grids(), self.closing(), notes)

    # A model defines `title`, `score` and `tidy_columns`, and extends the rest as it needs.

    def score(self, block: Block) -> Floats:
        """Predict a block: (1, rows) values, or (classes, rows) probabilities."""
        raise NotImplementedError

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        """Return the columns of `tidy`, without loading Polars."""
        raise NotImplementedError

    def other_tables(self) -> dict[str, dict[str, Any]]:
        """Return the columns of any other tables that belong with `tidy`, by name."""
        return {}

    def statistics(self) -> dict[str, Any]:
        """Return the row of `glance`, without loading Polars."""
        return {"nobs": self.nobs, "n_dropped": self.census.n_dropped}

    def scorer(self, unseen: Unseen = None) -> Scorer:
        """Return what applies `score` to any data."""
        separated = self.score if self.is_separated else None
        n_rows = self.census.n_rows
        return Scorer(self.design, self.score, 1, unseen, separated=separated, n_trained=n_rows)

    def row_columns(self) -> list[Columns]:
        """Return what `augment` adds. A model appends its own."""
        return [
            Columns(["fitted"], self.score),
            Columns(["resid"], self.residuals, "response"),
        ]

    def residuals(self, block: Block) -> Floats:
        """Return (1, rows): the response less its prediction."""
        return np.asarray(block.y - self.score(block))

    def facts(self) -> list[tuple[str, str]]:
        """Return the lines above the summary's tables."""
        design, census = self.design, self.census
        rows = f"{census.n_rows:,} used"
        if design.roles.counts:
            rows += f", standing for {census.nobs:,.15g}"
        if census.n_dropped:
            rows += f", {census.dropped_fact()}"
        if census.n_unweighted:
            rows += f", {census.n_unweighted:,} left out for zero weight"
        facts = [("Rows", rows)]
        if (levels := design.response.levels) and not design.n_classes:
            event = label_text(levels[positive_index(levels)])
            facts.insert(0, ("Positive", f"{design.response.expr.text} = {event} counts as 1"))
        for role, name in design.roles.weight_columns().items():
            meaning = "sampling weights" if self.has_sampling_weights else "precisions"
            facts.append((role.title(), f"{name}, as {meaning}" if role == "weights" else name))
        return facts

    def grids(self) -> list[Grid]:
        """Return the summary's tables."""
        return [Grid(self.tidy_columns())]

    def closing(self) -> list[tuple[str, str]]:
        """Return the lines below the summary's tables."""
        return []


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ClassModel(Model):
    """A model that predicts classes."""

    event: int  # the place in `classes` of the positive class, when there are two
    threshold: float | None = None  # chosen by the user; else the likeliest class is predicted
    threshold_note: str = ""  # the one of `notes` that says how it was chosen, if any does

    def has(self, part: Part) -> bool:
        return part == "classes" or super().has(part)

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of the columns of `predict_proba`."""
        return list(self.design.classes)

    @property
    def positive(self) -> Label | None:
        """The class that counts as the event; None with more than two classes."""
        classes = self.classes
        return classes[self.event] if len(classes) == 2 else None

    @property
    def positive_row(self) -> int:
        return self.event

    @property
    def named_positive(self) -> Label | None:
        """The positive class as the user gave it to the fit, if they did."""
        return self.options.get("positive")

    @property
    def class_order(self) -> list[Label] | None:
        """The classes from lowest to highest, if the model takes them as ordered."""
        return None

    @property
    def has_sampling_weights(self) -> bool:
        return self.design.roles.weights is not None

    def require_sound(self) -> None:
        super().require_sound()
        n_classes = len(self.classes)
        require(2 <= n_classes <= limits.CLASSES, "it has an impossible number of classes")
        require(0 <= self.event < n_classes, "the positive class is not one of the classes")
        require(self.design.n_classes in (0, n_classes), "n_classes is wrong")
        if self.threshold is not None:
            self.with_threshold(self.threshold)

    def with_threshold(self, threshold: float, note: str = "") -> Self:
        """Return the same model, predicting the positive class above `threshold` from now on."""
        require_share("threshold", threshold, ends=True)
        if len(self.classes) != 2:
            raise BetahatError(
                f"A threshold needs two classes, and this model has {len(self.classes)}. Leave it "
                "out, or decide from predict_proba."
            )
        kept = (each for each in self.notes if each != self.threshold_note)
        notes = (*kept, note) if note else tuple(kept)
        return replace(self, threshold=float(threshold), threshold_note=note, notes=notes)

    def log_odds(self, block: Block) -> Floats | None:
        """Return (classes, rows) scores whose `softmax` is `score`, if the model has any."""
        return None

    def decide(self, block: Block) -> Floats:
        """Return (1 + classes, rows): each row's predicted class code, then its probabilities."""
        probabilities = self.score(block)
        if len(probabilities) == 2:
            if (tied := np.abs(probabilities[0] - 0.5) < tolerances.TIED_PROBABILITIES).any():
                probabilities = np.where(tied, 0.5, probabilities)
            cut = 0.5 if self.threshold is None else self.threshold
            codes = np.where(probabilities[self.event] > cut, self.event, 1 - self.event)
        else:
            codes = (
                probabilities >= probabilities.max(axis=0) - tolerances.TIED_PROBABILITIES
            ).argmax(axis=0)
        return np.vstack([np.where(np.isnan(probabilities[0]), np.nan, codes), probabilities])

    def labels(self, codes: Floats) -> Array:
        """Turn class codes, NaN for missing, into labels."""
        labels, missing = label_array(self.classes), np.isnan(codes)
        if missing.any():
            # NaN makes floats of whole numbers, which would merge long ones.
            numeric = labels.dtype.kind in "iuf" and (np.abs(labels) < EXACT_WHOLE).all()
            labels = np.append(labels, np.nan) if numeric else np.array([*self.classes, None])
            codes = np.where(missing, -1, codes)
        return labels[codes.astype(np.intp)]

    def scorer(self, unseen: Unseen = None) -> Scorer:
        return super().scorer(unseen)._replace(size=len(self.classes))

    def row_columns(self) -> list[Columns]:
        names = ["predicted", *(f"prob_{label_text(label)}" for label in self.classes)]
        return [Columns(names, self.decide, labels=self.labels)]

    def facts(self) -> list[tuple[str, str]]:
        facts = [self.outcome_fact(), *super().facts()]
        if self.threshold is not None:
            facts.append(("Threshold", f"{self.threshold:.6g}"))
        return facts

    def outcome_fact(self) -> tuple[str, str]:
        """Say what is being predicted."""
        name, totals = self.design.response.expr.text, self.census.class_totals
        if self.design.roles.trials:
            return "Positive", f"a success, as counted by {name}"
        texts = [label_text(label) for label in self.classes]
        if len(texts) > 2:
            shown = ", ".join(f"{t} ({n:,.15g})" for t, n in zip(texts[:12], totals, strict=False))
            return "Classes", shown + (f", ... ({len(texts):,} in all)" if len(texts) > 12 else "")
        events = f"{counted(totals[self.event], 'row')}, {totals[self.event] / sum(totals):.1%}"
        return "Positive", f"{name} = {texts[self.event]} ({events}), not {texts[1 - self.event]}"


def has_classes(model: Model | None) -> "TypeIs[ClassModel]":
    """Do as ``model.has("classes")``, in a way that type checkers follow."""
    return model is not None and model.has("classes")


C = TypeVar("C", bound=ClassModel)


def as_classifier(model: Model, record: type[C], event: int) -> C:
    """Copy a model into the subclass of its record that predicts classes."""
    return record(**{own.name: getattr(model, own.name) for own in fields(model)}, event=event)


def with_threshold(model: Model, threshold: float, note: str = "") -> ClassModel:
    """Give a model a threshold, refusing one that predicts numbers."""
    model.require("A threshold", "classes", way_out="Leave it out, or use a classifier.")
    return cast("ClassModel", model).with_threshold(threshold, note)


def softmax(scores: Floats) -> Floats:
    """Turn (classes, rows) log odds into probabilities in place, keeping the smallest accurate."""
    scores -= scores.max(axis=0)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=0)
    return scores
