"""Find well-conditioned columns that span the design, and the columns that add nothing.

This is a QR factorisation by repeated Cholesky. Columns whose cross-products would lose too many
digits are replaced by their residuals on earlier columns, and the pass is run again. Most data
needs one pass, and factors stay coded throughout.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import ConvergenceError, DataError, listing
from betahat.base.soundness import require, require_places, require_shapes
from betahat.design import Block, Encoding, Rows
from betahat.design.block import Gram, times
from betahat.linalg.cholesky import OrderedCholesky, orthogonalize


@dataclass(frozen=True, eq=False)
class Basis:
    """Working columns Z = X @ T of the centred design X, where T is nearly a selection."""

    width: int  # of X
    kept: Ints  # the column of X that each working column stands for
    replaced: Ints  # the working columns that are combinations
    combinations: Floats  # (replaced, width)
    # Times a row, this is near zero if it obeys the training dependencies, and past one if not.
    null_vector: Floats | None = None
    scores_all: bool = False  # a row that breaks one is predicted too, from the columns kept
    # The exceptions: a null vector of the dependencies that leave gaps in interactions.
    empty_cells: Floats | None = None

    @staticmethod
    @lru_cache(maxsize=8)
    def plain(width: int) -> "Basis":
        """Use the columns as they are."""
        kept = np.arange(width)
        kept.flags.writeable = False  # fits share it
        return Basis(width, kept, np.arange(0), np.empty((0, width)))

    @classmethod
    def without_empty(cls, is_empty: Bools) -> "Basis":
        """Use the columns as they are, but for some that are zero in every row."""
        plain, zeros = cls.plain(len(is_empty)), np.zeros(len(is_empty))
        if not (n_empty := np.count_nonzero(is_empty)):
            return plain
        summed = _Rounding(zeros, None, zeros, 1.0).null_vector_of_empty(is_empty)
        return replace(plain, kept=plain.kept[~is_empty], null_vector=summed / np.sqrt(n_empty))

    def depending(
        self, design: Encoding, dependencies: Floats, lengths: Floats, total_weight: float
    ) -> "Basis":
        """Say which combinations of the centred columns, of these `lengths`, are always zero."""
        summed = _Rounding.of(design, lengths, total_weight, False).null_vector(dependencies)
        return replace(self, null_vector=summed / np.sqrt(len(dependencies)))

    @property
    def rank(self) -> int:
        """The number of working columns."""
        return len(self.kept)

    @property
    def is_plain(self) -> bool:
        """Whether Z is X."""
        return len(self.kept) == self.width and not len(self.replaced)

    @property
    def aliased(self) -> Bools:
        """Which columns of X the earlier ones explain."""
        return np.asarray(np.bincount(self.kept, minlength=self.width) == 0)

    def require_sound(self, width: int) -> None:
        """Check one read from a model file, given the design's width."""
        require(self.width == width, "basis has the wrong width")
        require_places(self.kept, width, "basis")
        require_places(self.replaced, self.rank, "basis")
        require_shapes(self, combinations=(len(self.replaced), width), null_vector=(width,))
        require_shapes(self, empty_cells=(width,))

    def apply(self, block: Block) -> Block:
        """Turn a block of X into a block of Z."""
        if self.is_plain:
            return block
        if not len(self.replaced):
            return block.select(self.kept)
        sources = self.kept.copy()
        sources[self.replaced] = self.width + np.arange(len(self.replaced))
        return block.with_columns(block.dot(self.combinations)).select(sources)

    def view(self, rows: Rows) -> Rows:
        """Show rows in the working columns."""
        return rows if self.is_plain else rows.map_blocks(self.apply, len(self.replaced))

    def to_design(self, coef: Floats, design: Encoding | None = None) -> Floats:
        """Turn coefficients of Z, along the last axis, into those of X.

        Given the design, they are those of the user's uncentred columns.
        """
        in_design = coef
        if not self.is_plain:
            in_design = np.zeros((*coef.shape[:-1], self.width))
            in_design[..., self.kept] = coef
            in_design[..., self.kept[self.replaced]] = 0.0
        if design:
            in_design = design.uncentre(in_design)
        if len(self.replaced):
            # Uncentring these first keeps the cancellation out of any product of two results.
            combinations = design.uncentre(self.combinations) if design else self.combinations
            in_design += coef[..., self.replaced] @ combinations
        return in_design

    def to_working(self, coef: Floats) -> Floats:
        """Undo `to_design`: turn coefficients of X, zero where aliased, into those of Z."""
        working = coef[..., self.kept]
        # T is unit upper triangular, so this is back substitution.
        for column, combination in zip(self.replaced[::-1], self.combinations[::-1], strict=True):
            working[..., :column] -= working[..., column, None] * combination[self.kept[:column]]
        return working

    def of_rows(self, matrix: Floats) -> Floats:
        """Turn rows like those of X into rows like those of Z."""
        working = matrix[:, self.kept]
        working[:, self.replaced] = matrix @ self.combinations.T
        return working

    def noise(self, sizes: Floats) -> Floats:
        """Return the rounding that combining adds to a value of Z, given the sizes of X's."""
        noise = np.zeros(self.rank)
        noise[self.replaced] = tolerances.COMBINATION_ROUNDING * np.abs(self.combinations) @ sizes
        return noise

    def undetermined(self, block: Block) -> Bools | None:
        """Mark the rows of X that break a dependency; None if there are no dependencies."""
        return None if self.null_vector is None else np.abs(block.dot(self.null_vector)) > 1

    def blank_undetermined(self, block: Block, values: Floats) -> Floats:
        """Set (k, rows) values to NaN, in place, for the rows that break a dependency."""
        if (null_vector := self.empty_cells if self.scores_all else self.null_vector) is not None:
            values[:, np.abs(block.dot(null_vector)) > 1] = np.nan
        return values

    def aliasing_notes(self, design: Encoding, n_rows: float) -> list[str]:
        """Return one note that names the aliased columns, or none if there are none."""
        if self.rank == self.width:
            return []
        names = [design.names[column] for column in np.flatnonzero(self.aliased)]
        cause = aliasing_cause(design)
        if not design.absorbed and n_rows < self.width:
            cause += " (there are more columns than rows, which ridge and lasso can fit)"
        return [f"No estimate for {listing(names)}: {cause}. The other estimates leave them out."]


