"""The bootstrap, with each resample given as counts of the original rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from betahat import engine
from betahat.base import limits
from betahat.base.arrays import Bools, Floats
from betahat.base.display import Displayed, Summary, frame
from betahat.base.errors import (
    BetahatError,
    DataError,
    LimitError,
    collecting_warnings,
    counted,
    listing,
    require_count,
    require_share,
    warn,
)
from betahat.base.keywords import checks_keywords
from betahat.base.progress import track
from betahat.design import Roles, Rows
from betahat.design.roles import amount
from betahat.linalg.cholesky import orthogonalize
from betahat.models import registry, specs
from betahat.resampling.seeds import Rng, label_keys, poisson, seed_of, uniforms
from betahat.results.back_transform import smeared_on
from betahat.results.fit import Fit, as_fit, model_of
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import Model, has_classes
from betahat.results.overdispersion import other_caveats
from betahat.sources import Batch
from betahat.vcov.wald import estimates_grid

if TYPE_CHECKING:
    import polars as pl

Statistic: TypeAlias = Callable[[Any], object]

_DRAWN = " times drawn"


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Displayed):
    """A fit's coefficients, or another statistic of it, over many resamples; see `bootstrap`."""

    fit: Fit
    estimates: Floats  # (replicates, values); NaN if undetermined, infinite if separated
    n_failed: int  # replicates that could not be fitted at all
    n_incomplete: int  # others that lost a value which the fit has
    notes: tuple[str, ...]
    observed: Mapping[str, Any]  # the columns that name each value, and the fit's own `estimate`

    def tidy(self, level: float = 0.95) -> "pl.DataFrame":
        """Return each value's `bias`, `std_error` and percentile interval at `level`.

        `n_finite` counts the replicates behind the bias and standard error. Intervals count
        infinite estimates too.
        """
        return frame(self._columns(level))

    def summary(self) -> Summary:
        cluster = self.fit._model.design.roles.cluster
        facts = [
            ("Replicates", f"{len(self.estimates):,}"),
            ("Resampled", f"clusters of {cluster}" if cluster else "rows"),
        ]
        grid = estimates_grid(self._columns(0.95))
        return Summary(f"Bootstrap: {self.fit.formula}", facts, [grid], notes=self.notes)

    def _columns(self, level: float) -> dict[str, Any]:
        require_share("level", level)
        described = [_describe(values, (1 - level) / 2) for values in self.estimates.T]
        mean, std_error, low, high = np.reshape(described, (-1, 4)).T
        own = self.observed
        return {
            **own,
            "bias": mean - own["estimate"],
            "std_error": std_error,
            "conf_low": low,
            "conf_high": high,
            "n_finite": np.isfinite(self.estimates).sum(axis=0),
        }


@checks_keywords
def bootstrap(
    fit: Fit,
    data: object,
    *,
    statistic: Statistic | None = None,
    replicates: int = 1000,
    rng: Rng = 0,
) -> Bootstrap:
    """Estimate the spread of a fit's coefficients, or any statistic, by refitting resampled rows.

    Each row is drawn a Poisson number of times, once on average, so rows stream from any source.
    A fit with `cluster` is resampled by whole clusters. Levels, knots and scalings stay as the
    fit learned them, so that a coefficient means the same in every replicate.

    Parameters
    ----------
    fit
        Any fit with standard errors; with `statistic`, others too, such as `lda` or `lasso`.
    data : frame, dict, path or source
        The rows it was fitted on.
    statistic : function, optional
        Given a fit, returns a number, an array, or a dict of those. A penalty or k that was
        chosen by cross-validation is held at its value.
    replicates : int
    rng : int or numpy.random.Generator

    Returns
    -------
    Bootstrap
        With `tidy(level)`, `estimates`, `n_failed` and `n_incomplete`.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.ols("mpg ~ horsepower", "example:auto")
    >>> bh.bootstrap(fit, "example:auto", replicates=200).estimates.shape
    (200, 2)
    >>> r_squared = bh.bootstrap(fit, "example:auto", statistic=lambda fit: fit.r_squared)
    >>> round(r_squared.tidy()["estimate"][0], 3)
    0.606
    """
    require_count("replicates", replicates, 2)
    model, observed, estimate = (
        _coefficients(fit) if statistic is None else _statistic(fit, statistic)
    )
    own = np.asarray(observed["estimate"], np.float64)
    if int(replicates) * max(len(own), 10) > limits.BOOTSTRAP_ESTIMATES:
        raise LimitError(
            f"{replicates:,} replicates are past the limit of {limits.BOOTSTRAP_ESTIMATES:,} "
            "estimates. Ask for fewer; a few thousand settle an interval."
        )
    seeds = np.random.default_rng(seed_of(rng)).integers(2**63, size=replicates)
    estimates = np.full((replicates, len(own)), np.nan)
    failed, reasons = np.zeros(replicates, bool), Counter[str]()
    with model.training_rows(data) as rows, engine.single_threaded_blas():
        if statistic is not None:
            _require_reproduced(model, rows, own, estimate)
        for index in track(range(replicates), replicates, "Resampling"):
            try:
                with collecting_warnings():
                    estimates[index] = estimate(_resample(rows, int(seeds[index])))
            except BetahatError as error:
                failed[index] = True
                reasons[str(error)] += 1
    notes = []
    if reasons:
        notes.append(
            f"{failed.sum():,} of {replicates:,} replicates could not be fitted and are left out. "
            f"The commonest reason: {reasons.most_common(1)[0][0]}"
        )
    if failed.all():
        raise DataError(notes[0])
    lost = ~np.isfinite(estimates[~failed]) & np.isfinite(own)
    if n_incomplete := int(lost.any(axis=1).sum()):
        terms = observed["term"]
        names = dict.fromkeys(terms[index] for index in np.flatnonzero(lost.any(axis=0)))
        notes.append(
            f"{counted(n_incomplete, 'replicate')} of {replicates:,} had no finite estimate for "
            f"some of {listing(names)}, as when a rare level is not drawn or classes are "
            "separated. Those standard errors leave such replicates out, and may be too small."
        )
    warn(*notes)
    notes = [*other_caveats(model), *_tuning_notes(model), *notes]
    return Bootstrap(fit, estimates, int(failed.sum()), n_incomplete, tuple(notes), observed)


