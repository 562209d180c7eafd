"""What LDA, QDA and naive Bayes share: priors, a density for each class, and Bayes' rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict

import numpy as np

from betahat.base.arrays import Array, Floats
from betahat.base.display import Grid
from betahat.base.errors import BetahatError, DataError, listing, require_share
from betahat.base.levels import Label, find_label, label_text, positive_index
from betahat.design import Block, Census, Encoding, Rows, Scorer, Unseen
from betahat.results.fit import Classifier, as_fit, shown
from betahat.results.model import ClassModel, softmax
from betahat.results.parts import Part

Priors = Mapping[Any, float] | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GenerativeModel(ClassModel):
    """A classifier made of a prior and a density for each class."""

    offers: ClassVar[tuple[Part, ...]] = ("normal_classes",)

    priors: Floats  # in the order of `classes`
    class_sizes: Floats

    def log_densities(self, block: Block) -> Floats:
        """Return (classes, rows) log densities, less any amount that a row's classes share."""
        raise NotImplementedError

    def log_odds(self, block: Block) -> Floats:
        """Return (classes, rows) log densities plus log priors."""
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            scores = self.log_densities(block)
            scores += np.log(self.priors)[:, None]
        if (overflowed := np.isinf(scores.max(axis=0))).any():
            raise DataError(
                f"The values in {block.batch.row_name(int(overflowed.argmax()))} are too extreme "
                "to square. Correct them, or make them missing."
            )
        return scores

    def score(self, block: Block) -> Floats:
        return softmax(self.log_odds(block))

    def statistics(self) -> dict[str, Any]:
        return super().statistics() | {"n_classes": len(self.priors)}

    def grids(self) -> list[Grid]:
        texts = [label_text(label) for label in self.classes]
        sizes = [f"{size:,.15g}" for size in self.class_sizes]
        priors = Grid({"class": texts, "rows": sizes, "prior": self.priors})
        columns = self.tidy_columns()
        del columns["prior"]
        return [priors, Grid(columns, "Means within classes")] if len(columns["term"]) else [priors]

    def by_class(self, terms: Sequence[str], means: Floats, std_devs: Floats) -> dict[str, Any]:
        """Lay out (classes, terms) arrays as the columns of `tidy`."""
        return {
            "class": [label for label in self.classes for _ in terms],
            "term": list(terms) * len(self.priors),
            "estimate": means.ravel(),
            "std_dev": np.broadcast_to(std_devs, means.shape).ravel(),
            "prior": np.repeat(self.priors, len(terms)),
        }


class GenerativeFit(Classifier):
    """A classifier made of a prior and a density for each class."""

    _model: GenerativeModel

    priors = shown("priors", "Each class's probability, in the order of `classes`.")
    means = shown("means", "The means of the numeric columns, as (classes, terms).")

    def discriminant_scores(self, data: object, *, unseen: Unseen = None) -> Floats:
        """Return each row's score for each class, as (rows, classes).

        The largest score wins, and the difference of two is the log odds between their classes,
        even where a probability is too small to represent.
        """
        scorer = Scorer(self._model.design, self._model.log_odds, len(self.priors), unseen)
        return scorer.run(data).T


as_fit.register(GenerativeModel, GenerativeFit)


class GenerativeFields(TypedDict):
    """The fields of a `GenerativeModel`, other than its notes."""

    name: str
    design: Encoding
    census: Census
    options: Mapping[str, Any]
    event: int
    priors: Floats
    class_sizes: Floats


def generative_fields(
    name: str, rows: Rows, sizes: Floats, priors: Priors, **options: object
) -> GenerativeFields:
    """Settle the priors, and gather what every such model holds."""
    design, classes = rows.design, rows.design.classes
    shares, given = sizes, None
    if priors is not None:
        shares = _read_priors(priors, classes)
        given = dict(zip(map(label_text, classes), shares.tolist(), strict=True))
        shares = shares * (sizes > 0)  # a fold may lack a class
        if not shares.any():
            raise DataError("No class with a prior above zero has any rows. Change the priors.")
    return {
        "name": name,
        "design": design,
        "census": rows.census,
        "options": {**design.roles.named(), "priors": given, **options},
        "event": positive_index(classes),
        "priors": shares / shares.sum(),
        "class_sizes": sizes,
    }


def _read_priors(priors: Priors, classes: Sequence[Label]) -> Floats:
    if not isinstance(priors, Mapping):
        raise BetahatError(
            f"priors must map each class to its probability, as in {{{classes[0]!r}: 0.5, ...}}, "
            f"and not be a {type(priors).__name__}."
        )
    shares: Array = np.full(len(classes), np.nan)
    for label, share in priors.items():
        require_share(f"priors[{label!r}]", share, ends=True)
        shares[find_label(label, classes, "priors")] = share
    if absent := [label for label, share in zip(classes, shares, strict=True) if np.isnan(share)]:
        raise BetahatError(f"priors leaves out {listing(absent)}. Give one for every class.")
    if abs(shares.sum() - 1) > 1e-5:
        raise BetahatError(f"priors must sum to 1, not {shares.sum():.6g}. Rescale them.")
    return shares