def aliasing_cause(design: Encoding) -> str:
    """Say what can leave a column of a design with no estimate."""
    if design.absorbed:
        return "absorbed by the fixed effects, or collinear with them and earlier columns"
    return "constant, empty or collinear with earlier columns"


class Span(NamedTuple):
    """What `find_basis` found. With a response, it is the last column of all but `basis`."""

    basis: Basis
    orthogonal: OrderedCholesky  # of the working columns
    joint: Basis
    gram: Floats  # of the centred design itself
    total_weight: float
    growth: float  # the most by which making a working column amplified the data's rounding


def is_small(rows: Rows) -> bool:
    """Whether extra passes for the last digits cost next to nothing."""
    return n_values(rows) <= tolerances.SMALL_DATA_VALUES


def n_values(rows: Rows) -> int:
    """Count the cells of the design."""
    return rows.census.n_rows * rows.design.width


def find_basis(
    rows: Rows, *, response: bool = False, noise: Floats | float = 0.0, roots: Sequence[Floats] = ()
) -> Span:
    """Orthogonalise the design's columns, weighted by the rows' weights, counts and trials.

    With `response`, the numeric response follows them, which solves least squares. `noise` is
    the length of any error that the rows' views have added to each column. `roots` are those of
    penalties on the coefficients, which count as further rows: what they determine is not aliased.
    """
    design = rows.design
    width = design.width + response
    accepted = tolerances.AMPLIFICATION_WHEN_SMALL if is_small(rows) else tolerances.AMPLIFICATION
    gram, total_weight = first = _cross_products(
        rows, joint_products if response else _block_products
    )
    basis = Basis.plain(width)
    lengths = np.sqrt(gram.diagonal())
    penalty_rows = [_as_rows(root, lengths) for root in roots]
    for added in penalty_rows:  # whose rounding is all that a column of zeros has
        lengths = np.hypot(lengths, np.linalg.norm(added, axis=0))
    rounding = _Rounding.of(design, lengths, total_weight, response, noise)
    null_vector, dependencies = np.zeros(width), dict[int, Floats]()
    # An interaction or a group's rows can leave most columns empty. They need no factorisation.
    if not lengths[: design.width].all():
        is_empty = (lengths == 0) & (basis.kept != design.width)
        basis = replace(basis, kept=basis.kept[~is_empty])
        gram = gram[np.ix_(basis.kept, basis.kept)]
        null_vector += rounding.null_vector_of_empty(is_empty)
        if design.scores_all:
            dependencies = {j: np.eye(1, width, j)[0] for j in np.flatnonzero(is_empty).tolist()}
    for _ in range(tolerances.MOST_BASIS_ROUNDS):
        for added in map(basis.of_rows, penalty_rows):
            gram = gram + added.T @ added
        found = orthogonalize(gram, int(response), rounding.tolerance(basis))
        is_gone = found.aliased & (basis.kept != design.width)  # the response always stays
        gone, staying = is_gone.nonzero()[0], (~is_gone).nonzero()[0]
        if len(gone):
            combinations = basis.to_design(found.combinations_of(gone).T)
            null_vector += rounding.null_vector(combinations)
            if design.scores_all:
                dependencies |= zip(basis.kept[gone].tolist(), combinations, strict=True)
        doubtful = (found.amplification > accepted) & ~found.aliased
        n_doubtful = np.count_nonzero(doubtful)
        if len(gone) or n_doubtful:
            basis = _improved(basis, found, doubtful, staying)
        if not n_doubtful:
            break
        joint = rows.map_blocks(Block.with_response) if response else rows
        gram, _ = _cross_products(basis.view(joint), _block_products)
    else:
        raise ConvergenceError(
            "The columns are too nearly collinear to tell apart. Drop some, or use poly() for "
            "powers."
        )
    found = found.select(staying)
    growth = 1.0
    if len(basis.replaced):
        residuals = np.sqrt(found.squares[basis.replaced]) + np.finfo(float).eps * lengths.max()
        growth = float((np.abs(basis.combinations) @ lengths / residuals).max())
    own = _without_response(basis) if response else basis
    if own.rank < own.width:
        own = replace(own, null_vector=null_vector[: own.width] / np.sqrt(own.width - own.rank))
        own = replace(own, scores_all=design.scores_all)
        if dependencies and (gaps := _gaps_in_interactions(design, own.aliased)):
            summed = rounding.null_vector(np.array([dependencies[column] for column in gaps]))
            own = replace(own, empty_cells=summed[: own.width] / np.sqrt(len(gaps)))
    return Span(own, found, basis, first[0], total_weight, growth)


