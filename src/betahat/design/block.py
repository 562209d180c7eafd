"""A run of rows of the design matrix, with factors left as codes."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, combinations_with_replacement, product
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Array, Floats, Ints
from betahat.linalg.cholesky import symmetric_product
from betahat.sources.batch import Batch

# "fixed" effects are absorbed, "random" ones are shrunk, and "by" fits a model to each group.
GroupKind: TypeAlias = Literal["fixed", "random", "by"]


class GroupCodes(NamedTuple):
    """A group term in some rows."""

    kind: GroupKind
    codes: Ints  # each row's group; -1 for one that the encoding does not know
    slopes: Floats | None = None  # (columns, rows), uncentred, of what varies by group

    def take(self, rows: Ints | slice) -> "GroupCodes":
        """Return some rows."""
        slopes = None if self.slopes is None else self.slopes[:, rows]
        return GroupCodes(self.kind, self.codes[rows], slopes)


@dataclass(frozen=True, eq=False)
class Coded:
    """Columns of which each row touches one: a factor's indicators, perhaps times a number."""

    codes: Ints  # a level for each row
    values: Floats | None  # None is all ones
    places: Ints  # each level's column in the design
    factors: object = None  # any key that parts with the same codes have in common

    def take(self, rows: Ints | slice) -> "Coded":
        """Return some rows."""
        values = None if self.values is None else self.values[rows]
        return Coded(self.codes[rows], values, self.places, self.factors)

    def squared(self) -> "Coded":
        """Return the squares of the values."""
        return replace(self, values=times(self.values, self.values))

    def dot(self, coef: Floats) -> Floats:
        """Multiply by the levels' coefficients, along the last axis."""
        effects = coef.take(self.codes, axis=-1)
        return effects if self.values is None else effects * self.values

    def sums(self, columns: Floats, weights: Floats | None = None) -> Floats:
        """Return the weighted products with (k, rows) columns, as (levels, k)."""
        return level_sums(self.codes, len(self.places), times(weights, self.values), columns)

    @property
    def matrix(self) -> Any:
        """The columns as a sparse matrix."""
        return indicator_matrix(self.codes, len(self.places), self.values)


@dataclass(frozen=True, eq=False)
class SparseColumns:
    """The columns of a sparse matrix, with the methods of `Coded`."""

    matrix: Any  # a `csr_array`, (rows, columns)
    places: Ints

    def take(self, rows: Ints | slice) -> "SparseColumns":
        """Return some rows."""
        return SparseColumns(self.matrix[rows], self.places)

    def squared(self) -> "SparseColumns":
        """Return the squares of the values."""
        return SparseColumns(self.matrix.power(2), self.places)

    def dot(self, coef: Floats) -> Floats:
        """Multiply by the columns' coefficients, along the last axis."""
        return np.asarray((self.matrix @ coef.T).T)

    def sums(self, columns: Floats, weights: Floats | None = None) -> Floats:
        """Return the weighted products with (k, rows) columns, as (columns, k)."""
        return np.asarray(self.matrix.T @ (columns if weights is None else columns * weights).T)


