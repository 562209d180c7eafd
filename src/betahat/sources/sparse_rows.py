"""A SciPy sparse matrix as a column of a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.base.arrays import Array, Bools, Floats


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Rows of a `csr_array`, which answer as a 2-D array would wherever they can stay sparse."""

    matrix: Any
    ndim = 2
    dtype = np.dtype(np.float64)

    @classmethod
    def of(cls, values: Any) -> "SparseRows":
        """Hold a matrix of any format, or a 2-D array. The caller's own is never changed."""
        from scipy.sparse import csr_array

        if isinstance(values, SparseRows):
            return values
        matrix = csr_array(values, dtype=np.float64)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return cls(matrix)

    @classmethod
    def joined(cls, pieces: Any) -> "SparseRows":
        """Stack runs of rows."""
        from scipy.sparse import vstack

        return cls(vstack([piece.matrix for piece in pieces], format="csr"))

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return len(self), int(self.matrix.shape[1])

    @property
    def T(self) -> Floats:
        """The values written out, for a function or an interaction."""
        return np.asarray(self.matrix.toarray().T)

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def __getitem__(self, selection: Any) -> "SparseRows":
        return SparseRows(self.matrix[selection])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.matrix.toarray(), dtype)

    def __matmul__(self, vector: Floats) -> Floats:
        return np.asarray(self.matrix @ vector)

    def min(self) -> float:
        """Return the least value; NaN if any is missing."""
        return float(self.matrix.min())

    def max(self) -> float:
        """Return the greatest value."""
        return float(self.matrix.max())

    def rows_with(self, marked: Bools) -> Bools:
        """Mark the rows that hold any of the marked stored values."""
        rows = np.zeros(len(self), bool)
        rows[np.searchsorted(self.matrix.indptr, np.flatnonzero(marked), "right") - 1] = True
        return rows