def _gaps_in_interactions(design: Encoding, aliased: Bools) -> list[int]:
    """List the aliased columns of interactions that keep others. The coding decides which go."""
    crossed = (item.columns for item in design.layout.terms if len(item.variables) > 1)
    return [j for own in crossed if not aliased[own].all() for j in own if aliased[j]]


def factor_if_plain(
    design: Encoding, gram: Floats, total_weight: float, response: bool
) -> OrderedCholesky | None:
    """Factor cross-products summed elsewhere; None if `find_basis` would drop or mix a column."""
    if not np.isfinite(gram).all():
        return None
    rounding = _Rounding.of(design, np.sqrt(gram.diagonal()), total_weight, response)
    found = orthogonalize(gram, int(response), rounding.tolerance(Basis.plain(len(gram))))
    sound = found.independent & (found.amplification <= tolerances.AMPLIFICATION)
    return found if sound[: design.width].all() else None


def single_noise(design: Encoding, lengths: Floats, total_weight: float) -> Floats | float:
    """Return the length of float32's rounding in columns, then a response, of these lengths.

    A column with a large offset is coarse, but that alone does not alias it.
    """
    single = _Rounding.of(design, lengths, total_weight, response=True).single
    return 0.0 if single is None else np.minimum(single, lengths / 100)


def require_no_overflow(squares: Floats) -> None:
    """Refuse columns whose sums of squares overflowed."""
    if np.count_nonzero(np.isfinite(squares)) < squares.size:
        raise DataError("Some terms are too large to square. Rescale the columns they come from.")


def _as_rows(root: Floats, lengths: Floats) -> Floats:
    """Scale a penalty's root to the lengths of its columns, and give it a zero for any response."""
    root = np.pad(root, ((0, 0), (0, len(lengths) - root.shape[1])))
    length = np.linalg.norm(lengths[root.any(axis=0)]) or 1.0
    return np.asarray(root * (tolerances.RANK_PENALTY**0.5 * length / np.linalg.norm(root)))


