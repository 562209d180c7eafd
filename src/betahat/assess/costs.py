"""The rates of a confusion matrix of two classes, and what its errors cost."""

from typing import TYPE_CHECKING, NamedTuple

from betahat.base.errors import BetahatError
from betahat.base.levels import Label
from betahat.metrics.confusion_matrix import Confusion, guessed_positive, require_cost

if TYPE_CHECKING:
    pass

RATES = ("sensitivity", "specificity", "precision", "npv", "f1")


class Costs(NamedTuple):
    """What a false positive and a false negative cost, where the user has said."""

    cost_fp: float | None = None
    cost_fn: float | None = None

    @property
    def are_given(self) -> bool:
        """Whether either is."""
        return self.cost_fp is not None or self.cost_fn is not None

    def check(self, classes: tuple[Label, ...], event: int, is_guess: bool) -> None:
        """Refuse costs that are impossible, or that have no positive class to be about."""
        for option, value in self._asdict().items():
            require_cost(option, value)
        if self.are_given and len(classes) != 2:
            raise BetahatError("Costs are for a response of two classes. Leave them out.")
        if self.are_given and is_guess:
            raise guessed_positive(classes[1 - event], classes[event])

    def rates(self, confusion: Confusion) -> dict[str, float]:
        """Return the rates of a matrix of two classes, and any cost."""
        rates = {name: getattr(confusion, name) for name in ("null_error_rate", *RATES)}
        if self.are_given:
            rates["cost"] = confusion.cost(cost_fp=self.cost_fp, cost_fn=self.cost_fn)
        return rates
