"""Classifiers' test errors over many training sets from one simulation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from betahat import engine
from betahat.assess.candidates import Candidate, ModelChoice, named_candidates
from betahat.assess.simulation.simulate import Simulation
from betahat.base import limits
from betahat.base.arrays import Floats
from betahat.base.display import Displayed, Grid, Summary, frame, number
from betahat.base.errors import BetahatError, DataError, collecting_warnings, require_count, warn
from betahat.base.keywords import checks_keywords
from betahat.base.progress import track
from betahat.models.rivals import plain_model, usual_rivals
from betahat.resampling.seeds import Rng, seed_of
from betahat.results.fit import Classifier
from betahat.results.model import has_classes

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False)
class SimulatedErrors(Displayed):
    """Each model's test error for each training set; see `simulate_errors`."""

    scenario: str
    models: tuple[str, ...]
    errors: Floats  # (replicates, models); NaN where a model could not be fitted
    bayes_error: float
    n_train: int
    notes: tuple[str, ...]

    def tidy(self) -> "pl.DataFrame":
        """Return a row for each `replicate` and `model`, with its `error_rate`."""
        count = len(self.errors)
        replicates = np.arange(1, count + 1).repeat(len(self.models))
        columns = {"replicate": replicates, "model": self.models * count}
        return frame({**columns, "error_rate": self.errors.ravel()})

    def summary(self) -> Summary:
        facts = [
            ("Training sets", f"{len(self.errors):,}, of {self.n_train:,} rows"),
            ("Bayes error", number(self.bayes_error, 3)),
        ]
        quartiles = np.nanquantile(self.errors, [0.25, 0.5, 0.75], axis=0)
        columns = {"model": self.models, "mean": np.nanmean(self.errors, axis=0)}
        grid = Grid(columns | dict(zip(("25%", "median", "75%"), quartiles, strict=True)))
        return Summary(f"Simulated test errors: {self.scenario}", facts, [grid], notes=self.notes)


@checks_keywords
def simulate_errors(
    world: Simulation,
    models: Sequence[ModelChoice] | Mapping[str, ModelChoice] | None = None,
    *,
    replicates: int = 100,
    n_test: int = 2_000,
    rng: Rng = 0,
) -> SimulatedErrors:
    """Fit classifiers to many fresh training sets, and measure each fit's error on fresh rows.

    Parameters
    ----------
    world : Simulation
        From `simulate`. Each training set has as many rows as its `data`.
    models : list or dict, optional
        Names, specs or (formula, model) pairs; a dict names them. By default, those that
        `compare` would try, but for ridge and lasso.
    replicates : int
        The number of training sets, which all models share.
    n_test : int
        The number of test rows drawn for each training set.
    rng : int or numpy.random.Generator

    Returns
    -------
    SimulatedErrors
        With `errors`, `bayes_error` and `tidy()`. `plot.simulated_errors` draws it.

    Examples
    --------
    >>> import betahat as bh
    >>> found = bh.simulate_errors(bh.simulate("separate"), ["lda", "qda"], replicates=5)
    >>> found.models[found.errors.mean(axis=0).argmin()]
    'qda'
    """
    if not isinstance(world, Simulation):
        raise BetahatError(f"world must come from bh.simulate, not be a {type(world).__name__}.")
    require_count("replicates", replicates, most=limits.REPLICATES)
    require_count("n_test", n_test)
    if models is None:
        plain = plain_model(len(world.bayes.classes))
        models = [plain, *usual_rivals(plain)]
    named, n_train = named_candidates(world.formula, models), world.data.height
    generator = np.random.default_rng(seed_of(rng))
    errors, failures = np.full((replicates, len(named)), np.nan), dict[str, str]()
    with collecting_warnings() as alerts, engine.single_threaded_blas():
        for row in track(range(replicates), replicates, "Simulating"):
            train, test = (world.sample(n, rng=generator) for n in (n_train, n_test))
            for column, (name, candidate) in enumerate(named.items()):
                try:
                    errors[row, column] = _error_rate(candidate, train, test)
                except DataError as error:  # as when a small sample has too few rows of a class
                    failures.setdefault(name, str(error))
    notes = [f"Some fits gave warnings, first: {alerts[0]}"] if alerts else []
    for name, n_lost in zip(named, np.isnan(errors).sum(axis=0), strict=True):
        if n_lost == replicates:
            raise DataError(f"{name} could not be fitted to any training set. {failures[name]}")
        if n_lost:
            notes.append(f"{name} failed on {n_lost:,} of the training sets. {failures[name]}")
    warn(*notes)
    return SimulatedErrors(
        world.scenario, tuple(named), errors, world.bayes_error, n_train, tuple(notes)
    )


def _error_rate(candidate: Candidate, train: "pl.DataFrame", test: "pl.DataFrame") -> float:
    model = candidate.fit(train)
    if not has_classes(model):
        raise BetahatError(
            f"{model.name} predicts numbers. List classifiers, or see bias_variance."
        )
    return float(np.mean(Classifier(model).predict(test) != test["y"].to_numpy()))
