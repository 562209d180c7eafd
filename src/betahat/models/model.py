"""What every fit offers, and what every classifier adds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from betahat.arrays import Array, Floats
from betahat.design import Block, Design, Rows, Scorer, Unseen, training_rows
from betahat.design.scoring import require_unseen
from betahat.display import Displayed, Grid, Summary, frame
from betahat.errors import BetahatError, DataError, counted, require_choice, require_share
from betahat.levels import Label, label_array, label_text, positive_index
from betahat.models.augmentation import Columns, augment

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Displayed):
    """A fitted model. It holds no rows, so whatever needs rows takes `data` again."""

    model: ClassVar[str]  # the name of the function that fits it
    title: ClassVar[str]

    design: Design
    options: Mapping[str, Any]  # the keywords that fit the same model again
    notes: tuple[str, ...]
    caveats: tuple[str, ...] = ()  # those of the notes that hold for anything computed from it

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
        nobs = self.design.census.nobs
        return int(nobs) if float(nobs).is_integer() else nobs

    def tidy(self, level: float = 0.95) -> "pl.DataFrame":
        """Return a Polars frame of what was estimated, with any intervals at `level`."""
        require_share("level", level)
        return frame(self.tidy_columns(level))

    def glance(self) -> "pl.DataFrame":
        """Return a Polars frame with one row of statistics about the whole fit."""
        return frame({name: [value] for name, value in self.statistics().items()})

    def predict(self, data: object, *, unseen: Unseen = "error") -> Array:
        """Predict the response for each row.

        Parameters
        ----------
        data : frame, dict, path or source
            Columns are matched by name; others are ignored.
        unseen : {"error", "missing"}
            What to do with a level that the model was not fitted on.

        Returns
        -------
        numpy.ndarray
            One value for each row of `data`, NaN where an input is missing.
        """
        return np.asarray(self.scorer(unseen).run(data)[0])

    def predict_interval(
        self,
        data: object,
        kind: str | None = None,
        level: float = 0.95,
        *,
        unseen: Unseen = "error",
    ) -> "pl.DataFrame":
        """Predict each row, with an interval.

        Parameters
        ----------
        data : frame, dict, path or source
            Columns are matched by name. After a weighted fit, a prediction interval is for the
            weight in the row's own column of weights.
        kind : {"prediction", "confidence"}, optional
            For one new response, or for the mean response. The default is "prediction" for `ols`;
            other models have only "confidence", which for `logit` is of the probability.
        level : float
            The share of such intervals that hold the truth.
        unseen : {"error", "missing"}
            What to do with a level that the model was not fitted on.

        Returns
        -------
        polars.DataFrame
            `estimate`, `low` and `high` for each row of `data`; NaN where an input is missing.

        Examples
        --------
        >>> import betahat as bh
        >>> fit = bh.ols("mpg ~ horsepower", "example:auto")
        >>> [round(x, 2) for x in fit.predict_interval({"horsepower": [98]}).row(0)]
        [24.47, 14.81, 34.12]
        """
        require_share("level", level)
        require_unseen(unseen)
        if kind is not None:
            require_choice("kind", kind, ("prediction", "confidence"))
        values = self.intervals(data, kind, level, unseen)
        return frame(dict(zip(("estimate", "low", "high"), values, strict=True)))

    def augment(self, data: object, *, unseen: Unseen = "error", prefix: str = "") -> Any:
        """Return the data with the fit's values for each row added.

        Any data gets `fitted`, or from a classifier `predicted` and a `prob_` column for each
        class. Regressions and `logit` add `resid` if the response is there. Only on the rows they
        were fitted to, `ols` and `logit` add `hat`, `std_resid`, `student_resid` and `cooks_d`.

        Parameters
        ----------
        data : frame, dict, path or source
            It is not changed. Values are missing in rows that lack what they need.
        unseen : {"error", "missing"}
            What to do with a level that the model was not fitted on.
        prefix : str
            Put before each new name. A name that the data already has is refused.

        Returns
        -------
        frame
            Of the same kind as `data`, with any index kept; Polars for a file.

        Examples
        --------
        >>> import betahat as bh
        >>> bh.ols("mpg ~ weight", "example:auto").augment("example:auto").columns[-6:]
        ['fitted', 'resid', 'hat', 'std_resid', 'student_resid', 'cooks_d']
        """
        return augment(self, data, unseen, prefix)

    @contextmanager
    def training_rows(self, data: object) -> Iterator[Rows]:
        """Give the rows that the model was fitted on, refusing data that holds others."""
        with training_rows(self.design, data) as rows:
            # A model file of format version 1 has no checksums of the predictors.
            if not self.design.census.checksums and not self.reproduces(rows):
                raise DataError(
                    "This needs the data the model was fitted on. These rows have its responses, "
                    "but other values of the predictors. Pass the training data."
                )
            yield rows

    def with_note(self, note: str) -> Self:
        """Return the same fit with one more note in its summary."""
        return replace(self, notes=(*self.notes, note))

    def with_caveat(self, note: str) -> Self:
        """Return the same fit with a note that also follows it into whatever it is used for."""
        return replace(self.with_note(note), caveats=(*self.caveats, note))

    def summary(self) -> Summary:
        """Describe the fit as `print` shows it."""
        title = f"{self.title}: {self.formula}"
        return Summary(title, self.facts(), self.grids(), self.closing(), self.notes)

    # A model defines `score` and `tidy_columns`, and extends the rest as it needs.

    def score(self, block: Block) -> Floats:
        """Predict a block: (1, rows) values, or (classes, rows) probabilities."""
        raise NotImplementedError

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        """Return the columns of `tidy`, without loading Polars."""
        raise NotImplementedError

    def statistics(self) -> dict[str, Any]:
        """Return the row of `glance`, without loading Polars."""
        return {"nobs": self.nobs, "n_dropped": self.design.census.n_dropped}

    def scorer(self, unseen: Unseen = "error") -> Scorer:
        """Return what applies `score` to any data."""
        return Scorer(self.design, self.score, 1, unseen)

    def row_columns(self) -> list[Columns]:
        """Return what `augment` adds. A model appends its own."""
        return [
            Columns(["fitted"], self.score),
            Columns(["resid"], self.residuals, "response"),
        ]

    def residuals(self, block: Block) -> Floats:
        """Return (1, rows): the response less its prediction."""
        return np.asarray(block.y - self.score(block))

    def reproduces(self, rows: Rows) -> bool:
        """Whether rows with the training responses fit as well as they did, if that is known."""
        return True

    def intervals(self, data: object, kind: str | None, level: float, unseen: Unseen) -> Floats:
        """Return the columns of `predict_interval` as (3, rows)."""
        raise BetahatError(
            f"{self.model} gives no intervals for its predictions. Use ols for a number, or logit "
            "for the probability of one class."
        )

    def facts(self) -> list[tuple[str, str]]:
        """Return the lines above the summary's tables."""
        design = self.design
        census = design.census
        rows = f"{census.n_rows:,} used"
        if design.roles.counts:
            rows += f", standing for {census.nobs:,.15g}"
        if census.n_dropped:
            rows += f", {census.n_dropped:,} dropped for missing values"
        if census.n_unweighted:
            rows += f", {census.n_unweighted:,} left out for zero weight"
        facts = [("Rows", rows)]
        if (levels := design.response.levels) and not design.class_totals:
            event = label_text(levels[positive_index(levels)])
            facts.insert(0, ("Positive", f"{design.response.expr.text} = {event} counts as 1"))
        return facts + [(role.title(), name) for role, name in design.roles.amounts().items()]

    def grids(self) -> list[Grid]:
        """Return the summary's tables."""
        return [Grid(self.tidy_columns())]

    def closing(self) -> list[tuple[str, str]]:
        """Return the lines below the summary's tables."""
        return []


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Classifier(Fit):
    """A fit that predicts classes."""

    event: int  # the place in `classes` of the positive class, when there are two
    threshold: float | None = None  # chosen by the user; else the likeliest class is predicted

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of the columns of `predict_proba`."""
        return list(self.design.classes)

    @property
    def positive(self) -> Label | None:
        """The class that counts as the event; None with more than two classes."""
        classes = self.classes
        return classes[self.event] if len(classes) == 2 else None

    def predict_proba(self, data: object, *, unseen: Unseen = "error") -> Floats:
        """Return each row's probability of each class.

        Returns
        -------
        numpy.ndarray
            Shape (rows, classes), in the order of `classes`; NaN where an input is missing.
        """
        return self.scorer(unseen).run(data).T

    def predict(
        self, data: object, threshold: float | None = None, *, unseen: Unseen = "error"
    ) -> Array:
        """Predict each row's class.

        Parameters
        ----------
        data : frame, dict, path or source
            Columns are matched by name; others are ignored.
        threshold : float, optional
            With two classes, a row is positive when its probability exceeds this. The default is
            the one given to `with_threshold`, or else 0.5.
        unseen : {"error", "missing"}
            What to do with a level that the model was not fitted on.

        Returns
        -------
        numpy.ndarray
            One label for each row of `data`; None or NaN where an input is missing.
        """
        fit = self if threshold is None else self.with_threshold(threshold)
        scorer = fit.scorer(unseen)._replace(compute=lambda block: fit.decide(block)[:1], size=1)
        return self.labels(scorer.run(data, added=len(self.classes))[0])

    def with_threshold(self, threshold: float) -> Self:
        """Return the same fit, predicting the positive class above `threshold` from now on."""
        require_share("threshold", threshold, ends=True)
        if len(self.classes) != 2:
            raise BetahatError(
                f"A threshold needs two classes, and this model has {len(self.classes)}. Leave it "
                "out, or decide from predict_proba."
            )
        return replace(self, threshold=float(threshold))

    def log_odds(self, block: Block) -> Floats | None:
        """Return (classes, rows) scores whose `softmax` is `score`, if the model has any."""
        return None

    def decide(self, block: Block) -> Floats:
        """Return (1 + classes, rows): each row's predicted class code, then its probabilities."""
        probabilities = self.score(block)
        if len(probabilities) == 2:
            cut = 0.5 if self.threshold is None else self.threshold
            codes = np.where(probabilities[self.event] > cut, self.event, 1 - self.event)
        else:
            codes = probabilities.argmax(axis=0)
        return np.vstack([np.where(np.isnan(probabilities[0]), np.nan, codes), probabilities])

    def labels(self, codes: Floats) -> Array:
        """Turn class codes, NaN for missing, into labels."""
        labels, missing = label_array(self.classes), np.isnan(codes)
        if missing.any():
            numeric = labels.dtype.kind in "iuf"
            labels = np.append(labels, np.nan) if numeric else np.array([*self.classes, None])
            codes = np.where(missing, -1, codes)
        return labels[codes.astype(np.intp)]

    def scorer(self, unseen: Unseen = "error") -> Scorer:
        return Scorer(self.design, self.score, len(self.classes), unseen)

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
        name, totals = self.design.response.expr.text, self.design.class_totals
        texts = [label_text(label) for label in self.classes]
        if len(texts) > 2:
            shown = ", ".join(f"{t} ({n:,.15g})" for t, n in zip(texts[:12], totals, strict=False))
            return "Classes", shown + (f", ... ({len(texts):,} in all)" if len(texts) > 12 else "")
        events = f"{counted(totals[self.event], 'row')}, {totals[self.event] / sum(totals):.1%}"
        return "Positive", f"{name} = {texts[self.event]} ({events}), not {texts[1 - self.event]}"


def softmax(scores: Floats) -> Floats:
    """Turn (classes, rows) log odds into probabilities in place, keeping the smallest accurate."""
    scores -= scores.max(axis=0)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=0)
    return scores
