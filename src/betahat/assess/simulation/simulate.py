"""Classes drawn from known mixtures, with the Bayes classifier that no model can beat."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg, special

from betahat import engine
from betahat.base import limits
from betahat.base.arrays import Array, Floats, Ints
from betahat.base.display import Displayed, Grid, Summary, frame, number
from betahat.base.errors import BetahatError, DataError, LimitError, require_choice, require_count
from betahat.base.keywords import checks_keywords
from betahat.base.levels import label_array
from betahat.design.census import find_gaps, require_finite, usable
from betahat.resampling.seeds import Rng, seed_of
from betahat.sources import Batch, as_source

if TYPE_CHECKING:
    import polars as pl

_BATCH_ROWS = 20_000
# With this many batches, the standard error of an estimated Bayes error is below 0.0005.
_ERROR_BATCHES = 25


@dataclass(frozen=True, eq=False)
class Mixture:
    """Gaussian or t components, each belonging to one class."""

    class_codes: Ints  # each component's class
    weights: Floats
    means: Floats  # (components, columns)
    roots: Floats  # the lower Cholesky factor of each covariance
    df: float = np.inf

    @property
    def n_classes(self) -> int:
        """The number of classes."""
        return int(self.class_codes.max()) + 1

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Floats, Ints]:
        """Return points as (n, columns), and their classes."""
        components = rng.choice(len(self.weights), n, p=self.weights)
        points = rng.standard_normal((n, self.means.shape[1]))
        if np.isfinite(self.df):
            points /= np.sqrt(rng.chisquare(self.df, (n, 1)) / self.df)
        for component, (mean, root) in enumerate(zip(self.means, self.roots, strict=True)):
            own = components == component
            points[own] = mean + points[own] @ root.T
        return points, self.class_codes[components]

    def posterior(self, points: Floats) -> Floats:
        """Return each class's probability as (classes, n)."""
        scores = np.full((self.n_classes, len(points)), -np.inf)
        parts = zip(self.class_codes, self.weights, self.means, self.roots, strict=True)
        for code, weight, mean, root in parts:
            white = linalg.solve_triangular(root, (points - mean).T, lower=True, check_finite=False)
            distances = np.einsum("ij,ij->j", white, white)
            if np.isfinite(self.df):
                distances = (self.df + len(mean)) * np.log1p(distances / self.df)
            own = np.log(weight) - np.log(root.diagonal()).sum() - distances / 2
            np.logaddexp(scores[code], own, out=scores[code])
        return np.asarray(special.softmax(scores, axis=0))


