"""Sums of predictions with each level of a factor set in every row, from one encoding of the rows.

A term's columns are the factor's coding times its partners: the cells of the term's other factors,
times its numbers. So a change of level adds to a row a multiple of its partners, and the gradient
at a level has that level's own few entries, beside the columns that the rows already touch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from math import prod

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.levels import Label
from betahat.design import Block, Encoding
from betahat.design.block import Coded
from betahat.design.layout import CodedTerm, Placed
from betahat.families.links import IDENTITY, LOG
from betahat.families.loss import SeparatingDirection
from betahat.formula import Name, columns_of
from betahat.inference.effects.average_predictions import means_and_slopes, n_gradients
from betahat.linalg.matrices import Matrix, as_sparse, stack_rows
from betahat.results.linear_model import LinearModel
from betahat.sources import Batch


@dataclass(frozen=True, eq=False)
class EachLevel:
    """A factor that `design` reads from a column of its own, as `holding_factors` arranges."""

    model: LinearModel
    design: Encoding
    column: str

    @property
    def levels(self) -> tuple[Label, ...]:
        """The factor's levels; none if the column is of another kind."""
        return () if self._place is None else self.design.variables[self._place].levels or ()

    def suits(self, batch: Batch) -> bool:
        """Whether `sums` applies to these rows, and saves more than it costs to set up."""
        design = self.design
        a_level = len(batch) * design.values_a_row + design.width
        if (len(self.levels) - 2) * a_level <= tuning.EFFECT_STACKED_VALUES:
            return False
        partners = (design.variables[i] for item in self._terms for i in self._partners(item))
        return not any(
            own.sparse or (own.takes_unseen and own.values(batch, design.state).min() < 0)
            for own in partners
        )

    def sums(self, batch: Batch, weights: Floats) -> Matrix:
        """Return `prediction_sums` at each level, sparse, for rows that are at the first.

        Under absorbed effects, rows that are not determined at the first level are at none.
        """
        from scipy.sparse import csr_array

        model, n_levels = self.model, len(self.levels)
        base, partners = self.design.encode(batch, response=False), self._partner_block(batch)
        touched, columns = _touched(model.basis.apply(base))
        parts = []
        with np.errstate(invalid="ignore", over="ignore"):  # at the levels that are lost
            for values, slopes, multiples in self._predictions(base, partners, weights):
                sums = [values, touched.tdot(slopes), partners.tdot(slopes)]
                parts.append(np.column_stack(sums) * multiples[:, None])
        shared, own = np.hsplit(np.vstack(parts), [1 + len(columns)])
        lost = ~np.isfinite(shared[:, 0]) | self._undetermined(base, partners)
        shared[lost] = own[lost] = 0.0
        by_level = csr_array(
            (own.ravel(), np.arange(own.size), partners.width * np.arange(n_levels + 1))
        )
        sums = _in_columns(shared, np.append(0, 1 + columns), 1 + model.rank)
        sums += by_level @ self._working_moves
        if lost.any():
            sums += _in_columns(np.where(lost[:, None], [np.nan] * 2, 0.0), [0, 1], 1 + model.rank)
        return sums if n_gradients(model) else sums[:, :1]

    def _predictions(
        self, base: Block, partners: Block, weights: Floats
    ) -> Iterator[tuple[Floats, Floats, Floats]]:
        """Yield for runs of levels the summed means and rows' weighted slopes, and multiples.

        Where a level only multiplies them, one sum and one row of slopes stand for all levels.
        """
        model, limit = self.model, self.model.limit
        if model.link is IDENTITY:
            offset = 0.0 if base.offset is None else base.offset @ weights
            yield np.array([offset]), weights[None], np.ones(len(self.levels))
            return
        (first,), moves = self._unblanked.linear(base), self._table(model.centred[0])
        is_alone = [len(item.variables) for item in self._terms] == [1]
        if model.link is LOG and is_alone and not (limit or model.family.is_restricted):
            means = np.exp(first)
            yield np.array([means @ weights]), (means * weights)[None], np.exp(moves[:, 0])
            return
        directions = filter(None, (limit, model.open_direction))
        along = {own: (own.scores(base)[0], self._table(own.direction[0])) for own in directions}

        def scores(some: Ints, own: SeparatingDirection) -> Floats:
            at_first, table = along[own]
            return np.asarray(at_first + partners.dot(table[some]))

        for some in _runs(np.arange(len(self.levels)), len(base)):
            eta = partners.dot(moves[some])
            eta += first
            model.at_limit(eta, partial(scores, some))
            means, slopes = means_and_slopes(model, eta)
            yield means @ weights, slopes * weights, np.ones(len(some))

    def _undetermined(self, base: Block, partners: Block) -> Bools:
        """Mark the levels at which some row's prediction is not determined."""
        model, null = self.model, self.model.basis.null_vector
        lost = np.full(len(self.levels), bool(model.effects and np.any(model.undetermined(base))))
        if null is None:
            return lost
        first, moves = np.zeros(len(base)) if model.effects else base.dot(null), self._table(null)
        most = np.abs(first).max() + np.abs(moves) @ np.sqrt(partners.squared().tdot(base.ones))
        for rows in (slice(1), slice(None)):  # one row settles most
            for some in _runs(np.flatnonzero((most > 1) & ~lost), len(first[rows])):
                breaks = first[rows] + partners.take(rows).dot(moves[some])
                lost[some] = (np.abs(breaks) > 1).any(axis=1)
        return lost

    def _partner_block(self, batch: Batch) -> Block:
        """Encode the partners of each term in turn, with cells varying faster than numbers."""
        design, width = self.design, 0
        values, zeros = design.values(batch), np.zeros(len(batch), np.intp)
        dense, places, coded = [np.ones(len(batch))], [-1], []
        for item in self._terms:
            sizes = {i: len(design.variables[i].levels or ()) for i in self._partners(item)}
            factors = tuple((index, size) for index, size in sizes.items() if size)
            numbers = tuple(index for index, size in sizes.items() if not size)
            n_products = prod(design.variables[index].width or 1 for index in numbers)
            own = width + np.arange(n_products * prod(n for _, n in factors))
            term = CodedTerm(factors, numbers, own.reshape(n_products, -1), False)
            width += len(own)
            for part in term.parts(values, {(): zeros}):
                if factors:
                    coded.append(part)
                else:
                    dense.append(dense[0] if part.values is None else part.values)
                    places.append(part.places[0])
        places[0] = width
        return Block(np.array(dense), np.array(places), tuple(coded), width, batch, np.empty(0))

    def _table(self, coef: Floats) -> Floats:
        """Return (levels, partners): what a unit of each partner adds to a product with `coef`."""
        return np.asarray(self._moves @ coef).reshape(len(self.levels), -1)

    @cached_property
    def _moves(self) -> Matrix:
        """What each level adds to a row at the first, with a row for each level and partner."""
        from scipy.sparse import csr_array, kron

        n_levels, moves = len(self.levels), []
        for item in self._terms:
            indices, codings = item.term.variables, list(_codings(item))
            own = indices.index(self._place)
            codings[own] = codings[own] - codings[own][np.zeros(n_levels, np.intp)]
            # The first variable varies fastest, in the rows of this product as in its columns.
            product = reduce(lambda fast, slow: kron(slow, fast, format="csr"), codings)
            rows = np.arange(product.shape[0]).reshape([x.shape[0] for x in codings], order="F")
            axes = [indices.index(index) for index in self._partners(item)]
            rows = rows.transpose(own, *axes).reshape((n_levels, -1), order="F")
            entries = product.data, product.indices + item.columns.start, product.indptr
            moves.append((csr_array(entries, (product.shape[0], self.design.width)), rows))
        starts = np.cumsum([0, *(rows.size for _, rows in moves)])
        order = np.hstack([rows + start for (_, rows), start in zip(moves, starts, strict=False)])
        return stack_rows([matrix for matrix, _ in moves])[order.ravel()]

    @cached_property
    def _working_moves(self) -> Matrix:
        """`_moves` in the working columns, after a column of zeros for the value."""
        basis, width = self.model.basis, 1 + self.model.rank
        plain = np.delete(np.arange(basis.rank), basis.replaced)
        kept = _in_columns(self._moves[:, basis.kept[plain]], 1 + plain, width)
        return kept + _in_columns(self._moves @ basis.combinations.T, 1 + basis.replaced, width)

    @cached_property
    def _place(self) -> int | None:
        """The factor's place among the variables; None unless only their terms read it."""
        design = self.design
        readers = [i for i, x in enumerate(design.variables) if self.column in columns_of(x.expr)]
        if len(readers) != 1 or self.model.mean_labels or self.column in design.keys:
            return None
        variable = design.variables[readers[0]]
        is_read_elsewhere = any(self.column in columns_of(x) for x in design.offsets) or any(
            readers[0] in slope.variables for term in design.groups for slope in term.slopes
        )
        is_plain = variable.levels and variable.expr == Name(self.column)
        return readers[0] if is_plain and not is_read_elsewhere else None

    @cached_property
    def _terms(self) -> list[Placed]:
        return [item for item in self.design.layout.terms if self._place in item.term.variables]

    def _partners(self, item: Placed) -> list[int]:
        """List a term's other variables: its factors, then its numbers."""
        others = (index for index in item.term.variables if index != self._place)
        return sorted(others, key=lambda index: not self.design.variables[index].levels)

    @cached_property
    def _unblanked(self) -> LinearModel:
        """The model with a prediction for every row, as one may be determined at another level."""
        basis = replace(self.model.basis, null_vector=None, empty_cells=None)
        return replace(self.model, basis=basis)


