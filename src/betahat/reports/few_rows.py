"""Which estimates rest on few rows."""

from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import counted
from betahat.design import Block, Rows
from betahat.design.block import total
from betahat.design.variables import Variable
from betahat.plot.sampling import Sample

FEW_ROWS = 30  # an estimate from fewer is called rough
TOO_FEW_TO_RANK = 10  # a level with fewer is an extreme by chance


class TrainingRows(NamedTuple):
    """The rows that a model was fitted on."""

    rows: Rows
    sample: Sample

    def level_counts(self, factor: Variable) -> Floats:
        """Count the rows in each level."""
        state, size = self.rows.design.state, len(factor.levels or ())
        counts = self.rows.reduce(
            lambda block: np.bincount(factor.values(block.batch, state), block.counts, size)
        )
        return np.asarray(counts, np.float64)

    def rows_behind(self, column: int) -> float:
        """Count the rows that inform a slope: in a flag or the like, those off its usual value."""

        def values(block: Block) -> Floats:
            return np.asarray(block.select(np.array([column])).dot(np.ones((1, 1)))[0])

        seen, counts = np.unique(values(self.sample.block), return_counts=True)
        usual, n_others = seen[counts.argmax()], counts.sum() - counts.max()
        if n_others >= min(FEW_ROWS, counts.max()):  # which spares most columns a pass
            return np.inf
        return float(self.rows.reduce(lambda b: total(1.0 * (values(b) != usual), b.counts)))


def caution(n_rows: float, which: str) -> str:
    """Return a sentence to add to an estimate that rests on few rows; otherwise nothing."""
    if n_rows >= FEW_ROWS:
        return ""
    return f" This rests on only {counted(n_rows, 'row')} {which}, so treat it as rough."
