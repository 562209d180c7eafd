"""Newey and West's sums over neighbouring rows, which run on across the edges of blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from betahat.base.arrays import Floats
from betahat.design import Block, Rows
from betahat.linalg.cholesky import symmetric_product


def long_run_products(rows: Rows, series: Callable[[Block], Floats], lags: int) -> Floats:
    """Sum the products of (k, rows) series up to `lags` apart, with Bartlett's weights."""
    return _over_neighbours(rows, series, _bartlett_products, lags)


def automatic_lags(rows: Rows, series: Callable[[Block], Floats]) -> int:
    """Choose the number of lags from one series, by Newey and West's rule of 1994."""
    n_rows = rows.census.n_rows
    reach = int(4 * (n_rows / 100) ** (2 / 9))
    products = _over_neighbours(rows, series, _lagged_products, reach)
    variance = 2 * products.sum() - products[0]
    if not variance:
        return 0
    moment = 2 * np.arange(reach + 1) @ products
    return int(min(1.1447 * ((moment / variance) ** 2 * n_rows) ** (1 / 3), n_rows - 1))


@dataclass(frozen=True, eq=False)
class _Run:
    """A sum over the pairs in a run of rows, with its ends, which pair with the runs beside it."""

    total: Floats
    head: Floats
    tail: Floats
    lags: int
    over_pairs: Callable[[Floats], Floats]

    def merge(self, later: "_Run") -> "_Run":
        over_pairs, lags = self.over_pairs, self.lags
        seam = np.concatenate([self.tail, later.head], axis=-1)
        across = over_pairs(seam) - over_pairs(self.tail) - over_pairs(later.head)
        head = np.concatenate([self.head, later.head], axis=-1)[..., :lags]
        tail = np.concatenate([self.tail, later.tail], axis=-1)[..., -lags:]
        return _Run(self.total + later.total + across, head, tail, lags, over_pairs)


def _over_neighbours(
    rows: Rows,
    series: Callable[[Block], Floats],
    products: Callable[[int, Floats], Floats],
    lags: int,
) -> Floats:
    over_pairs, kept = partial(products, lags), max(lags, 1)

    def summarize(block: Block) -> _Run:
        values = series(block)
        head, tail = values[..., :kept].copy(), values[..., -kept:].copy()
        return _Run(over_pairs(values), head, tail, kept, over_pairs)

    return rows.reduce(summarize).total


def _bartlett_products(lags: int, values: Floats) -> Floats:
    # Rows j apart share lags + 1 − j windows, so the cost does not grow with the lags.
    windows = np.pad(values, [(0, 0), (0, lags)]).cumsum(axis=1)
    windows[:, lags + 1 :] -= windows[:, : -lags - 1].copy()
    return symmetric_product(windows) / (lags + 1)


def _lagged_products(lags: int, values: Floats) -> Floats:
    padded = np.pad(values, (0, lags))
    return np.array([values @ padded[lag : lag + len(values)] for lag in range(lags + 1)])
