"""Centre the columns of a sparse matrix that are mostly not zero, as dense columns are.

Such a column may lie far from zero, as a date does, and its spread is then lost in its squares. It
takes no more room written out. A column that is mostly zero has its median there already.
"""

from functools import partial

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.design import Block, Rows
from betahat.design.learn.centres import Centres, SpreadSample


def with_sparse_centred(rows: Rows) -> tuple[Rows, Floats]:
    """Return the rows, and what their blocks now subtract beside the design's own centres."""
    design, centres = rows.design, np.zeros(rows.design.width)
    if not design.intercept or not any(variable.sparse for variable in design.variables):
        return rows, centres
    sample = design.encode(rows.reduce_batches(SpreadSample.of).rows()).sparse_columns()
    filled = np.flatnonzero(2 * (sample != 0).sum(axis=0) >= sample.shape[0])
    if len(filled):
        centres[filled] = Centres.of(sample[:, filled].toarray().T).values
    if not len(moved := np.flatnonzero(centres)):
        return rows, centres
    return rows.map_blocks(partial(_centred, moved, centres[moved]), len(moved)), centres


def _centred(moved: Ints, centres: Floats, block: Block) -> Block:
    columns = block.sparse_columns()[:, moved].toarray().T - centres[:, None]
    return block.with_replaced(moved, columns)
