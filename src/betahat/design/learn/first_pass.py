"""Making a model's first pass during the survey, with the encoding that the top rows suggest.

That spares reading a file twice. If later rows change the encoding, the work is thrown away.
"""

import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, collecting_warnings
from betahat.design.block import Block
from betahat.design.encoding import Encoding
from betahat.design.learn.centres import Centres
from betahat.design.rows import Rows
from betahat.engine import single_threaded_blas
from betahat.sources.batch import Batch
from betahat.sources.table import LocalRows, Table


@dataclass(frozen=True, eq=False)
class EarlyPass:
    """A guess at the design, and the pass to make through it."""

    guess: Encoding
    summarize: Callable[[Block], Any]
    table: Table  # to survey: the same rows, of which the first part is not read again

    @classmethod
    def of(
        cls, table: Table, learn: Callable[[Table], Rows], summarize: Callable[[Block], Any]
    ) -> "EarlyPass | None":
        """Learn from the top rows, unless that is no use or they do not suffice."""
        store = table.store
        if (
            not isinstance(store, LocalRows)
            or store.in_memory
            or store.n_rows < tuning.HEAD_START_ROWS
        ):
            return None
        first = store.loaders[0]()
        top = first[: tuning.BATCH_ROWS]
        try:
            # Once woken, BLAS's threads would spin, and take the workers' cores for a while.
            with collecting_warnings(), single_threaded_blas():
                guess = learn(replace(table, store=LocalRows([lambda: top], len(top), True))).design
        except BetahatError:
            return None
        # What transforms such as poly learn depends on every row.
        if guess.state:
            return None
        store = replace(store, loaders=[lambda: first, *store.loaders[1:]])
        return cls(guess, summarize, replace(table, store=store))

    def learner(self) -> Generator[Any, Any, Any]:
        """Ask the survey for the summary, and return it; None if some rows defy the guess."""
        failed = threading.Event()

        def question(batch: Batch, counts: Floats | None) -> Any:
            try:
                # Extreme values are refused once the survey is done.
                with np.errstate(all="ignore"):
                    return None if failed.is_set() else self.summarize(self.guess.encode(batch))
            except BetahatError:
                failed.set()
                return None

        summary = yield question
        return None if failed.is_set() else summary

    def give(self, rows: Rows, summary: Any, centres: Centres) -> Rows:
        """Let `rows` answer the pass from its summary, if the guess suits them all."""
        design, guess = rows.design, self.guess
        if summary is None or _levels(design) != _levels(guess) or not centres.allow(guess.centre):
            return rows
        rows = replace(rows, design=replace(design, centre=guess.centre))
        return rows.with_summary(self.summarize, summary)


def _levels(design: Encoding) -> list[object]:
    return [variable.levels for variable in (design.response, *design.variables)]