@dataclass(frozen=True, eq=False)
class Block:
    """Rows of a design matrix X with `width` columns, and what goes with each row.

    Stored columns find their place in X through `places`; the place `width` means "left out".
    So dropping or reordering columns moves no data.
    """

    dense: Floats  # a stored column in each row: `ones`, the terms, then any numeric response
    places: Ints
    coded: tuple[Coded | SparseColumns, ...]
    width: int
    batch: Batch  # the same rows, as read
    y: Array  # float64 numbers, or class codes; empty when only predicting
    offset: Floats | None = None
    weights: Floats | None = None
    counts: Floats | None = None
    trials: Floats | None = None
    groups: tuple[GroupCodes, ...] = ()  # for each of the encoding's group terms

    def __len__(self) -> int:
        return int(self.dense.shape[1])

    @property
    def ones(self) -> Floats:
        """A one for each row. Do not write to it."""
        return np.asarray(self.dense[0])

    @property
    def centred_response(self) -> Floats:
        """A numeric response, less its offset and centre. Do not write to it."""
        return np.asarray(self.dense[-1])

    @property
    def absorbed(self) -> list[Ints]:
        """Each row's level of each factor with fixed effects."""
        return [term.codes for term in self.groups if term.kind == "fixed"]

    @property
    def total_weight(self) -> Floats | None:
        """How much each row adds to a sum over rows: its weight times its count."""
        return times(self.weights, self.counts)

    def scaled_weights(self, scale: float) -> Floats | None:
        """Return the weights times `scale`; None if all of them are one."""
        if self.weights is None:
            return None if scale == 1 else np.full(len(self), scale)
        return self.weights * scale

    def take(self, rows: Ints | slice) -> "Block":
        """Return some rows, which may repeat. The batch is left as it is."""

        def some(values: Any) -> Any:
            return None if values is None else values[rows]

        offset, weights, counts, trials = map(
            some, (self.offset, self.weights, self.counts, self.trials)
        )
        return Block(
            self.dense[:, rows] if isinstance(rows, slice) else self.dense.take(rows, axis=1),
            self.places,
            tuple(part.take(rows) for part in self.coded),
            self.width,
            self.batch,
            self.y[rows] if len(self.y) else self.y,
            offset,
            weights,
            counts,
            trials,
            tuple(term.take(rows) for term in self.groups),
        )

    def moved(self, destinations: Ints, width: int) -> "Block":
        """Send column j to `destinations[j]`. The extra last entry is for columns left out."""
        coded = tuple(replace(part, places=destinations[part.places]) for part in self.coded)
        return replace(self, places=destinations[self.places], coded=coded, width=width)

    def select(self, columns: Ints) -> "Block":
        """Return X[:, columns]."""
        destinations = np.full(self.width + 1, len(columns))
        destinations[columns] = np.arange(len(columns))
        return self.moved(destinations, len(columns))

    def with_stored(self, rows: list[int]) -> "Block":
        """Append to X some stored columns that it leaves out."""
        width, destinations = self.width + len(rows), np.arange(self.width + 1)
        destinations[-1] = width
        block = self.moved(destinations, width)
        block.places[rows] = np.arange(self.width, width)
        return block

    def with_response(self) -> "Block":
        """Append to X a numeric response, less its offset and centre, as it is stored."""
        return self.with_stored([len(self.dense) - 1])

    def with_columns(self, columns: Floats) -> "Block":
        """Append to X new columns, given as (k, rows)."""
        stored = len(self.dense)
        places = np.append(self.places, np.full(len(columns), self.width))
        wider = replace(self, dense=np.vstack([self.dense, columns]), places=places)
        return wider.with_stored(list(range(stored, stored + len(columns))))

    def with_replaced(self, places: Ints, columns: Floats) -> "Block":
        """Put new columns, given as (k, rows), in some `places` of X."""
        destinations = np.arange(self.width + 1)
        destinations[places] = self.width
        block = self.moved(destinations, self.width)
        dense = np.insert(self.dense, 1, columns, axis=0)  # the ones stay first, the response last
        return replace(block, dense=dense, places=np.insert(block.places, 1, places))

    def squared(self) -> "Block":
        """Return the square of each value of X."""
        coded = tuple(part.squared() for part in self.coded)
        return replace(self, dense=np.square(self.dense), coded=coded)

    def constant(self) -> "Block":
        """Return the same rows with only a column of ones."""
        return replace(self, dense=self.dense[:1], places=np.array([0]), coded=(), width=1)

    def dot(self, coef: Floats, *, keep_ties: bool = False) -> Floats:
        """Return X @ coef; coefficients of shape (k, width) give (k, rows).

        BLAS rounds a row by its position. `keep_ties` is slower, and gives equal rows equal values.
        """
        padded = np.zeros((*coef.shape[:-1], self.width + 1))
        padded[..., :-1] = coef
        own = padded.take(self.places, axis=-1)
        result: Floats
        if keep_ties:
            rows = [np.einsum("ji,j", self.dense, row) for row in own.reshape(-1, own.shape[-1])]
            result = np.array(rows).reshape(*own.shape[:-1], len(self))
        else:
            # Rows of a triangular matrix need only the leading columns.
            used = 1 + own.nonzero()[-1].max(initial=0) if own.size > len(self.dense) else None
            result = own[..., :used] @ self.dense[:used]
        for part in self.coded:
            result += part.dot(padded[..., part.places])
        return result

    def tdot(self, vectors: Floats) -> Floats:
        """Return X.T @ vectors; vectors of shape (k, rows) give (k, width)."""
        result = np.zeros((*vectors.shape[:-1], self.width + 1))
        result[..., self.places] = np.dot(vectors, self.dense.T)
        for part in self.coded:
            result[..., part.places] = part.sums(np.atleast_2d(vectors)).T
        return result[..., :-1]

    def run_sums(self, weights: Floats) -> Floats:
        """Sum the weighted rows of X in equal runs; (runs, rows) weights give (runs, width)."""
        n_runs, n_rows = weights.shape
        if n_runs == 1:
            return self.tdot(weights)
        result = np.zeros((n_runs, self.width + 1))
        result[:, self.places] = np.vecdot(self.dense.reshape(-1, n_runs, n_rows), weights).T
        self._add_coded(result, np.arange(n_runs).repeat(n_rows), weights.ravel())
        return result[:, :-1]

    def group_sums(self, groups: Ints, n_groups: int, weights: Floats | None) -> Floats:
        """Sum the weighted rows of X within groups, giving (n_groups, width)."""
        if (stored := self._stored_in_order()) is not None:
            return level_sums(groups, n_groups, weights, self.dense[stored])
        result = np.zeros((n_groups, self.width + 1))
        result[:, self.places] = level_sums(groups, n_groups, weights, self.dense)
        self._add_coded(result, groups, weights)
        return result[:, :-1]

    def _add_coded(self, result: Floats, groups: Ints, weights: Floats | None) -> None:
        """Fill in the coded columns of sums within groups, given as (groups, width + 1)."""
        for part in self.coded:
            if isinstance(part, SparseColumns):
                members = indicator_matrix(groups, len(result), weights)
                result[:, part.places] = (members.T @ part.matrix).toarray()
                continue
            values = times(weights, part.values)
            # With one index and values of its own type, NumPy takes a far quicker loop.
            cells = groups * np.intp(self.width + 1) + part.places.take(part.codes)
            np.add.at(result.ravel(), cells, 1.0 if values is None else values)

    def gram(self, weights: Floats | None = None, *, tiles: bool = True) -> "Gram":
        """Summarise X.T @ diag(weights) @ X; for `tiles`, see `symmetric_product`."""
        pieces: list[Any] = []
        if self.coded:
            by_row = (
                np.asfortranarray(self.dense)
                if self.dense.size > tuning.SPARSE_PRODUCT_VALUES
                else self.dense
            )
            pieces += [part.sums(by_row, weights) for part in self.coded]
            for left, right in combinations_with_replacement(self.coded, 2):
                pieces.append(_cross(left, right, weights))
        places = (self.places, *(part.places for part in self.coded))
        return Gram(
            (symmetric_product(self.dense, weights, tiles=tiles), *pieces), places, self.width
        )

    def quadratic(self, matrix: Floats) -> Floats:
        """Return x' A x for each row x, given a symmetric A."""
        inside = self.places < self.width
        places = np.where(inside, self.places, 0)
        if not self.width:
            return np.zeros(len(self))
        across = matrix.take(places, axis=1) * inside
        product = (across.take(places, axis=0) * inside[:, None]) @ self.dense
        result: Floats = np.einsum("ij,ij->j", product, self.dense)
        if any(isinstance(part, SparseColumns) for part in self.coded):
            return result + self._sparse_quadratic(matrix, across)
        entries = list(self._entries())
        for columns, values in entries:
            with_dense = np.einsum("ji,ij->j", across.take(columns, axis=0), self.dense)
            result += values * (2 * with_dense + values * matrix.diagonal().take(columns))
        for (left, left_values), (right, right_values) in combinations(entries, 2):
            result += 2 * left_values * right_values * matrix[left, right]
        return result

    def _sparse_quadratic(self, matrix: Floats, across: Floats) -> Floats:
        """Return what the coded columns add to `quadratic`, given A's columns for dense ones."""
        rest, step = self.sparse_columns(), tuning.DENSE_CROSSTAB_CELLS // self.width + 1
        result = 2 * np.einsum("ji,ij->j", rest @ across, self.dense)
        for start in range(0, len(self), step):
            run = rest[start : start + step]
            result[start : start + step] += run.multiply(run @ matrix).sum(axis=1)
        return np.asarray(result)

    def sparse_columns(self) -> Any:
        """Return X as a `csr_array`, with zeros in place of its dense columns."""
        from scipy.sparse import csr_array

        result = csr_array((len(self), self.width + 1))
        for part in self.coded:
            own = part.matrix
            result += csr_array((own.data, part.places[own.indices], own.indptr), result.shape)
        return result[:, :-1]

    def _entries(self) -> Iterator[tuple[Ints, Array]]:
        """Yield each coded part's column and value for every row; zero where it is left out."""
        for part in self.coded:
            assert isinstance(part, Coded)
            columns = part.places[part.codes]
            inside = columns < self.width
            yield columns * inside, inside * (1.0 if part.values is None else part.values)

    def to_dense(self) -> Floats:
        """Return X as (width, rows), which may be the block's own array."""
        stored = self._stored_in_order()
        return self.toarray().T if stored is None else self.dense[stored]

    def _stored_in_order(self) -> slice | None:
        """Return the run of `dense` that is all of X, if there is one."""
        first = int(self.places.argmin())
        stored = slice(first, first + self.width)
        return stored if np.array_equal(self.places[stored], np.arange(self.width)) else None

    def toarray(self, rows: Ints | None = None) -> Floats:
        """Write out X, or some rows of it, as (rows, width)."""
        chosen = slice(None) if rows is None else rows
        dense = self.dense[:, chosen]
        result = np.zeros((self.width + 1, dense.shape[1]))
        result[self.places] = dense
        for part in self.coded:
            if isinstance(part, SparseColumns):
                result[part.places] = part.matrix[chosen].toarray().T
                continue
            values = 1.0 if part.values is None else part.values[chosen]
            result[part.places[part.codes[chosen]], np.arange(dense.shape[1])] = values
        return result[:-1].T


