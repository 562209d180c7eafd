"""Numbers held as the unevaluated sum of two floats, which gives about 32 digits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.base.arrays import Floats

_SPLITTER = 2.0**27 + 1


@dataclass(frozen=True, eq=False)
class Doubled:
    """An array equal to `high + low`."""

    high: Floats
    low: Floats

    @classmethod
    def of(cls, values: Floats) -> "Doubled":
        """Hold plain floats."""
        return cls(values, np.zeros_like(values))

    def __add__(self, other: "Doubled") -> "Doubled":
        total = self.high + other.high
        taken = total - self.high
        lost = (self.high - (total - taken)) + (other.high - taken)
        return Doubled(total, lost + self.low + other.low)

    def __mul__(self, factor: Floats) -> "Doubled":
        exact = product(self.high, factor)
        return Doubled(exact.high, exact.low + self.low * factor)

    def total(self, add: Callable[[Floats], Floats]) -> "Doubled":
        """Sum along the last axis with `add`, any function that adds floats in some grouping."""
        # Rounded to a grid this coarse, the values add without error in any order.
        largest = np.abs(self.high).max(axis=-1, keepdims=True) * 2 * self.high.shape[-1]
        anchor = np.ldexp(1.0, np.frexp(largest)[1])
        coarse = (self.high + anchor) - anchor
        fine = add((self.high - coarse) + self.low)
        return Doubled.of(add(coarse)) + Doubled.of(fine)

    def rounded(self) -> Floats:
        """Return the nearest floats."""
        return self.high + self.low


def product(left: Floats, right: Floats) -> Doubled:
    """Multiply without error (Dekker, 1971)."""
    high = left * right
    (a, b), (c, d) = _halves(left), _halves(right)
    return Doubled(high, ((a * c - high) + a * d + b * c) + b * d)


def _halves(values: Floats) -> tuple[Floats, Floats]:
    stretched = values * _SPLITTER
    upper = stretched - (stretched - values)
    return upper, values - upper
