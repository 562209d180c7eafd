"""The part of a model that describes its smooth terms."""

from dataclasses import dataclass
from typing import Any

from betahat.base.arrays import Floats
from betahat.base.soundness import require_shapes
from betahat.design import Encoding


@dataclass(frozen=True, eq=False)
class Smooths:
    """How flexible each of a design's smooths came out, and the test that it is zero."""

    edf: Floats  # effective degrees of freedom: 1 for a straight line
    reference_df: Floats  # of the test
    statistic: Floats  # F, or chi-squared if the dispersion is known
    p_value: Floats
    comparison_df: float  # of the whole model, in a test against another

    def require_sound(self, design: Encoding) -> None:
        """Check one read from a model file."""
        shape = (len(design.smooths),)
        require_shapes(self, edf=shape, reference_df=shape, statistic=shape, p_value=shape)

    def columns(self, design: Encoding) -> dict[str, Any]:
        """Return the table of smooths."""
        names = [smooth.name for smooth in design.smooths]
        return {
            "term": names,
            "edf": self.edf,
            "statistic": self.statistic,
            "p_value": self.p_value,
        }
