"""Two-stage least squares, from one factorisation of all the columns.

The columns are the exogenous ones, the instruments, the endogenous ones and the response, in that
order. Orthogonalising them gives axes, along which the second stage and every regression that
tests it are small problems in coordinates. Only robust errors need the rows again.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from betahat.base import tolerances
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import DataError, counted, listing
from betahat.design import Block, Encoding, Rows
from betahat.design.block import times
from betahat.families.loss import Scores
from betahat.solvers.absorb.fixed_effects import FixedEffects
from betahat.solvers.absorb.within import Absorbed, absorb, with_columns
from betahat.solvers.basis import Basis, Span, find_basis


class Regression(NamedTuple):
    """Least squares on some combinations of the columns."""

    columns: Basis
    inverse: Floats  # of their cross-products
    coef: Floats
    residual: Floats  # as a combination of all the columns and the response
    rss: float


@dataclass(frozen=True, eq=False)
class Axes:
    """Orthonormal axes, and where the endogenous columns and the response lie along them.

    An outcome is a combination of those last columns. An axis comes from each working column, and
    one more from what they leave of the response.
    """

    rows: Rows  # with the instruments among their columns, all less any fixed effects
    span: Span
    absorbed: Absorbed | None
    start: int  # of the instruments' axes
    stop: int
    places: Ints  # of the endogenous columns and the response

    @classmethod
    def of(cls, rows: Rows) -> "Axes":
        """Factor the columns of a design that has instruments."""
        assert rows.design.instruments
        first, last = rows.design.instruments.columns
        joint = replace(rows, design=rows.design.with_instruments)
        joint, span, absorbed = _factored(joint)
        start, stop = np.searchsorted(span.basis.kept, [first, last]).tolist()
        return cls(joint, span, absorbed, start, stop, np.arange(last, joint.design.width + 1))

    @cached_property
    def units(self) -> Floats:
        """Each axis but the response's, as a column of multiples of the working columns."""
        own = self.span.orthogonal.select(np.arange(self.span.basis.rank))
        return np.asarray(own.combinations / np.sqrt(own.squares))

    @cached_property
    def coordinates(self) -> Floats:
        """Where the last columns lie, as (axes, columns)."""
        basis, places, found = self.span.basis, self.places, self.span.orthogonal

        def summarize(block: Block) -> Floats:
            last = block.with_response().select(places).to_dense()
            weights = block.total_weight
            return basis.apply(block).tdot(times(last, weights)).T

        products = self.span.gram[np.ix_(basis.kept, places)]
        if len(basis.replaced):
            products = self.rows.reserve(2 * len(places)).reduce(summarize)
        left = np.sqrt(max(found.squares[-1], 0.0)) * (places == places[-1])
        return np.vstack([self.units.T @ products, left])

    def lift(self, directions: Floats) -> Floats:
        """Turn columns of leading coordinates into rows of multiples of the centred columns."""
        directions = directions[: len(self.units)]
        return self.span.basis.to_design((self.units[:, : len(directions)] @ directions).T)

    def regress(self, outcome: Floats, directions: Floats | None = None) -> Regression:
        """Regress on the exogenous columns and on orthonormal directions beyond them.

        By default the others are the instruments' own working columns, whose factors stay coded.
        """
        basis, point = self.span.basis, self.coordinates @ outcome
        size = self.stop if directions is None else self.start
        units, own = self.units[:size, :size], basis.replaced < size
        columns = Basis(
            basis.width, basis.kept[:size], basis.replaced[own], basis.combinations[own]
        )
        inverse, coef, left = units @ units.T, units @ point[:size], point[size:]
        if directions is not None:
            n_added = directions.shape[1]
            lifts = self.lift(np.pad(directions, ((size, 0), (0, 0))))
            # Each stands for the column that would otherwise come next.
            columns = _extended(columns, basis.kept[size : size + n_added], lifts)
            inverse = linalg.block_diag(inverse, np.eye(n_added))
            directions = np.pad(directions, ((0, len(left) - len(directions)), (0, 0)))
            coef = np.append(coef, left @ directions)
            left = left - directions @ coef[size:]
        residual = np.append(-columns.to_design(coef), 0.0)
        residual[self.places] += outcome
        return Regression(columns, inverse, coef, residual, float(left @ left))

    def shown(self, rows: Rows, regression: Regression) -> Rows:
        """Show a regression's columns, and its residuals as `y`, in rows with either design."""
        columns, design = regression.columns, self.rows.design
        if rows.design is not design:
            bare = replace(design, groups=())  # whose codes each block has already
            rows = rows.map_blocks(partial(_encoded_again, bare), design.values_a_row)
        else:
            rows = replace(rows, views=())
        rows = replace(rows, views=(*rows.views, *self.rows.views), added=self.rows.added)
        if self.absorbed:
            combinations = np.pad(columns.to_design(np.eye(columns.rank)), ((0, 0), (0, 1)))
            view = partial(_combined, np.vstack([combinations, regression.residual]))
            return rows.map_blocks(view, columns.rank)
        view = partial(_with_residuals, columns, regression.residual)
        return rows.map_blocks(view, 2 * len(columns.replaced))