@dataclass(frozen=True, eq=False)
class Gram:
    """Cross-products in pieces, so that the empty parts are written out only once."""

    pieces: tuple[Any, ...]
    places: tuple[Ints, ...]
    width: int

    @np.errstate(over="ignore", invalid="ignore")  # an overflow is refused once the pass is done
    def merge(self, other: "Gram") -> "Gram":
        """Add the cross-products of other rows."""
        pieces = tuple(a + b for a, b in zip(self.pieces, other.pieces, strict=True))
        return Gram(pieces, self.places, self.width)

    @property
    def total_weight(self) -> float:
        """The rows' total weight, which is the stored column of ones times itself."""
        return float(self.pieces[0][0, 0])

    def matrix(self) -> Floats:
        """Assemble the square matrix."""
        dense, *coded = self.places
        result = (
            _mostly_unwritten
            if self.width - len(dense) > tuning.UNWRITTEN_GRAM_LEVELS
            else np.zeros
        )((self.width + 1, self.width + 1))
        result[dense[:, None], dense] = self.pieces[0]
        pairs = [*product(coded, [dense]), *combinations_with_replacement(coded, 2)]
        for (left, right), piece in zip(pairs, self.pieces[1:], strict=True):
            if not isinstance(piece, np.ndarray):
                cells = piece.tocoo()
                left, right, piece = left[cells.row], right[cells.col], cells.data
            elif piece.ndim == 2:
                left = left[:, None]
            result[left, right] = result[right, left] = piece
        return result[:-1, :-1]


