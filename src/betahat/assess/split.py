"""Split data into training and test sources.

Each row gets a random number from the seed and its position in the data, and a stratum's test rows
are those with its smallest numbers. So any batch of rows can be split on its own.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from betahat import engine
from betahat.base import limits
from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.errors import BetahatError, DataError, LimitError, counted, require_share
from betahat.base.keywords import checks_keywords
from betahat.base.levels import FEW_LEVELS, label_text
from betahat.design import Roles
from betahat.design.learn.survey import run_learners
from betahat.engine.quantiles import quantiles
from betahat.formula.functions.values import as_labels
from betahat.resampling.seeds import ByKey, Rng, label_keys, seed_of, uniforms
from betahat.resampling.splitting import require_single_columns, time_reader
from betahat.sources import Batch, Column, Labels, Source, Table, as_source, is_missing
from betahat.sources.batch import PARTITION_STRIDE, Use
from betahat.sources.dispatch import subset
from betahat.sources.table import Keep, RowFilter

Keys: TypeAlias = Callable[[Batch], Array]  # gives each row a number

# Groups are hashed into this many buckets, so that memory does not grow with their number.
_BUCKETS = 1 << 18
_ID_DIGITS = 19  # shorter whole numbers fit in 64 bits
_MOST_BINS = 10
_LEAST_ROWS_A_VALUE = 5  # on average, for a numeric column to be taken as classes
# The k-th smallest of n draws is within _MARGIN / √n of k/n, but for a chance under 1e-21.
_MARGIN = 5.0


@checks_keywords
def split(
    data: object,
    test: float = 0.25,
    *,
    stratify: str | None = None,
    groups: str | None = None,
    time: str | None = None,
    rng: Rng = 0,
) -> tuple[Source, Source]:
    """Split rows into a training and a test source, at random or by time, without loading them.

    Every row is in exactly one of the two, which can be passed as `data` any number of times. The
    same rows in the same order give the same split, in a frame, in files or on a cluster. A Dask
    or Spark frame whose order may change, as after a shuffle, is computed once and kept there.

    Parameters
    ----------
    data
        Any data.
    test
        The share of the rows to hold out, between 0 and 1.
    stratify
        A column, usually the response, each of whose classes is split in that share to within a
        row. Missing values are a class, and a measurement is cut at its deciles. With none, the
        test rows are a simple random sample.
    groups
        A column whose groups are kept whole. Shares are then as near as whole groups allow. A row
        with no group is a group of its own.
    time
        A column of dates or numbers. The latest rows are held out, and rows of one time stay
        together, so the share is as near as that allows.
    rng
        A seed, or a NumPy Generator.

    Returns
    -------
    train, test : Source
        To look at the rows, each has `len`, `columns`, `head` and `to_polars`.

    Examples
    --------
    >>> import betahat as bh
    >>> train, test = bh.split("example:default", test=0.25, stratify="default")
    >>> fit = bh.logit("default ~ balance", train)
    >>> fit.nobs, len(fit.predict(test))
    (7500, 2500)
    """
    require_share("test", test)
    source = as_source(data)
    if time is not None:
        if stratify is not None or groups is not None:
            raise BetahatError(
                "time= alone decides which rows are held out, so leave out stratify= and groups=."
            )
        return _split_by_time(source, test, time)
    named = [source.resolve(name) for name in (stratify, groups) if name is not None]
    if len(set(named)) < len(named):
        raise BetahatError("stratify and groups name one column, which cannot be both. Drop one.")
    uses = {name: Use(as_labels=name == groups) for name in (stratify, groups) if name is not None}
    # Splitting the training rows again with the same seed must draw other numbers.
    generator = np.random.default_rng([seed_of(rng), len(source.rules)])
    source = source.in_fixed_order()
    seed, positions = seed_of(generator), _row_positions(source.whole)
    with source.open(uses, uses=uses) as table:
        require_single_columns(table, uses)
        strata, sizes = _strata(table, stratify)
        if groups is None:
            held = _choose_test_rows(
                table, strata, sizes, test, lambda b: uniforms(positions(b), seed), seed
            )
        else:
            held = _choose_test_groups(
                table, strata, sizes, test, partial(_buckets, groups, positions, seed)
            )
    how = f", stratified by {stratify}" if stratify else ""
    how += f", keeping each {groups} whole" if groups else ""
    return _both_sides(source, uses, held, f"{100 * test:g}%{how}")


def _both_sides(
    source: Source, uses: dict[str, Use], held: Keep, what: str
) -> tuple[Source, Source]:
    def part(name: str, keep: Keep) -> Source:
        rows = f"the {name} rows of a split that holds out {what}"
        if_empty = f"The data has changed since it was split, and has no {name} rows. Split again."
        return subset(source, RowFilter(uses, lambda table: (table, keep), rows, if_empty))

    return part("training", lambda batch: ~held(batch)), part("test", held)


def _split_by_time(source: Source, test: float, time: str) -> tuple[Source, Source]:
    """Hold out the rows after the time that comes nearest to leaving them the share `test`."""
    source.resolve(time)
    uses = {time: Use()}
    with source.open(uses, uses=uses) as table:
        require_single_columns(table, uses)
        time_of = time_reader(table, time)
        gaps = _count_rows(table, lambda batch: ~np.isfinite(time_of(batch)))
        if n_undated := int(gaps.values[gaps.keys.astype(bool)].sum()):
            raise DataError(
                f"{time!r} is missing in {counted(n_undated, 'row')}, which can be neither early "
                "nor late. Fill it in, or leave those rows out with where=."
            )
        n_rows = int(gaps.values.sum())
        n_held = _test_size(test, n_rows)
        between = (n_rows - n_held - 0.5) / (n_rows - 1)
        learner = quantiles(lambda batch, counts: (time_of(batch), None), [between])
        (cut,) = run_learners(table, Roles(), {time: learner})[time]
        cuts = np.array([np.nextafter(cut, -np.inf), cut])  # before and after any ties
        later = engine.reduce(table, lambda batch: (time_of(batch) > cuts[:, None]).sum(axis=1))
    assert later is not None
    misses = np.where((later > 0) & (later < n_rows), np.abs(later - test * n_rows), np.inf)
    if np.isinf(misses[best := misses.argmin()]):
        raise DataError(f"All rows have the same {time!r}, so none can be held out later.")
    what = f"the latest {100 * later[best] / n_rows:.3g}% by {time}"
    return _both_sides(source, uses, lambda batch: time_of(batch) > cuts[best], what)


def _test_size(test: float, n_rows: int) -> int:
    n_held = int(test * n_rows + 0.5)
    if not 0 < n_held < n_rows:
        lacking = "training" if n_held else "test"
        raise DataError(
            f"test={test!r} of {counted(n_rows, 'row')} leaves no {lacking} rows. Choose another "
            "share, or give more rows."
        )
    return n_held


def _count_rows(table: Table, keys: Keys, limit: int | None = None) -> ByKey:
    return ByKey.of(table, lambda batch: np.unique(keys(batch), return_counts=True), limit=limit)


def _row_positions(whole: Source) -> Keys:
    """Return a function that numbers rows consecutively from 0, across any partitions."""
    if not whole.remote:
        return Batch.row_numbers
    with whole.open([]) as table:
        sizes = _count_rows(table, lambda batch: batch.row_numbers() // PARTITION_STRIDE)
    before = sizes.values.cumsum() - sizes.values

    def positions(batch: Batch) -> Array:
        partition, within = np.divmod(batch.row_numbers(), PARTITION_STRIDE)
        return np.asarray(before.take(sizes.keys.searchsorted(partition), mode="clip") + within)

    return positions


def _hashed(column: Column) -> Array:
    """Give each value a key that is the same in every batch, and missing ones 0."""
    present = np.flatnonzero(~is_missing(column))
    hashed = np.zeros(len(column), np.uint64)
    keys, codes = label_keys(column[present])
    hashed[present] = keys[codes]
    return hashed


def _strata(table: Table, name: str | None) -> tuple[Keys, ByKey]:
    """Return a function giving each row's stratum, from 0, and the number of rows in each."""
    is_number = name is not None and table.fields[name].kind in ("number", "date")

    def values(batch: Batch) -> Array:
        if name is None:
            return np.zeros(len(batch), np.uint8)
        column = batch.columns[name]
        return np.asarray(column, np.float64) if is_number else _hashed(column)

    keys: Keys = values
    counts = _count_rows(table, keys, limits.CLASSES + 2)
    n_values, n_rows = len(counts.keys), int(counts.values.sum())
    too_many = n_values > limits.CLASSES + 1
    if is_number and (too_many or n_values > max(FEW_LEVELS, n_rows / _LEAST_ROWS_A_VALUE)):
        keys = _binned(table, values, min(_MOST_BINS, n_rows // _LEAST_ROWS_A_VALUE))
        counts = _count_rows(table, keys)
    elif too_many:
        raise LimitError(
            f"{name!r} has more than {limits.CLASSES:,} classes, too many to stratify by. To keep "
            "the rows of each together, pass it as groups=."
        )
    return lambda batch: counts.keys.searchsorted(keys(batch)).clip(0, len(counts.keys) - 1), counts


def _binned(table: Table, values: Keys, n_bins: int) -> Keys:
    """Cut numbers at their quantiles. Missing ones get a bin of their own."""
    learner = quantiles(lambda batch, counts: (values(batch), None), np.arange(1, n_bins) / n_bins)
    finite = table.where(lambda batch: np.isfinite(values(batch)))
    edges = np.append(run_learners(finite, Roles(), {"edges": learner})["edges"], np.inf)
    return lambda batch: edges.searchsorted(values(batch))


def _choose_test_rows(
    table: Table, strata: Keys, counts: ByKey, test: float, draw: Keys, seed: int
) -> Keep:
    """Find the draw below which each stratum has its share of the rows."""
    sizes = counts.values
    n_rows = int(sizes.sum())
    n_held = _test_size(test, n_rows)
    # Round by largest remainders, breaking ties at random.
    wanted = np.floor(test * sizes).astype(np.int64)
    turns = np.lexsort([uniforms(np.arange(len(sizes)), seed), wanted - test * sizes])
    wanted[turns[: n_held - wanted.sum()]] += 1
    low, high = (wanted / sizes + sign * _MARGIN / np.sqrt(sizes) for sign in (-1, 1))

    def near_the_cut(batch: Batch) -> tuple[Ints, list[Ints], list[Floats]]:
        own, draws = strata(batch), draw(batch)
        below = draws < low[own]
        near = ~below & (draws <= high[own])
        return np.bincount(own[below], minlength=len(sizes)), [own[near]], [draws[near]]

    found = engine.reduce(table, near_the_cut)
    assert found is not None
    own, draws = np.concatenate(found[1]), np.concatenate(found[2])
    order = np.lexsort([draws, own])
    last_held = own[order].searchsorted(np.arange(len(sizes))) + wanted - found[0] - 1
    cuts = np.where(wanted > 0, draws[order][last_held], 0.0)
    return lambda batch: draw(batch) <= cuts[strata(batch)]


def _buckets(groups: str, positions: Keys, seed: int, batch: Batch) -> Ints:
    column = batch.columns[groups]
    keys = np.where(is_missing(column), ~positions(batch).astype(np.int64), _group_keys(column))
    return (uniforms(keys, seed) * _BUCKETS).astype(np.int64)


def _group_keys(column: Column) -> Ints:
    """Give each group a key of 0 or more, the same in every batch. Rare collisions do no harm.

    A whole number is its own key, however it is stored, which spares hashing a column of ids.
    """
    if isinstance(column, Labels):
        keys = [
            int(text) if len(text) < _ID_DIGITS and text.isdecimal() else _crc(text)
            for text in map(label_text, column.labels)
        ]
        return np.array([*keys, 0], np.int64)[column.codes]
    is_id = (column >= 0) & (column < 10 ** (_ID_DIGITS - 1)) & (column == np.rint(column))
    ids = np.where(is_id, column, 0).astype(np.int64)
    ids[~is_id] = _group_keys(as_labels(column[~is_id]))
    return ids


def _crc(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


def _choose_test_groups(
    table: Table, strata: Keys, counts: ByKey, test: float, buckets: Keys
) -> Keep:
    """Take groups in random order, holding out each that brings its stratum nearer the share."""
    n_strata = len(counts.keys)
    cells = _count_rows(table, lambda batch: buckets(batch) * n_strata + strata(batch))
    cell_buckets, cell_strata = np.divmod(cells.keys, n_strata)
    used, starts = np.unique(cell_buckets, return_index=True)
    if len(used) < 2:
        raise DataError("There is only one group, so none can be held out. Name another column.")
    sizes = np.add.reduceat(cells.values, starts)
    # A group belongs to the stratum of whose rows it has the largest share.
    own = cell_strata[
        np.lexsort([-cells.values / counts.values[cell_strata], cell_buckets])[starts]
    ]
    held: Bools = np.zeros(_BUCKETS, bool)
    # Strata of few groups may each fall short, which a second round over all makes up for.
    for pools in (own, np.zeros_like(own)):
        lacking = np.bincount(pools, (test - held[used]) * sizes).tolist()
        for bucket, pool, size in zip(used.tolist(), pools.tolist(), sizes.tolist(), strict=True):
            if size < 2 * lacking[pool] and not held[bucket]:
                held[bucket] = True
                lacking[pool] -= size
    if held.sum() in (0, len(used)):
        held[used[sizes.argmin()]] ^= True
    return lambda batch: held[buckets(batch)]
