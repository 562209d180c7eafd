"""What a formula learned from the training rows, and how it encodes any rows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Array, Floats, Ints
from betahat.base.errors import FormulaError
from betahat.base.levels import Label, positive_index
from betahat.design.block import Block, GroupCodes
from betahat.design.expressions import State, evaluate, evaluate_offset
from betahat.design.groups import Grouping, GroupTerm, Key
from betahat.design.layout import Layout, Term, lay_out, place_terms
from betahat.design.missing.complete_cases import Completeness
from betahat.design.missing.filling import Filling
from betahat.design.roles import NO_ROLES, Roles, amount
from betahat.design.sample_design import SampleDesign
from betahat.design.smooths import Smooth, smooths_of
from betahat.design.variables import Variable
from betahat.formula import Call, Expr, Name, columns_of, effects_refused
from betahat.linalg.strided import empty_columns, write_each_shifted, write_shifted
from betahat.sources.batch import Batch, Field
from betahat.sources.table import Table

_NO_RESPONSE = np.empty(0)


@dataclass(frozen=True, eq=False)
class Instruments:
    """What fitting needs and predicting does not; see `Encoding.with_instruments`."""

    variables: tuple[Variable, ...]
    terms: tuple[Term, ...]  # the exogenous ones, the instruments, then the endogenous ones
    columns: tuple[int, int]  # where the instruments start and stop, among all those columns
    centres: Floats  # of the instruments' columns


@dataclass(frozen=True, eq=False)
class Encoding:
    """The levels, knots and centres that turn rows into blocks of a design matrix.

    Blocks hold the columns less `centre`, a typical value of each. That changes only the constant
    term, and keeps large offsets from swamping the cross-products.
    """

    formula: str
    response: Variable
    n_classes: int  # zero unless the response is encoded as class codes
    variables: tuple[Variable, ...]
    terms: tuple[Term, ...]
    intercept: bool
    offsets: tuple[Expr, ...]
    roles: Roles
    state: State
    fields: Mapping[str, Field]  # the kind and width of each column read
    ranges: Mapping[str, tuple[float, float]]  # of the numeric columns, to warn of extrapolation
    centre: Floats  # for each of a block's stored dense columns; empty for no centring
    groups: tuple[GroupTerm, ...] = ()
    filling: Filling | None = None  # what `impute` learned
    # Calls that left rows out of a selection, as cut() may, though their terms were not chosen.
    unchosen: tuple[Call, ...] = ()
    conditional: bool = False  # on the total response in each level of the one absorbed factor
    sample: SampleDesign | None = None  # of a survey; without it, the rows at hand are all of one
    instruments: Instruments | None = None
    weight_scale: float = 1.0  # by which blocks multiply weights; see `with_mean_weight_of_one`

    @cached_property
    def with_instruments(self) -> "Encoding":
        """The same columns, with those of any instruments put before the endogenous ones."""
        if not (own := self.instruments):
            return self
        joint = replace(self, variables=own.variables, terms=own.terms, instruments=None)
        if not len(self.centre):
            return joint
        centres = np.insert(self.joint_centres, own.columns[0], own.centres)
        return replace(joint, centre=centres[joint.layout.places])

    @cached_property
    def absorbed(self) -> tuple[Grouping, ...]:
        """The factors with fixed effects, which stand for the intercept."""
        return tuple(term.grouping for term in self.groups if term.kind == "fixed")

    @cached_property
    def random(self) -> tuple[GroupTerm, ...]:
        """The random terms, in the order written. Several may share a grouping."""
        return tuple(term for term in self.groups if term.kind == "random")

    @cached_property
    def smooths(self) -> tuple[Smooth, ...]:
        """The smooths, with one for each level of a `by` factor."""
        return tuple(smooths_of(self.layout.terms, self.state))

    @cached_property
    def smooth_columns(self) -> list[int]:
        """The columns of all the smooths, whose coefficients mean nothing one by one."""
        return [column for smooth in self.smooths for column in smooth.columns]

    def effect_names(self, term: GroupTerm) -> list[str]:
        """Name what varies by group in a random term."""
        placed = place_terms(self.variables, term.slopes, False)
        return ["Intercept"] * term.intercept + [x for item in placed for x in item.column_names]

    @property
    def by(self) -> Grouping | None:
        """The groups that each have a fit of their own, if there are any."""
        return next((term.grouping for term in self.groups if term.kind == "by"), None)

    @property
    def ranges_by_group(self) -> Mapping[str, Floats]:
        """Those groups' `ranges` of the columns of curves, as (2, groups), once they are fitted."""
        return {}

    def marks_gaps(self, name: str, batch: Batch) -> Array | bool:
        """Whether the fit of each row has a column that marks the gaps in `name`."""
        return any(own.expr == Call("is.na", (Name(name),)) for own in self.variables)

    @cached_property
    def layout(self) -> Layout:
        """The design's columns."""
        layout = lay_out(self.variables, self.terms, self.intercept, not self.n_classes)
        return replace(layout, unit=range(0)) if self.absorbed else layout

    @cached_property
    def names(self) -> list[str]:
        """The columns' names, in R's order."""
        names = (name for item in self.layout.terms for name in item.column_names)
        return ["Intercept", *names] if self.intercept else list(names)

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.layout.width

    @property
    def classes(self) -> tuple[Label, ...]:
        """A classifier's labels. Counts of successes have none of their own, so take 0 and 1."""
        return self.response.levels or (0, 1)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns of the data that a prediction needs."""
        return tuple(dict.fromkeys(name for expr in self._read for name in columns_of(expr)))

    @cached_property
    def keys(self) -> dict[str, Key]:
        """The columns of the group terms, with their values."""
        return {key.name: key for term in self.groups for key in term.grouping.keys}

    @cached_property
    def strict_keys(self) -> dict[str, Key]:
        """Those of the `keys` in which a new value leaves a row with no prediction."""
        strict = (term for term in self.groups if term.kind != "random")
        return {key.name: key for term in strict for key in term.grouping.keys}

    @property
    def _read(self) -> list[Expr]:
        return [*(v.expr for v in self.variables), *self.offsets, *map(Name, self.keys)]

    @property
    def _needed(self) -> list[Expr]:
        """What a prediction needs a value of. Under `impute`, a factor's gaps have a level."""
        if not self.filling:
            return self._read
        return [*(v.expr for v in self.variables if not v.levels), *self.offsets]

    @cached_property
    def scores_all(self) -> bool:
        """Whether `impute` or `lump` has promised a prediction for rows unlike any in training."""
        return bool(self.roles.imputation_options())

    def filled(self, table: Table, required: Collection[str]) -> Table:
        """Fill in a table's gaps as `impute` learned to, if at all, but not in `required`."""
        return self.filling.table(table, required) if self.filling else table

    def require_no_effects(self, action: str) -> None:
        """Refuse what would ignore absorbed fixed effects, or would need their uncertainty."""
        if self.conditional:
            raise FormulaError(
                f"{action} cannot allow for the fixed effects of a conditional logit, and with so "
                "few rows in each level, giving them as terms would bias the fit. Read its odds "
                "ratios with tidy(exponentiate=True), or use ols for differences in probability."
            )
        if self.absorbed:
            raise effects_refused(action)

    @cached_property
    def scorable(self) -> Completeness:
        """What a row must have to get a prediction."""
        return Completeness.of(self._needed, self.state)

    def completeness(self, roles: Roles) -> Completeness:
        """Say what a row must have to be fitted or judged, with the columns of `roles`."""
        named = tuple(roles.named().values())
        return self._fittable.also(Completeness(named, (), {})) if named else self._fittable

    @cached_property
    def _fittable(self) -> Completeness:
        exprs = [self.response.expr, *self.with_instruments._needed, *map(Name, self.keys)]
        return Completeness.of(exprs, self.state)

    @property
    def values_a_row(self) -> int:
        """How many numbers a block stores for each row."""
        return len(self.layout.places) + sum(len(term.places) for term in self.layout.coded)

    @cached_property
    def block_rows(self) -> int:
        """How many rows to encode at a time."""
        fewest = min(tuning.WIDE_BLOCK_ROWS, tuning.WIDE_BLOCK_VALUES // self.values_a_row + 1)
        most = (
            tuning.NARROW_BLOCK_ROWS
            if self.values_a_row <= tuning.NARROW_VALUES_A_ROW
            else tuning.BLOCK_ROWS
        )
        usual = tuning.BLOCK_VALUES // self.values_a_row
        return min(most, max(fewest, usual - usual % tuning.CACHE_LINE_VALUES))

    @cached_property
    def _shifts(self) -> Floats:
        return self.centre if len(self.centre) else np.zeros(len(self.layout.places))

    @cached_property
    def joint_centres(self) -> Floats:
        """What blocks subtract from each of the design's columns, then from a numeric response."""
        centres = np.zeros(self.width + 1)
        centres[self.layout.places] = self._shifts
        return centres

    @property
    def column_centres(self) -> Floats:
        """What blocks subtract from each of the design's columns."""
        return self.joint_centres[:-1]

    @property
    def response_centre(self) -> float:
        """What is subtracted from a numeric response, less its offset, where a block stores it."""
        return float(self._shifts[-1])

    def uncentre(self, coef: Floats) -> Floats:
        """Turn coefficients of the centred columns, along the last axis, into the user's."""
        result = coef.copy()
        result[..., : len(self.layout.unit)] -= (coef @ self.column_centres)[..., None]
        return result

    def to_centred(self, coef: Floats) -> Floats:
        """Undo `uncentre`: turn the user's coefficients into those of the centred columns."""
        return 2 * coef - self.uncentre(coef)

    def values(self, batch: Batch) -> list[Array]:
        """Compute each variable for complete rows: numbers, or a factor's codes."""
        return [variable.values(batch, self.state) for variable in self.variables]

    def outcome(self, batch: Batch) -> Array:
        """Compute the response: class codes, or float64 with two classes as 0 and 1."""
        y = self.response.values(batch, self.state, is_response=True)
        if self.n_classes:
            return y
        if self.response.levels:
            y = y == positive_index(self.response.levels)
        return np.asarray(y, np.float64)

    def reading(self, idle: frozenset[int]) -> "Encoding":
        """Return what finds and checks the inputs of all but the `idle` variables, by place."""
        if not idle:
            return self
        if idle not in self._readings:
            used = tuple(own for place, own in enumerate(self.variables) if place not in idle)
            self._readings[idle] = replace(self, variables=used, terms=(), centre=np.empty(0))
        return self._readings[idle]

    @cached_property
    def _readings(self) -> dict[frozenset[int], "Encoding"]:
        return {}

    def encode(self, batch: Batch, *, response: bool = True, idle: Collection[int] = ()) -> Block:
        """Encode complete rows; without `response`, only what a prediction needs.

        The variables at the `idle` places are not read, and are zero or at their first level.
        """
        layout, shifts = self.layout, self._shifts
        values = self.reading(frozenset(idle)).values(batch)
        for place in sorted(idle):
            values.insert(place, self.variables[place].zeros(len(batch)))
        dense = empty_columns(len(shifts), len(batch))
        dense[0] = 1.0
        vectors: dict[int, Array] = {}
        for item, row in layout.dense:
            first = values[item.term.variables[0]]
            if item.n_levels == item.n_summed == (0,) and first.ndim == 1:
                vectors[row] = first
                continue
            rows = slice(row, row + len(item.columns))
            if item.contrasts is not None:
                (item.contrasts - shifts[rows, None]).take(first, 1, dense[rows], "wrap")
            else:
                write_shifted(item.to_dense(values), shifts[rows], dense[rows])
        write_each_shifted(vectors, shifts, dense)
        cells: dict[object, Ints] = {}
        coded = tuple(part for term in layout.coded for part in term.parts(values, cells))

        offset = None
        if self.offsets:
            compute = evaluate if response else evaluate_offset
            offsets = [compute(expr, batch, self.state) for expr in self.offsets]
            offset = np.asarray(offsets, np.float64).sum(axis=0)
        y = self.outcome(batch) if response else _NO_RESPONSE
        if not self.n_classes:
            dense[-1] = (y if offset is None else y - offset) - shifts[-1] if response else 0.0
        roles = self.roles if response else NO_ROLES
        weights = self.scaled_weights(amount(batch, roles.weights))
        amounts = weights, amount(batch, roles.counts), amount(batch, roles.trials)
        groups = tuple(self._group_codes(term, batch, values) for term in self.groups)
        return Block(dense, layout.places, coded, self.width, batch, y, offset, *amounts, groups)

    def scaled_weights(self, weights: Floats | None) -> Floats | None:
        """Put a column of weights on the scale that the fit gave them."""
        return weights if weights is None or self.weight_scale == 1 else weights * self.weight_scale

    def _group_codes(self, term: GroupTerm, batch: Batch, values: list[Array]) -> GroupCodes:
        takes_unseen = self.scores_all or term.kind == "random"
        grouping, lacks = term.grouping, "fit" if term.kind == "by" else "fixed effect"
        codes = grouping.codes(batch) if takes_unseen else grouping.known_codes(batch, lacks)
        slopes = [item.to_dense(values) for item in place_terms(self.variables, term.slopes, False)]
        return GroupCodes(term.kind, codes, np.vstack(slopes) if slopes else None)
