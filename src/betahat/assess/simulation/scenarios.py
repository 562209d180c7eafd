"""Classes drawn from known mixtures, for which the best possible classifier can be written down."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from betahat.base.arrays import Array, Floats, Ints
from betahat.base.errors import BetahatError
from betahat.base.levels import MAX_CLASSES


@dataclass(frozen=True, eq=False)
class Mixture:
    """Gaussian or t components, each belonging to one class."""

    owners: Ints  # each component's class
    weights: Floats
    means: Floats  # (components, columns)
    roots: Floats  # the lower Cholesky factor of each covariance
    df: float = np.inf

    @property
    def n_classes(self) -> int:
        """The number of classes."""
        return int(self.owners.max()) + 1

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Floats, Ints]:
        """Return points as (n, columns), and their classes."""
        components = rng.choice(len(self.weights), n, p=self.weights)
        points = rng.standard_normal((n, self.means.shape[1]))
        if np.isfinite(self.df):
            points /= np.sqrt(rng.chisquare(self.df, (n, 1)) / self.df)
        for component, (mean, root) in enumerate(zip(self.means, self.roots, strict=True)):
            own = components == component
            points[own] = mean + points[own] @ root.T
        return points, self.owners[components]

    def posterior(self, points: Floats) -> Floats:
        """Return each class's probability as (classes, n)."""
        scores = np.full((self.n_classes, len(points)), -np.inf)
        parts = zip(self.owners, self.weights, self.means, self.roots, strict=True)
        for owner, weight, mean, root in parts:
            white = linalg.solve_triangular(root, (points - mean).T, lower=True, check_finite=False)
            distances = np.einsum("ij,ij->j", white, white)
            if np.isfinite(self.df):
                distances = (self.df + len(mean)) * np.log1p(distances / self.df)
            own = np.log(weight) - np.log(root.diagonal()).sum() - distances / 2
            np.logaddexp(scores[owner], own, out=scores[owner])
        return np.asarray(special.softmax(scores, axis=0))


def gaussian_classes(means: object, covariance: object, priors: object) -> Mixture:
    """Make one Gaussian for each class from what a user gave, or refuse it."""
    centres = _numbers("means", means)
    centres = centres[:, None] if centres.ndim == 1 else centres
    if centres.ndim != 2 or not 2 <= len(centres) <= MAX_CLASSES or not centres.size:
        raise BetahatError(
            f"means needs a row for each of 2 to {MAX_CLASSES:,} classes, such as [[0, 0], [1, 1]]."
        )
    n_classes, width = centres.shape
    spread = _numbers("covariance", 1.0 if covariance is None else covariance)
    if spread.shape in ((), (n_classes,)):
        spread = spread[..., None, None] * np.eye(width)
    if spread.shape not in ((width, width), (n_classes, width, width)):
        raise BetahatError(
            f"covariance has shape {spread.shape}. Give a variance or a {width} by {width} matrix, "
            f"or one of those for each of the {n_classes} classes."
        )
    symmetric = np.allclose(spread, np.swapaxes(spread, -1, -2), atol=1e-12 * np.abs(spread).max())
    try:
        roots = np.linalg.cholesky(spread)
    except np.linalg.LinAlgError:
        symmetric = False
    if not symmetric:
        raise BetahatError("covariance must be symmetric and positive definite. Check its entries.")
    each: Floats = np.broadcast_to(roots, (n_classes, width, width)).astype(np.float64, copy=False)
    return Mixture(np.arange(n_classes), shares(priors, n_classes), centres, each)


def shares(priors: object, n_classes: int) -> Floats:
    """Check the classes' probabilities; None is equal ones."""
    if priors is None:
        return np.full(n_classes, 1 / n_classes)
    given = _numbers("priors", priors)
    if given.shape != (n_classes,) or given.min() <= 0 or abs(given.sum() - 1) > 1e-6:
        raise BetahatError(f"priors must be {n_classes} positive numbers that add up to 1.")
    return np.asarray(given / given.sum())


def _numbers(option: str, values: object) -> Floats:
    try:
        numbers = np.array(values, np.float64)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if not np.isfinite(numbers).all():
        raise BetahatError(f"{option} must be finite numbers, in lists of equal length.")
    return numbers


def _blobs(first: Array, second: Array, spread: float, df: float = np.inf) -> Mixture:
    """Make two equally likely classes of round components, with centres given as x + yi."""
    sizes = np.array([len(first), len(second)])
    centres = np.concatenate([first, second])
    roots = np.broadcast_to(spread * np.eye(2), (len(centres), 2, 2))
    means = np.column_stack([centres.real, centres.imag])
    return Mixture(np.repeat([0, 1], sizes), np.repeat(0.5 / sizes, sizes), means, roots, df)


def _circle(n: int) -> Array:
    return np.exp(2j * np.pi * np.arange(n) / n)


def _moons() -> Mixture:
    arc = _circle(24)[:13]
    return _blobs(arc, 1 + 0.5j - arc, 0.3)


def _correlated(rho: float) -> list[list[float]]:
    return [[1, rho], [rho, 1]]


SCENARIOS: dict[str, Callable[[], Mixture]] = {
    "shared": lambda: gaussian_classes([[0, 0], [1.5, 0]], _correlated(0.5), None),
    "separate": lambda: gaussian_classes(
        [[0, 0], [1, 0.5]], [_correlated(0.7), _correlated(-0.7)], None
    ),
    "heavy_tails": lambda: _blobs(np.array([0j]), np.array([1.5 + 1.5j]), 1.0, df=3),
    "xor": lambda: _blobs(np.array([1 + 1j, -1 - 1j]), np.array([1 - 1j, -1 + 1j]), 0.7),
    "rings": lambda: _blobs(_circle(12), 2 * _circle(24), 0.4),
    "moons": _moons,
}
