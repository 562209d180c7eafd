"""A formula's columns, written out as a frame."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

import numpy as np

from betahat import engine
from betahat.base.arrays import Floats
from betahat.base.keywords import checks_keywords
from betahat.base.options import EncodingOptions, takes_options
from betahat.design.census import usable
from betahat.design.learn.prepare import prepare
from betahat.design.roles import Roles
from betahat.formula import Name, columns_of, parse
from betahat.formula.syntax import Reader
from betahat.sources import Batch, Field, Kind, Source, Table, as_source
from betahat.sources.batch import Use

if TYPE_CHECKING:
    import polars as pl

_RESPONSE = "(response)"


@checks_keywords
@takes_options
def model_matrix(formula: str, data: object, **options: Unpack[EncodingOptions]) -> "pl.DataFrame":
    """Return the columns that a formula makes of the data, named as a fit's coefficients are.

    As in R, rows with a missing value are left out, with a warning. Aliased columns are kept.
    A smooth gives its basis, and a random term gives no columns.

    Parameters
    ----------
    formula
        With or without a response: "y ~ x + g" or "~ x + g". A response gives no column, but `.`
        leaves it out, and a row in which it is missing is dropped.
    data
        Any data on this machine.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.model_matrix("~ x + g", {"x": [1, 2, 4], "g": ["a", "b", "a"]}).columns
    ['Intercept', 'x', 'g[b]']
    """
    import polars as pl

    source = as_source(data)
    engine.require_local(source)
    stand_in, responses = _RESPONSE, []
    if isinstance(formula, str) and formula.lstrip().startswith("~"):
        right = formula.lstrip()
    else:
        responses, reader = list(columns_of(parse(formula).response)), Reader(formula)
        reader.expression()
        right = formula[reader.ahead.at :]
        # The warning about dropped rows should name the response, if the terms leave its name free.
        if responses[0] not in parse(f"`{stand_in}` {right}").columns:
            stand_in = responses[0]
    whole = f"{Name(stand_in).source} {right}"
    parse(whole).require_no_effects("model_matrix")
    with prepare(
        whole, _StandIn(source, stand_in, responses), Roles.of(options), reml=True
    ) as rows:
        design = rows.design

        def columns_of_batch(batch: Batch) -> Floats:
            values, columns = design.values(batch), np.ones((design.width, len(batch)))
            for term in design.layout.terms:
                columns[term.columns.start : term.columns.stop] = term.to_dense(values)
            return columns

        matrix, filled = np.empty((design.width, rows.census.n_rows)), 0
        for piece in engine.in_order(rows.table, columns_of_batch, design.block_rows):
            matrix[:, filled : filled + piece.shape[1]] = piece
            filled += piece.shape[1]
    return pl.DataFrame(dict(zip(design.names, matrix, strict=True)))


class _StandIn(Source):
    """A source with a response of zeros, since any response, or none, gives the same columns."""

    def __init__(self, source: Source, name: str, responses: Sequence[str]) -> None:
        self._source, self._name, self._responses = source, name, responses
        self.hidden = [*source.hidden, *map(source.resolve, responses)]
        self.names = source.names

    def resolve(self, name: str) -> str:
        return name if name == self._name else self._source.resolve(name)

    def open(
        self,
        columns: Iterable[str],
        expect: Mapping[str, Kind] | None = None,
        uses: Mapping[str, Use] | None = None,
    ) -> Table:
        stand_in, responses = self._name, self._responses
        names = dict.fromkeys([*responses, *(name for name in columns if name != stand_in)])
        # Only whether a response is missing matters, so it may hold anything.
        own = {name: Use(as_labels=True) for name in responses}
        own |= {name: use for name, use in (uses or {}).items() if name != stand_in}
        table = self._source.open(names, expect, own)

        def with_response(batch: Batch) -> Batch:
            response = np.where(usable(batch, responses), 0.0, np.nan)
            return Batch({**batch.columns, stand_in: response}, batch.rows)

        return replace(
            table,
            fields={**table.fields, stand_in: Field("number")},
            steps=(*table.steps, with_response),
        )
