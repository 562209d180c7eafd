"""A row's linear predictor, whole or term by term."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base.arrays import Array, Floats
from betahat.base.errors import BetahatError, listing
from betahat.design import Block, Encoding, Scorer, Unseen
from betahat.design.layout import Placed
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import Columns, Model
from betahat.sources import Batch

if TYPE_CHECKING:
    from betahat.design.layout import CodedTerm, SparseTerm

BASELINE = "baseline"


def link_values(model: Model, data: object, unseen: Unseen) -> Floats:
    """Predict on the link's scale: (rows,), or with an equation for each class (rows, classes)."""
    model.require("scale='link'", "coefficients")
    assert has_coefficients(model)
    scorer = model.scorer(unseen)
    if not model.equation_labels:
        return np.asarray(_run(scorer, lambda block: link_of(model, block)[None], 1, data)[0])
    places = [model.design.classes.index(label) for label in model.equation_labels]

    def by_class(block: Block) -> Floats:
        values, linear = np.zeros((scorer.size, len(block))), model.linear(block)
        values[places] = linear
        if model.limit:
            values[model.mean(block) == 0] = -np.inf
        return model.blank_open(block, np.where(np.isnan(linear[0]), np.nan, values))

    return _run(scorer, by_class, scorer.size, data).T


def _run(scorer: Scorer, compute: Any, size: int, data: object) -> Floats:
    return scorer._replace(compute=compute, size=size).run(data)


def link_of(model: LinearModel, block: Block) -> Floats:
    """Return the one linear predictor, without the first cutpoint that `eta` may include."""
    if not model.mean_labels:
        return model.eta(block)
    return model.eta(block) - float(model.design.uncentre(model.centred[0])[0])


@dataclass(frozen=True, eq=False)
class Equation:
    """Coefficients of a design's own, uncentred columns, which can be applied a term at a time."""

    design: Encoding
    coef: Floats  # zero if aliased

    @classmethod
    def of(cls, model: LinearModel, verb: str) -> "Equation":
        """Take a model's one equation, refusing several, or one that is not finite."""
        if model.equation_labels:
            raise BetahatError(
                f"{verb} needs one score for each row, and this {model.name} has one for each "
                "class. Fit logit to the class of interest, as in \"I(y == 'a') ~ x\"."
            )
        if model.is_separated:
            terms = listing(model.coefficients.separated_terms) or "some fixed effects"
            raise BetahatError(
                f"{verb} needs finite estimates, and separation leaves none for {terms}. Merge "
                "rare levels with lump=, or use ridge."
            )
        coef = model.design.uncentre(model.centred[0])
        if model.mean_labels:
            coef[0] = 0.0
        return cls(model.design, coef)

    @property
    def intercept(self) -> float:
        """The constant term; zero if there is none."""
        return float(self.coef[0]) if self.design.intercept else 0.0

    @cached_property
    def terms(self) -> list[Placed]:
        """The terms that have a coefficient other than zero."""
        return [item for item in self.design.layout.terms if self.coef[item.columns].any()]

    def variables(self, batch: Batch) -> dict[int, Array]:
        """Compute the variables of `terms`, by number. The columns of others may be absent."""
        used = {index for item in self.terms for index in item.term.variables}
        design = self.design
        return {index: design.variables[index].values(batch, design.state) for index in used}

    def value(self, item: Placed, values: Any) -> Floats:
        """Return what one of `terms` adds to each row, given its variables' values by number."""
        if coded := self._coded.get(item):
            parts = coded.parts(values, {})
            return np.asarray(np.sum([own.dot(self._padded[own.places]) for own in parts], axis=0))
        return np.asarray(self.coef[item.columns] @ item.to_dense(values))

    @cached_property
    def _padded(self) -> Floats:
        return np.append(self.coef, 0.0)  # a baseline's place is one past the last column

    @cached_property
    def _coded(self) -> "dict[Placed, CodedTerm | SparseTerm]":
        layout = self.design.layout
        dense = {item for item, _ in layout.dense}
        others = (item for item in layout.terms if item.columns and item not in dense)
        return dict(zip(others, layout.coded, strict=True))


def group_effects(model: LinearModel, block: Block) -> Iterator[Floats]:
    """Yield what each random term adds to each row, or what all the absorbed effects do."""
    if model.has("random"):
        groups = (own for own in block.groups if own.kind == "random")
        for term, codes in zip(model.random.terms, groups, strict=True):
            yield replace(model.random, terms=(term,)).of_rows(replace(block, groups=(codes,)))
    if model.effects:
        design = model.design
        effects = model.effects.of_rows(block, model.basis.null_vector, design.scores_all)
        yield effects - design.column_centres @ model.centred[0]


def group_effect_names(design: Encoding) -> list[str]:
    """Name what `group_effects` yields. Of absorbed effects, only the sum is identified."""
    names = []
    for term in design.random:
        varying = [str(int(term.intercept)), *design.effect_names(term)[term.intercept :]]
        names.append(f"({' + '.join(varying)} | {term.grouping.name})")
    absorbed = " + ".join(factor.name for factor in design.absorbed)
    return [*names, absorbed] if absorbed else names


def contribution_columns(model: LinearModel) -> Columns:
    """Say how to compute the columns of `contributions`."""
    equation, design = Equation.of(model, "contributions"), model.design
    terms = design.layout.terms
    names = [item.name for item in terms] + group_effect_names(design)
    if design.offsets:
        names.append(f"offset({' + '.join(expr.text for expr in design.offsets)})")
    places = {item: place for place, item in enumerate(terms, 1)}

    def compute(block: Block) -> Floats:
        values, found = equation.variables(block.batch), np.zeros((1 + len(names), len(block)))
        found[0] = equation.intercept
        for item in equation.terms:
            found[places[item]] = equation.value(item, values)
        for place, effects in enumerate(group_effects(model, block), 1 + len(terms)):
            found[place] = effects
        if block.offset is not None:
            found[-1] = block.offset
        found[:, np.isnan(model.eta(block))] = np.nan
        return found

    return Columns(_distinct([BASELINE, *names]), compute)


def _distinct(names: Sequence[str]) -> list[str]:
    """Quote a name that is taken, as when the data has a column called baseline."""
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name = f"`{name}`"
        found[name] = None
    return list(found)


def computed(model: Model, columns: Columns, data: object, unseen: Unseen) -> dict[str, Floats]:
    """Compute some columns for all the rows of `data`, by name."""
    values = _run(model.scorer(unseen), columns.compute, len(columns.names), data)
    return dict(zip(columns.names, values, strict=True))
