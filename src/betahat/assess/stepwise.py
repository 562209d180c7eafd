"""The search that adds or drops one term at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from betahat.assess.marginality import indicators_by_term, margins_by_term
from betahat.base import tolerances
from betahat.base.errors import BetahatError, DataError, counted
from betahat.design import Encoding, Rows
from betahat.models import registry, specs
from betahat.models.rivals import estimates_variances
from betahat.resampling.interfaces import Score, Subset, SubsetScorer, SubsetScoring
from betahat.resampling.shortcuts.likelihood_scores import LikelihoodScorer


class SelectionStep(NamedTuple):
    """A model on the search's path, and the change that led to it."""

    action: str  # "start", "add" or "drop"
    term: str | None
    n_coefficients: int
    deviance: float
    criterion: float


class Visit(NamedTuple):
    """A model that the search moved to."""

    subset: Subset
    score: Score
    n_failed: int  # among the models a step away


def subset_scoring(wanted: specs.Spec) -> SubsetScoring:
    """Return the way to score a model's subsets of terms, refusing a model that has none."""
    if own := registry.entry(wanted.model).score_subsets:
        return own
    is_shrunk = registry.entry(wanted.model).is_penalized or estimates_variances(wanted.model)
    if specs.has_link(wanted) and not is_shrunk:
        return LikelihoodScorer
    raise BetahatError(
        "Selection works for ols, logit, glm, poisson, multinomial and ordinal, not "
        f"{wanted.model}. Name one of those as the model, or choose among formulas with compare."
    )


def stepwise_search(
    rows: Rows,
    score_subsets: SubsetScorer,
    current: Subset,
    kept: Subset,
    direction: str,
    penalty: float,
) -> Iterator[Visit]:
    """Take the best single step for as long as one lowers the criterion."""
    margins, indicators = margins_by_term(rows.design), indicators_by_term(rows.design)
    current = current.union(*(indicators[term] for term in current))
    everything = frozenset(range(len(margins)))
    while True:
        drops: list[Subset] = []
        adds: list[Subset] = []
        with_indicators: list[int] = []
        if direction != "forward":
            needed = kept.union(*(margins[term] | indicators[term] for term in current))
            drops = [current - {term} for term in sorted(current - needed)]
        if direction != "backward":
            ready = [t for t in sorted(everything - current) if margins[t] <= current]
            adds = [current | {t} for t in ready if indicators[t] <= current]
            with_indicators = [t for t in ready if not indicators[t] <= current]
        subsets = [current, *drops, *adds]
        scores = score_subsets(current, subsets)
        # A term that enters with its indicators is more than one term away.
        for term in with_indicators:
            base = current | indicators[term]
            subsets.append(base | {term})
            scores.append(score_subsets(base, [base, subsets[-1]])[1])
        values = np.array([score.criterion(penalty) for score in scores])
        if np.isnan(values[0]):
            raise DataError(
                f"The search cannot start from {counted(scores[0].rank, 'coefficient')} on "
                f"{counted(rows.census.nobs, 'row')}: that model leaves no residuals or does "
                "not converge. Use direction='forward' with steps=, start from fewer terms, or "
                "let lasso choose the columns."
            )
        yield Visit(current, scores[0], int(np.isnan(values).sum()))
        # Aliased terms are dropped before any other step, starting from the last.
        redundant = [
            subset
            for subset, score in zip(drops, scores[1:], strict=False)
            if score.rank == scores[0].rank
            and abs(score.minus_2_log_lik - scores[0].minus_2_log_lik) < 1e-3
        ]
        for place in range(1 + len(drops), len(subsets)):
            if scores[place].rank == scores[0].rank:  # an aliased term is never added
                values[place] = np.inf
        best = int(np.argmax(values <= np.nanmin(values) + tolerances.TIED_CRITERIA))
        if not redundant and not best:
            return
        current = redundant[-1] if redundant else subsets[best]


def refusing_exact_fits(design: Encoding, nobs: float, search: Iterator[Visit]) -> Iterator[Visit]:
    """With as many columns as rows, refuse a search that is heading for an exact fit.

    AIC and BIC fall without bound as the residuals vanish, so they cannot stop it.
    """
    before = None
    for step, visit in enumerate(search):
        score = visit.score
        grew = before is not None and score.rank > before.rank
        # One column that separates the classes is a finding; several can do so by chance.
        saturating = score.rank > nobs / 2 or (score.separated and step > 1)
        if design.width >= nobs and grew and saturating:
            raise DataError(
                f"The search is heading for an exact fit, which {counted(design.width, 'column')} "
                f"can give on {counted(nobs, 'row')} even if they are noise: it was still adding "
                f"terms at {counted(score.rank, 'coefficient')}. Limit it with steps=, such as "
                f"steps={max(1, step // 10)}, and judge the result on other rows; offer "
                "fewer terms; or use lasso, which is made for such data."
            )
        yield visit
        before = score


def steps_taken(
    design: Encoding, visits: Sequence[Visit], penalty: float, final: float
) -> tuple[SelectionStep, ...]:
    """Describe the path, with the criterion on the scale of the chosen fit's own."""
    values = [visit.score.criterion(penalty) for visit in visits]
    moves = []
    for before, visit, value in zip([visits[0], *visits], visits, values, strict=False):
        action, term = "start", None
        if differing := before.subset ^ visit.subset:
            changed = min(differing)  # its indicators come after it
            action = "add" if changed in visit.subset else "drop"
            term = design.layout.terms[changed].name
        score = visit.score
        moves.append(
            SelectionStep(action, term, score.rank, score.deviance, value - values[-1] + final)
        )
    return tuple(moves)