def residual_scores(block: Block) -> Scores:
    """Return the scores of a block from `Axes.shown`."""
    weights = block.weights
    return Scores(times(block.y, weights)[None], information=weights)


def _factored(rows: Rows) -> tuple[Rows, Span, Absorbed | None]:
    if not rows.design.absorbed:
        return rows, find_basis(rows, response=True), None
    absorbed = absorb(rows)
    return absorbed.within, absorbed.solution.span, absorbed


def _extended(basis: Basis, places: Ints, combinations: Floats) -> Basis:
    return replace(
        basis,
        kept=np.append(basis.kept, places),
        replaced=np.append(basis.replaced, basis.rank + np.arange(len(places))),
        combinations=np.vstack([basis.combinations, combinations]),
    )


def _encoded_again(design: Encoding, block: Block) -> Block:
    return replace(design.encode(block.batch), groups=block.groups)


def _with_residuals(columns: Basis, residual: Floats, block: Block) -> Block:
    return replace(columns.apply(block), y=block.with_response().dot(residual))


def _combined(combinations: Floats, block: Block) -> Block:
    """Do as `_with_residuals` for dense columns, storing no others, which would slow every sum."""
    dense = np.empty((1 + len(combinations), len(block)))
    dense[0] = 1.0
    np.matmul(combinations, block.dense[1:], out=dense[1:])
    return replace(with_columns(block, dense), y=dense[-1])


class TwoStage(NamedTuple):
    """The estimates of two-stage least squares."""

    axes: Axes
    basis: Basis  # of the design without its instruments
    centred: Floats
    effects: FixedEffects | None
    second: Regression  # on the projected columns, with the residuals of the actual ones
    estimated: Ints  # which of the endogenous columns are not aliased
    outcome: Floats  # the response, less the endogenous columns times their estimates
    directions: Floats  # orthonormal, among the instruments' axes, of the projected columns

    @property
    def is_exact(self) -> bool:
        """Whether the residuals are no more than rounding."""
        axes = self.axes
        noise = tolerances.INSTRUMENT_ROUNDING * np.linalg.norm(axes.coordinates[:, -1])
        if axes.absorbed:  # what the effects leave of the response may itself be rounding
            noise += axes.absorbed.noise[-1]
        return bool(axes.span.orthogonal.aliased[-1] and np.sqrt(self.second.rss) <= noise)