# A model, the columns that describe what is bootstrapped, and what computes that from a resample.
_Target: TypeAlias = tuple[Model, dict[str, Any], Callable[[Rows], Floats]]


def _coefficients(fit: Fit) -> _Target:
    way_out = "Say what to bootstrap with statistic=, a function of the fit."

    # Replicates of a shrunken estimate, which has no standard errors, do not cover the truth.
    model = linear_model_of(fit, "bootstrap", "wald", absorbed=True, way_out=way_out)
    _require_resamplable(model)
    own = model.tidy_columns()
    observed = {name: own[name] for name in own if name in ("class", "term", "estimate")}
    return model, observed, partial(_estimate, model)


def _statistic(fit: Fit, statistic: Statistic) -> _Target:
    model = model_of(fit, "bootstrap")
    if not callable(statistic):
        raise BetahatError("statistic must be a function of a fit, such as lambda fit: fit.sigma.")
    _require_resamplable(model)
    observed = dict(_named_values(statistic(fit)))
    if not observed:
        raise BetahatError("The statistic returned no numbers. Return at least one.")

    def estimate(rows: Rows) -> Floats:
        values = dict(_named_values(statistic(as_fit(_refit_whole(model, rows)))))
        if values.keys() != observed.keys():
            raise DataError("The statistic has other names or another shape than for the fit.")
        return np.array([values[name] for name in observed])

    return model, {"term": list(observed), "estimate": np.array([*observed.values()])}, estimate


def _named_values(found: object, name: str = "statistic") -> Iterator[tuple[str, float]]:
    """Name each number that a statistic returned: by its key, and its place in any array."""
    if isinstance(found, Mapping):
        for key, value in found.items():
            yield from _named_values(value, str(key) if name == "statistic" else f"{name}.{key}")
        return
    try:
        values = np.asarray(found)
        if found is None or values.dtype.kind not in "biufO":
            raise TypeError
        values = values.astype(np.float64)
    except (TypeError, ValueError):
        raise BetahatError(
            "The statistic must return a number, an array of numbers or a dict of those, but gave "
            f"a {type(found).__name__} that is none of them."
        ) from None
    for place, value in np.ndenumerate(values):
        yield f"{name}{list(place) if place else ''}", float(value)


def _refit_whole(model: Model, rows: Rows) -> Model:
    """Fit a resample, with what the model was given or learned after its own estimates."""
    spec = specs.spec_of(model)
    again = specs.refit(replace(spec, options={**spec.options, **_held(model)}), rows)
    if has_coefficients(model) and has_coefficients(again) and again.basis.rank < model.basis.rank:
        aliased = again.basis.aliased
        if (_confounded(model, rows, aliased) & ~aliased).any():
            raise DataError("Some coefficients changed meaning, as when a baseline is not drawn.")
    if has_classes(model) and has_classes(again):
        again = replace(again, event=model.event, threshold=model.threshold)
    again = smeared_on(again, rows) if model.smearing else again
    # The data that the statistic gives it has no column of draws.
    return replace(again, design=replace(again.design, roles=model.design.roles.for_estimates()))


def _held(model: Model) -> dict[str, Any]:
    """Return the penalty or k to refit with, as copies of a row in two folds would mislead."""
    if not model.has("tuning"):
        return {}
    tuning = registry.entry(model.name).tuning
    assert tuning
    return {tuning.name: model.statistics()[tuning.name]}


def _tuning_notes(model: Model) -> list[str]:
    notes = [
        f"Every replicate has {name} = {value:.4g}, so the spread leaves out any choice of it."
        for name, value in _held(model).items()
    ]
    if model.has("penalty"):
        notes.append(
            "A penalty shrinks estimates. These intervals show how the shrunken statistic varies, "
            "and need not cover the true value."
        )
    return notes


