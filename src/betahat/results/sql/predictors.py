"""A design's columns times some coefficients, with its groups' effects: a linear predictor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError
from betahat.base.levels import MISSING_LEVEL
from betahat.design import Encoding
from betahat.design.groups import Grouping
from betahat.design.layout import Placed, place_terms
from betahat.design.variables import Variable
from betahat.families.loss import SeparatingDirection
from betahat.results.linear_model import LinearModel
from betahat.results.random_effects import TermEffects
from betahat.results.sql.arithmetic import FAR, extreme
from betahat.results.sql.expressions import Translator
from betahat.results.sql.query import Operand, Query, Sql
from betahat.results.sql.values import Inexpressible, by_level
from betahat.solvers.basis import Basis

_UNSEEN = -1


@contextmanager
def naming(what: str, query: Query) -> Iterator[None]:
    """Refuse by name whatever turns out to have no SQL."""
    try:
        yield
    except Inexpressible as reason:
        raise BetahatError(
            f"{what} cannot be written for {query.dialect}: {reason}. Refit without it, or with "
            "a column that holds its values."
        ) from None


@dataclass(frozen=True, eq=False)
class DesignSql:
    """A design's terms, as steps of a query."""

    design: Encoding
    translator: Translator
    skips_zeros: bool = False  # a term whose coefficients are all zero is not read
    _codes: dict[Variable, Sql] = field(default_factory=dict, init=False)

    @property
    def query(self) -> Query:
        """The query that it adds to."""
        return self.translator.query

    def dot(self, centred: Floats) -> Sql:
        """Multiply a row by coefficients of the centred columns, as `Block.dot` does."""
        query, design = self.query, self.design
        constant, parts = float(centred[0]) if design.intercept else 0.0, []
        for term in design.layout.terms:
            coef, centres = centred[term.columns], design.column_centres[term.columns]
            if self.skips_zeros and not coef.any():
                continue
            first, *others = term.variables
            with naming(f"The term {term.name!r}", query):
                if not len(coef):  # a factor of one level, whose other values are still unseen
                    parts += [
                        query.sql("0 * x", x=self.code(v)) for v in term.variables if v.levels
                    ]
                elif others or first.levels or first.width or not centres[0]:
                    parts.append(self.term(term, coef))
                    constant -= float(coef @ centres)
                else:  # centred first, which keeps the digits of a column such as a time
                    x = self.translator.number(first.expr)
                    parts.append(query.sql("b * (x - c)", b=coef[0], x=x, c=centres[0]))
        return query.as_float(query.total([constant, *parts]))

    def term(self, term: Placed, coef: Floats) -> Sql:
        """Add up a term's columns, each times its coefficient."""
        own = list(zip(term.variables, term.term.full, strict=True))
        shape = [len(v.levels) - (not full) if v.levels else v.width or 1 for v, full in own]
        effects = coef.reshape(shape, order="F")
        is_dense = any(term is item for item, _ in self.design.layout.dense)
        for axis, (variable, full) in enumerate(own):
            if variable.levels:
                along = np.moveaxis(effects, axis, 0)
                flat = along.reshape(len(along), -1)
                levels = flat if full else variable.level_effects(flat)
                unseen = levels.mean(axis=0) * (is_dense and not full)
                levels = np.vstack([levels, unseen]).reshape(-1, *along.shape[1:])
                effects = np.moveaxis(levels, 0, axis)
        # Factors first, and curves last, where their columns merge into one polynomial.
        order = sorted(range(len(own)), key=lambda k: (not own[k][0].levels, shape[k]))
        return self._product([term.variables[k] for k in order], effects.transpose(order))

    def _product(self, variables: Sequence[Variable], effects: Floats) -> Sql:
        query = self.query
        if not variables:
            return query.number(float(effects))
        first, *others = variables
        if first.levels:
            codes = [*range(len(first.levels)), *[_UNSEEN] * first.takes_unseen]
            branches = ((code, self._product(others, effects[code])) for code in codes)
            return query.case(branches, of=self.code(first))
        if first.width is None:
            columns = [self.translator.number(first.expr)]
        elif others:
            combination = self.translator.columns(first.expr)
            columns = [query.step(combination(unit)) for unit in np.eye(first.width)]
        else:
            return self.translator.columns(first.expr)(effects)
        return query.total(
            query.sql("b * x", b=self._product(others, own), x=column)
            for column, own in zip(columns, effects, strict=True)
        )

    def code(self, factor: Variable) -> Sql:
        """Give the code of a factor's level; NULL if that leaves the row with no prediction."""
        if factor not in self._codes:
            query, value, levels = self.query, self.translator.value(factor.expr), factor.levels
            unseen = _UNSEEN if factor.takes_unseen else None
            other = of_gaps = unseen if factor.fallback is None else factor.fallback
            if levels and factor.fallback is not None and MISSING_LEVEL in levels:
                of_gaps = levels.index(MISSING_LEVEL)
            code = by_level(query, value, factor, other)
            if of_gaps is not None:
                gap = of_gaps if self.translator.design.filling else np.nan
                template = "CASE WHEN x IS NULL THEN gap ELSE code END"
                code = query.sql(template, x=value.sql, gap=gap, code=code)
            self._codes[factor] = query.step(code, f"level of {factor.expr.text}")
        return self._codes[factor].copy()

    def by_group(
        self, grouping: Grouping, values: Sequence[Operand] | Floats, unknown: float = np.nan
    ) -> Sql:
        """Look up each row's group's value; NULL where the group is missing and not imputed."""
        query = self.query
        with naming(f"The groups {grouping.name!r}", query):
            codes = [self.code(replace(key.variable, takes_unseen=True)) for key in grouping.keys]
        cell = codes[0]
        for key, code in zip(grouping.keys[1:], codes[1:], strict=True):
            template = "CASE WHEN a + b IS NOT NULL THEN CASE WHEN a < 0 OR b < 0 THEN -1 "
            template += "ELSE CAST(a AS BIGINT) * n + b END END"
            cell = query.step(query.sql(template, a=cell, b=code, n=len(key)))
        cells = grouping.cells.values.tolist() if grouping.cells else range(len(grouping))
        found = query.case(zip(cells, values, strict=True), unknown, of=cell.copy())
        found = query.as_float(found)
        return query.sql("CASE WHEN x IS NOT NULL THEN y END", x=cell, y=found)

    def offsets(self, of_exposure: bool) -> list[Sql]:
        """Give the offsets. Under a link that allows it, no exposure gives a mean of zero."""
        translator, found = replace(self.translator, log_of_zero=-FAR if of_exposure else None), []
        for offset in self.design.offsets:
            with naming(f"The offset {offset.text!r}", self.query):
                found.append(translator.number(offset))
        return found

    def determined(self, basis: Basis, value: Sql) -> Sql:
        """Make a value NULL in rows that break a dependency among the training columns."""
        null_vector = basis.empty_cells if basis.scores_all else basis.null_vector
        return value if null_vector is None else self.unless_broken(self.dot(null_vector), value)

    def unless_broken(self, breach: Sql, value: Sql) -> Sql:
        """Make a value NULL where a row's product with a null vector is past rounding."""
        breach = self.query.step(breach, "not estimable")
        return self.query.sql("CASE WHEN ABS(b) <= 1 THEN x END", b=breach, x=value)