def _gaussian_classes(means: object, covariance: object, priors: object) -> Mixture:
    """Make one Gaussian for each class from what a user gave, or refuse it."""
    centres = _numbers("means", means)
    centres = centres[:, None] if centres.ndim == 1 else centres
    if centres.ndim != 2 or not 2 <= len(centres) <= limits.CLASSES or not centres.size:
        raise BetahatError(
            f"means needs a row for each of 2 to {limits.CLASSES:,} classes, such as "
            "[[0, 0], [1, 1]]."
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
    return Mixture(np.arange(n_classes), _checked_priors(priors, n_classes), centres, each)


def _checked_priors(priors: object, n_classes: int) -> Floats:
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


def _two_classes(first: Array, second: Array, spread: float, df: float = np.inf) -> Mixture:
    """Make two equally likely classes of spherical components, with centres given as x + yi."""
    sizes = np.array([len(first), len(second)])
    centres = np.concatenate([first, second])
    roots = np.broadcast_to(spread * np.eye(2), (len(centres), 2, 2))
    means = np.column_stack([centres.real, centres.imag])
    return Mixture(np.repeat([0, 1], sizes), np.repeat(0.5 / sizes, sizes), means, roots, df)


def _circle(n: int) -> Array:
    return np.exp(2j * np.pi * np.arange(n) / n)


def _moons() -> Mixture:
    arc = _circle(24)[:13]
    return _two_classes(arc, 1 + 0.5j - arc, 0.3)


def _correlated(rho: float) -> list[list[float]]:
    return [[1, rho], [rho, 1]]


SCENARIOS: dict[str, Callable[[], Mixture]] = {
    "shared": lambda: _gaussian_classes([[0, 0], [1.5, 0]], _correlated(0.5), None),
    "separate": lambda: _gaussian_classes(
        [[0, 0], [1, 0.5]], [_correlated(0.7), _correlated(-0.7)], None
    ),
    "heavy_tails": lambda: _two_classes(np.array([0j]), np.array([1.5 + 1.5j]), 1.0, df=3),
    "xor": lambda: _two_classes(np.array([1 + 1j, -1 - 1j]), np.array([1 - 1j, -1 + 1j]), 0.7),
    "rings": lambda: _two_classes(_circle(12), 2 * _circle(24), 0.4),
    "moons": _moons,
}


@dataclass(frozen=True, eq=False, repr=False)
class BayesClassifier(Displayed):
    """The classifier that knows how the rows were drawn."""

    mixture: Mixture

    @property
    def classes(self) -> list[str]:
        """The labels, in the order of the columns of `predict_proba`."""
        n = self.mixture.n_classes
        return [chr(ord("A") + k) if n <= 26 else f"C{k + 1:04}" for k in range(n)]

    @property
    def inputs(self) -> list[str]:
        """The columns that a prediction needs."""
        return [f"x{k + 1}" for k in range(self.mixture.means.shape[1])]

    def predict_proba(self, data: object) -> Floats:
        """Return the true probabilities as (rows, classes); NaN where an input is missing."""
        names, mixture = self.inputs, self.mixture

        def score(batch: Batch) -> Floats:
            probabilities = np.full((len(batch), mixture.n_classes), np.nan)
            complete = usable(batch, names)
            if len(batch := batch[complete]):
                require_finite(batch, find_gaps(batch, names)[1])
                points = np.array([batch.columns[name] for name in names], np.float64)
                probabilities[complete] = mixture.posterior(points.T).T
            return probabilities

        with as_source(data).open(names, dict.fromkeys(names, "number")) as table:
            for name in names:
                if table.fields[name].kind != "number" or table.fields[name].width:
                    raise DataError(f"{name!r} must be one column of numbers. Convert it.")
            pieces = engine.in_order(table, score, _BATCH_ROWS)
            return np.vstack([np.empty((0, mixture.n_classes)), *pieces])

    def predict(self, data: object) -> Array:
        """Return each row's likeliest class; None where an input is missing."""
        probabilities = self.predict_proba(data)
        labels: Array = label_array(self.classes)[probabilities.argmax(axis=1)]
        labels[np.isnan(probabilities[:, 0])] = None
        return labels

    def summary(self) -> Summary:
        facts = [("Classes", ", ".join(self.classes)), ("Inputs", ", ".join(self.inputs))]
        return Summary("Bayes classifier", facts)


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Displayed):
    """Rows drawn from known classes; see `simulate`."""

    scenario: str
    data: "pl.DataFrame"  # the class `y`, then `x1`, `x2`, ...
    bayes: BayesClassifier
    seed: int

    @property
    def formula(self) -> str:
        """The class against every column."""
        return f"y ~ {' + '.join(self.bayes.inputs)}"

    def sample(self, n: int = 10_000, *, rng: Rng = 0) -> "pl.DataFrame":
        """Draw fresh rows, independent of `data`. Another `rng` gives another sample."""
        return _draw(self.bayes, n, np.random.default_rng([self.seed, 1, seed_of(rng)]))

    @cached_property
    def bayes_error(self) -> float:
        """The lowest error rate that any classifier can expect.

        It is exact for two Gaussian classes with one covariance, and else has a standard error
        below 0.0005.
        """
        mixture = self.bayes.mixture
        roots, weights = mixture.roots, mixture.weights
        if len(roots) == 2 and np.isinf(mixture.df) and np.array_equal(*roots):
            apart = mixture.means[1] - mixture.means[0]
            distance = np.linalg.norm(linalg.solve_triangular(roots[0], apart, lower=True))
            if not distance:
                return float(weights.min())
            shifts = np.log(weights[::-1] / weights) / distance
            return float(weights @ special.ndtr(shifts - distance / 2))
        rng = np.random.default_rng(0)
        draws = (mixture.draw(_BATCH_ROWS, rng)[0] for _ in range(_ERROR_BATCHES))
        return 1 - float(np.mean([mixture.posterior(x).max(axis=0).mean() for x in draws]))

    def tidy(self) -> "pl.DataFrame":
        """Return each class with its prior and its number of rows in `data`."""
        mixture, classes = self.bayes.mixture, self.bayes.classes
        priors = np.bincount(mixture.class_codes, mixture.weights)
        sizes = [int((self.data["y"] == label).sum()) for label in classes]
        return frame({"class": classes, "prior": priors, "rows": sizes})

    def summary(self) -> Summary:
        facts = [("Formula", self.formula), ("Bayes error", number(self.bayes_error, 3))]
        return Summary(f"Simulated classes: {self.scenario}", facts, [Grid.of(self.tidy())])


