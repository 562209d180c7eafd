"""Nearest-neighbour models: the training rows that they hold, and how those rows vote."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Array, Floats, Ints
from betahat.base.display import frame
from betahat.base.errors import BetahatError
from betahat.base.soundness import are_below, require, require_shapes
from betahat.design import Block, Scorer, Unseen
from betahat.design.block import indicator_matrix
from betahat.design.features import Features
from betahat.linalg.neighbors import NeighborIndex, NeighborLists, build_index
from betahat.results.model import ClassModel, Model
from betahat.results.parts import Part

if TYPE_CHECKING:
    import polars as pl


class NeighborCurve(NamedTuple):
    """The cross-validated error of each k that was tried, from the smallest k."""

    ks: Ints
    errors: Floats
    std_errors: Floats
    folds: str  # how the rows were split, in words


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NeighborModel(Model):
    """The mean response of the nearest training rows. Unlike other models, it holds the rows."""

    holds_rows: ClassVar[bool] = True
    offers: ClassVar[tuple[Part, ...]] = ("additive_errors", "tuning")
    error_name: ClassVar[str] = "mean squared error"

    k: int
    means: Floats  # of the numeric columns
    scales: Floats  # what each is divided by; zero for a constant, which is ignored
    numbers: Floats  # (rows, columns that vary), centred as in blocks and scaled
    codes: Ints  # (rows, factors)
    outcomes: Array  # numbers, or class codes
    counts: Floats | None
    row_numbers: Ints  # in the training data, from 0
    curve: NeighborCurve | None = None  # if cross-validation chose k

    @property
    def title(self) -> str:
        return "Nearest-neighbour regression"

    @cached_property
    def index(self) -> NeighborIndex:
        """The training rows, ready for searching."""
        varying = self.scales > 0
        magnitudes = np.abs(self._features.centres[varying]) / self.scales[varying]
        return build_index(self.numbers, self.codes, magnitudes=magnitudes, counts=self.counts)

    @cached_property
    def _features(self) -> Features:
        return Features.of(self.design)

    @cached_property
    def _totals(self) -> Any:
        """What each of the index's points adds to a vote."""
        values = self.outcomes if self.counts is None else self.outcomes * self.counts
        return self.index.collapse(values[:, None])

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        return {field.name: state[field.name] for field in fields(self)}

    @property
    def terms(self) -> list[str]:
        """The numeric columns, then the factors."""
        return self._features.names + [factor.expr.text for factor in self._features.factors]

    def require_sound(self) -> None:
        super().require_sound()
        n_rows, counts, n_classes = len(self.numbers), self.counts, self.design.n_classes
        n_levels = np.array([len(factor.levels or ()) for factor in self._features.factors])
        each = (n_rows,)
        require_shapes(self, outcomes=each, counts=each, row_numbers=each)
        require_shapes(self, codes=(n_rows, len(n_levels)))
        require(are_below(self.codes, n_levels), "a training row has a level that does not exist")
        require(np.isfinite(self.numbers).all(), "a training row is not finite")
        require(counts is None or (counts > 0).all(), "a training row has no count")
        require(0 < self.k <= (n_rows if counts is None else counts.sum()), "k is impossible")
        if self.curve:
            each = (len(self.curve.ks),)
            require_shapes(self.curve, ks=each, errors=each, std_errors=each)
            require(self.k in self.curve.ks, "k is not one of those that were tried")
        if self.has("classes"):
            require(are_below(self.outcomes, n_classes), "a training row has no class")

    def neighbors(self, data: object, unseen: Unseen) -> "pl.DataFrame":
        """List each row's neighbours; see `NeighborFit.neighbors`."""
        size = self.numbers.shape[1]

        def coordinates(block: Block) -> Floats:
            return np.vstack([np.ones(len(block)), *(part.T for part in self._queries(block))])

        scorer = Scorer(self.design, coordinates, 1 + size + self.codes.shape[1], unseen)
        queries = scorer.run(data).T
        rows = np.flatnonzero(queries[:, 0] == 1)
        numbers, codes = np.hsplit(queries[rows, 1:], [size])
        found = self.index.query(numbers, codes.astype(np.int32), self.k)
        return frame(
            {
                "row": rows[found.owners()],
                "neighbor": self.row_numbers[found.indices],
                "distance": np.sqrt(found.squared),
                "response": self._responses(self.outcomes[found.indices]),
            }
        )

    def score(self, block: Block) -> Floats:
        return np.asarray(self.score_each(block, [self.k])[0])

    def score_each(self, block: Block, ks: Sequence[int]) -> Floats:
        """Return what `score` would for each k, as (ks, values, rows), from one search."""
        scores = np.empty((len(ks), self.design.n_classes or 1, len(block)))
        for place, found in self._search(block, ks):
            scores[place][:, found.queries] = self._vote(found).T
        return scores

    def losses(self, block: Block, ks: Sequence[int]) -> Floats:
        """Return (2, ks, rows) from one search: the loss of `error_name`, and one to break ties."""
        return np.array([(self.score_each(block, ks)[:, 0] - block.y) ** 2] * 2)

    def other_tables(self) -> dict[str, dict[str, Any]]:
        return {} if self.curve is None else {"tuning": self.tuning_columns()}

    def tuning_columns(self) -> dict[str, Any]:
        """Return the columns of the fit's `tuning`."""
        if (curve := self.curve) is None:
            raise BetahatError(
                f"This {self.name} had only one k, so nothing was cross-validated. Give k a list, "
                "or 'auto'."
            )
        return {"k": curve.ks, "estimate": curve.errors, "std_error": curve.std_errors}

    def scorer(self, unseen: Unseen = None) -> Scorer:
        _ = self._totals  # built once, before the threads start
        block_rows = tuning.KNN_TREE_QUERIES if self.index.tree else tuning.KNN_SCAN_QUERIES
        return super().scorer(unseen)._replace(block_rows=block_rows)

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        n_factors = self.codes.shape[1]
        kinds = ["number" if scale else "constant" for scale in self.scales]
        return {
            "term": self.terms,
            "kind": kinds + ["factor"] * n_factors,
            "mean": np.append(self.means, [np.nan] * n_factors),
            "scale": np.append(np.where(self.scales > 0, self.scales, np.nan), [1.0] * n_factors),
        }

    def statistics(self) -> dict[str, Any]:
        return super().statistics() | {"k": self.k}

    def facts(self) -> list[tuple[str, str]]:
        units = "standardised" if self.options["standardize"] else "in their own units"
        chosen = []
        if curve := self.curve:
            tried = f"{len(curve.ks):,} values of k from {curve.ks[0]:,} to {curve.ks[-1]:,}"
            how = f"the least cross-validated {self.error_name} of {tried}"
            chosen = [("Chosen by", how), ("Folds", curve.folds)]
        return [
            *super().facts(),
            ("Neighbours", f"{self.k:,}, and any tied with the last"),
            *chosen,
            ("Distance", f"Euclidean, with numbers {units}"),
            ("Data", "This model holds the training rows, as does any saved copy"),
        ]

    def _queries(self, block: Block) -> tuple[Floats, Ints]:
        numbers = self._features.numbers(block)
        return scaled_coordinates([numbers], self.scales), self._features.codes(block).T

    def _search(self, block: Block, ks: Sequence[int]) -> Iterator[tuple[int, NeighborLists]]:
        most = max(ks, default=1)
        for found in self.index.search(*self._queries(block), most):
            for place, k in enumerate(ks):
                yield place, found if k == most else found.cut(k)

    def _vote(self, found: NeighborLists) -> Floats:
        """Return (queries, values): the neighbours' mean, or their classes' shares."""
        sizes = np.add.reduceat(found.counts, found.offsets[:-1])
        return np.asarray(found.total(self._totals) / sizes[:, None])

    def _responses(self, outcomes: Array) -> Any:
        return outcomes


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class KnnModel(NeighborModel, ClassModel):
    """A vote of the nearest training rows; see `knn`."""

    offers = ("tuning",)
    error_name = "error rate"

    @property
    def title(self) -> str:
        return "Nearest-neighbour classification"

    @cached_property
    def _totals(self) -> Any:
        n_classes = len(self.classes)
        votes = indicator_matrix(self.outcomes, n_classes, self.counts)
        return self.index.collapse(
            votes.toarray() if n_classes <= tuning.KNN_DENSE_VOTE_CLASSES else votes
        )

    def decide(self, block: Block) -> Floats:
        if self.threshold is not None:
            return super().decide(block)
        return np.asarray(self.decide_each(block, [self.k])[0])

    def decide_each(self, block: Block, ks: Sequence[int]) -> Floats:
        """Return the votes for each k as (ks, 1 + classes, rows): the winner, then the shares."""
        results = np.empty((len(ks), 1 + len(self.classes), len(block)))
        for place, found in self._search(block, ks):
            shares = np.ascontiguousarray(self._vote(found).T)
            results[place][0, found.queries] = self._winners(found, shares)
            results[place][1:, found.queries] = shares
        return results

    def losses(self, block: Block, ks: Sequence[int]) -> Floats:
        votes = self.decide_each(block, ks)
        truth = np.arange(len(self.classes))[:, None] == block.y
        # Error rates often tie, and the Brier score then tells which k gives better probabilities.
        return np.array([votes[:, 0] != block.y, ((votes[:, 1:] - truth) ** 2).sum(axis=1)])

    def _winners(self, found: NeighborLists, shares: Floats) -> Ints:
        """Break tied votes by the nearest voter, then the class's size, then the classes' order."""
        leading = shares == shares.max(axis=0)
        tied = leading.sum(axis=0) > 1
        if tied.any():
            owners = found.owners()
            entries = np.flatnonzero(tied[owners])
            voters, classes = self._totals[found.indices[entries]].nonzero()
            entries = entries[voters]
            contending = leading[classes, owners[entries]]
            entries, classes = entries[contending], classes[contending]
            owners, squared, rounding = (
                x[entries] for x in (owners, found.squared, found.rounding)
            )
            nearest = np.full(len(tied), np.inf)
            np.minimum.at(nearest, owners, squared + rounding)
            is_nearest = squared - rounding <= nearest[owners]
            leading[:, tied] = False
            leading[classes[is_nearest], owners[is_nearest]] = True
        by_size = np.argsort(-self._class_sizes, kind="stable")
        return np.asarray(by_size[leading[by_size].argmax(axis=0)])

    @cached_property
    def _class_sizes(self) -> Array:
        return np.bincount(self.outcomes, self.counts, len(self.classes))

    def _responses(self, outcomes: Array) -> Any:
        return self.labels(outcomes.astype(np.float64)).tolist()


def scaled_coordinates(parts: Sequence[Floats], scales: Floats) -> Floats:
    """Join (columns, rows) arrays into coordinates, as (rows, columns that vary)."""
    ends = np.cumsum([part.shape[1] for part in parts])
    result = np.empty((ends[-1], np.count_nonzero(scales)))
    varying = slice(None) if scales.all() else scales > 0
    with np.errstate(over="ignore"):  # the index refuses what is too large
        for part, rows in zip(parts, np.split(result, ends[:-1]), strict=True):
            np.divide(part[varying], scales[varying, None], out=rows.T)
    return result
