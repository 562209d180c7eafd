"""One model for each group of rows: its predictions and its tables."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.base.arrays import Array, Floats, Ints
from betahat.base.display import Grid
from betahat.base.soundness import are_below, require, require_shapes
from betahat.design import Block, Encoding, Scorer, Unseen
from betahat.design.groups import Grouping
from betahat.results.fit import one_fit_needed
from betahat.results.group_names import key_values
from betahat.results.group_stack import GroupCensus, Stack
from betahat.results.linear_model import LinearModel
from betahat.results.model import Columns, Model, Needs
from betahat.results.overdispersion import HEADING
from betahat.results.parts import Part
from betahat.solvers.basis import Basis
from betahat.sources import Batch
from betahat.vcov.wald import estimates_grid, wald_columns

_MOST_ESTIMATES_SHOWN = 60  # past which a summary gives their quantiles
_QUANTILES = {"min": 0, "25%": 0.25, "median": 0.5, "75%": 0.75, "max": 1}


def runs_of(codes: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Sort rows stably by group. Return the order, and each group with its start and size."""
    keyed = codes.astype(np.int64) << 32 | np.arange(len(codes))  # far quicker than `argsort`
    keyed.sort()
    ordered = keyed >> 32
    starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    return keyed & 0xFFFFFFFF, ordered[starts], starts, np.diff(starts, append=len(codes))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupedModel(Model):
    """A model for each group of the design's one group term, by the group's number."""

    counts: GroupCensus
    stack: Stack | None
    pattern: int  # a group that was fitted alone, and that any in the stack are like
    # The store saves these itself, as it knows which model's records they are.
    alone: Mapping[int, LinearModel] = field(default_factory=dict, metadata={"saved": False})
    failures: Mapping[int, str]
    warnings: Mapping[int, tuple[str, ...]]

    @property
    def title(self) -> str:
        return f"{self.alone[self.pattern].title} by {', '.join(self.grouping.columns)}"

    @property
    def grouping(self) -> Grouping:
        """The groups, with those that failed."""
        return self.design.groups[0].grouping

    @cached_property
    def fitted(self) -> Ints:
        """The groups that have a fit."""
        return np.delete(np.arange(len(self.grouping)), list(self.failures))

    @cached_property
    def places(self) -> Ints:
        """Each group's row in the stack, or -1. A last entry is for unknown groups."""
        places = np.full(len(self.grouping) + 1, -1)
        if self.stack:
            places[self.stack.groups] = np.arange(len(self.stack.groups))
        return places

    def member(self, group: int) -> LinearModel:
        """Return a fitted group's model."""
        if group in self.alone:
            return self.alone[group]
        assert self.stack is not None
        census = self.counts.of(group, self.design)
        pattern = self.alone[self.pattern]
        design = self.counts.narrowed(group, pattern.design)
        model = self.stack.member(int(self.places[group]), pattern, design, census)
        said = self.warnings.get(group, ())  # of any empty columns, and then of overdispersion
        caveats = tuple(note for note in said if note.startswith(HEADING))
        return replace(model, notes=said, caveats=caveats) if said else model

    def require(self, verb: str, *parts: Part, way_out: str | None = None) -> None:
        raise one_fit_needed(verb)

    def require_sound(self) -> None:
        super().require_sound()
        design, counts, stack = self.design, self.counts, self.stack
        require([term.kind for term in design.groups] == ["by"], "it has no groups")
        n_groups, width = len(self.grouping), design.width
        vectors = [counts.n_rows, counts.fingerprints, counts.n_dropped, counts.n_unweighted]
        vectors += counts.missing.values()
        require(all(own.shape == (n_groups,) for own in vectors), "counts has the wrong shape")
        is_paired = all(ends.shape == (2, n_groups) for ends in counts.ranges.values())
        require(
            is_paired and counts.ranges.keys() <= design.ranges.keys(), "counts has other ranges"
        )
        require_shapes(counts, totals=(n_groups, design.n_classes or 1))
        held = {*self.alone, *(stack.groups.tolist() if stack else ())}
        require(sorted([*held, *self.failures]) == [*range(n_groups)], "a group is unaccounted for")
        require(are_below(np.array([*self.warnings], int), n_groups), "a warning has no group")
        names = (set(design.names).issuperset(model.terms) for model in self.alone.values())
        require(self.pattern in self.alone and all(names), "its fits have other terms")
        if stack:
            n = len(stack.groups)
            require_shapes(stack, centres=(n, width + 1), centred=(n, width))
            require_shapes(stack, inverse=(n, width, width), sandwich=(n, width, width))
            require(self.alone[self.pattern].terms == self.terms, "its fits have other terms")
            figures = [stack.dispersion, stack.deviance, stack.null_deviance, stack.log_likelihood]
            figures += [stack.weight_scale, *stack.fields.values()]
            require(all(own.shape == (n,) for own in figures), "stack has the wrong shape")
            own = {x.name for x in fields(self.alone[self.pattern])}
            shared = {x.name for x in fields(LinearModel)}
            require(stack.fields.keys() <= own - shared, "stack has fields that it should not")

    # Predictions.

    def eta(self, block: Block) -> Floats:
        """Return each row's linear predictor under its group's fit; NaN if that has none."""
        codes, eta = block.groups[0].codes, np.full(len(block), np.nan)
        places = self.places[codes]
        if stack := self.stack:
            eta = np.zeros(len(block)) if block.offset is None else block.offset.copy()
            for column, (x, is_empty) in enumerate(
                zip(block.to_dense(), stack.empty.T, strict=True)
            ):
                eta += (x - stack.centres[:, column][places]) * stack.centred[:, column][places]
                if is_empty.any():
                    eta[is_empty[places] & (x != 0)] = np.nan
            eta[places < 0] = np.nan
        for model, rows, own in self._rows_alone(block):
            eta[rows] = model.eta(own, keep_ties=True)
        return eta

    def _rows_alone(self, block: Block) -> Iterator[tuple[LinearModel, Ints, Block]]:
        """Yield each fit that is not in the stack, with its rows in a block and their encoding."""
        codes = block.groups[0].codes
        if len(others := np.flatnonzero((self.places[codes] < 0) & (codes >= 0))):
            order, groups, starts, _ = runs_of(codes[others])
            runs = np.split(others[order], starts[1:])
            for group, rows in zip(groups.tolist(), runs, strict=True):
                if model := self.alone.get(group):
                    yield model, rows, model.design.encode(block.batch[rows], response=False)

    def scorer(self, unseen: Unseen = None) -> Scorer:
        return self.predictor.scorer(unseen)

    def score(self, block: Block) -> Floats:
        return self.predictor.score(block)

    def row_columns(self) -> list[Columns]:
        """Return the fits' columns, less those that need a group's training rows."""
        groups = [own for own in self.predictor.row_columns() if own.needs != "training"]
        if self.predictor.has_deviance_residuals:
            are_sampled = all(model.has_sampling_weights for model in self.alone.values())
            needs: Needs = "response" if are_sampled else "weights"
            groups[-1] = Columns(groups[-1].names, self._both_residuals, needs)
        return groups

    def _both_residuals(self, block: Block) -> Floats:
        """Allow for each fit's own θ, and for what its weights mean."""
        found = np.array(self.predictor.both_residuals(block))
        for model, rows, own in self._rows_alone(block):
            given = block.take(rows)
            weights = None if model.has_sampling_weights else given.weights
            own = replace(own, y=given.y, weights=weights, trials=given.trials)
            found[:, rows] = model.both_residuals(own)
        return found

    @cached_property
    def predictor(self) -> LinearModel:
        """An ordinary model that predicts as the groups' fits do, and serves for nothing else."""
        shared = {own.name: getattr(self.design, own.name) for own in fields(Encoding)}
        pattern, width = self.alone[self.pattern], self.design.width
        census = replace(self.census, sample=None)  # or pickling would profile copy after copy
        is_separated = any(model.is_separated for model in self.alone.values())
        return replace(
            pattern,
            design=_AsOffsets(**shared, fits=replace(self, census=census)),
            # Only `centred` is used to predict. Infinite estimates prompt a warning of separation.
            coef=np.full(width, np.inf if is_separated else 0.0),
            centred=np.zeros((1, width)),
            basis=Basis.plain(width),
            limit=None,
            open_direction=None,
        )

    # Tables.

    def keyed(self, groups: Sequence[int] | Ints, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Put each row's group before some columns, with `by_` before a name that they have."""
        table: dict[str, Any] = {}
        for key, codes in zip(self.grouping.keys, self.grouping.key_codes(), strict=True):
            name, own = key.name, codes[np.asarray(groups, np.intp)]
            while name in columns or name in table:
                name = f"by_{name}"
            is_number = key.ids and not key.dated
            values = key.ids.values if key.ids and is_number else np.array(key_values(key), object)
            table[name] = values[own] if is_number else values[own].tolist()
        return table | dict(columns)

    @cached_property
    def _estimates(self) -> tuple[Floats, Floats, Floats]:
        """The coefficients, standard errors and degrees of freedom of the `fitted` groups."""
        coef, errors = np.full((2, len(self.grouping), self.design.width), np.nan)
        df = self.counts.totals.sum(axis=1) - self.design.width
        if np.isinf(self.alone[self.pattern].wald.df):
            df[:] = np.inf
        if self.stack:
            coef[self.stack.groups], errors[self.stack.groups] = self.stack.estimates()
            df[self.stack.groups] += self.stack.empty.sum(axis=1)
        for group, model in self.alone.items():
            # A fit may lack some of the columns that `impute` and `lump` add.
            kept = np.isin(self.terms, model.terms) if model.terms != self.terms else slice(None)
            coef[group, kept], errors[group, kept] = model.coef, model.covariance.std_error
            df[group] = model.wald.df
        return coef[self.fitted], errors[self.fitted], df[self.fitted, None]

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        columns = wald_columns(*self._estimates, level)
        flat = {name: values.ravel() for name, values in columns.items() if name != "df"}
        terms = self.terms * len(self.fitted)
        return self.keyed(self.fitted.repeat(self.design.width), {"term": terms, **flat})

    @cached_property
    def glance_columns(self) -> dict[str, Any]:
        """The columns of `glance`."""
        rows = [self.member(group).statistics() for group in self.fitted.tolist()]
        return self.keyed(self.fitted, {name: [row[name] for row in rows] for name in rows[0]})

    def failure_columns(self) -> dict[str, Any]:
        """Return the columns of `failures`."""
        return self.keyed(list(self.failures), {"reason": list(self.failures.values())})

    def warning_columns(self) -> dict[str, Any]:
        """Return the columns of `warnings`."""
        groups = [group for group, own in self.warnings.items() for _ in own]
        return self.keyed(groups, {"warning": [x for own in self.warnings.values() for x in own]})

    def other_tables(self) -> dict[str, dict[str, Any]]:
        tables = self.glance_columns, self.failure_columns(), self.warning_columns()
        return dict(zip(("groups", "failures", "warnings"), tables, strict=True))

    def statistics(self) -> dict[str, Any]:
        return super().statistics() | {"n_fits": len(self.fitted), "n_failed": len(self.failures)}

    def facts(self) -> list[tuple[str, str]]:
        pattern, sizes = self.alone[self.pattern], self.counts.n_rows[self.fitted]
        each = " to ".join(dict.fromkeys(f"{n:,}" for n in (sizes.min(), sizes.max())))
        groups = f"{len(sizes):,} fitted, of {each} rows each"
        groups += f"; {len(self.failures):,} failed" * bool(self.failures)
        facts = replace(pattern, census=self.census).facts()
        # Each fit has its own number of clusters or lags, which follow in brackets.
        shared = [(n, x.split(" (")[0] if n == "Std. errors" else x) for n, x in facts]
        return [("Groups", groups), *shared]

    def grids(self) -> list[Grid]:
        if len(self.fitted) * self.design.width <= _MOST_ESTIMATES_SHOWN:
            return [estimates_grid(self.tidy_columns(), self.alone[self.pattern].wald.df)]
        finite = [column[np.isfinite(column)] for column in self._estimates[0].T]
        columns: dict[str, Any] = {"term": self.terms, "groups": [len(own) for own in finite]}
        for name, share in _QUANTILES.items():
            columns[name] = [np.quantile(own, share) if len(own) else np.nan for own in finite]
        return [Grid(columns, "Estimates across the groups; tidy() has each one, with its test")]


@dataclass(frozen=True, eq=False, kw_only=True)
class _AsOffsets(Encoding):
    """An encoding whose blocks have each row's whole linear predictor as their offset."""

    fits: GroupedModel

    @cached_property
    def ranges_by_group(self) -> Mapping[str, Floats]:
        has_fit = np.isin(np.arange(len(self.fits.grouping)), self.fits.fitted)
        return {name: np.where(has_fit, x, np.nan) for name, x in self.fits.counts.ranges.items()}

    def marks_gaps(self, name: str, batch: Batch) -> Array | bool:
        alone, codes = self.fits.alone, self.fits.grouping.codes(batch)
        lacking = [
            group
            for group in np.unique(codes).tolist()
            if group in alone and not alone[group].design.marks_gaps(name, batch)
        ]
        return super().marks_gaps(name, batch) & ~np.isin(codes, lacking)

    def encode(self, batch: Batch, *, response: bool = True, idle: Collection[int] = ()) -> Block:
        block = super().encode(batch, response=response, idle=idle)
        return replace(block, offset=self.fits.eta(block))
