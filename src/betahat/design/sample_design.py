"""How a survey's sample was drawn, which a fit to some of its rows must still know."""

from dataclasses import dataclass, fields

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.design.groups import Key
from betahat.sources.batch import Batch
from betahat.sources.table import Table


@dataclass(frozen=True, eq=False)
class SampleDesign:
    """The strata of a whole sample, before `where=`, gaps or zero weights left rows out."""

    strata: Key | None  # without them, the sample is one stratum
    n_units: Floats  # drawn in each stratum: clusters, or else rows

    def codes(self, batch: Batch) -> Ints:
        """Return each row's stratum."""
        return stratum_codes(self.strata, batch)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Subpopulation(Table):
    """Some rows of a sample whose design is known, and could not be counted again from them."""

    sample: SampleDesign

    @classmethod
    def of(cls, table: Table, sample: SampleDesign | None) -> Table:
        """Tie a table to its sample, if it is of a survey."""
        parts = {part.name: getattr(table, part.name) for part in fields(Table)}
        return cls(**parts, sample=sample) if sample else table


def stratum_codes(strata: Key | None, batch: Batch) -> Ints:
    """Return each row's place among any strata."""
    return strata.codes(batch.columns[strata.name]) if strata else np.zeros(len(batch), np.intp)
