"""The random effects of a model: their covariances, their estimates, and what they add to a row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.base.display import Grid, frame, number
from betahat.base.soundness import require, require_shapes
from betahat.design import Block, Encoding
from betahat.design.groups import Grouping
from betahat.solvers.absorb.fixed_effects import level_names
from betahat.solvers.reml.joint_errors import JointErrors
from betahat.sources import Batch

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False)
class TermEffects:
    """One random term, such as (x | g), which gives each level k effects."""

    covariance: Floats  # (k, k), of the distribution that they are drawn from
    estimates: Floats  # (k, levels): their conditional modes
    std_errors: Floats  # (k, levels): of the estimates, given the fixed effects
    sensitivities: Floats  # (k, rank, levels): how estimates move with the working coefficients

    @property
    def std_devs(self) -> Floats:
        """The standard deviation of each effect among levels."""
        return np.sqrt(self.covariance.diagonal())

    @property
    def correlations(self) -> Floats:
        """The effects' correlations; NaN for one that does not vary."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray((self.covariance / np.outer(*[self.std_devs] * 2)).clip(-1, 1))


class RowErrors(NamedTuple):
    """The independent parts of the error in some rows' linear predictors."""

    contrasts: Floats  # (rows, rank): what multiplies the error of the working coefficients
    known: Floats  # the variance from estimating the effects of known levels
    new: Floats  # (terms, rows): that of the effects of new levels


@dataclass(frozen=True, eq=False)
class RandomEffects:
    """The estimates for each of a design's random terms, in its order."""

    terms: tuple[TermEffects, ...]
    joint: JointErrors
    sigma: float | None = None  # the root of the dispersion, where the family has one
    # Minus twice the log likelihood of the fit by maximum likelihood, by which fits are compared.
    ml_criterion: float = np.nan

    @property
    def n_parameters(self) -> int:
        """The number of variances and correlations."""
        return sum(len(own.covariance) * (len(own.covariance) + 1) // 2 for own in self.terms)

    def require_sound(self, design: Encoding, rank: int) -> None:
        """Check those read from a model file, given the number of working coefficients."""
        require(len(self.terms) == len(design.random), "its random effects do not match its design")
        for own, term in zip(self.terms, design.random, strict=True):
            k, n = len(design.effect_names(term)), len(term.grouping)
            require_shapes(own, covariance=(k, k), estimates=(k, n))
            require_shapes(own, std_errors=(k, n), sensitivities=(k, rank, n))
        self.joint.require_sound([own.estimates.shape for own in self.terms])

    def _in_rows(self, block: Block) -> Iterator[tuple[TermEffects, Ints, Floats]]:
        """Yield each term with the rows' levels, and the (k, rows) values that it multiplies."""
        groups = (own for own in block.groups if own.kind == "random")
        for term, (_, codes, slopes) in zip(self.terms, groups, strict=True):
            values = np.ones((len(term.covariance), len(block)))
            if slopes is not None:
                values[len(values) - len(slopes) :] = slopes
            yield term, codes, values

    def of_rows(self, block: Block) -> Floats:
        """Return what the effects add to each row's linear predictor. A new level adds nothing."""
        added = np.zeros(len(block))
        for term, codes, values in self._in_rows(block):
            added += (term.estimates.take(codes, axis=1) * values).sum(axis=0) * (codes >= 0)
        return added

    def row_errors(self, working: Block) -> RowErrors:
        """Split up the errors of prediction, for a block in the working columns."""
        contrasts = working.toarray().T
        for term, codes, values in self._in_rows(working):
            moves = term.sensitivities.take(codes, axis=2)
            contrasts += np.einsum("kn,kpn->pn", values * (codes >= 0), moves)
        return RowErrors(contrasts.T, self.joint.variances(working), self.joint.spreads(working))

    def variance_columns(self, design: Encoding) -> dict[str, list[Any]]:
        """Return the columns of `variances`. Correlations are with a term's earlier effects."""
        rows: list[tuple[str, str | None, float, list[float]]] = [
            (term.grouping.name, name, float(own.std_devs[j]), own.correlations[j, :j].tolist())
            for own, term in zip(self.terms, design.random, strict=True)
            for j, name in enumerate(design.effect_names(term))
        ]
        if self.sigma is not None:
            rows.append(("Residual", None, self.sigma, []))
        names = ("group", "term", "std_dev", "correlations")
        return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))

    def grid(self, design: Encoding) -> Grid:
        """Show `variance_columns` in a summary."""
        columns = self.variance_columns(design)
        texts = [" ".join(number(x, 3) for x in own) for own in columns.pop("correlations")]
        return Grid(columns | ({"correlations": texts} if any(texts) else {}), "Random effects")

    def effect_columns(self, design: Encoding) -> dict[str, "pl.Series"]:
        """Return the columns of `random_effects`."""
        import polars as pl

        frames = []
        for own, term in zip(self.terms, design.random, strict=True):
            levels = level_names(term.grouping)
            for j, name in enumerate(design.effect_names(term)):
                values = frame({"estimate": own.estimates[j], "std_error": own.std_errors[j]})
                labels: dict[str, Any] = {
                    "group": pl.lit(term.grouping.name),
                    "level": levels,
                    "term": pl.lit(name),
                }
                frames.append(values.with_columns(**labels).select(*labels, *values.columns))
        return pl.concat(frames).to_dict()


class _NewLevel(Grouping):
    """Puts every row in a level that was never seen, and so reads no column."""

    def codes(self, batch: Batch) -> Ints:
        return np.full(len(batch), -1)


def in_new_levels(design: Encoding) -> Encoding:
    """Return a design that takes every row to be in a new level of each random term."""
    groups = tuple(replace(term, grouping=_NewLevel(())) for term in design.random)
    return replace(design, groups=groups)