def _require_reproduced(
    model: Model, rows: Rows, observed: Floats, estimate: Callable[[Rows], Floats]
) -> None:
    """Refuse a statistic that reads robust or clustered errors, which replicates do not have."""
    if not (has_coefficients(model) and model.has("wald")) or model.wald.sandwich is None:
        return
    with collecting_warnings():
        plain = estimate(rows)
    if not np.allclose(plain, observed, 1e-5, 1e-12, equal_nan=True):
        raise BetahatError(
            "The statistic depends on the fit's robust or clustered standard errors, and "
            "replicates are fitted without them. Compute it from the estimates or predictions."
        )


def _require_resamplable(model: Model) -> None:
    if model.has("random") or model.has("smooths"):
        raise BetahatError(
            "bootstrap cannot take random effects or smooths: a row drawn twice would pass for "
            "signal, and distort their variances. Use the fit's own intervals, or bootstrap a fit "
            "with cluster= and ns() in their place."
        )
    if model.design.roles.strata:
        raise BetahatError(
            "bootstrap does not draw within strata, so it would misstate this survey's errors. Use "
            "the fit's own, which follow the design."
        )
    if has_coefficients(model) and model.has("wald") and model.wald.lags:
        raise BetahatError(
            "bootstrap draws rows one by one, which loses the serial correlation that HAC errors "
            "allow for. Use the fit's own, or refit with cluster= on long spans of time."
        )
    clusters = model.design.roles.clusters
    if len(clusters) > 1:
        raise BetahatError(
            f"bootstrap draws whole clusters of one column, and this fit has {listing(clusters)}. "
            "Use its own errors, or refit with one."
        )
    if model.has("effects") and not clusters:
        raise BetahatError(
            "bootstrap would break up the levels of the fixed effects by drawing single rows, "
            "which overstates the errors. Refit with cluster=, to draw whole units."
        )


def _describe(values: Floats, tail: float) -> list[float]:
    """Return the mean, the standard deviation and two percentiles."""
    finite, ranked = values[np.isfinite(values)], np.sort(values[~np.isnan(values)])
    moments = [finite.mean(), finite.std(ddof=1)] if len(finite) > 1 else [np.nan] * 2
    if len(ranked) < 2:
        return [*moments, np.nan, np.nan]
    # Order statistics, since there is no interpolating towards an infinite estimate.
    depth = max(int((len(ranked) + 1) * tail + 1e-9), 1)
    return [*moments, ranked[depth - 1], ranked[-depth]]


def _resample(rows: Rows, seed: int) -> Rows:
    """Count each row as often as this replicate draws it."""
    design = rows.design
    # To a conditional likelihood, a stratum drawn twice is two strata, not one of twice the size.
    role = "weights" if design.conditional else "counts"
    draw = partial(_draws, design.roles, getattr(design.roles, role), seed)
    table = rows.table.with_numbers(_DRAWN, draw)
    table = table.where(lambda batch: np.asarray(batch.columns[_DRAWN]) > 0)
    drawn: dict[str, Any] = {role: _DRAWN}
    design = replace(design, roles=replace(design.roles, cluster=None, **drawn))
    resample = replace(rows, design=design, table=table, notes=()).cached().recounted()
    if not all(resample.census.class_totals):
        raise DataError("The resample lacks a class. More rows would help.")
    return resample


def _draws(roles: Roles, copies: str | None, seed: int, batch: Batch) -> Floats:
    counts = amount(batch, copies)
    if not roles.cluster:
        return poisson(uniforms(batch.row_numbers(), seed), counts)
    keys, places = label_keys(batch.columns[roles.cluster])
    draws = poisson(uniforms(keys, seed))[places]
    return draws if counts is None else draws * counts


def _estimate(model: LinearModel, rows: Rows) -> Floats:
    again = specs.refit(specs.spec_of(model), rows)
    assert has_coefficients(again)
    if again.basis.rank == model.basis.rank:
        return again.coef
    confounded = np.flatnonzero(_confounded(model, rows, again.basis.aliased))
    coef = again.coef.copy()
    coef[model.places(confounded.tolist())] = np.nan
    return coef


def _confounded(model: LinearModel, rows: Rows, aliased: Bools) -> Bools:
    """Mark the columns in dependencies that only this resample has.

    Their coefficients change meaning, as a factor's all do when its baseline is not drawn.
    """
    design, kept = model.design, model.basis.kept
    gram = rows.reduce(lambda block: block.gram(block.total_weight)).matrix()
    # With the newly aliased columns last, their residuals are the dependencies.
    order = kept[np.argsort(aliased[kept], kind="stable")]
    n_new = int(aliased[kept].sum())
    dependencies = np.zeros((n_new, design.width))
    residuals = orthogonalize(gram[np.ix_(order, order)], n_new).combinations
    dependencies[:, order] = residuals[:, len(order) - n_new :].T
    parts = np.abs(design.uncentre(dependencies)) * np.sqrt(gram.diagonal())
    return np.asarray(aliased | (parts > 1e-6 * parts.max(axis=1, keepdims=True)).any(axis=0))