def _codings(item: Placed) -> Iterator[Matrix]:
    """Yield for each of a term's variables its columns at each level, or those of a number."""
    from scipy.sparse import eye_array

    for own, full, summed in zip(item.variables, item.term.full, item.n_summed, strict=True):
        if summed:
            yield as_sparse(own.zero_sum_columns(np.arange(summed)).T)
        elif own.levels:
            yield eye_array(len(own.levels), format="csr")[:, int(not full) :]
        else:
            yield eye_array(own.width or 1, format="csr")


def _touched(block: Block) -> tuple[Block, Ints]:
    """Keep the columns that some row has a value in, and list them."""
    coded = []
    for part in block.coded:
        if isinstance(part, Coded):
            used, codes = np.unique(part.codes, return_inverse=True)
            part = Coded(codes, part.values, part.places[used])
        if (part.places < block.width).any():
            coded.append(part)
    columns = np.unique(np.concatenate([block.places, *(part.places for part in coded)]))
    columns = columns[columns < block.width]
    return replace(block, coded=tuple(coded)).select(columns), columns


def _in_columns(matrix: Matrix, columns: Ints | list[int], width: int) -> Matrix:
    """Spread a matrix's columns over those of a wider, sparse one."""
    from scipy.sparse import csr_array

    own = csr_array(matrix)
    entries = own.data, np.asarray(columns, np.intp)[own.indices], own.indptr
    return csr_array(entries, (own.shape[0], width))


def _runs(levels: Ints, n_rows: int) -> Iterator[Ints]:
    step = max(tuning.EFFECT_LEVELS_AT_ONCE, tuning.EFFECT_STACKED_VALUES // n_rows)
    return (levels[start : start + step] for start in range(0, len(levels), step))