def _mostly_unwritten(shape: tuple[int, int]) -> Floats:
    """Return zeros that take memory only near what is written, unlike NumPy's large pages."""
    return np.frombuffer(mmap.mmap(-1, 8 * prod(shape), access=mmap.ACCESS_COPY)).reshape(shape)


@overload
def times(first: Floats, /, *factors: Floats | None) -> Floats: ...
@overload
def times(*factors: Floats | None) -> Floats | None: ...
def times(*factors: Floats | None) -> Floats | None:
    """Multiply vectors, where None stands for all ones."""
    result = None
    for factor in factors:
        if factor is not None:
            result = factor if result is None else result * factor
    return result


def weighted_sum(values: Floats, weights: Floats | None) -> Any:
    """Sum along the last axis, where None stands for weights of one."""
    if weights is None:
        return values.sum(axis=-1)
    return np.dot(values, weights) if weights.ndim == 1 else np.vecdot(values, weights)


def total(values: Floats, weights: Floats | None) -> float:
    """Return the `weighted_sum` of one vector."""
    return float(weighted_sum(values, weights))


def level_sums(codes: Ints, n_levels: int, weights: Floats | None, columns: Floats) -> Floats:
    """Sum weighted columns, given as (k, rows), within levels, giving (n_levels, k)."""
    if len(columns) <= 2 or columns.size <= tuning.SPARSE_PRODUCT_VALUES:
        weighted = columns if weights is None else columns * weights
        by_column = [np.bincount(codes, column, n_levels) for column in weighted]
        return np.array(by_column, float).reshape(len(columns), n_levels).T
    from scipy.sparse import csc_array

    n_rows = len(codes)
    entries = (np.ones(n_rows) if weights is None else weights, codes, np.arange(n_rows + 1))
    sums: Floats = csc_array(entries, shape=(n_levels, n_rows)) @ columns.T
    return sums


