"""Seeds, keys for rows and groups, and random draws that depend on those alone, not on batches."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import TypeAlias

import numpy as np
from scipy import special

from betahat import engine
from betahat.base.arrays import Array, Floats, Ints
from betahat.base.errors import BetahatError, DataError, quoted
from betahat.base.levels import label_text
from betahat.design.expressions import as_labels
from betahat.sources import Batch, Column, Table

Rng: TypeAlias = int | np.random.Generator | None

_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_UNIT_POISSON = special.pdtr(np.arange(20), 1.0)


def seed_of(rng: Rng) -> int:
    """Draw one seed from whatever a user may pass as `rng`."""
    try:
        return int(np.random.default_rng(rng).integers(2**63))
    except (TypeError, ValueError):
        raise BetahatError(
            f"rng must be a whole number of 0 or more, or a NumPy Generator, not {quoted(rng)}."
        ) from None


def uniforms(keys: Array, seed: int) -> Floats:
    """Give each whole number its own draw from (0, 1), as the SplitMix64 generator would."""
    bits = keys.astype(np.uint64) * _STRIDE + np.uint64(seed)
    for shift, multiplier in _ROUNDS:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    bits ^= bits >> np.uint64(31)
    return np.asarray(((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52)


def label_keys(column: Column) -> tuple[Array, Ints]:
    """Hash the labels that occur, alike in every batch and process; also give each row's place."""
    coded = as_labels(column)
    used, places = np.unique(coded.codes, return_inverse=True)
    texts = (label_text(coded.labels[code]).encode(errors="surrogatepass") for code in used)
    digests = b"".join(blake2b(text, digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, "<u8"), places


@dataclass(frozen=True, eq=False)
class ByKey:
    """Values combined within keys, such as the number of rows in each group."""

    keys: Array  # sorted and distinct
    values: Array
    combine: np.ufunc  # `np.add` or `np.minimum`
    limit: int | None  # only this many of the lowest keys are kept

    @classmethod
    def of(
        cls,
        table: Table,
        keyed: Callable[[Batch], tuple[Array, Array]],
        combine: np.ufunc = np.add,
        limit: int | None = None,
    ) -> "ByKey":
        """Combine, in one pass, the keys and values that `keyed` gives for each batch."""
        found = engine.reduce(table, lambda batch: _combined(*keyed(batch), combine, limit))
        if found is None:
            raise DataError("The data has no rows to split.")
        return found

    def merge(self, other: "ByKey") -> "ByKey":
        """Add the keys of other rows."""
        keys, values = np.append(self.keys, other.keys), np.concatenate([self.values, other.values])
        return _combined(keys, values, self.combine, self.limit)

    def at(self, keys: Array) -> Array:
        """Look up the values of known keys."""
        return self.values[self.keys.searchsorted(keys)]


def _combined(keys: Array, values: Array, combine: np.ufunc, limit: int | None) -> ByKey:
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return ByKey(distinct[:limit], combine.reduceat(values[order], starts)[:limit], combine, limit)


def poisson(probabilities: Floats, means: Floats | None = None) -> Floats:
    """Return the Poisson quantiles at `probabilities`; None stands for means of one."""
    if means is None:
        return np.searchsorted(_UNIT_POISSON, probabilities).astype(np.float64)
    # The Cornish-Fisher expansion is seldom more than one away.
    z = special.ndtri(probabilities)
    draws = np.maximum(np.rint(means + np.sqrt(means) * z + (z * z - 1) / 6), 0.0)
    pending = np.flatnonzero(means < 1e9)  # larger ones need no correction
    while len(pending):
        guess, mean, probability = draws[pending], means[pending], probabilities[pending]
        moves = (special.pdtr(guess, mean) < probability) * 1.0
        moves -= special.pdtr(guess - 1, mean) >= probability  # NaN below zero, so never there
        draws[pending] += moves
        pending = pending[moves != 0]
    return np.asarray(draws)
