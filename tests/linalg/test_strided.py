"""Columns are written alike, however they lie in memory."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from betahat.linalg.strided import write_each_shifted, write_shifted

N_ROWS = 9001
WHOLE = np.random.default_rng(0).normal(1e9, 1, (8, 2 * N_ROWS))
BY_COLUMN, BY_ROW = WHOLE[:, :N_ROWS], np.asfortranarray(WHOLE)[:, :N_ROWS]

LAYOUTS = {
    "by column": list(BY_COLUMN),
    "by row": list(BY_ROW),
    "backwards": list(BY_COLUMN[::-1, ::-1]),
    "unevenly spaced": [BY_COLUMN[j] for j in (0, 1, 2, 4, 6, 7, 3, 3, 3, 5)],
    "separate": [column.copy() for column in BY_COLUMN],
    "other strides": [BY_COLUMN[0], BY_COLUMN[1], WHOLE[2, ::2], BY_COLUMN[3]],
    "other types": [BY_COLUMN[0], BY_COLUMN[1], BY_COLUMN[2].view(np.int64), BY_COLUMN[3]],
    "float32": list(BY_COLUMN.astype(np.float32)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("skipped", [0, 3])
def test_vectors_go_to_their_rows(layout, skipped):
    rows = [row for row in range(12) if row != skipped]
    vectors, shifts = dict(zip(rows, LAYOUTS[layout], strict=False)), 1e9 + np.arange(12) / 7
    found, expected = np.zeros((2, 12, N_ROWS))
    for row, vector in vectors.items():
        expected[row] = vector.astype(float) - shifts[row]
    write_each_shifted(vectors, shifts, found)
    assert_array_equal(found, expected)


@pytest.mark.parametrize("n_rows", [0, 1, 3126, N_ROWS])
def test_a_row_major_matrix_is_turned(n_rows):
    shifts, found = 1e9 + np.arange(8.0), np.zeros((8, n_rows))
    write_shifted(BY_ROW[:, :n_rows], shifts, found)
    assert_array_equal(found, BY_COLUMN[:, :n_rows] - shifts[:, None])
