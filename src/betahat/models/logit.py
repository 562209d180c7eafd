"""Logistic regression of two classes, or of successes in a number of trials."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from scipy import special

from betahat.arrays import Floats
from betahat.design import Block, Design, Roles, Rows, prepare
from betahat.design.block import times, total
from betahat.design.census import amount
from betahat.errors import (
    BetahatError,
    DataError,
    counted,
    listing,
    require_choice,
    require_flag,
    warn,
)
from betahat.levels import Label, positive_index
from betahat.models.augmentation import Columns
from betahat.models.linear.coefficients import separated_terms
from betahat.models.linear.influence import (
    INFLUENCE,
    Binomial,
    binomial_influence,
    binomial_residuals,
)
from betahat.models.linear.sandwich import require_kind, sandwich
from betahat.models.solvers.firth import estimate_firth, penalized
from betahat.models.solvers.likelihood import Likelihood
from betahat.models.solvers.maximum_likelihood import LikelihoodFit, estimate, point
from betahat.models.solvers.newton import minimize
from betahat.models.solvers.separation import Separation
from betahat.sources import Batch


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogitFit(LikelihoodFit):
    """A logistic regression; see `logit`. Coefficients are log odds of the positive class."""

    model: ClassVar[str] = "logit"
    title: ClassVar[str] = "Logistic regression"

    unscaled: Floats  # the inverse information, which is `covariance` unless errors are robust

    @property
    def design_covariance(self) -> Floats:
        return self.unscaled

    def bounds(self, block: Block, multiple: float, noise: Floats | float = 0.0) -> Floats:
        chances: Floats = special.expit(super().bounds(block, multiple, noise))
        if self.limit:
            # A separated row's probability is a limit, around which Wald's interval means nothing.
            chances[0] = self.probability(block)[0]
            chances[1:, self.limit.excluded(block).any(axis=0)] = np.nan
        return chances

    def row_columns(self) -> list[Columns]:
        return [
            *super().row_columns(),
            Columns(["fitted"], self.probability),
            Columns(["resid", "pearson_resid"], self.both_residuals, "response"),
            Columns(INFLUENCE, self.influence, "training"),
        ]

    def probability(self, block: Block) -> Floats:
        """Return (1, rows): the probability of the positive class."""
        return self.score(block)[self.event, None]

    def residuals(self, block: Block) -> Floats:
        return self.both_residuals(block).deviance[None]

    def both_residuals(self, block: Block) -> Binomial:
        """Return deviance and Pearson residuals."""
        log_odds = self.linear(block)[0]
        if self.limit:
            excluded = self.limit.excluded(block)
            log_odds[excluded[0]] += np.inf
            log_odds[excluded[1]] -= np.inf
        return binomial_residuals(self._successes(block), block.trials, log_odds)

    def raw_residuals(self, block: Block, chances: Floats) -> Floats:
        """Return the successes less those expected, given the block's `score`."""
        successes = self._successes(block)
        failures = (1.0 if block.trials is None else block.trials) - successes
        return np.asarray(successes * chances[1 - self.event] - failures * chances[self.event])

    def _successes(self, block: Block) -> Floats:
        return np.asarray(block.y == self.event if block.trials is None else block.y, np.float64)

    def influence(self, block: Block) -> list[Floats]:
        """Return `INFLUENCE` for a block of training rows."""
        chances = self.score(block)
        spread = self.basis.apply(block).quadratic(self.unscaled)
        hat = spread * chances[0] * chances[1]
        if block.trials is not None:
            hat *= block.trials
        pulls = self.raw_residuals(block, chances) ** 2 * spread
        return binomial_influence(self.residuals(block)[0], pulls, hat, self.rank)

    def reproduces(self, rows: Rows) -> bool:
        def sums(block: Block) -> tuple[float, Floats]:
            weights: Any = times(block.dense[0], block.counts, block.trials)
            return total(self.residuals(block)[0] ** 2, block.counts), block.tdot(weights)

        deviance, columns = rows.reduce(sums)
        # Interactions are not centred, so a large offset in one cancels in the log odds.
        cancelled = float(np.abs(self.centred[0]) @ np.abs(columns))
        rounding = 1e-7 * (1 + self.deviance + abs(self.saturated)) + 1e-15 * cancelled
        return abs(deviance - self.deviance) <= rounding

    def outcome_fact(self) -> tuple[str, str]:
        if self.design.roles.trials:
            return "Positive", f"a success, as counted by {self.design.response.expr.text}"
        return super().outcome_fact()

    def facts(self) -> list[tuple[str, str]]:
        method = [("Method", "Firth's penalised likelihood")] if self.options["firth"] else []
        return super().facts() + method


def logit(
    formula: str,
    data: object,
    *,
    positive: Label | None = None,
    trials: str | None = None,
    counts: str | None = None,
    firth: bool = False,
    solver: str = "newton",
    vcov: str = "classical",
    cluster: str | None = None,
) -> LogitFit:
    """Fit a logistic regression, as R's `glm` does with the binomial family.

    Parameters
    ----------
    formula : str
        Such as ``"default ~ balance + student"``. The response has two classes.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    positive : label, optional
        The class whose odds are modelled. By default 1, True or yes; otherwise the last level.
    trials : str, optional
        A column of numbers of trials. The response then counts the successes.
    counts : str, optional
        A column saying how many times each row occurred.
    firth : bool
        Use Firth's penalty, which gives finite estimates where classes are separated.
    solver : {"newton", "gradient"}
        Both reach the same answer; `history` shows how.
    vcov : {"classical", "HC0", "HC1", "HC2", "HC3"}
        The HC kinds allow for a misspecified variance.
    cluster : str, optional
        A column of groups, within which outcomes may be dependent.

    Returns
    -------
    LogitFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.logit("default ~ balance", "example:default").coef.round(4).tolist()
    [-10.6513, 0.0055]
    """
    require_kind(vcov, cluster)
    require_choice("solver", solver, ("newton", "gradient"))
    require_flag("firth", firth)
    if firth and solver != "newton":
        raise BetahatError("Firth's penalty needs the Hessian at each step. Leave solver out.")
    if trials is not None and positive is not None:
        raise BetahatError("With trials=, the response counts successes. Leave positive out.")
    roles = Roles(counts=counts, trials=trials, cluster=cluster)
    with prepare(formula, data, roles, response="classes" if trials is None else "number") as rows:
        return fit_logit(rows, positive, bool(firth), solver, vcov)


