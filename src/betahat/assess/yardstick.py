"""The model with an intercept and any offset alone, fitted to the rows that are being judged."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from betahat.assess.deviance import UnitDeviance
from betahat.assess.metric_sums import MetricSums, Observed, RegressionSums
from betahat.base import limits, tolerances
from betahat.base.arrays import Floats, Ints
from betahat.design import Block, Rows
from betahat.families.families import Gaussian
from betahat.families.family import Family
from betahat.families.links import IDENTITY, LOG
from betahat.metrics.arithmetic import ratio
from betahat.results.linear_model import has_coefficients
from betahat.results.model import Model, has_classes

# Yields a key and the rows of each set that is judged: all the rows, and any groups.
Members: TypeAlias = Callable[[Block], Iterator[tuple[Any, Ints | slice]]]


class Outcomes(NamedTuple):
    """Some rows as the yardstick sees them. Trials are split into failures and successes."""

    y: Floats
    weights: Floats
    offset: Floats

    @classmethod
    def of(cls, model: Model, block: Block, rows: Ints) -> "Outcomes":
        """Take some rows of a block."""
        own = Observed(block.y, block.weights, block.counts, block.trials).at(rows)
        y, weights = own.y, own.row_weights.total
        weights = np.ones(len(rows)) if weights is None else weights
        offset = np.zeros(len(rows)) if block.offset is None else block.offset[rows]
        if not has_classes(model):
            return cls(y, weights, offset)
        if own.trials is None:
            return cls(y == getattr(model, "success", model.event), weights, offset)
        split = np.concatenate([(own.trials - y) * weights, y * weights])
        return cls(np.repeat([False, True], len(rows)), split, np.tile(offset, 2))


class NullLoss(NamedTuple):
    """The yardstick's sums at one intercept. They merge element by element."""

    deviance: float
    squared_error: float
    score: float
    information: float


def family_of(model: Model) -> Family | None:
    """Return the family of a model of one mean. One of numbers that has none is taken as normal."""
    if has_coefficients(model) and model.has("family"):
        return model.family
    if model.tau or has_classes(model) or model.is_back_transformed:
        return None
    return Gaussian(IDENTITY)


def has_exposure(model: Model) -> bool:
    """Whether a model's offset multiplies its mean, and so is the logarithm of an exposure."""
    family = family_of(model)
    return bool(model.design.offsets and family and family.link is LOG and not has_classes(model))


@np.errstate(all="ignore")
def first_intercept(family: Family, totals: Floats, has_exposure: bool) -> float:
    """Start from the sums of weights, responses, exposures and offsets. It is often the answer."""
    weight, observed, exposure, offset = totals
    if has_exposure:
        return float(np.log(observed / exposure))
    return float(family.link.apply(np.array(observed / weight)) - offset / weight)


def null_losses(
    model: Model, family: Family, rows: Rows, members: Members, starts: Mapping[Any, float]
) -> dict[Any, NullLoss]:
    """Fit every set's intercept by Fisher scoring, in shared passes. One that fails is left out."""
    trying = {key: start for key, start in starts.items() if np.isfinite(start)}
    best: dict[Any, tuple[float, NullLoss]] = {}
    found = {}
    for _ in range(limits.YARDSTICK_PASSES):
        if not trying:
            break
        losses = rows.reduce(partial(_losses_at, model, family, members, trying))
        intercepts, trying = trying, {}
        for key, loss in losses.items():
            at = intercepts[key]
            if key in best and not loss.deviance <= best[key][1].deviance:
                trying[key] = (at + best[key][0]) / 2
            elif np.isfinite(loss.deviance):
                best[key], step = (at, loss), float(ratio(loss.score, loss.information))
                if (
                    model.design.offsets
                    and step * loss.score > tolerances.YARDSTICK * loss.deviance
                ):
                    trying[key] = at + step
                else:
                    found[key] = loss
    return found


@np.errstate(all="ignore")
def _losses_at(
    model: Model, family: Family, members: Members, intercepts: Mapping[Any, float], block: Block
) -> dict[Any, NullLoss]:
    is_scored, places, found = ~np.isnan(model.score(block)[0]), np.arange(len(block)), {}
    for key, rows in members(block):
        if key in intercepts and is_scored[rows].any():
            y, weights, offset = Outcomes.of(model, block, places[rows][is_scored[rows]])
            eta = family.link.limited(intercepts[key] + offset)
            mean = family.mean(eta)
            _, score, information = family.terms(y, eta.copy(), weights)
            each = (
                UnitDeviance(family).of_numbers(y + 0.0, mean),
                (y - mean) ** 2,
                score,
                information,
            )
            found[key] = NullLoss(*(float(x @ weights) for x in each))
    return found


def share_explained(sums: MetricSums, null: NullLoss | None, has_offset: bool) -> dict[str, float]:
    """Return the shares of the yardstick's losses that a model removes; NaN if it has none."""
    deviance, squared_error = (null.deviance, null.squared_error) if null else (np.nan, np.nan)
    found = {}
    if not isinstance(sums, RegressionSums):
        if not has_offset:
            sizes = sums.matrix.sum(axis=1)
            deviance = -2 * sizes[sizes > 0] @ np.log(sizes[sizes > 0] / sizes.sum())
        found["deviance_explained"] = 2 * sums.losses.log, deviance
    else:
        if not sums.errors.spread and not has_offset:
            deviance = 0.0  # whatever is left is rounding
        if sums.deviance is not None:
            found["deviance_explained"] = sums.deviance, deviance
        if has_offset:
            found["r_squared_beyond_offset"] = sums.errors.squared_error, squared_error
    return {name: float(1 - own / of) if of > 0 else np.nan for name, (own, of) in found.items()}
