"""What models with a table of coefficients share: a linear predictor, its mean and errors."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.display import Grid
from betahat.base.errors import BetahatError, counted, require_flag
from betahat.base.keywords import as_list
from betahat.base.levels import Label, label_text
from betahat.design import Block, Rows, Scorer, Unseen, training_rows
from betahat.design.layout import MAX_COEFFICIENTS
from betahat.families.links import Link
from betahat.families.loss import Likelihood, Limit
from betahat.results.hypotheses import no_such_coefficient
from betahat.results.model import Model
from betahat.results.summaries import baselines, joint_tests
from betahat.solvers.absorb.fixed_effects import FixedEffects
from betahat.solvers.basis import Basis
from betahat.vcov.wald import (
    Wald,
    critical_value,
    estimates_grid,
    exponentiated,
    wald_columns,
    wald_statistic,
)

_MOST_LEVELS_SHOWN = 20  # past this many columns, a summary gives a factor one line
_SLICE = 64  # rows of a matrix that may be too large to write out
_ROWS_JUDGED = 2_048  # at a time, for too few clusters
_ROUNDING = 1e-14  # a clustered variance, as a share of the classical one


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearModel(Model):
    """A model of one linear equation, or of several over the same columns.

    There are three sets of coefficients. `coef` is the user's. `centred` multiplies the columns
    as blocks hold them. `working` multiplies the well-conditioned columns of `basis`, where large
    offsets and near-collinearity cost no digits, so variances are computed there.
    """

    coef: Floats  # by equation, then term; NaN if aliased, and not finite if separated
    centred: Floats  # (equations, terms), all finite
    basis: Basis
    inference: Wald | None  # None where there are estimates but no standard errors
    limit: Limit | None = None  # under separation, in the centred columns
    deviance: float = np.nan
    null_deviance: float = np.nan
    effects: FixedEffects | None = None  # of the design's absorbed factors

    # What each model says of itself.

    @property
    def link(self) -> Link:
        """The scale of the coefficients."""
        raise NotImplementedError

    @property
    def ratio(self) -> str | None:
        """What exp(coefficient) is called, if it means anything."""
        return self.link.ratio

    @property
    def likelihood(self) -> Likelihood:
        """What gives each row's loss and score."""
        raise NotImplementedError

    @property
    def dispersion(self) -> float:
        """What a fall in deviance is divided by to make it chi-squared."""
        return 1.0

    @property
    def tests_by_deviance(self) -> bool:
        """Whether nested fits are compared by their deviances, and not by Wald's test."""
        return self.wald.is_classical and bool(np.isfinite(self.deviance))

    @property
    def misfit(self) -> float:
        """What nested fits are compared by: the deviance, if that means the same in each."""
        return self.deviance

    @property
    def is_least_squares(self) -> bool:
        """Whether the deviance is a sum of squares, so that Wald's parabola is exact."""
        return False

    @property
    def equation_labels(self) -> list[Label]:
        """The class that each equation is for, if there are several kinds to tell apart."""
        return []

    @property
    def terms(self) -> list[str]:
        """The names of `coef`; as ``class/term`` where there are `equation_labels`."""
        names, labels = super().terms, self.equation_labels
        return [f"{label_text(k)}/{name}" for k in labels for name in names] if labels else names

    @property
    def mean_labels(self) -> list[Label]:
        """The class that each row of `mean` is the probability of; none if there is one row."""
        return []

    def assumptions(self) -> dict[str, object]:
        """Return what nested fits must assume alike, each under its name in the plural."""
        return {"models": self.title, "links": self.link.name}

    def mean(self, block: Block) -> Floats:
        """Return (means, rows): the expected response, or the probability of each class."""
        raise NotImplementedError

    def mean_gradient(self, block: Block, weights: Floats) -> Floats:
        """Return (means, rank): how the weighted sum of each `mean` moves with `working`."""
        raise NotImplementedError

    # The three sets of coefficients.

    @property
    def rank(self) -> int:
        """The number of coefficients that are not aliased."""
        return self.basis.rank * len(self.centred)

    @property
    def n_effects(self) -> int:
        """The degrees of freedom that absorbed fixed effects take."""
        return self.effects.n_parameters if self.effects else 0

    @property
    def df_residual(self) -> float:
        """The number of rows less the number of coefficients and fixed effects estimated."""
        return self.nobs - self.rank - self.n_effects

    @property
    def aliased(self) -> Bools:
        """Which of `coef` belong to columns that earlier ones explain."""
        aliased = np.zeros(len(self.coef), bool)
        aliased[self.places(np.flatnonzero(self.basis.aliased).tolist())] = True
        return aliased

    @property
    def working(self) -> Floats:
        """The parameters that `wald` describes."""
        return self.basis.to_working(self.centred).ravel()

    @property
    def working_limit(self) -> Limit | None:
        """The direction of any separation, in the working columns."""
        if self.limit is None or self.effects:  # whose working rows are not separated
            return None
        coef, extra = np.hsplit(self.limit.direction, [self.design.width])
        return Limit(np.hstack([self.basis.to_working(coef), extra]), self.limit.tolerance)

    def to_coef(self, working: Floats) -> Floats:
        """Turn rows like `working` into rows like `coef`."""
        stacked = working.reshape(len(working) * len(self.centred), self.basis.rank)
        return self.basis.to_design(stacked, self.design).reshape(len(working), len(self.coef))

    @cached_property
    def contrasts(self) -> Floats:
        """Each of `coef` as a row of multiples of `working`."""
        self.require_inference()  # a model without it may have far too many
        return self.to_coef(np.eye(self.rank)).T

    def _in_slices(self) -> Iterator[tuple[Floats, Floats]]:
        """Yield a few of the working parameters' unit vectors, as rows, and their `to_coef`."""
        for start in range(0, max(self.rank, 1), _SLICE):
            units = np.eye(min(_SLICE, self.rank - start), self.rank, start)
            yield units, self.to_coef(units)

    def contrasts_of(self, places: Ints) -> Floats:
        """Return some rows of `contrasts`, without writing out the rest."""
        return np.vstack([coef[:, places] for _, coef in self._in_slices()]).T

    def places(self, columns: Sequence[int]) -> Ints:
        """Return where some of the design's columns are in `coef`, over all equations."""
        starts = np.arange(len(self.centred)) * self.design.width
        return np.add.outer(starts, np.array(columns, np.intp)).ravel()

    def find(self, names: str | Sequence[str]) -> Ints:
        """Return where the named coefficients are in `coef`, or refuse."""
        known = {name: place for place, name in enumerate(self.terms)}
        wanted = as_list(names, "terms", MAX_COEFFICIENTS)
        for name in wanted:
            if not isinstance(name, str) or name not in known:
                raise no_such_coefficient(name, known)
        return np.array([known[name] for name in wanted], np.intp)

    @property
    def is_separated(self) -> bool:
        return self.limit is not None or bool(np.isinf(self.coef).any())

    @property
    def separated_terms(self) -> list[str]:
        """The names of the coefficients that separation leaves without a finite estimate."""
        terms = self.terms
        return [terms[place] for place in np.flatnonzero(~np.isfinite(self.coef) & ~self.aliased)]

    # Wald inference.

    def require_inference(self) -> None:
        """Refuse a model that has no standard errors."""
        if self.inference is None:
            raise BetahatError(
                f"{self.name} gives estimates without standard errors, so it has no tests or "
                "intervals. Judge it by cross-validation."
            )

    @property
    def wald(self) -> Wald:
        """The uncertainty of `working`. Asking a model that has none is refused."""
        self.require_inference()
        assert self.inference is not None
        return self.inference

    @property
    def has_hac_errors(self) -> bool:
        """Whether the standard errors allow for correlation between neighbouring rows."""
        return self.options.get("vcov") == "HAC"

    @cached_property
    def vcov(self) -> Floats:
        """The covariance matrix of `coef`; NaN for those that are not finite or have no test."""
        vcov = self.to_coef(self.to_coef(self.wald.covariance).T)
        vcov[self._lack_errors] = vcov[:, self._lack_errors] = np.nan
        return vcov

    @property
    def _lack_errors(self) -> Bools:
        lost = ~np.isfinite(self.coef)
        lost[list(self.wald.untestable)] = True
        return lost

    @property
    def std_error(self) -> Floats:
        """The standard errors of `coef`."""
        return np.sqrt(np.abs(self._vcov_diagonal))

    @cached_property
    def _vcov_diagonal(self) -> Floats:
        if not (covariance := self.wald.compact).levels:
            return self.vcov.diagonal()
        variances = sum(
            np.einsum("ij,ij->j", coef, self.to_coef((covariance @ units.T).T))
            for units, coef in self._in_slices()
        )
        return np.where(self._lack_errors, np.nan, variances)

    @property
    def has_levels_apart(self) -> bool:
        """Whether this is one plain equation whose covariance holds a large factor compactly."""
        return self.wald.inverse.levels is not None and self.terms == self.design.names

    def rise_without(self, places: Ints) -> float | None:
        """Return what holding most of `coef` at zero adds to the deviance, by Wald's parabola.

        This regresses on the few coefficients that are left. It is None if those are not few.
        """
        left = np.setdiff1d(np.flatnonzero(~self.aliased), places)
        if not self.has_levels_apart or len(left) > len(places):
            return None
        units = np.equal.outer(left, np.arange(self.design.width)).astype(np.float64)
        free = self.basis.to_working(self.design.to_centred(units))
        whitened = self.wald.inverse.whiten(np.vstack([free, self.working]).T)
        return float(linalg.qr(whitened, mode="economic")[1][-1, -1] ** 2)

    def joint_chi_squared(self, places: Ints) -> float:
        """Return Wald's statistic that some of `coef` are zero; NaN if there is no test."""
        wald = self.wald
        lost = self._lack_errors if wald.shares is None else ~np.isfinite(self.coef)
        if lost[places].any() or not wald.scale > 0:
            return np.nan
        if wald.shares is not None:  # a coefficient with no test of its own may have a part in this
            contrasts = self.contrasts_of(places)
            if self.is_untestable_jointly(contrasts):
                return np.nan
            return wald_statistic(self.coef[places], contrasts @ wald.covariance @ contrasts.T)
        if wald.sandwich is None and (rise := self.rise_without(places)) is not None:
            return rise / wald.scale
        if not wald.compact.levels:
            return wald_statistic(self.coef[places], self.vcov[np.ix_(places, places)])
        contrasts = self.contrasts_of(places)
        return wald_statistic(self.coef[places], contrasts @ (wald.compact @ contrasts.T))

    def variances(self, contrasts: Floats) -> Floats:
        """Return the variance of each row of `contrasts @ working`; NaN where there is no test."""
        variances = np.abs(np.einsum("ji,ij->i", self.wald.compact @ contrasts.T, contrasts))
        return np.where(self.is_untestable(contrasts), np.nan, variances)

    def is_untestable(self, contrasts: Floats) -> Bools:
        """Mark the rows of `contrasts` whose clustered errors rest on too few clusters."""
        wald, lost = self.wald, np.zeros(len(contrasts), bool)
        if wald.shares is None and wald.untestable:
            return np.asarray(_quadratic(contrasts, self._untestable_excess) > 0)
        for shares in wald.shares or ():
            lost |= shares.too_few(self._by_equation(contrasts))
        if wald.untestable:
            lost |= self.is_cancelled(contrasts)
        return lost

    def is_untestable_jointly(self, contrasts: Floats) -> bool:
        """Whether too few clusters rule out one test of all the rows of `contrasts`.

        Only their span is judged, since the rows themselves change with the coding of factors.
        """
        wald = self.wald
        if wald.shares is None or len(contrasts) < 2:
            return bool(self.is_untestable(contrasts).any())
        by_equation = self._by_equation(contrasts)
        if any(own.too_few_jointly(by_equation, wald.df + 1) for own in wald.shares):
            return True
        if not wald.is_finite:
            return False
        scales = np.sqrt(wald.inverse.diagonal())
        scales = np.where(scales > 0, scales, 1.0)
        axes = np.linalg.qr((contrasts * scales).T)[0] / scales[:, None]
        return bool(np.linalg.eigvalsh(axes.T @ self._above_rounding() @ axes)[0] < 0)

    def is_cancelled(self, contrasts: Floats) -> Bools:
        """Mark the rows of `contrasts` whose scores add up to zero within every cluster."""
        return np.asarray(_quadratic(contrasts, self._above_rounding()) < 0)

    def _above_rounding(self) -> Floats:
        wald = self.wald
        return wald.covariance - _ROUNDING * (self.dispersion or 1.0) * wald.inverse_information

    def _by_equation(self, contrasts: Floats) -> Floats:
        shape = len(self.centred), self.basis.rank  # without any cutpoints
        return contrasts[:, : shape[0] * shape[1]].reshape(len(contrasts), *shape)

    @cached_property
    def _untestable_excess(self) -> Floats:
        """A quadratic form: positive where untestable coefficients give over half the variance.

        It stands in where the clusters' own shares are not known.
        """
        estimated, inverse = np.flatnonzero(~self.aliased), self.wald.inverse_information
        own = np.isin(estimated, self.wald.untestable)
        contrasts = self.contrasts[estimated]
        projection = np.linalg.solve(contrasts, np.eye(self.rank)[:, own]) @ contrasts[own]
        return np.asarray(projection @ inverse @ projection.T - inverse / 2)

    # Predictions.

    def training_rows(self, data: object) -> AbstractContextManager[Rows]:
        kept = self.effects.kept if self.effects else ()
        return training_rows(self, data, kept, self.reproduces)

    def reproduces(self, rows: Rows) -> bool:
        """Whether rows give the fit's deviance, for model files from before checksums."""
        if not np.isfinite(self.deviance):
            return True
        likelihood, coef, limit = self.likelihood, self.centred.ravel(), self.limit
        effects, null_vector = self.effects, self.basis.null_vector

        def sums(block: Block) -> tuple[float, Floats]:
            if effects:
                offset = effects.of_rows(block, null_vector)
                block = replace(
                    block, offset=offset + (0 if block.offset is None else block.offset)
                )
            loss = likelihood.derivatives(block, coef, limit, False).loss
            return loss, block.tdot(block.dense[0] if block.mass is None else block.mass)

        loss, columns = rows.reserve(3 * len(self.centred)).reduce(sums)
        # Interactions are not centred, so a large offset in one cancels in the linear predictor.
        cancelled = float(np.abs(self.centred).sum(axis=0) @ np.abs(columns))
        rounding = 1e-6 * max(self.deviance, self.null_deviance) + 1e-15 * cancelled
        return abs(2 * loss - self.deviance) <= rounding

    def _effects_of(self, block: Block, effects: FixedEffects) -> Floats:
        return effects.of_rows(block, self.basis.null_vector, self.design.scores_all)

    def undetermined(self, block: Block) -> Bools | None:
        """Mark the rows whose prediction the training data does not determine; None if none."""
        if self.effects:
            return np.isnan(self._effects_of(block, self.effects))
        return self.basis.undetermined(block)

    def linear(self, block: Block, *, keep_ties: bool = False) -> Floats:
        """Return each equation's value as (equations, rows); NaN where it is not determined."""
        values = block.dot(self.centred, keep_ties=keep_ties)
        if block.offset is not None:
            values += block.offset
        if self.effects:
            return values + self._effects_of(block, self.effects)
        return self.basis.blank_undetermined(block, values)

    def linear_variance(self, block: Block) -> Floats:
        """Return the variance of one equation's value in each row."""
        self.design.require_no_effects("An interval for a prediction")
        working = self.basis.apply(block)
        variance = np.maximum(working.quadratic(self.wald.covariance), 0.0)
        if self.wald.untestable or self.wald.shares:
            for start in range(0, len(block), _ROWS_JUDGED):
                some = np.arange(start, min(start + _ROWS_JUDGED, len(block)))
                variance[some[self.is_untestable(working.toarray(some))]] = np.nan
        return variance

    def bounds(self, block: Block, multiple: float) -> Floats:
        """Return the mean, and an interval of `multiple` standard errors, as (3, rows)."""
        raise NotImplementedError

    def intervals(self, data: object, kind: str | None, level: float, unseen: Unseen) -> Floats:
        self.require_inference()
        self.design.require_no_effects("predict_interval")
        if self.mean_labels:
            return super().intervals(data, kind, level, unseen)
        if kind == "prediction":
            raise BetahatError(
                f"A prediction interval needs normal errors, which {self.name} does not assume. "
                "Use kind='confidence' for the uncertainty of the prediction itself."
            )
        multiple = critical_value(level, self.wald.df)
        return Scorer(self.design, lambda block: self.bounds(block, multiple), 3, unseen).run(data)

    # Tables.

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        if self.inference is None:
            return {"term": self.terms, "estimate": self.coef}
        return {"term": self.terms, **wald_columns(self.coef, self.std_error, self.wald.df, level)}

    def as_ratios(self, columns: dict[str, Any], exponentiate: bool) -> dict[str, Any]:
        """Exponentiate a table's estimates if asked to, refusing where that gives no ratio."""
        require_flag("exponentiate", exponentiate)
        if exponentiate and self.ratio is None:
            raise BetahatError(
                f"exp(coefficient) is no ratio under the {self.link.name} link of this "
                f"{self.name}. Leave exponentiate out, or use a log or logit link."
            )
        return exponentiated(columns) if exponentiate else columns

    def statistics(self) -> dict[str, Any]:
        found = super().statistics()
        if self.effects:
            pruned = self.census.pruned
            found |= {"n_singletons": pruned.n_singletons, "n_separated": pruned.n_separated}
        return found

    def facts(self) -> list[tuple[str, str]]:
        design = self.design
        facts = super().facts()
        if self.effects:
            sizes = zip(design.absorbed, self.effects.n_levels, strict=True)
            levels = (f"{factor.name} ({counted(size, 'level')})" for factor, size in sizes)
            facts.append(("Fixed effects", ", ".join(levels)))
        if named := baselines(design):
            facts.append(("Baselines", ", ".join(named)))
        if self.inference and not self.wald.is_classical:
            facts.append(("Std. errors", self.wald.errors))
        return facts

    def grids(self) -> list[Grid]:
        columns = self.tidy_columns()
        if self.inference is None:
            return [estimates_grid(columns)]
        large = {
            item.name: self.places(item.columns)
            for item in self.design.layout.terms
            if any(item.n_levels + item.n_summed) and len(item.columns) > _MOST_LEVELS_SHOWN
        }
        if not large:
            return [estimates_grid(columns, self.wald.df)]
        shown = np.delete(np.arange(len(self.coef)), np.concatenate(list(large.values())))
        rest = {name: [values[j] for j in shown] for name, values in columns.items()}
        grids = [estimates_grid(rest, self.wald.df)] if len(shown) else []
        estimated = {name: places[~self.aliased[places]] for name, places in large.items()}
        return [*grids, joint_tests(estimated, self.joint_chi_squared, self.wald)]


def _quadratic(contrasts: Floats, matrix: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", contrasts @ matrix, contrasts))


def information_criteria(log_likelihood: float, size: int, nobs: float) -> dict[str, float]:
    """Return the log likelihood, AIC and BIC of a model with `size` parameters."""
    return {
        "log_likelihood": log_likelihood,
        "aic": 2 * size - 2 * log_likelihood,
        "bic": float(np.log(nobs)) * size - 2 * log_likelihood,
    }