def fit_logit(
    rows: Rows,
    positive: Label | None = None,
    firth: bool = False,
    solver: str = "newton",
    vcov: str = "classical",
) -> LogitFit:
    """Fit a logistic regression to rows already prepared."""
    design = rows.design
    classes = design.classes
    if len(classes) > 2:
        raise DataError(
            f"logit needs two classes, but {design.response.expr.text!r} has {len(classes)}: "
            f"{listing(classes)}. Use multinomial; or, for counts of successes, give trials=."
        )
    event = 1 if design.roles.trials else positive_index(classes, positive)
    likelihood = Likelihood(np.array([1 - event, event]))
    perfect = ways = 0.0
    if design.roles.trials:
        failures, successes, perfect, ways = rows.reduce_batches(partial(_tally_trials, design))
    else:
        failures, successes = design.class_totals[1 - event], design.class_totals[event]
    if not (failures and successes):
        raise DataError("Every trial has the same outcome, so there is only 1 class to model.")
    null_coef, null_loss = _null_model(rows, likelihood, failures, successes, firth)
    if firth:
        found = estimate_firth(rows, likelihood, null_coef)
    else:
        found = estimate(rows, likelihood, null_coef, solver)

    options = {"positive": positive, "firth": firth, "solver": solver, "vcov": vcov}
    fit = LogitFit(
        **found.fields(design),
        options=design.roles.named() | options,
        notes=rows.notes,
        event=event,
        class_to_equation=likelihood.class_to_equation,
        unscaled=found.covariance,
        deviance=max(2 * (found.loss + perfect), 0.0),
        null_deviance=2 * (null_loss + perfect),
        saturated=perfect + ways,
    )
    alerts = found.basis.aliasing_notes(design)
    if found.separation:
        alerts.append(_separation_note(fit, found.separation))
    warn(*alerts)
    fit = replace(fit, notes=(*fit.notes, *alerts))
    if vcov == "classical" and not design.roles.cluster:
        return fit
    working, limit = found.working[0], found.limit

    def terms(block: Block) -> tuple[Floats, Floats | None]:
        return likelihood.binomial(block, working, limit)[1:]

    kind = "HC0" if vcov == "classical" else vcov
    robust = sandwich(found.basis.view(rows), found.covariance, terms, kind)
    notes = fit.notes + robust.notes
    return replace(fit, covariance=robust.covariance, errors=robust.name, notes=notes)


def _tally_trials(design: Design, batch: Batch) -> tuple[float, ...]:
    """Total the failures, the successes, a perfect fit's log likelihood and its constant."""
    successes, trials = design.outcome(batch), amount(batch, design.roles.trials)
    assert trials is not None
    failures = trials - successes
    wrong = (successes < 0) | (failures < 0) | (successes != np.floor(successes))
    if wrong.any():
        index = int(wrong.argmax())
        raise DataError(
            f"With trials=, {design.response.expr.text!r} must count successes, from 0 to the "
            f"number of trials, but {batch.row_name(index)} has {successes[index]:g} of "
            f"{trials[index]:g}. For a proportion, multiply it by the trials."
        )
    perfect = special.xlogy(successes, successes / trials) + special.xlogy(
        failures, failures / trials
    )
    ways = -np.log1p(trials) - special.betaln(successes + 1, failures + 1)
    counts = amount(batch, design.roles.counts)
    return tuple(total(values, counts) for values in (failures, successes, perfect, ways))


def _null_model(
    rows: Rows, likelihood: Likelihood, failures: float, successes: float, firth: bool
) -> tuple[Floats, float]:
    """Return the best constant, and the loss of the model with no terms but any intercept."""
    design = rows.design
    extra = firth / 2
    constant = np.log([(successes + extra) / (failures + extra)])
    if not design.offsets:
        eta = constant[0] * design.intercept
        loss = successes * np.logaddexp(0, -eta) + failures * np.logaddexp(0, eta)
        return constant, float(loss)
    reduce = rows.through(Block.constant).replayer()
    plain = partial(point, reduce, likelihood, (1, 1), None, None)
    evaluate = partial(penalized, reduce, likelihood) if firth else plain
    offsets = reduce(lambda block: total(np.asarray(block.offset), block.counts))
    start = constant - offsets / design.census.nobs
    constant = minimize(evaluate, start, np.ones(1), exact=not firth).coef
    return constant, plain(constant * design.intercept, False).loss


def _separation_note(fit: LogitFit, separation: Separation) -> str:
    names = separated_terms(fit)
    return (
        f"Separation: {counted(separation.n_rows, 'row')} can be predicted perfectly, so "
        f"there is no finite estimate for {listing(names, 30)}. Any other estimates come from the "
        "remaining rows. Use firth=True for finite ones."
    )
