"""The rows of a quantile regression, as its solvers see them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Floats, Ints
from betahat.design import Block
from betahat.design.block import Coded, SparseColumns
from betahat.linalg.matrices import stack_rows
from betahat.solvers.least_squares import target
from betahat.sources import Batch

_NO_BATCH = Batch({}, range(0))


class Held(NamedTuple):
    """Some rows in memory."""

    x: Block  # only its columns
    y: Floats
    jitter: Floats
    lengths: Floats  # of the whitened rows
    weights: Floats
    stands_for: Floats  # how many rows each was sampled from

    @classmethod
    def joined(cls, parts: list["Held"]) -> "Held":
        """Stack the rows of several."""
        blocks, *others = zip(*parts, strict=True)
        return cls(_joined(blocks), *map(np.concatenate, others))


class Plane(NamedTuple):
    """Coefficients in two parts, so that a step as small as the jitter is not rounded away."""

    coarse: Floats
    fine: Floats

    def residuals(self, rows: "Held | Seen", dot: Callable[[Floats], Floats]) -> Floats:
        """Return the residuals of the jittered responses, given what multiplies by the rows."""
        residuals = rows.y - dot(self.coarse)
        residuals += rows.jitter
        return residuals - dot(self.fine) if self.fine.any() else residuals


class Seen(NamedTuple):
    """A block, with the values that `Held` keeps of each row."""

    block: Block
    y: Floats
    jitter: Floats
    lengths: Floats
    weights: Floats
    draws: Floats  # uniform from 0 to 1, by which rows are sampled

    def hold(self, rows: Ints, chances: Floats | float = 1.0) -> Held:
        """Copy some rows, which had these chances of being chosen."""
        block = self.block
        x = Block(block.dense, block.places, block.coded, block.width, _NO_BATCH, np.empty(0))
        x, stands_for = x.take(rows), np.ones(len(rows)) / chances
        own = (values[rows] for values in (self.y, self.jitter, self.lengths, self.weights))
        y, jitter, lengths, weights = own
        return Held(x, y, jitter, lengths, weights, stands_for)


@dataclass(frozen=True, eq=False)
class Problem:
    """What is known of all the rows. It can be sent to a cluster.

    Each response is jittered in its last few digits, so that the search meets no ties however
    discrete the data is. The solution is then taken through the same rows, without the jitter.
    """

    centre: float  # taken from the response
    whiten: Floats  # times this, the columns are orthonormal under the weights
    least_squares: Floats
    n_rows: int
    mean_weight: float
    typical: float = 1.0  # the size of a centred response

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.whiten)

    @cached_property
    def _unscaled(self) -> Floats:
        return self.whiten @ self.whiten.T

    def skips_zeros(self, block: Block) -> bool:
        """Whether the rows are so wide, and so sparse, that they should not be written out."""
        return self.width >= tuning.QUANTILE_SPARSE_COLUMNS and 2 * len(block.dense) < self.width

    def see(self, block: Block) -> Seen:
        """Work out what the solvers need of each row."""
        y, (noise, draws) = target(block) - self.centre, _uniforms(block.batch.row_numbers())
        if self.skips_zeros(block):
            lengths = np.sqrt(np.maximum(block.quadratic(self._unscaled), 0.0))
        else:
            whitened = block.dot(self.whiten.T)
            lengths = np.sqrt(np.einsum("ij,ij->j", whitened, whitened))
        lengths[lengths == 0] = 1 / np.sqrt(self.n_rows * self.mean_weight)
        weights = block.ones if block.total_weight is None else block.total_weight
        jitter = (noise - 0.5) * (np.abs(y) + self.typical) * tolerances.QUANTILE_JITTER
        return Seen(block, y, jitter, lengths, weights, draws)

    def importance(self, seen: Seen) -> Floats:
        """Return each row's leverage over the mean, or one if that is more."""
        return np.maximum(seen.lengths**2 * seen.weights * (self.n_rows / max(self.width, 1)), 1.0)

    def scaled_to(self, held: Held) -> tuple["Problem", Held]:
        """Learn the size of the response from rows that were seen before it was known."""
        sizes = np.abs(held.y)
        typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
        jitter = held.jitter * ((sizes + typical) / (sizes + self.typical))
        return replace(self, typical=typical), held._replace(jitter=jitter)

    def moved(self, plane: Plane, step: Floats) -> Plane:
        """Move a plane by a step in the whitened columns."""
        fine = plane.fine + self.whiten @ step
        if self.length(step) < 1e3 * tolerances.QUANTILE_JITTER * self.typical:
            return Plane(plane.coarse, fine)
        return Plane(plane.coarse + fine, np.zeros(self.width))

    def length(self, step: Floats) -> float:
        """Return the root mean square by which a whitened step moves the fitted values."""
        return float(np.linalg.norm(step) / np.sqrt(self.n_rows * self.mean_weight))


def _joined(blocks: Sequence[Block]) -> Block:
    """Stack the columns of blocks of one design."""
    coded: list[Coded | SparseColumns] = []
    for parts in zip(*(block.coded for block in blocks), strict=True):
        first = parts[0]
        if isinstance(first, SparseColumns):
            coded.append(replace(first, matrix=stack_rows([own.matrix for own in parts])))
            continue
        codes, values = np.concatenate([own.codes for own in parts]), None
        if any(own.values is not None for own in parts):
            values = np.concatenate([own.dot(np.ones(len(own.places))) for own in parts])
        coded.append(replace(first, codes=codes, values=values))
    return replace(blocks[0], dense=np.hstack([x.dense for x in blocks]), coded=tuple(coded))


def _uniforms(row_numbers: Ints) -> Floats:
    """Hash each row's number to two uniform draws, which are the same in every pass."""
    bits = row_numbers.astype(np.uint64) + np.uint64(1)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits *= np.uint64(multiplier)
        bits ^= bits >> np.uint64(31)
    return np.asarray((bits.view(np.uint32).reshape(-1, 2).T + 0.5) / 2**32)