def linear(terms: DesignSql, model: LinearModel) -> list[Sql]:
    """Give each equation's value, as `LinearModel.linear` does; NULL too where it is left open."""
    query, values, shift = terms.query, [], _open_shift(terms, model)
    for centred in model.centred:
        parts = [terms.dot(centred), *terms.offsets(model.link.vanishes)]
        if model.parts.random:
            parts += _random_effects(terms, model)
        if model.effects:
            value = _with_fixed_effects(terms, model, parts)
        else:
            value = terms.determined(model.basis, query.total(parts))
        values.append(query.step(value, "link"))
    if shift is None:
        return values
    sizes = query.total([1.0, *(query.sql("ABS(x)", x=value) for value in values)])
    template = "CASE WHEN shift <= size THEN x END"
    return [query.step(query.sql(template, shift=shift, size=sizes, x=x), "link") for x in values]


def _open_shift(terms: DesignSql, model: LinearModel) -> Sql | None:
    """Give `SeparatingDirection.shifts` of any open direction, in units of its tolerance."""
    query, limit, left, parts = terms.query, model.limit, model.open_for_rows, list[Sql]()
    if not (limit and left):
        return None
    own, theirs, width = *(separation_scores(terms, x) for x in (limit, left)), terms.design.width
    for cut, other_cut in zip(limit.cuts(width), left.cuts(width), strict=True):
        speeds, moves = [query.number(cut), *own], [query.number(other_cut), *theirs]
        most = query.step(extreme(query, speeds, ">"))
        stays = [query.sql("s >= most - tie", s=s, most=most, tie=limit.tolerance) for s in speeds]
        pairs = list(zip(stays, moves, strict=True))
        first = query.step(query.case((test.copy(), move.copy()) for test, move in pairs))
        template = "CASE WHEN stays THEN ABS(x - y) ELSE 0 END"
        parts += [query.sql(template, stays=test, x=move, y=first) for test, move in pairs]
    return query.step(query.sql("x / unit", x=query.total(parts), unit=left.tolerance), "left open")


