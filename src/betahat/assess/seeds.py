"""Random choices that depend on a seed and a row, and never on how rows are batched."""

from typing import Any

import numpy as np

from betahat.arrays import Array, Floats
from betahat.errors import BetahatError

_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def seed_of(rng: Any) -> int:
    """Draw one seed from whatever a user may pass as `rng`."""
    try:
        return int(np.random.default_rng(rng).integers(2**63))
    except (TypeError, ValueError):
        raise BetahatError(
            f"rng must be a whole number of 0 or more, or a NumPy Generator, not {rng!r}."
        ) from None


def uniforms(keys: Array, seed: int) -> Floats:
    """Give each whole number its own draw from (0, 1), as the SplitMix64 generator would."""
    bits = keys.astype(np.uint64) * _STRIDE + np.uint64(seed)
    for shift, multiplier in _ROUNDS:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    bits ^= bits >> np.uint64(31)
    return np.asarray(((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52)
