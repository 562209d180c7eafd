"""Which contrasts of the coefficients rest on too few clusters to have a standard error.

An estimate is a weighted sum of the responses. A cluster's share of those weights' squares is its
partial leverage for that contrast, however the columns are coded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.soundness import require, require_shapes
from betahat.linalg.cholesky import orthogonalize
from betahat.linalg.inverse import Inverse
from betahat.linalg.matrices import Matrix, is_sparse, quadratic_forms, stack_rows

# An effective number of clusters. Two equal ones, or two among many untreated, fall below it.
NO_TEST = 2.5
# Of a contrast's variance, the most that may come from what too few clusters identify.
_MOST_UNSEEN = 0.2
# Among many contrasts one is lopsided by chance, so a joint test is lost only at this share.
_NEARLY_WHOLE = 0.89


@dataclass(frozen=True, eq=False)
class ClusterShares:
    """The directions in which single clusters hold much of the information.

    Directions are rows, in coordinates where the information of all clusters is the identity.
    """

    axes: Floats  # (working columns, coordinates): a contrast times these is its direction
    lone: Floats  # orthonormal directions whose variance the errors cannot see
    heavy: Floats  # squared, a product with one of these adds to its cluster's partial leverage
    owners: Ints  # the cluster of each of `heavy`, numbered from 0 in ascending order

    def require_sound(self, width: int) -> None:
        """Check those read from a model file, given the number of working columns."""
        size, count = self.axes.shape[-1:], self.owners.size
        require_shapes(self, axes=(width, *size), heavy=(count, *size), owners=(count,))
        require_shapes(self, lone=(*self.lone.shape[:1], *size))
        steps = np.diff(self.owners, prepend=-1)
        require(np.isin(steps, (0, 1)).all() and steps[:1].all(), "its clusters are out of order")
        arrays = self.axes, self.lone, self.heavy
        require(all(np.isfinite(own).all() for own in arrays), "a cluster's share is not finite")

    def too_few(self, equations: Sequence[Matrix]) -> Bools:
        """Mark the contrasts that have no test, given their multiples in each equation."""
        marks, step = np.zeros(equations[0].shape[0], bool), tuning.CONTRASTS_JUDGED
        if not (len(self.lone) or len(self.heavy)):
            return marks
        for start in range(0, len(marks), step):
            whole, along = self._squares([own[start : start + step] for own in equations])
            with np.errstate(divide="ignore", invalid="ignore"):
                lone, heavy = np.hsplit(along / whole[:, None], [len(self.lone)])
            lopsided = NO_TEST * np.square(_by_owner(heavy, self.owners)).sum(axis=1) > 1
            marks[start : start + step] = lopsided | (lone.sum(axis=1) > _MOST_UNSEEN)
        return marks

    def _squares(self, equations: Sequence[Matrix]) -> tuple[Floats, Floats]:
        """Square the contrasts' directions: their lengths, and products with `lone` and `heavy`."""
        if is_sparse(equations[0]):
            inverse, along = self._in_working_columns
            whole = sum(quadratic_forms(own, inverse) for own in equations)
            return np.asarray(whole), np.asarray(sum(np.square(own @ along) for own in equations))
        directions = np.stack(equations) @ self.axes
        directions /= np.abs(directions).max((0, 2), keepdims=True, initial=np.finfo(float).tiny)
        along = np.concatenate([directions @ self.lone.T, directions @ self.heavy.T], axis=2)
        return np.square(directions).sum(axis=(0, 2)), np.square(along).sum(axis=0)

    @cached_property
    def _in_working_columns(self) -> tuple[Floats, Floats]:
        return self.axes @ self.axes.T, self.axes @ np.vstack([self.lone, self.heavy]).T

    def too_few_jointly(self, equations: Sequence[Matrix], n_clusters: float) -> bool:
        """Whether some combination of such contrasts rests on one or two clusters alone."""
        if not (len(self.lone) or len(self.heavy)):
            return False
        lone, heavy = np.vsplit(self._in_span(equations), [len(self.lone)])
        # No row is longer than the largest singular value, which is slow to find.
        if np.square(lone).sum(axis=1).max(initial=0) > _MOST_UNSEEN:
            return True
        if (np.linalg.svd(lone, compute_uv=False) ** 2 > _MOST_UNSEEN).any():
            return True
        # One cluster may hold what it may of a single contrast, and a fair share of each other.
        most = NO_TEST**-0.5 + (heavy.shape[1] - 1) / n_clusters
        over = np.flatnonzero(np.bincount(self.owners, np.square(heavy).sum(axis=1)) > most)
        if any(len(_holding(heavy[self.owners == owner], most)) for owner in over):
            return True
        return len(held_by_two(heavy, self.owners, _NEARLY_WHOLE)) > 0

    def _in_span(self, equations: Sequence[Matrix]) -> Floats:
        """Project `lone` and `heavy` on orthonormal directions that span the contrasts."""
        rows = stack_rows(equations)
        if is_sparse(rows):  # and so, far from parallel
            inverse, along = self._in_working_columns
            found = orthogonalize(Inverse(inverse).between(rows))
            kept = np.flatnonzero(found.independent)
            products = (rows @ along).T @ found.combinations_of(kept)
            return np.asarray(products / np.sqrt(found.squares[kept]))
        directions = rows @ self.axes
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        span = _holding(directions / np.where(lengths > 0, lengths, 1.0), 1e-24)
        return np.vstack([self.lone, self.heavy]) @ span.T


def held_by_two(heavy: Floats, owners: Ints, share: float) -> Floats:
    """Return orthonormal directions in which one or two clusters have over `share` between them."""
    found = [heavy[:0]]
    traces = np.bincount(owners, np.square(heavy).sum(axis=1))
    for owner in np.flatnonzero(traces > share / 2):
        # One of the two has at least half, and its partner is the next along that direction.
        leading = _holding(heavy[owners == owner], share / 2)
        others = _by_owner(np.square(leading @ heavy.T), owners)
        others[:, owner] = 0.0
        for partner in np.unique(others.argmax(axis=1)):
            found.append(_holding(heavy[np.isin(owners, [owner, partner])], share))
    return _holding(np.vstack(found), 1e-8)


def _holding(heavy: Floats, share: float) -> Floats:
    _, roots, directions = np.linalg.svd(heavy, full_matrices=False)
    return np.asarray(directions[roots**2 > share])


def _by_owner(values: Floats, owners: Ints) -> Floats:
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    return np.add.reduceat(values, starts, axis=1) if len(starts) else values
