"""The columns of a formula or a fit, written out as a frame."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Unpack

import numpy as np

from betahat import engine
from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, listing
from betahat.base.keywords import checks_keywords
from betahat.base.options import EncodingOptions, takes_options
from betahat.design import Encoding, Scorer
from betahat.design.census import usable
from betahat.design.learn.prepare import prepare
from betahat.design.roles import Roles
from betahat.formula import Name, columns_of, parse
from betahat.formula.syntax import Reader
from betahat.results.fit import Fit
from betahat.results.linear_model import has_coefficients
from betahat.results.model import Model
from betahat.sources import Batch, Field, Kind, Source, Table, as_source
from betahat.sources.batch import Use

if TYPE_CHECKING:
    import polars as pl

_RESPONSE = "(response)"


@checks_keywords
@takes_options
def model_matrix(
    formula: str | Fit, data: object, **options: Unpack[EncodingOptions]
) -> "pl.DataFrame":
    """Return the columns that a formula or a fit makes of the data, named as coefficients are.

    As in R, rows with a missing value are left out, with a warning. Aliased columns are kept.
    A smooth gives its basis, and a random term gives no columns.

    A fit uses the levels, knots and fills that it learned. As `predict` does, it gives a row for
    each row of the data, which is NaN where an input is missing.

    Parameters
    ----------
    formula
        With or without a response: "y ~ x + g" or "~ x + g". A response gives no column, but `.`
        leaves it out, and a row in which it is missing is dropped. Or a fit.
    data
        Any data on this machine.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.model_matrix("~ x + g", {"x": [1, 2, 4], "g": ["a", "b", "a"]}).columns
    ['Intercept', 'x', 'g[b]']
    """
    import polars as pl

    if isinstance(formula, Fit):
        if options:
            raise BetahatError(f"A fit has settled its columns. Leave out {listing(options)}.")
        return pl.DataFrame(_fitted_columns(formula._model, data))
    source = as_source(data)
    engine.require_local(source)
    stand_in, responses = _RESPONSE, []
    if isinstance(formula, str) and formula.lstrip().startswith("~"):
        right = formula.lstrip()
    else:
        response, reader = parse(formula).response, Reader(formula)
        responses = list(columns_of(response))
        reader.expression()
        right = formula[reader.ahead.at :]
        others = parse(f"`{stand_in}` {right}")
        # The warning about dropped rows should name the response, if the terms leave its name free.
        if responses[0] not in others.columns:
            stand_in = responses[0]
        elif not others.absorbed and (response,) in others.expand().terms:
            right += f" - {response.source}"  # as a fit leaves it out
    whole = f"{Name(stand_in).source} {right}"
    parse(whole).require_no_effects("model_matrix")
    with prepare(
        whole, _StandIn(source, stand_in, responses), Roles.of(options), reml=True
    ) as rows:
        design = rows.design
        matrix, filled = np.empty((design.width, rows.census.n_rows)), 0
        for piece in engine.in_order(rows.table, partial(_written_out, design), design.block_rows):
            matrix[:, filled : filled + piece.shape[1]] = piece
            filled += piece.shape[1]
    return pl.DataFrame(dict(zip(design.names, matrix, strict=True)))


def _written_out(design: Encoding, batch: Batch) -> Floats:
    values, columns = design.values(batch), np.ones((design.width, len(batch)))
    for term in design.layout.terms:
        columns[term.columns.start : term.columns.stop] = term.to_dense(values)
    return columns


def _fitted_columns(model: Model, data: object) -> dict[str, Floats]:
    # Groups give no columns, so their own are not needed.
    design = replace(model.design, groups=())
    if not design.width:
        return {}
    scorer = Scorer(design, lambda block: _written_out(design, block.batch), design.width)
    columns = dict(zip(design.names, scorer.run(data), strict=True))
    if has_coefficients(model) and model.mean_labels and not model.equation_labels:
        del columns["Intercept"]  # for which cutpoints stand
    return columns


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
