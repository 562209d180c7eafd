"""A model with coefficients: how they give its predictions, and the parts that it may have."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.display import Grid
from betahat.base.levels import Label, positive_index
from betahat.base.soundness import require, require_shapes
from betahat.design import Block, Rows, Scorer, Unseen, training_rows
from betahat.design.expressions import evaluate
from betahat.design.subsets import idle_variables, without_random
from betahat.families.families import Gaussian
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood, Residuals, to_limit
from betahat.families.links import IDENTITY, LOGIT, Link
from betahat.families.loss import Likelihood, Scores, SeparatingDirection
from betahat.results.deviance_check import gives_deviance
from betahat.results.model import Columns, Model, Needs
from betahat.results.parts import MarginalLikelihood, MaximumLikelihood, Part, Parts, refusal
from betahat.results.random_effects import RandomEffects
from betahat.results.smooths import Smooths
from betahat.results.summaries import coefficient_grids, factor_facts
from betahat.solvers.absorb.fixed_effects import FixedEffects
from betahat.solvers.basis import Basis
from betahat.vcov.coefficients import Coefficients
from betahat.vcov.covariance import Covariance
from betahat.vcov.influence import INFLUENCE
from betahat.vcov.wald import Wald, estimates_grid, wald_columns

if TYPE_CHECKING:
    from typing_extensions import TypeIs

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearModel(Model):
    """A model whose predictions come from linear equations in the design's columns.

    As it stands it has one equation and no parts, so it gives estimates and predictions only. A
    model with a probability for each class also defines `mean` and `mean_labels`, and with
    standard errors `mean_gradient` and `row_gradients`.
    """

    coef: Floats  # by equation, then term; NaN if aliased, and not finite if separated
    centred: Floats  # (equations, terms), all finite; see `Coefficients`
    basis: Basis
    limit: SeparatingDirection | None = None  # under separation, in the centred columns
    # A random direction that moves no row short of its limit. What it moves, and `limit` does not,
    # the data leave open. Formats 1 to 4 have none.
    open_direction: SeparatingDirection | None = None
    parts: Parts = field(default_factory=Parts)

    # The parts. Reading one that is absent is refused, in case a verb forgot to require it.

    def has(self, part: Part) -> bool:
        if part == "influence" and self.effects:  # a row's leverage would need theirs
            return False
        if part in ("additive_errors", "normal_errors") and self.parts.family:
            return isinstance(self.family, Gaussian)
        return part == "coefficients" or bool(getattr(self.parts, part, None)) or super().has(part)

    def _present(self, part: Part, value: T | None) -> T:
        if value is None:
            raise refusal("This", self.name, part)
        return value

    @property
    def family(self) -> Family:
        """How the response varies about its mean."""
        return self._present("family", self.parts.family)

    @property
    def wald(self) -> Wald:
        """The uncertainty of `working`."""
        return self._present("wald", self.parts.wald)

    @property
    def mle(self) -> MaximumLikelihood:
        """The maximum of the likelihood."""
        return self._present("mle", self.parts.mle)

    @property
    def deviance(self) -> float:
        """The residual deviance."""
        return self._present("deviance", self.parts.deviance).residual

    @property
    def null_deviance(self) -> float:
        """The deviance with no terms but any intercept and offsets."""
        return self._present("deviance", self.parts.deviance).null

    @property
    def effects(self) -> FixedEffects | None:
        """The estimates for the design's absorbed factors, if it has any."""
        return self.parts.effects

    @property
    def random(self) -> RandomEffects:
        """The estimates for the design's random terms."""
        return self._present("random", self.parts.random)

    @property
    def smooths(self) -> Smooths:
        """The degrees of freedom and tests of the design's smooths."""
        return self._present("smooths", self.parts.smooths)

    @property
    def reml(self) -> MarginalLikelihood:
        """The maximum of the likelihood of variances and penalties."""
        return self._present("reml", self.parts.reml)

    @property
    def population(self) -> Self:
        """The same model with any random effects at zero, so that it reads no column of groups."""
        if not self.parts.random:
            return self
        parts = replace(self.parts, random=None)
        return replace(self, design=without_random(self.design), parts=parts)

    @property
    def skips_zeros(self) -> bool:
        """Whether a zero was chosen by a penalty, so that its term need not be read."""
        return self.has("penalty")

    @cached_property
    def idle(self) -> frozenset[int]:
        """The places of the variables that are only in terms whose coefficients are all zero."""
        return idle_variables(self.design, self.centred) if self.skips_zeros else frozenset()

    def scorer(self, unseen: Unseen = None) -> Scorer:
        return super().scorer(unseen)._replace(idle=self.idle)

    def with_wald(self, wald: Wald | None) -> Self:
        """Return the same model with other standard errors, or none."""
        return replace(self, parts=replace(self.parts, wald=wald))

    def require_sound(self) -> None:
        super().require_sound()
        design, shape = self.design, (len(self.equation_labels) or 1, 0)
        n_equations, n_extra = self.likelihood.shape if self.has("mle") else shape
        self.basis.require_sound(design.width)
        size = n_equations * design.width + n_extra
        require_shapes(self, coef=(size,), centred=(n_equations, design.width))
        rank = n_equations * self.basis.rank + n_extra
        require(self.working.shape == (rank,), "its parameters have the wrong shape")
        if self.parts.wald:
            self.wald.require_sound(rank, size, self.basis.rank)
        require(bool(self.effects) == bool(design.absorbed), "its effects do not match its design")
        require(len(design.absorbed) == 1 or not design.conditional, "it has no one set of strata")
        if self.effects:
            self.effects.require_sound(design, self.limit)
            self.effects.require_sound(design, self.open_direction)
        if own := self.open_direction:
            require(self.limit is not None, "it lacks its direction of separation")
            require_shapes(own, direction=(n_equations, design.width + n_extra))
        require(bool(self.parts.random) == bool(design.random), "it lacks its random effects")
        if self.parts.random:
            self.random.require_sound(design, rank)

    # What follows from the parts.

    @cached_property
    def covariance(self) -> Covariance:
        """The variances of `coef`, and of contrasts."""
        dispersion = self.dispersion
        if self.has("family") and self.has("deviance") and not self.family.estimates_dispersion:
            # Clustered errors do not take it to be one: it scales with weights and responses.
            null = np.nan_to_num(self.null_deviance, posinf=0.0)
            dispersion = max(self.deviance, 1e-3 * null) / self.nobs
        return Covariance(self.wald, self.coefficients, dispersion, self.census.n_rows)

    @property
    def dispersion(self) -> float:
        """The scale of the response's variance; one unless the model estimates it."""
        return self.parts.reml.scale if self.parts.reml else 1.0

    @property
    def effective_df(self) -> float:
        """The degrees of freedom that the coefficients use: fewer than `rank` if smoothed."""
        return self.rank

    @property
    def n_parameters(self) -> int:
        """The number of coefficients, variances and correlations, with any dispersion or θ."""
        family = self.parts.family
        of_family = bool(family and (family.estimates_dispersion or family.estimates_parameter))
        return self.rank + of_family + (self.random.n_parameters if self.parts.random else 0)

    @property
    def df_residual(self) -> float:
        """The number of rows, less the degrees of freedom of coefficients and fixed effects."""
        return self.nobs - self.effective_df - (self.effects.n_parameters if self.effects else 0)

    @property
    def is_least_squares(self) -> bool:
        """Whether it has a deviance that is a sum of squares."""
        return self.parts.deviance is not None and self.parts.deviance.is_squares

    @property
    def is_normal_linear(self) -> bool:
        """Whether the response is normal about the linear predictor itself."""
        return self.has("normal_errors") and self.link is IDENTITY

    def assumptions(self) -> dict[str, object]:
        """Return what nested fits must assume alike, each under its name in the plural."""
        return {"models": self.title, "links": self.link.name, "powers": self.options.get("power")}

    # The coefficients. The members of `Coefficients` that most verbs use are offered here too.

    @cached_property
    def coefficients(self) -> Coefficients:
        """The maps between `coef`, `centred` and `working`."""
        return Coefficients(self.design, self.basis, self.coef, self.centred, self.equation_labels)

    @property
    def terms(self) -> list[str]:
        return self.coefficients.terms

    @property
    def rank(self) -> int:
        return self.coefficients.rank

    @property
    def aliased(self) -> Bools:
        return self.coefficients.aliased

    @property
    def working(self) -> Floats:
        return self.coefficients.working

    @property
    def contrasts(self) -> Floats:
        return self.coefficients.contrasts

    def places(self, columns: Sequence[int]) -> Ints:
        return self.coefficients.places(columns)

    @property
    def equation_labels(self) -> list[Label]:
        """The class that each equation is for, if there are several kinds to tell apart."""
        return []

    @cached_property
    def is_separated(self) -> bool:
        return self.limit is not None or bool(np.isinf(self.coef).any())

    @property
    def open_for_rows(self) -> SeparatingDirection | None:
        """The `open_direction`, unless every row is separated: a tie then has even odds."""
        return self.open_direction if self.effects or self.working.any() else None

    def blank_open(self, block: Block, values: Floats) -> Floats:
        """Set values to NaN, in place, for the rows whose prediction separation leaves open."""
        if self.limit and (own := self.open_for_rows):
            eta = np.abs(self.linear(block)).sum(axis=0)
            values[..., own.moves(self.limit.shifts(own, block), eta)] = np.nan
        return values

    def at_limit(self, eta: Floats, scores: Callable[[SeparatingDirection], Floats]) -> Floats:
        """Make one equation infinite where separated and NaN where left open, in place."""
        if self.limit:
            to_limit(eta, scores(self.limit), self.limit.tolerance)
        if own := self.open_for_rows:
            eta[own.moves(scores(own), eta)] = np.nan
        return eta

    # Predictions.

    @property
    def link(self) -> Link:
        """The scale of the coefficients."""
        return self.parts.family.link if self.parts.family else IDENTITY

    @property
    def ratio(self) -> str | None:
        """What exp(coefficient) is called, if it means anything."""
        return (self.parts.family or self.link).ratio

    @property
    def mean_labels(self) -> list[Label]:
        """The class that each row of `mean` is the probability of; none if there is one row."""
        return []

    @cached_property
    def success(self) -> int | None:
        """The class whose probability η gives, whichever an evaluation takes as positive."""
        if self.mean_labels or not self.has("classes"):
            return None
        named = self.options.get("positive")
        return 1 if self.design.roles.trials else positive_index(self.design.classes, named)

    def linear(self, block: Block, *, keep_ties: bool = False) -> Floats:
        """Return each equation's value as (equations, rows); NaN where it is not determined."""
        values = block.dot(self.centred, keep_ties=keep_ties)
        if block.offset is not None:
            values += block.offset
            if not self.link.vanishes and np.isneginf(block.offset).any():
                for expr in self.design.offsets:  # which refuses the log of zero, as in any term
                    evaluate(expr, block.batch, self.design.state)
        if self.parts.random:
            values += self.random.of_rows(block)
        if self.effects:
            return values + self._effects_of(block, self.effects)
        return self.basis.blank_undetermined(block, values)

    def _effects_of(self, block: Block, effects: FixedEffects) -> Floats:
        return effects.of_rows(block, self.basis.null_vector, self.design.scores_all)

    def undetermined(self, block: Block) -> Bools | None:
        """Mark the rows whose prediction the training data does not determine; None if none."""
        if self.effects:
            return np.isnan(self._effects_of(block, self.effects))
        return self.basis.undetermined(block)

    def eta(self, block: Block, *, keep_ties: bool = False) -> Floats:
        """Return the one linear predictor: infinite where separated, NaN where not determined."""
        (values,) = self.linear(block, keep_ties=keep_ties)
        return self.at_limit(values, lambda along: along.scores(block)[0])

    def row_variances(self, block: Block) -> Floats:
        """Return the variance of the error in each row's `eta`, random effects included."""
        if not self.parts.random:
            return self.covariance.row_variances(block)
        contrasts, known, new = self.random.row_errors(self.basis.apply(block))
        return np.asarray(self.covariance.variances(contrasts) + known + new.sum(axis=0))

    def inverse_link(self, eta: Floats) -> Floats:
        """Turn values on the link's scale into means that any family allows."""
        return self.parts.family.mean(eta) if self.parts.family else self.link.inverse(eta)

    def mean(self, block: Block) -> Floats:
        """Return (means, rows): the expected response, or the probability of each class."""
        return self.inverse_link(self.eta(block))[None]

    def mean_gradient(self, block: Block, weights: Floats) -> Floats:
        """Return (classes, rank): how each probability's weighted sum moves with `working`."""
        raise NotImplementedError

    def row_gradients(self, block: Block) -> Floats:
        """Return (classes, rows, rank): how each probability moves with `working`, row by row."""
        raise NotImplementedError

    def score(self, block: Block) -> Floats:
        if self.success is None:
            return self.mean(block)
        # A ROC curve must see equal rows as tied.
        eta, probabilities = self.eta(block, keep_ties=True), np.empty((2, len(block)))
        with np.errstate(over="ignore"):
            probabilities[self.success] = self.link.inverse(eta)
            probabilities[1 - self.success] = self.link.complement(eta)
        return probabilities.clip(0.0, 1.0) if self.family.is_restricted else probabilities

    def log_odds(self, block: Block) -> Floats | None:
        """See `ClassModel.log_odds`."""
        if self.success is None or self.link is not LOGIT:
            return None
        eta = self.eta(block, keep_ties=True)
        failure, success = np.minimum(-eta, 0.0), np.minimum(eta, 0.0)
        return np.array([failure, success] if self.success else [success, failure])

    # Rows with a response.

    @property
    def likelihood(self) -> Likelihood:
        """What gives each row's loss and score."""
        return self.family_likelihood

    @property
    def family_likelihood(self) -> FamilyLikelihood:
        """The `likelihood` of a model with a family."""
        weight_scale = self.parts.mle.weight_scale if self.parts.mle else 1.0
        return FamilyLikelihood(self.family, self.success, weight_scale)

    def scores(self, block: Block) -> Scores:
        """Return each row's terms of the estimating equations."""
        return self.likelihood.scores(
            self._effects_as_offset(block), self.centred.ravel(), self.limit
        )

    def _effects_as_offset(self, block: Block) -> Block:
        if self.effects:
            offset = self.effects.of_rows(block, self.basis.null_vector)
        elif self.parts.random:
            offset = self.random.of_rows(block)
        else:
            return block
        return replace(block, offset=offset if block.offset is None else offset + block.offset)

    def both_residuals(self, block: Block) -> Residuals:
        """Return deviance and Pearson residuals."""
        likelihood = self.family_likelihood
        if block.weights is None:  # then the scale of the training weights has no bearing
            likelihood = replace(likelihood, weight_scale=1.0)
        return likelihood.residuals(block, self.eta(block), self.limit)

    @property
    def has_deviance_residuals(self) -> bool:
        """Whether `residuals` are those of the deviance, and not the response less its mean."""
        is_plain = self.is_normal_linear if self.parts.reml else self.is_least_squares
        return self.has("family") and not is_plain

    def residuals(self, block: Block) -> Floats:
        if self.has_deviance_residuals:
            return self.both_residuals(block).deviance[None]
        return super().residuals(block)

    def influence(self, block: Block) -> list[Floats]:
        """Return `INFLUENCE` for a block of training rows. A model that offers it defines this."""
        raise refusal("This", self.name, "influence")

    def with_influence(self, rows: Rows) -> "LinearModel":
        """Return the model with any `influence` that takes a pass over its training rows."""
        return self

    def row_columns(self) -> list[Columns]:
        groups = super().row_columns()
        if self.has_deviance_residuals:
            needs: Needs = "response" if self.has_sampling_weights else "weights"
            groups = [
                *(groups if self.has("classes") else []),
                Columns(["fitted"], self.mean),
                Columns(["resid", "pearson_resid"], self.both_residuals, needs),
            ]
        if self.has("influence"):
            groups.append(Columns(INFLUENCE, self.influence, "training"))
        return groups

    def training_rows(self, data: object) -> AbstractContextManager[Rows]:
        kept = self.effects.kept if self.effects else ()
        return training_rows(self, data, kept, self.reproduces)

    def reproduces(self, rows: Rows) -> bool:
        """Whether rows give the fit's deviance, for a fit that lacks checksums."""
        if not self.parts.deviance:
            return True
        rows = rows.map_blocks(self._effects_as_offset)
        return gives_deviance(rows, self.likelihood, self.centred, self.limit, self.parts.deviance)

    # Tables.

    def own_test(self, columns: range) -> tuple[float, int, float, float] | None:
        """Return any test of a term that replaces Wald's: F, its two df, and the p-value."""
        return None

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        if not self.has("wald"):
            return {"term": self.terms, "estimate": self.coef}
        errors, df = self.covariance.std_error, self.covariance.df
        return {"term": self.terms, **wald_columns(self.coef, errors, df, level)}

    def statistics(self) -> dict[str, Any]:
        found = super().statistics()
        if self.effects:
            pruned = self.census.pruned
            found |= {"n_singletons": pruned.n_singletons, "n_separated": pruned.n_separated}
        return found

    def facts(self) -> list[tuple[str, str]]:
        facts = super().facts() + factor_facts(self.design, self.effects)
        if self.has("wald") and not self.wald.is_classical:
            facts.append(("Std. errors", self.wald.errors))
        return facts

    def grids(self) -> list[Grid]:
        if not self.has("wald"):
            return [estimates_grid(self.tidy_columns())]
        random = [self.random.grid(self.design)] if self.parts.random else []
        return [*coefficient_grids(self.tidy_columns(), self.covariance), *random]

    def other_tables(self) -> dict[str, dict[str, Any]]:
        return {"variances": self.random.variance_columns(self.design)} if self.parts.random else {}


def has_coefficients(model: Model | None) -> "TypeIs[LinearModel]":
    """Do as ``model.has("coefficients")``, in a way that type checkers follow."""
    return model is not None and model.has("coefficients")
