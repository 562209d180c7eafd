"""Choose what blocks subtract from each column, from a few rows spread over all the data."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Floats
from betahat.engine.quantiles import Learner
from betahat.sources.batch import Batch, concatenate

_GOLDEN = (5**0.5 - 1) / 2
_STEPS = np.arange(tuning.CENTRE_SAMPLE_ROWS)
_PLACES = _STEPS * _GOLDEN % 1  # any leading run of these is spread evenly, with no period


@dataclass(frozen=True, eq=False)
class SpreadSample:
    """A few rows, to which each batch contributes in proportion to its length."""

    batches: tuple[Batch, ...]
    priorities: tuple[Floats, ...]  # ascending within a batch; the lowest of all are kept

    @classmethod
    def of(cls, batch: Batch) -> "SpreadSample":
        """Take a batch's candidates."""
        jitter = int(batch.rows[0]) % (1 << 32) * _GOLDEN % 1
        priorities = (_STEPS[: len(batch)] + jitter) / len(batch)
        if len(batch) > tuning.CENTRE_SAMPLE_ROWS:
            batch = batch[((_PLACES + jitter) % 1 * len(batch)).astype(np.intp)]
        return cls((batch,), (priorities,))

    def merge(self, other: "SpreadSample") -> "SpreadSample":
        """Keep the rows of lowest priority from both."""
        batches, priorities = self.batches + other.batches, self.priorities + other.priorities
        owners = np.repeat(np.arange(len(batches)), list(map(len, priorities)))
        lowest = np.argsort(np.concatenate(priorities), kind="stable")[: tuning.CENTRE_SAMPLE_ROWS]
        sizes = np.bincount(owners[lowest])
        kept = np.flatnonzero(sizes)
        return SpreadSample(
            tuple(batches[i] for i in kept), tuple(priorities[i][: sizes[i]] for i in kept)
        )

    def rows(self) -> Batch:
        """Return the sample as one batch."""
        if len(self.batches) == 1 and len(self.batches[0]) == len(self.priorities[0]):
            return self.batches[0]
        pairs = zip(self.batches, self.priorities, strict=True)
        return concatenate([batch[: len(own)] for batch, own in pairs])


def learn_sample() -> Learner[Batch]:
    """Ask a pass for a `SpreadSample`, and return its rows."""
    sample: SpreadSample = yield lambda batch, counts: SpreadSample.of(batch)
    return sample.rows()


def thinned(sample: Batch, n_columns: int) -> Batch:
    """Keep fewer rows of a wide design's sample, whose sorting would otherwise be slow."""
    size = max(tuning.CENTRE_FEWEST_ROWS, tuning.CENTRE_SAMPLE_VALUES // n_columns)
    return sample if len(sample) <= size else sample[(_PLACES[:size] * len(sample)).astype(np.intp)]


class Centres(NamedTuple):
    """A round number near each column's median, and each column's spread."""

    values: Floats
    spreads: Floats

    @classmethod
    @np.errstate(all="ignore")  # extreme values are refused later
    def of(cls, columns: Floats) -> "Centres":
        """Find them for (columns, rows) of a sample."""
        middle = columns.shape[1] // 2
        medians = np.sort(columns)[:, middle]
        distances = np.abs(columns - medians[:, None])
        distances.sort()
        spreads = distances[:, middle]
        # A multiple of a power of two keeps integers exact, and is no one row's own value.
        steps = np.ldexp(0.5, np.frexp(spreads)[1])
        values = np.where(spreads > 0.0, np.rint(medians / steps) * steps, medians)
        sizes = np.abs(columns)
        sizes[sizes == 0.0] = np.inf
        # Where most rows hold a huge fill value, centring on it would round the others away.
        values[np.abs(values) > tolerances.CENTRE_SWAMPING * sizes.min(axis=1)] = 0.0
        return cls(values + 0.0, spreads)

    def allow(self, others: Floats) -> bool:
        """Whether other centres would serve as well as these, and are round numbers too."""
        indicators = (self.spreads == 0) & np.isin(self.values, (0, 1)) & np.isin(others, (0, 1))
        is_near = np.abs(others - self.values) <= tolerances.CENTRE_NEAR * self.spreads
        # A guess from very few rows can be one row's own value.
        is_round = others % np.ldexp(tolerances.CENTRE_FINEST_STEP, np.frexp(self.spreads)[1]) == 0
        return bool((indicators | (is_near & (is_round | (others == self.values)))).all())