def two_stage(rows: Rows) -> TwoStage:
    """Solve for rows already prepared, refusing a model that its instruments do not identify."""
    design, axes = rows.design, Axes.of(rows)
    assert design.instruments
    first, last = design.instruments.columns
    span, absorbed, start, stop = axes.span, axes.absorbed, axes.start, axes.stop
    own = np.r_[:first, last : span.basis.width]  # the design's columns, among all
    plain, held = Basis.plain(design.width), np.arange(span.basis.width)
    if span.basis.rank < span.basis.width:
        # A dependency that involves instruments aliases no coefficient, and binds no new row.
        _, alone, absorbed = _factored(rows)
        plain, held = alone.basis, own
    estimated = plain.kept[plain.kept >= first] - first
    _require_identified(design, axes, estimated)

    points = axes.coordinates[:, estimated]
    directions, triangle = np.linalg.qr(points[start:stop])
    lengths = np.linalg.norm(points[start:], axis=0)
    if (unmoved := np.abs(triangle.diagonal()) <= tolerances.INSTRUMENT_ROUNDING * lengths).any():
        raise DataError(
            f"The instruments explain nothing of {design.names[first + estimated[unmoved][0]]} "
            "beyond the other terms, so it has no estimate. Find an instrument that moves it."
        )
    # The last working columns are made so that their projections are those directions.
    mixes = np.zeros((len(axes.places), len(estimated)))
    mixes[estimated] = linalg.solve_triangular(triangle, np.eye(len(triangle)))
    outcome = -mixes @ (axes.coordinates[start:stop, -1] @ directions)
    outcome[-1] = 1.0
    structural = axes.regress(outcome, directions[:, :0])
    combinations = -axes.lift(axes.coordinates[:start] @ mixes)
    combinations[:, last:] = mixes[:-1].T
    scales = triangle.diagonal()  # a basis has a unit diagonal
    exogenous = replace(
        plain,
        kept=structural.columns.kept,
        replaced=structural.columns.replaced,
        combinations=structural.columns.combinations[:, own],
    )
    basis = _extended(exogenous, first + estimated, combinations[:, own] * scales[:, None])
    projected = axes.lift(np.pad(directions * scales, ((start, 0), (0, 0))))
    second = structural._replace(
        columns=_extended(structural.columns, last + estimated, projected),
        inverse=linalg.block_diag(structural.inverse, np.diag(scales**-2.0)),
    )
    coef, effects = -structural.residual[:-1], None
    if absorbed:
        solution = absorbed.solution._replace(centred=coef[held])
        effects = FixedEffects.of(absorbed._replace(solution=solution), design.response_centre)
    centred = coef[own] + design.response_centre * (np.arange(len(own)) < len(design.layout.unit))
    return TwoStage(axes, basis, centred, effects, second, estimated, outcome, directions)


def _require_identified(design: Encoding, axes: Axes, estimated: Ints) -> None:
    assert design.instruments
    (first, last), joint = design.instruments.columns, axes.rows.design
    aliased = axes.span.basis.aliased
    if axes.absorbed:
        gone = aliased & (np.sqrt(axes.span.gram.diagonal()) <= axes.absorbed.noise)[:-1]
        terms = (x for x in joint.layout.terms if x.columns and first <= x.columns.start < last)
        if names := [item.name for item in terms if gone[item.columns].all()]:
            raise DataError(
                f"The fixed effects absorb the instrument {listing(names)}: nothing of it is left "
                "within their levels. Leave it out, or absorb fewer factors."
            )
    if not len(estimated):
        cause = "the fixed effects and " if axes.absorbed else ""
        raise DataError(
            f"Nothing of {listing(design.names[first:]) or 'the endogenous terms'} is left to "
            f"instrument, given {cause}the exogenous terms. Leave out what repeats it."
        )
    if (n_instruments := axes.stop - axes.start) < len(estimated):
        idle = [joint.names[column] for column in range(first, last) if aliased[column]]
        raise DataError(
            f"Too few instruments: {counted(n_instruments, 'column')} for the {len(estimated):,} "
            f"of {listing(design.names[first + column] for column in estimated)}"
            + (f", since the other terms determine {listing(idle)}" if idle else "")
            + ". Give at least one for each endogenous column."
        )
