"""A design seen as predictors, for the models that have no equation with a constant term."""

from dataclasses import dataclass, replace

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import FormulaError
from betahat.design.block import Block
from betahat.design.encoding import Encoding
from betahat.design.layout import Term
from betahat.design.rows import Rows
from betahat.design.subsets import with_terms
from betahat.design.variables import Variable


def as_predictors(rows: Rows, model: str) -> Rows:
    """Refuse an offset, and make the design's first column the constant, whatever the formula."""
    design = rows.design
    if design.offsets:
        raise FormulaError(
            f"{model} takes no offset(). Remove it, or use the column as an ordinary predictor."
        )
    return rows if design.intercept else replace(rows, design=replace(design, intercept=True))


def without_contrasts(rows: Rows) -> Rows:
    """Give every level a column, for methods whose answers would otherwise depend on the coding.

    A lone factor of two levels keeps its one column, which any coding only shifts and scales.
    """
    design, terms = rows.design, []
    for term in design.terms:
        sizes = [len(design.variables[index].levels or ()) for index in term.variables]
        terms.append(term if sizes == [2] else Term(term.variables, tuple(map(bool, sizes))))
    return rows if terms == list(design.terms) else replace(rows, design=with_terms(design, terms))


@dataclass(frozen=True, eq=False)
class Features:
    """The terms that are one factor each, and the design's columns for all other terms."""

    design: Encoding
    columns: Ints
    factors: tuple[Variable, ...]

    @classmethod
    def of(cls, design: Encoding) -> "Features":
        """Sort a design's terms."""
        columns: list[int] = []
        factors = []
        for item in design.layout.terms:
            if len(item.n_levels) == 1 and (item.n_levels[0] or item.n_summed[0]):
                factors.append(design.variables[item.term.variables[0]])
            else:
                columns += item.columns
        return cls(design, np.array(columns, np.intp), tuple(factors))

    @property
    def names(self) -> list[str]:
        """The names of the numeric columns."""
        return [self.design.names[column] for column in self.columns]

    @property
    def centres(self) -> Floats:
        """What blocks have subtracted from the numeric columns."""
        return self.design.column_centres[self.columns]

    def numbers(self, block: Block) -> Floats:
        """Return the numeric columns, less `centres`, as (columns, rows). Do not write to it."""
        return block.select(self.columns).to_dense()

    def codes(self, block: Block) -> Ints:
        """Return each factor's level codes as (factors, rows)."""
        codes = [factor.values(block.batch, self.design.state) for factor in self.factors]
        return np.array(codes, np.int32).reshape(len(codes), len(block))