def indicator_matrix(codes: Ints, n_levels: int, values: Floats | None) -> Any:
    """Return the sparse matrix whose rows each have one value, in the column of their code."""
    from scipy.sparse import csr_array

    entries = np.ones(len(codes)) if values is None else values, codes, np.arange(len(codes) + 1)
    return csr_array(entries, shape=(len(codes), n_levels))


def _cross(
    left: Coded | SparseColumns, right: Coded | SparseColumns, weights: Floats | None
) -> Any:
    """Tabulate two coded parts: a diagonal, a table or a sparse table.

    Which it is must follow from the design alone, since the tables of all blocks are added.
    """
    if isinstance(left, SparseColumns) or isinstance(right, SparseColumns):
        weighted = right.matrix if weights is None else right.matrix.multiply(weights[:, None])
        return left.matrix.T @ weighted
    weights = times(weights, left.values, right.values)
    shape = len(left.places), len(right.places)
    if left is right or (left.factors and left.factors == right.factors):
        return np.bincount(left.codes, weights, shape[0])
    if shape[0] * shape[1] <= tuning.DENSE_CROSSTAB_CELLS:
        cells = left.codes * shape[1] + right.codes
        return np.bincount(cells, weights, shape[0] * shape[1]).reshape(shape)
    from scipy.sparse import csr_array

    values = np.ones(len(left.codes)) if weights is None else weights
    return csr_array((values, (left.codes, right.codes)), shape=shape)
