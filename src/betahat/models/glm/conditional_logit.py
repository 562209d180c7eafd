"""Binomial fits with few rows in each absorbed level: a conditional logit, or else a refusal.

Estimating an effect for each such level biases the coefficients, twofold with pairs. A logit with
one factor can condition the effects away instead, as `survival::clogit` does.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Array, Floats, Ints
from betahat.base.errors import BetahatError, DataError
from betahat.design import Block, Rows
from betahat.design.block import times, total
from betahat.design.subsets import without_terms
from betahat.families.families import Binomial
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.links import LOGIT
from betahat.models.glm.records import GlmModel
from betahat.results.maximum_likelihood import finished
from betahat.solvers.absorb.absorbed_glm import AbsorbedOptimum
from betahat.solvers.absorb.within import within_columns
from betahat.solvers.cholesky_steps import Cholesky
from betahat.solvers.conditional import Strata, transform_sizes
from betahat.solvers.maximum_likelihood import Optimum, unsettled
from betahat.solvers.newton import minimize_one, moved
from betahat.sources.batch import Batch, Field, concatenate
from betahat.sources.table import table_of
from betahat.vcov.cluster_sums import clusterings, nested_effects
from betahat.vcov.panels import check_series

# Rows in the average level: under the first a logit is conditional, and under the second any other
# binomial fit is refused.
_CONDITIONAL_BELOW, _REFUSED_BELOW = 30, 10
_LOG_ODDS = " conditional log odds"


def for_short_levels(rows: Rows, family: Family) -> Rows:
    """Mark a design as conditional if its levels call for that, or refuse what would be biased."""
    design = rows.design
    if not (design.absorbed and isinstance(family, Binomial)):
        return rows
    factor, size = max(design.absorbed, key=len), rows.census.nobs
    if not design.n_classes and size < _CONDITIONAL_BELOW * len(factor):
        size = max(size, without_terms(rows).reduce(_n_trials))
    average, counts_successes = size / len(factor), design.n_classes or design.roles.trials
    is_logit = family.link is LOGIT and not family.estimates_dispersion and counts_successes
    if is_logit and len(design.absorbed) == 1 and average < _CONDITIONAL_BELOW:
        return replace(rows, design=replace(design, conditional=True))
    if average < _REFUSED_BELOW:
        raise DataError(
            f"The levels of {factor.name!r} average {np.floor(10 * average) / 10:g} rows. With "
            f"under {_REFUSED_BELOW}, fixed effects bias the coefficients of a binomial fit, up to "
            "twofold. Use logit with that one factor after the |, which is conditional; ols, for a "
            "linear probability model; or a mixed model."
        )
    return rows


def _n_trials(block: Block) -> float:
    """Count the trials, which for a response of shares are the weights."""
    trials = block.weights if block.trials is None else block.trials
    return total(block.ones, times(trials, block.counts))


@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalOptimum(AbsorbedOptimum):
    """The maximum of a conditional likelihood, with the likeliest effects for its coefficients."""

    null_loss: float  # with every coefficient zero
    log_odds: Floats  # of each row in memory, given its level's total

    def working(self, rows: Rows) -> Rows:
        """Show the rows with offsets that make a plain logit's scores the conditional ones."""
        whole = concatenate(rows.reduce_batches(lambda batch: [batch]))
        factor = rows.design.absorbed[0]
        added = {_LOG_ODDS: self.log_odds} | (
            {factor.name: factor.codes(whole)} if factor.cells else {}
        )
        fields = {**rows.table.fields, **dict.fromkeys(added, Field("number"))}
        table = table_of(Batch({**whole.columns, **added}, whole.rows), fields)
        working = super().working(replace(rows, table=table))
        return working.map_blocks(partial(_at_log_odds, self.parameters))


def _at_log_odds(coef: Floats, block: Block) -> Block:
    return replace(block, offset=np.asarray(block.batch.columns[_LOG_ODDS]) - block.dot(coef))


