"""Gather a `ProfileSample` during the survey."""

from collections.abc import Generator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.levels import Label
from betahat.design.block import times
from betahat.design.expressions import State, evaluate, stateful_calls
from betahat.design.plan import Plan
from betahat.design.profile_sample import StridedRows, sample_size
from betahat.engine.quantiles import Learner
from betahat.formula import Call, Expr, Name, columns_of
from betahat.sources.batch import Batch


class Sampling(NamedTuple):
    """What to gather for a plan's profile."""

    columns: tuple[str, ...]
    size: int  # the most rows
    exposure: Expr | None


@lru_cache(maxsize=64)
def sampling_of(plan: Plan) -> Sampling:
    """Choose the columns to copy, and the exposure: the e of offset(log(e)), weights or trials."""
    request, roles = plan.request, plan.request.roles
    exposures: list[Expr] = [
        offset.args[0]
        for offset in request.terms.offsets
        if isinstance(offset, Call) and offset.function == "log" and not stateful_calls([offset])
    ]
    exposures += [Name(x) for x in (roles.weights, roles.trials) if x and x in plan.fields]
    exprs = [*request.predictors, *request.terms.offsets, *exposures[:1]]
    names = [*(name for expr in exprs for name in columns_of(expr)), *request.group_columns]
    names += [roles.counts] if roles.counts else []
    fields = {name: plan.fields[name] for name in names}
    return Sampling(
        tuple(fields), sample_size(fields.values()), exposures[0] if exposures else None
    )


def learn_rows(columns: tuple[str, ...], size: int) -> Learner[Batch]:
    """Ask a pass for up to `size` rows."""
    found: StridedRows = yield lambda batch, counts: StridedRows.of(batch, columns, size)
    return found.batch


def by_exposure(
    levels: Generator[Any, Any, Mapping[Label, float]], exposure: Expr, state: State
) -> Generator[Any, Any, Mapping[Label, float]]:
    """Have a learner of levels sum the rows' exposure, in place of counting them."""
    count = next(levels)

    def question(batch: Batch, counts: Floats | None) -> Any:
        return count(batch, times(np.asarray(evaluate(exposure, batch, state), float), counts))

    try:
        levels.send((yield question))
    except StopIteration as finished:
        return dict(finished.value)
    raise AssertionError("levels are learned in one pass")
