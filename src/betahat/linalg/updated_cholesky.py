"""A Cholesky factor that follows a set of columns as some join it and others leave."""

import numpy as np
from scipy.linalg import lapack

from betahat.base.arrays import Bools, Floats, Ints

_PANEL = 16  # LAPACK's block size for the reflections that restore a triangle


class UpdatedCholesky:
    """The upper triangle R for which R'R is a positive definite matrix on the columns `order`."""

    def __init__(self) -> None:
        self.order: Ints = np.arange(0)
        # R is the top left corner, which LAPACK reads in place. The rest is room to grow.
        self._room = np.zeros((0, 0), order="F")

    def clear(self) -> None:
        """Forget every column."""
        self.order = self.order[:0]

    def append(self, columns: Ints, products: Floats) -> bool:
        """Add columns, given their (old + new, new) products; False if that is not definite."""
        old, size = len(self.order), len(products)
        if size > len(self._room):
            room = np.zeros((size + size // 2,) * 2, order="F")
            room[:old, :old] = self._room[:old, :old]
            self._room = room
        corner = products[old:]
        if old:
            side = lapack.dtrtrs(self._room[:, :old], products[:old], trans=1)[0]
            self._room[:old, old:size] = side
            corner = corner - side.T @ side
        triangle, failed = lapack.dpotrf(corner.T)
        if not failed:
            self._room[old:size, old:size] = triangle
            self.order = np.concatenate([self.order, columns])
        return not failed

    def keep(self, kept: Bools) -> None:
        """Remove the columns of `order` that are not marked. Later ones cost less."""
        first, size, room = int(kept.argmin()), len(kept), self._room
        later = first + np.flatnonzero(kept[first:])
        if len(later):
            end, columns = first + len(later), room.T[later, :size]
            gone = first + np.flatnonzero(~kept[first:])
            # Below its diagonal, the room holds whatever was there before.
            rows = columns[:, gone] * (gone < later[:, None])
            triangle = columns.take(later, axis=1).T
            panel = min(_PANEL, len(later))
            room[:first, first:end] = columns[:, :first].T
            room[first:end, first:end] = lapack.dtpqrt(0, panel, triangle, rows.T, 1, 1)[0]
        self.order = self.order[kept]

    def solve(self, right: Floats) -> Floats:
        """Return x for which R'R x is `right`."""
        triangle = self._room[:, : len(self.order)]
        solution: Floats = lapack.dtrtrs(triangle, lapack.dtrtrs(triangle, right, trans=1)[0])[0]
        return solution
