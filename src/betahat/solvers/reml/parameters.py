"""The coordinates in which variances and penalties are searched for.

A random term's covariance, relative to the dispersion, is D = ΛΛ'. The lower triangle of Λ is
free, signs and all, so a variance of zero or a correlation of one is an ordinary minimum and not
a bound. The logs of the smooths' penalties follow. A criterion may add coordinates of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats, Ints


class TermPlace(NamedTuple):
    """Where a random term's effects are among those of its factor."""

    factor: int
    effects: slice
    span: slice  # in the vector of all random effects, where it is (effects, levels)

    @property
    def width(self) -> int:
        """The number of effects that each level has."""
        return int(self.effects.stop - self.effects.start)

    @property
    def n_levels(self) -> int:
        """The number of levels."""
        return int(self.span.stop - self.span.start) // self.width

    def of(self, effects: Floats) -> Floats:
        """Return the term's part of all random effects, as (..., width, levels)."""
        own = effects[..., self.span]
        return own.reshape(*own.shape[:-1], self.width, self.n_levels)


class Derivatives(NamedTuple):
    """A criterion's derivatives in each factor's D, and in the log penalties."""

    gradients: tuple[Floats, ...]  # (k, k)
    information: tuple[Floats, ...]  # (k, k, k, k): expected curvature, as if levels were unrelated
    penalty_gradient: Floats
    penalty_hessian: Floats
    # The two parts of each gradient, seen and expected, with the levels weighted by their sizes.
    spreads: tuple[tuple[Floats, Floats], ...] = ()