def _random_effects(terms: DesignSql, model: LinearModel) -> Iterator[Sql]:
    for grouping, effects, columns in _random_terms(terms, model):
        for column, estimates in zip(columns, effects.estimates, strict=True):
            yield terms.query.sql("b * x", b=terms.by_group(grouping, estimates, 0.0), x=column)


def new_level_variance(terms: DesignSql, model: LinearModel) -> Sql:
    """Give the variance of what new levels add to a row: the sum of `JointErrors.spreads`."""
    query, parts = terms.query, []
    for grouping, effects, columns in _random_terms(terms, model):
        is_new = query.step(terms.by_group(grouping, np.zeros(len(grouping)), 1.0))
        z = [query.step(query.sql("x * y", x=is_new.copy(), y=column.copy())) for column in columns]
        for (j, k), value in np.ndenumerate(effects.covariance):
            parts.append(query.sql("b * x * y", b=float(value), x=z[j].copy(), y=z[k].copy()))
    return query.total(parts)


def _random_terms(
    terms: DesignSql, model: LinearModel
) -> Iterator[tuple[Grouping, TermEffects, list[Sql]]]:
    """Yield each random term's levels and effects, and the columns that the effects multiply."""
    design, query = model.design, terms.query
    for term, effects in zip(design.random, model.random.terms, strict=True):
        columns = [query.number(1.0)] * term.intercept
        for slope in place_terms(design.variables, term.slopes, False):
            with naming(f"The term {slope.name!r}", query):
                columns += [terms.term(slope, unit) for unit in np.eye(len(slope.columns))]
        yield term.grouping, effects, columns


def _with_fixed_effects(terms: DesignSql, model: LinearModel, parts: list[Sql]) -> Sql:
    query, design, effects = terms.query, model.design, model.effects
    assert effects is not None
    null_vector = model.basis.null_vector
    breaches = [] if null_vector is None else [terms.dot(null_vector)]
    for grouping, values, null, kept in zip(
        design.absorbed, effects.values, effects.null, effects.kept, strict=True
    ):
        average = values[kept].mean() if design.scores_all else np.nan
        parts.append(terms.by_group(grouping, np.where(kept, values, average), average))
        if null_vector is not None or not effects.is_connected:
            usual = null[kept].mean()
            breaches.append(terms.by_group(grouping, np.where(kept, null, usual), usual))
    total = query.total(parts)
    return terms.unless_broken(query.total(breaches), total) if breaches else total


def separation_scores(terms: DesignSql, limit: SeparatingDirection) -> list[Sql]:
    """Give how fast each equation moves along a direction, as its `scores` does."""
    pairs = list(zip(terms.design.absorbed, limit.effects, strict=False))
    totals = (
        [terms.dot(direction), *(terms.by_group(own, x[:-1], x[-1]) for own, x in pairs)]
        for direction in limit.direction[:, : terms.design.width]
    )
    return [terms.query.step(terms.query.total(own), "separation") for own in totals]


def eta(terms: DesignSql, model: LinearModel) -> Sql:
    """Give the one linear predictor, as `LinearModel.eta` does."""
    (value,) = linear(terms, model)
    if model.limit is None:
        return value
    (score,) = separation_scores(terms, model.limit)
    return terms.query.step(to_limit(terms.query, value, score, model.limit.tolerance), "link")


def to_limit(query: Query, value: Sql, speed: Sql, tolerance: float) -> Sql:
    """Send a value off to either side, in the rows where separation moves it."""
    template = "x + CASE WHEN ABS(s) > tolerance THEN SIGN(s) * far ELSE 0 END"
    return query.sql(template, x=value, s=speed, tolerance=tolerance, far=FAR)