def _without_response(joint: Basis) -> Basis:
    if joint.is_plain:
        return Basis.plain(joint.width - 1)
    own = joint.replaced < joint.rank - 1
    return Basis(
        joint.width - 1, joint.kept[:-1], joint.replaced[own], joint.combinations[own, :-1]
    )


@np.errstate(over="ignore", invalid="ignore")  # an overflow is refused once the pass is done
def _block_products(block: Block) -> Gram:
    return block.gram(times(block.total_weight, block.trials))


def joint_products(block: Block) -> Gram:
    """Summarise a block for the first pass of `find_basis` with a response."""
    return _block_products(block.with_response())


def _cross_products(rows: Rows, products: Callable[[Block], Gram]) -> tuple[Floats, float]:
    summary = rows.reduce(products)
    gram = summary.matrix()
    require_no_overflow(gram.diagonal())
    return gram, summary.total_weight


def _improved(basis: Basis, found: OrderedCholesky, doubtful: Bools, staying: Ints) -> Basis:
    """Replace the doubtful working columns by their residuals, and keep only those staying."""
    combinations = dict(zip(basis.replaced.tolist(), basis.combinations, strict=True))
    residuals = basis.to_design(found.combinations_of(np.flatnonzero(doubtful)).T)
    combinations |= zip(np.flatnonzero(doubtful).tolist(), residuals, strict=True)
    replaced = np.flatnonzero(np.isin(staying, list(combinations)))
    stacked = np.array([combinations[column] for column in staying[replaced]])
    return Basis(basis.width, basis.kept[staying], replaced, stacked.reshape(-1, basis.width))


class _Rounding(NamedTuple):
    """How long a vector of rounding errors in each column could be."""

    double: Floats
    single: Floats | None
    lengths: Floats  # of the centred columns
    root_weight: float

    @classmethod
    def of(
        cls,
        design: Encoding,
        lengths: Floats,
        total_weight: float,
        response: bool,
        noise: Floats | float = 0.0,
    ) -> "_Rounding":
        centres = design.joint_centres if response else design.column_centres
        # Rounding goes with the size of the values as stored, not with their spread.
        stored = lengths + np.abs(centres) * total_weight**0.5
        single = None
        if any(variable.single for variable in design.variables):
            single = np.zeros(len(stored))
            for item in design.layout.terms:
                if any(design.variables[index].single for index in item.term.variables):
                    single[item.columns] = stored[item.columns] * tolerances.SINGLE_ROUNDING
        return cls(stored * tolerances.TEXT_ROUNDING + noise, single, lengths, total_weight**0.5)

    def tolerance(self, basis: Basis) -> Callable[[Floats, Ints], Floats]:
        def within(combinations: Floats, columns: Ints) -> Floats:
            sizes = np.abs(basis.to_design(combinations.T))
            if self.single is None:
                return np.asarray(sizes.dot(self.double))
            # A float32 column with a large offset is coarse, but that alone does not alias it.
            own = (
                np.abs(combinations[columns, np.arange(len(columns))])
                * self.lengths[basis.kept[columns]]
            )
            coarse = np.minimum(sizes @ self.single, own / 100)
            return np.maximum(sizes @ self.double, coarse)

        return within

    def null_vector(self, dependencies: Floats) -> Floats:
        """Combine dependencies, each scaled so that rounding alone keeps a row well below one."""
        return self._shares(np.abs(dependencies) @ self._noise) @ dependencies

    def null_vector_of_empty(self, is_empty: Bools) -> Floats:
        """Do the same for columns that are each zero by themselves."""
        summed = np.zeros(len(is_empty))
        summed[is_empty] = self._shares(self._noise[is_empty])
        return summed

    @property
    def _noise(self) -> Floats:
        noise = 100 * self.double + 1e-8 * self.lengths
        return noise if self.single is None else noise + 10 * self.single

    def _shares(self, noise: Floats) -> Floats:
        slack = noise / self.root_weight
        # Unequal shares, so that breaking two dependencies at once does not cancel.
        shares = np.random.default_rng(len(slack)).uniform(0.5, 1.0, len(slack))
        return np.asarray(shares / np.where(slack > 0, slack, 1e-12))
