"""The distributions behind classes: those of a simulation, and those that a model has fitted."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from betahat.assess.simulation.simulate import BayesClassifier, Simulation
from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError
from betahat.design import Block

BAYES_LINE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1.5}


@runtime_checkable
class NormalClasses(Protocol):
    """A model that takes each class to be normal."""

    priors: Floats
    terms: list[str]

    def normals(self, places: Sequence[int]) -> tuple[Floats, Floats]:
        """Return each class's means and covariance for some of `terms`."""


@runtime_checkable
class HasDiscriminants(Protocol):
    """A model with Fisher's discriminants."""

    shares: Floats
    centroids: Floats

    def project(self, block: Block, n_discriminants: int | None = None) -> Floats:
        """Return (discriminants, rows): each row's place on the first few, by default all."""

    def require_discriminants(self) -> None:
        """Refuse a fit whose classes all have the same means."""


def with_truth(data: object, bayes: object) -> tuple[object, BayesClassifier | None]:
    """Return the rows and any Bayes classifier. A simulation brings both."""
    if isinstance(data, Simulation):
        data, bayes = data.data, data if bayes is None else bayes
    truth = bayes.bayes if isinstance(bayes, Simulation) else bayes
    if truth is not None and not isinstance(truth, BayesClassifier):
        raise BetahatError(f"A plot needs a simulation as bayes=, not a {type(bayes).__name__}.")
    return data, truth


def true_probabilities(truth: BayesClassifier, block: Block) -> Floats:
    """Return the true probabilities of made-up rows, as (classes, rows)."""
    if not set(truth.inputs) <= set(block.batch.columns):
        raise BetahatError(
            "The Bayes boundary depends on columns that the model lacks. Fit them all, or pass the "
            "simulation's data alone."
        )
    return truth.predict_proba({name: block.batch.columns[name] for name in truth.inputs}).T
