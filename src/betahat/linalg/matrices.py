"""Operations on a matrix that is a NumPy array, or if it is mostly zeros a SciPy `csr_array`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Floats

Matrix: TypeAlias = Any


def is_sparse(matrix: Matrix) -> bool:
    """Tell the two kinds apart, without importing SciPy's."""
    return not isinstance(matrix, np.ndarray)


def as_dense(matrix: Matrix) -> Floats:
    """Write a matrix out."""
    return np.asarray(matrix.toarray() if is_sparse(matrix) else matrix)


def as_sparse(matrix: Matrix) -> Matrix:
    """Drop a matrix's zeros. A row of NaN keeps only its first two, which spread as all would."""
    from scipy.sparse import csr_array

    if not is_sparse(matrix) and (lost := np.isnan(matrix).all(axis=1)).any():
        matrix = matrix.copy()
        matrix[lost, 2:] = 0.0
    return csr_array(matrix)


def compacted(matrix: Matrix) -> Matrix:
    """Make a matrix sparse if it is large and mostly zeros, as a factor's contrasts are."""
    if is_sparse(matrix) or matrix.size <= tuning.SPARSE_MATRIX_VALUES:
        return matrix
    n_values = np.count_nonzero((matrix > 0) | (matrix < 0))
    return as_sparse(matrix) if tuning.SPARSE_MATRIX_COST * n_values < matrix.size else matrix


def stack_rows(matrices: Sequence[Matrix]) -> Matrix:
    """Stack matrices of one kind."""
    if len(matrices) == 1:
        return matrices[0]
    if not is_sparse(matrices[0]):
        return np.concatenate(matrices)
    from scipy.sparse import vstack

    return vstack(matrices, format="csr")


def scale_rows(matrix: Matrix, factors: Floats) -> Matrix:
    """Multiply each row by a number."""
    if not is_sparse(matrix):
        return matrix * factors[:, None]
    scaled = matrix.data * factors.repeat(np.diff(matrix.indptr))
    return type(matrix)((scaled, matrix.indices, matrix.indptr), matrix.shape)


def quadratic_forms(rows: Matrix, matrix: Floats) -> Floats:
    """Return x' A x for each row x. Sparse rows read only the part of A that they touch."""
    forms = np.empty(rows.shape[0])
    step = tuning.SPARSE_CONTRASTS_JUDGED if is_sparse(rows) else tuning.CONTRASTS_JUDGED
    for start in range(0, len(forms), step):
        some, own = rows[start : start + step], matrix
        if is_sparse(some):
            used, places = np.unique(some.indices, return_inverse=True)
            some = type(some)((some.data, places, some.indptr), (some.shape[0], len(used)))
            own = matrix[np.ix_(used, used)]
        forms[start : start + step] = np.einsum("ij,ij->i", some @ own, as_dense(some))
    return forms