@checks_keywords
def simulate(
    scenario: str | None = None,
    n: int = 200,
    *,
    means: object = None,
    covariance: object = None,
    priors: object = None,
    rng: Rng = 0,
) -> Simulation:
    """Draw classes whose Bayes classifier and Bayes error are known.

    Parameters
    ----------
    scenario : {"shared", "separate", "heavy_tails", "xor", "rings", "moons"}
        Two classes in two columns. The default, "shared", is Gaussian with one covariance.
    n : int
        The number of rows.
    means : array of shape (classes, columns), optional
        Gaussian classes of your own, in place of a scenario.
    covariance : number or array, optional
        With `means`: a variance or a matrix that the classes share, or one for each class.
    priors : list of float, optional
        Each class's probability; equal by default.
    rng : int or numpy.random.Generator

    Returns
    -------
    Simulation
        With `data`, `sample(n)`, `formula`, `bayes` and `bayes_error`.

    Examples
    --------
    >>> import betahat as bh
    >>> round(bh.simulate(means=[[0, 0], [2, 0]]).bayes_error, 4)
    0.1587
    """
    if means is not None and scenario is None:
        scenario, mixture = "gaussian", _gaussian_classes(means, covariance, priors)
    elif means is not None or covariance is not None:
        raise BetahatError("Give either a scenario, or means with an optional covariance.")
    else:
        scenario = "shared" if scenario is None else scenario
        require_choice("scenario", scenario, SCENARIOS)
        mixture = SCENARIOS[scenario]()
        factors = _checked_priors(priors, mixture.n_classes) / np.bincount(
            mixture.class_codes, mixture.weights
        )
        mixture = replace(mixture, weights=mixture.weights * factors[mixture.class_codes])
    bayes, seed = BayesClassifier(mixture), seed_of(rng)
    return Simulation(scenario, _draw(bayes, n, np.random.default_rng(seed)), bayes, seed)


def _draw(bayes: BayesClassifier, n: int, rng: np.random.Generator) -> "pl.DataFrame":
    import polars as pl

    require_count("n", n)
    if int(n) * len(bayes.inputs) > limits.SIMULATED_VALUES:
        raise LimitError(
            f"{n:,} rows are past the limit of {limits.SIMULATED_VALUES:,} values. Draw fewer."
        )
    points, codes = bayes.mixture.draw(n, rng)
    columns = dict(zip(bayes.inputs, points.T, strict=True))
    return pl.DataFrame({"y": pl.Series(bayes.classes).gather(codes), **columns})