@dataclass(frozen=True, eq=False)
class Parameters:
    """The meaning of the search's coordinates."""

    terms: tuple[TermPlace, ...]
    widths: tuple[int, ...]  # how many effects a level of each factor has
    roots: tuple[Floats, ...]  # (rank, fixed columns) for each smooth, whose penalty is λ root'root
    gram: Floats  # the cross-products of the fixed columns
    unit: float  # of Λ: one over the mean weight's root, so the weights' scale moves no coordinate

    @property
    def n_fixed(self) -> int:
        """The number of fixed columns."""
        return len(self.gram)

    @cached_property
    def balanced(self) -> Floats:
        """The log penalties that weigh as much as the data in each smooth's sharpest bends."""
        sizes = [np.square(root).sum(axis=0) for root in self.roots]
        return _log_weights([self.gram.diagonal() @ own / (own @ own) for own in sizes])

    @cached_property
    def stiff(self) -> Floats:
        """The same for its gentlest bend, which is far more where the knots are uneven."""
        columns = (self.rotation[:, place] for place in self.penalized)
        sizes = [np.sum(self.gram @ own * own) for own in columns]
        return np.maximum(_log_weights(sizes), self.balanced)

    @cached_property
    def places(self) -> tuple[slice, ...]:
        """The coordinates of each random term."""
        return consecutive([term.width * (term.width + 1) // 2 for term in self.terms])

    @property
    def penalties(self) -> slice:
        """The coordinates that are log penalties."""
        first = self.places[-1].stop if self.terms else 0
        return slice(first, first + len(self.roots))

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return int(self.penalties.stop)

    @property
    def start(self) -> Floats:
        """Uncorrelated effects as large as the errors, and moderate penalties."""
        identities = [np.eye(term.width)[triangle(term.width)] for term in self.terms]
        return np.concatenate([*identities, self.balanced])

    def scaled_start(self, log_ratio: float) -> Floats:
        """Return `start` with its variances multiplied by a ratio, and its penalties divided."""
        roots = self.start[: self.penalties.start]
        return np.append(roots * np.exp(log_ratio / 2), self.balanced - log_ratio)

    @property
    def lower(self) -> Floats:
        """The least value of each coordinate."""
        free = np.full(self.penalties.start, -np.inf)
        return np.append(free, self.balanced - tolerances.LOG_PENALTY_RANGE)

    @property
    def upper(self) -> Floats:
        """The greatest value of each coordinate."""
        free = np.full(self.penalties.start, np.inf)
        return np.append(free, self.stiff + tolerances.LOG_PENALTY_PAST_STIFF)

    @cached_property
    def penalized(self) -> tuple[slice, ...]:
        """Each smooth's place among the columns of `rotation`, which has them first."""
        return consecutive([len(root) for root in self.roots])

    @property
    def unpenalized(self) -> int:
        """The number of fixed directions that no penalty touches."""
        return self.n_fixed - sum(map(len, self.roots))

    @cached_property
    def rotation(self) -> Floats:
        """Combinations of the fixed columns in which each penalty is λ times an identity.

        However large a penalty then grows, its rounding cannot reach the directions it leaves free.
        """
        identity = np.eye(self.n_fixed)
        if not self.roots:
            return identity
        # Smooths that share no column are rotated apart, which leaves the result sparse.
        n_penalties = np.sum([root.any(axis=0) for root in self.roots], axis=0)
        penalized, unpenalized = [], []
        for root in self.roots if n_penalties.max() == 1 else [np.vstack(self.roots)]:
            touched = root.any(axis=0)
            free = np.linalg.svd(root[:, touched])[2][len(root) :]
            own = identity[:, touched] @ np.linalg.inv(np.vstack([root[:, touched], free]))
            penalized.append(own[:, : len(root)])
            unpenalized.append(own[:, len(root) :])
        return np.hstack([*penalized, *unpenalized, identity[:, n_penalties == 0]])

    def term_roots(self, point: Floats) -> list[Floats]:
        """Return each random term's Λ."""
        roots = [np.zeros((term.width, term.width)) for term in self.terms]
        for root, place in zip(roots, self.places, strict=True):
            root[triangle(len(root))] = self.unit * point[place]
        return roots

    def factor_roots(self, point: Floats) -> list[Floats]:
        """Return each factor's Λ, which has a block for each of its terms."""
        roots = [np.zeros((width, width)) for width in self.widths]
        for term, root in zip(self.terms, self.term_roots(point), strict=True):
            roots[term.factor][term.effects, term.effects] = root
        return roots

    def fixed_root(self, point: Floats) -> Floats:
        """Return `rotation`, scaled so that each penalty is an identity."""
        scales = np.ones(self.n_fixed)
        for place, log_penalty in zip(self.penalized, point[self.penalties], strict=True):
            scales[place] = np.exp(-log_penalty / 2)
        return self.rotation * scales

    def scaled_roots(self, point: Floats) -> list[Floats]:
        """Return the square root of each smooth's penalty, at its size."""
        sizes = np.exp(point[self.penalties] / 2)
        return [size * root for size, root in zip(sizes, self.roots, strict=True)]

    def penalty_products(self, point: Floats, left: Floats, right: Floats) -> Floats:
        """Return left' S right, for each smooth's penalty S and two sets of fixed coefficients."""
        return np.array([(root @ left) @ (root @ right) for root in self.scaled_roots(point)])

    def chain(self, point: Floats, derivatives: Derivatives) -> tuple[Floats, Floats]:
        """Return a criterion's gradient in the coordinates, and roughly its Hessian."""
        slopes = self._slopes(point)
        gradient, curvature = np.zeros(self.size), self.bend(derivatives)
        for factor, width in enumerate(self.widths):
            own = slopes[factor].reshape(self.size, width**2)
            gradient += own @ derivatives.gradients[factor].ravel()
            paired = derivatives.information[factor].transpose(0, 2, 1, 3)
            curvature += own @ paired.reshape(width**2, width**2) @ own.T
        gradient[self.penalties] = derivatives.penalty_gradient
        curvature[self.penalties, self.penalties] = derivatives.penalty_hessian
        return gradient, curvature

    def bend(self, derivatives: Derivatives) -> Floats:
        """Return the part of the Hessian that comes of D's being quadratic in the coordinates."""
        result = np.zeros((self.size, self.size))
        for term, place in zip(self.terms, self.places, strict=True):
            rows, columns = triangle(term.width)
            own = derivatives.gradients[term.factor][term.effects, term.effects]
            same_column = columns[:, None] == columns
            result[place, place] = 2 * self.unit**2 * own[rows[:, None], rows] * same_column
        return result

    def fall_in_squares(self, point: Floats, dual: Floats, fixed: Floats) -> Floats:
        """Return minus the gradient of the least penalised squares, given their solution.

        That is the gradient of dual' D dual - fixed' S fixed, for the penalty S.
        """
        result = np.zeros(self.size)
        for term, place, root in self._each_term(point):
            own = term.of(dual)
            result[place] = 2 * self.unit * (own @ own.T @ root)[triangle(term.width)]
        result[self.penalties] = -self.penalty_products(point, fixed, fixed)
        return result

    def moved_linearly(self, point: Floats, step: Floats) -> tuple[Floats, bool]:
        """Move each D, not Λ, along a straight line; also say whether one was held back from zero.

        The likelihood is far nearer to what Fisher scoring assumes in D than in its root.
        """
        moved, is_held = point + step, False
        pairs = zip(self._each_term(point), self.term_roots(step), strict=True)
        for (term, place, root), change in pairs:
            relative = np.linalg.lstsq(root, change)[0]
            growth, axes = np.linalg.eigh(np.eye(term.width) + relative + relative.T)
            is_held |= bool(growth[0] < tolerances.SCORING_SHRINKAGE)
            wanted = root @ axes * np.sqrt(np.maximum(growth, tolerances.SCORING_SHRINKAGE))
            lower = np.linalg.qr(wanted.T).R.T
            lower = lower * np.where(lower.diagonal() * root.diagonal() < 0, -1, 1)
            moved[place] = lower[triangle(term.width)] / self.unit
        return moved, is_held

    def _each_term(self, point: Floats) -> Iterator[tuple[TermPlace, slice, Floats]]:
        return zip(self.terms, self.places, self.term_roots(point), strict=True)

    def _slopes(self, point: Floats) -> list[Floats]:
        """Return the derivative of each factor's D in every coordinate."""
        slopes = [np.zeros((self.size, width, width)) for width in self.widths]
        for term, place, root in self._each_term(point):
            rows, columns = triangle(term.width)
            half = self.unit * np.eye(term.width)[rows, :, None] * root.T[columns, None, :]
            slopes[term.factor][place, term.effects, term.effects] = half + half.swapaxes(1, 2)
        return slopes


@cache
def triangle(width: int) -> tuple[Ints, Ints]:
    """Return the rows and columns of a lower triangle, in the order of the coordinates."""
    rows, columns = np.tril_indices(width)
    return rows, columns


def consecutive(sizes: Sequence[int]) -> tuple[slice, ...]:
    """Return slices of these sizes, each starting where the last one stops."""
    stops = np.cumsum(sizes, dtype=int).tolist()
    return tuple(slice(stop - size, stop) for stop, size in zip(stops, sizes, strict=True))


def _log_weights(weights: Sequence[float]) -> Floats:
    """Take logs, with 0 where the data says nothing of a bend and rounding may leave less."""
    return np.log([weight if weight > 0 else 1.0 for weight in weights])
