"""Which contrasts of the coefficients rest on too few clusters to have a standard error.

An estimate is a weighted sum of the responses. A cluster's share of those weights' squares is its
partial leverage for that contrast, however the columns are coded.
"""

from dataclasses import dataclass

import numpy as np

from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.soundness import require, require_shapes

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

    def too_few(self, contrasts: Floats) -> Bools:
        """Mark those of (contrasts, equations, working columns) that have no test."""
        directions = contrasts @ self.axes
        sizes = np.abs(directions).max(axis=(1, 2), keepdims=True, initial=np.finfo(float).tiny)
        directions /= sizes

        def squares(along: Floats) -> Floats:
            return np.asarray(np.square(along).sum(axis=1))

        whole, lone = (squares(own).sum(axis=1) for own in (directions, directions @ self.lone.T))
        shares = _by_owner(squares(directions @ self.heavy.T), self.owners)
        lopsided = NO_TEST * np.square(shares).sum(axis=1) > whole**2
        return np.asarray(lopsided | (lone > _MOST_UNSEEN * whole))

    def too_few_jointly(self, contrasts: Floats, n_clusters: float) -> bool:
        """Whether some combination of such contrasts rests on one or two clusters alone."""
        directions = (contrasts @ self.axes).reshape(-1, self.axes.shape[1])
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        span = _holding(directions / np.where(lengths > 0, lengths, 1.0), 1e-24)
        if (np.linalg.svd(self.lone @ span.T, compute_uv=False) ** 2 > _MOST_UNSEEN).any():
            return True
        heavy = self.heavy @ span.T
        # One cluster may hold what it may of a single contrast, and a fair share of each other.
        most = NO_TEST**-0.5 + (len(span) - 1) / n_clusters
        over = np.flatnonzero(np.bincount(self.owners, np.square(heavy).sum(axis=1)) > most)
        if any(len(_holding(heavy[self.owners == owner], most)) for owner in over):
            return True
        return len(held_by_two(heavy, self.owners, _NEARLY_WHOLE)) > 0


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
