"""Count the sampling units in each stratum of a survey, and scale its weights."""

from dataclasses import replace

import numpy as np

from betahat import engine
from betahat.design.block import total
from betahat.design.census import usable
from betahat.design.group_sums import GroupSums
from betahat.design.learn.groups import learn_groupings
from betahat.design.roles import Roles, amount
from betahat.design.rows import Rows
from betahat.design.sample_design import SampleDesign, Subpopulation, stratum_codes
from betahat.sources.batch import Batch, Use
from betahat.sources.csv.text_dates import with_text_dates
from betahat.sources.table import Table


def learn_sample_design(table: Table, roles: Roles) -> SampleDesign | None:
    """Describe the whole sample: every row that has a weight, a stratum and a cluster.

    It is None if no row has, which the census goes on to explain.
    """
    if isinstance(table, Subpopulation):
        return table.sample
    names = [name for name in (roles.strata, roles.cluster) if name]
    needed = [*names, *filter(None, [roles.weights, roles.counts])]
    dates = {name: Use() for name in names if table.fields[name].kind == "date"}
    whole = with_text_dates(table.superset or table, dates, list(dates))
    # Only these columns are copied when rows are left out.
    whole = whole.then(lambda batch: Batch({n: batch.columns[n] for n in needed}, batch.rows))
    sample = whole.where(lambda batch: usable(batch, needed, filter(None, [roles.counts])))
    if not engine.reduce(sample, len):
        return None
    units = learn_groupings(sample, [names], {})[0] if names else None
    strata = units.keys[0] if units and roles.strata else None
    if units and roles.cluster:
        sizes = np.bincount(units.key_codes()[0]) if strata else [len(units)]
        return SampleDesign(strata, np.array(sizes, np.float64))
    n_strata = len(strata) if strata else 1

    def count(batch: Batch) -> GroupSums:
        ones, counts = np.ones((1, len(batch))), amount(batch, roles.counts)
        return GroupSums.of(stratum_codes(strata, batch), n_strata, ones, counts)

    counted = engine.reduce(sample, count)
    assert counted is not None
    return SampleDesign(strata, counted.total()[:, 0])


def with_mean_weight_of_one(rows: Rows) -> Rows:
    """Rescale any sampling weights, so that a deviance or a residual SD is that of typical rows."""
    roles = rows.design.roles
    if not roles.sampled:
        return rows

    def weigh(batch: Batch) -> float:
        weights = amount(batch, roles.weights)
        assert weights is not None
        return total(weights, amount(batch, roles.counts))

    scale = rows.census.nobs / rows.reduce_batches(weigh)
    return replace(rows, design=replace(rows.design, weight_scale=scale))