def maximize_conditional(
    rows: Rows, likelihood: FamilyLikelihood, found: AbsorbedOptimum
) -> ConditionalOptimum:
    """Maximise the conditional likelihood of rows in memory, given the unconditional maximum.

    The two have the same aliased columns and separated rows.
    """
    limit, free = found.separation.limit if found.separation else None, found.free

    def arrays(block: Block) -> tuple[Array, ...]:
        ones, y = block.ones, likelihood.response(block)
        trials = times(ones, block.trials, block.counts)
        return (
            within_columns(found.basis, found.by_level, block)[1:-1][free],
            0 * ones if block.offset is None else block.offset,
            np.rint(trials * y),
            np.rint(trials * (1.0 - y)),
            block.absorbed[0],
            times(ones, block.scaled_weights(likelihood.weight_scale)),
            np.asarray(limit.excluded(block).any(axis=0)) if limit else ones == 0,
        )

    *values, separated = (np.concatenate(own, -1) for own in zip(*rows.map(arrays), strict=True))
    zeros, levels = np.zeros(np.count_nonzero(free)), values[4]
    strata, order = _strata(rows, np.arange(len(levels)), *values)
    null_loss = replace(strata, columns=strata.columns[:0]).evaluate(zeros[:0]).point.loss
    if limit:
        strata, order = _strata(rows, np.flatnonzero(~separated), *values)
    solver, scales = Cholesky(), found.start.scales[free]
    flat = tolerances.FLAT_DECREMENT
    end = minimize_one(
        lambda coef, _: strata.evaluate(coef).point, solver, zeros, scales, stall=flat
    )
    # No separated rows are left, so a loss that has levelled off is at its minimum.
    if not (end.converged or (end.decrement < flat and solver.factors[0].independent.all())):
        raise unsettled()
    parameters, by_level = np.zeros(len(free)), found.by_level[0].copy()
    parameters[free] = end.coef
    by_level[levels[order], -1] = strata.effects(end.coef)[strata.codes]
    log_odds, least = np.zeros(len(levels)), np.finfo(float).eps
    log_odds[order] = LOGIT.apply(strata.evaluate(end.coef).chances.clip(least, 1 - least))
    changed: dict[str, Any] = {
        "parameters": parameters,
        "by_level": (by_level,),
        "curvature": solver.factors[0],
        "loss": end.loss,
        "history": moved(end.history, lambda path: path @ np.eye(len(free))[free]),
    }
    return ConditionalOptimum(**vars(found) | changed, null_loss=null_loss, log_odds=log_odds)


def _strata(
    rows: Rows,
    chosen: Ints,
    columns: Floats,
    offset: Floats,
    successes: Floats,
    failures: Floats,
    levels: Ints,
    weights: Floats,
) -> tuple[Strata, Ints]:
    """Arrange some rows by stratum, and return their order too."""
    places = np.unique(levels[chosen], return_inverse=True)[1]
    totals = (np.bincount(places, own[chosen]).astype(float) for own in (successes, failures))
    sizes = transform_sizes(*totals)
    order = chosen[np.lexsort((places, -sizes[places]))]
    is_first = np.diff(levels[order], prepend=-1) != 0
    codes, weights = np.cumsum(is_first) - 1, weights[order]
    if not np.allclose(weights, weights[is_first][codes], rtol=1e-9, atol=0):
        design = rows.design
        raise DataError(
            f"A conditional logit weights each level of {design.absorbed[0].name!r} as a whole, "
            f"but {design.roles.weights!r} varies within levels. Give each level one weight, or "
            "use counts= for repeated rows."
        )
    outcomes = successes[order], failures[order]
    return Strata(columns[:, order], offset[order], *outcomes, codes, weights[is_first]), order


def finished_conditional(model: GlmModel, found: Optimum, rows: Rows) -> GlmModel:
    """Do as `finished`. Only whole levels have scores, so every sandwich is a clustered one."""
    design, vcov = model.design, model.options.get("vcov", "classical")
    name, clusters = design.absorbed[0].name, design.roles.clusters
    if vcov == "HAC":
        check_series(rows)  # which refuses fixed effects
    if vcov in ("HC2", "HC3"):
        raise BetahatError(
            f"{vcov} errors need each row's own score, which a conditional logit, with the fixed "
            f"effects of {name!r}, does not have. Use HC1, or cluster= alone."
        )
    if design.roles.strata and not clusters:
        raise BetahatError(
            f"A conditional logit takes each level of {name!r} whole, so strata= needs cluster= "
            "too. Name those levels, or the larger units that were sampled."
        )
    if vcov == "classical" and not clusters and not design.roles.weights:
        return finished(model, found, rows, GlmModel.separation_note)
    for own in clusterings(rows)[: len(clusters)] if clusters else ():
        if not nested_effects(rows, own)[0]:
            raise DataError(
                f"A conditional logit needs each level of {name!r} to lie in one cluster, but "
                f"some span several values of {own.name!r}. Cluster by a coarser column."
            )
    whole_levels = name if design.absorbed[0].cells else design.absorbed[0].columns[0]
    by_level = design
    if not clusters:  # any `sample` counted rows
        by_level = replace(design, roles=replace(design.roles, cluster=whole_levels), sample=None)
    options = {**model.options, "vcov": "HC0" if vcov == "classical" else vcov}
    done = finished(
        replace(model, design=by_level, options=options),
        found,
        replace(rows, design=by_level),
        GlmModel.separation_note,
    )
    return replace(done, design=design, options=model.options)
