"""A design matrix in memory: its dense columns, then its sparse ones."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from betahat.base import tuning
from betahat.base.arrays import Floats, Ints
from betahat.engine.threads import run_in_order


@dataclass(frozen=True, eq=False)
class Columns:
    """Both parts hold a column of X in each of their rows."""

    dense: Floats
    sparse: Any = None  # a `csr_array`, if there are any such columns

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.dense) + (0 if self.sparse is None else int(self.sparse.shape[0]))

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return int(self.dense.shape[1])

    @property
    def n_values(self) -> int:
        """How many are stored."""
        return self.dense.size + (0 if self.sparse is None else int(self.sparse.nnz))

    @cached_property
    def _products(self) -> tuple[Any, Any]:
        """The sparse part of X and of X', stored in long runs, which are the quickest to read."""
        is_wide = self.sparse.shape[0] > self.n_rows
        transposed = self.sparse.tocsc() if is_wide else self.sparse
        if max(*transposed.shape, transposed.nnz) < 2**31:
            indices = (own.astype(np.int32) for own in (transposed.indices, transposed.indptr))
            transposed = type(transposed)((transposed.data, *indices), transposed.shape)
        return transposed.T, transposed

    @cached_property
    def _squares(self) -> Any:
        return self._products[1].power(2)

    def take(self, columns: Ints) -> "Columns":
        """Return some columns, given in ascending order."""
        if len(columns) == self.width:
            return self
        dense, sparse = np.split(columns, [np.searchsorted(columns, len(self.dense))])
        return Columns(
            self.dense if len(dense) == len(self.dense) else self.dense[dense],
            csr_array(self.sparse[sparse - len(self.dense)]) if len(sparse) else None,
        )

    def toarray(self) -> Floats:
        """Write out X', as (width, rows)."""
        return self.dense if self.sparse is None else np.vstack([self.dense, self.sparse.toarray()])

    def dot(self, coef: Floats) -> Floats:
        """Return X @ coef; coefficients of shape (k, width) give (k, rows)."""
        result: Floats = np.dot(coef[..., : len(self.dense)], self.dense)
        if self.sparse is not None:
            result += (self._products[0] @ coef[..., len(self.dense) :].T).T
        return result

    def tdot(self, vectors: Floats) -> Floats:
        """Return X.T @ vectors; vectors of shape (k, rows) give (k, width)."""
        if self.dense.size > tuning.HELD_VALUES_A_TASK and len(self.dense) > self.n_rows:
            runs = np.array_split(
                self.dense, 2 * (self.dense.size // (2 * tuning.HELD_VALUES_A_TASK) + 1)
            )
            tasks = [partial(np.dot, vectors, run.T) for run in runs]
            dense = np.hstack(list(run_in_order(tasks, len(tasks))))
        else:
            dense = np.dot(vectors, self.dense.T)
        if self.sparse is None:
            return dense
        return np.concatenate([dense, (self._products[1] @ vectors.T).T], axis=-1)

    def sums_of_squares(self, weights: Floats) -> Floats:
        """Return `tdot` for the squares of X's values."""
        step = max(1, tuning.HELD_VALUES_AT_ONCE // self.n_rows)
        runs = range(0, max(len(self.dense), 1), step)
        sums = [np.dot(weights, np.square(self.dense[start : start + step]).T) for start in runs]
        if self.sparse is not None:
            sums.append((self._squares @ weights.T).T)
        return np.hstack(sums)

    def kernel(self, weights: Floats) -> Floats:
        """Return X diag(weights) X', with a row and a column for each row of X."""
        kernel, roots = np.zeros((self.n_rows, self.n_rows)), np.sqrt(weights)[:, None]
        step = max(2 * self.n_rows, tuning.HELD_VALUES_AT_ONCE // self.n_rows)
        for start in range(0, len(self.dense), step):
            run = self.dense[start : start + step]
            scaled = run * roots[start : start + len(run)]
            kernel += np.dot(scaled.T, scaled)
        if self.sparse is not None:
            scattered = csr_array(self.sparse * roots[len(self.dense) :])
            kernel += (scattered.T @ scattered).toarray()
        return kernel
