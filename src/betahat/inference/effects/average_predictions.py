"""Weighted averages of a model's predictions and of their gradients.

Sums from `prediction_sums` may be added, subtracted and scaled, over blocks or over settings of the
inputs, before `estimates_and_gradients` reads them.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat import engine
from betahat.base import limits
from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, LimitError, counted, quoted, require_choice, warn
from betahat.base.levels import Label, label_text, positive_index
from betahat.design import Block, Encoding, Roles, Rows, Unseen
from betahat.design.block import times
from betahat.design.census import Checked, usable
from betahat.design.learn.prepare import levels_of
from betahat.design.learn.survey import Survey, survey
from betahat.design.predict import require_unseen
from betahat.design.reader import open_for
from betahat.design.replaying import without_unseen
from betahat.design.roles import amount, with_trials
from betahat.design.variables import Variable
from betahat.families.links import IDENTITY
from betahat.formula import Name, columns_of
from betahat.formula.inverses import is_logarithm
from betahat.linalg.matrices import Matrix, as_dense
from betahat.results.linear_model import LinearModel
from betahat.results.model import has_classes
from betahat.sources import Batch, as_source
from betahat.sources.table import Source, Table

_FROM_ERRORS = ("std_error", "statistic", "p_value", "conf_low", "conf_high")


def outcome_text(model: LinearModel) -> str:
    """Say what a model's mean is the mean of."""
    name = model.design.response.expr.text
    if model.mean_labels:
        return f"the probability of each class of {name}"
    if not has_classes(model):
        if model.tau:
            return f"the {model.tau:g} quantile of {name}"
        if levels := model.design.response.levels:
            return f"the share with {name} = {label_text(levels[positive_index(levels)])}"
        return name
    event = "a success" if model.design.roles.trials else f"{name} = {model.positive}"
    return f"the probability of {event}"


def require_scale(model: LinearModel, scale: str, choices: Collection[str]) -> None:
    """Refuse an unknown scale of comparison, and ratios of logarithms."""
    require_choice("scale", scale, choices)
    if scale == "ratio" and is_logarithm(response := model.design.response.expr):
        raise BetahatError(
            f"A ratio of values of {response.text} would change with the units of the response. "
            "Leave scale= out: a difference of logs is the log of a ratio. For ratios of geometric "
            "means, fit the natural log(y) and use means(...).pairs().tidy(exponentiate=True)."
        )


def averaged_model(
    model: LinearModel, by: Collection[str], *, over_rows: bool
) -> tuple[LinearModel, list[tuple[str, str]]]:
    """Return the model whose predictions to average, and say what becomes of random effects.

    They cancel only under the identity link, so under another each row keeps its own.
    """
    if not model.has("random"):
        return model, []
    unshared = set(by).difference(model.population.design.inputs)
    for grouping in (term.grouping for term in model.design.random):
        if set(grouping.columns).issubset(by) and unshared.intersection(grouping.columns):
            raise BetahatError(
                f"by= cannot take the levels of {grouping.name!r}, whose effects are random: these "
                "estimates and errors would not allow for them. For each level, use "
                "fit.random_effects() or fit.predict_interval()."
            )
    if model.link is IDENTITY:
        return model.population, [("Random effects", "averaged out, so this is for all groups")]
    # A predictor that also names groups cannot be changed without changing those.
    if over_rows and model.design.keys.keys().isdisjoint(model.population.design.inputs):
        return model, [("Random effects", "each row's own, taken as known")]
    return model.population, [("Random effects", "at zero, so this is for a typical group")]


def prediction_sums(model: LinearModel, block: Block, weights: Floats) -> Floats:
    """Sum weighted predictions and their gradients, as (means, 1 + working parameters).

    A model with one mean may be given (runs, rows) weights for a block of so many runs of rows, and
    then has a row of sums for each run. The sums are NaN if some row's prediction is infinite, or
    not determined by the training data.
    """
    runs, size = np.atleast_2d(weights), 1 + n_gradients(model)
    sums = np.zeros((len(model.mean_labels) or len(runs), size))
    slopes: Floats | float = 1.0
    if model.mean_labels:
        sums[:, 0] = np.vecdot(model.mean(block), runs)
    elif model.link is not IDENTITY:
        means, slopes = means_and_slopes(model, model.eta(block).reshape(runs.shape))
        sums[:, 0] = np.vecdot(means, runs)
    elif block.offset is not None:
        # All but the offset follows from the gradient, where a large intercept cancels exactly.
        sums[:, 0] = np.vecdot(block.offset.reshape(runs.shape), runs)
    lost = ~np.isfinite(sums[:, 0]).reshape(len(runs), -1).all(axis=1)
    if (undetermined := model.undetermined(block)) is not None:
        lost |= undetermined.reshape(runs.shape).any(axis=1)
    if size > 1 and not lost.all():
        with np.errstate(invalid="ignore"):  # in the runs that are lost
            sums[:, 1:] = (
                model.mean_gradient(block, weights)
                if model.mean_labels
                else model.basis.apply(block).run_sums(runs * slopes)
            )
    sums.reshape(len(runs), -1)[lost] = np.nan
    return sums


def means_and_slopes(model: LinearModel, eta: Floats) -> tuple[Floats, Floats]:
    """Return the one mean at each linear predictor, and its derivative there."""
    link, means = model.link, model.inverse_link(eta)
    low, high = link.limits
    if link is IDENTITY or (not model.family.is_restricted and low < eta.min() <= eta.max() < high):
        return means, link.slope(eta, means)
    eta = link.limited(eta)
    with np.errstate(invalid="ignore"):
        return means, link.slope(eta, link.inverse(eta))


def n_gradients(model: LinearModel) -> int:
    """Count the gradients in `prediction_sums`, which has none unless they are of use."""
    return model.rank if model.has("wald") or model.link is IDENTITY else 0


def errors_text(model: LinearModel) -> str:
    """Name a model's standard errors."""
    return model.wald.errors if model.has("wald") else "none"


def df_of(model: LinearModel, gradients: Matrix) -> Floats | float:
    """Return the degrees of freedom of estimates: one each, or one for all; infinite for z."""
    return model.wald.df_of(gradients) if model.has("wald") else np.inf


def with_errors_if_any(model: LinearModel, columns: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out of a table the columns that need standard errors, if the model has none."""
    lacking = () if model.has("wald") else _FROM_ERRORS
    return {name: values for name, values in columns.items() if name not in lacking}


def estimates_and_gradients(model: LinearModel, sums: Matrix) -> tuple[Floats, Matrix]:
    """Read rows of `prediction_sums`, or of any linear combination of them."""
    values, gradients = as_dense(sums[:, :1])[:, 0], sums[:, 1:]
    return values + gradients @ model.working if model.link is IDENTITY else values, gradients


def names_in(option: str, given: object) -> list[str]:
    """Read an option that takes one name, several or None."""
    names = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise BetahatError(
            f"{option} must be a column's name or a list of names, not {quoted(given)}."
        )
    if len(set(names)) < len(names):
        raise BetahatError(f"{option} names a column twice: {given!r}. Name each once.")
    return list(names)


@contextmanager
def predictor_rows(
    model: LinearModel, data: object, by: Sequence[str], unseen: Unseen
) -> Iterator[Rows]:
    """Give the rows of `data` that hold the predictors and `by`, for passes over batches.

    Of the training data, these are the rows that the fit used. The design is the fit's, with
    whichever weights, counts and trials this data has, and ranges widened to its values.
    """
    require_unseen(unseen)
    if model.design.width > limits.COEFFICIENTS:
        raise LimitError(
            f"Means and effects take up to {limits.COEFFICIENTS:,} columns, and this fit has "
            f"{model.design.width:,}. Compare its predictions for rows that you change."
        )
    design, source = model.design, as_source(data)
    census, roles = model.census, _roles_in(design, source)
    if model.has_sampling_weights and roles.weights is None:
        warn(f"The data has no column {design.roles.weights!r}, so its rows count equally.")
    extra = [*roles.named().values(), *(name for name in by if not _factor_named(design, name))]
    if roles.paired:
        extra += columns_of(design.response.expr)
    names = list(dict.fromkeys([*design.inputs, *extra]))
    # The fit dropped rows that lack these, such as the response, though it can predict them.
    spared = design.keys if design.scores_all else ()
    gaps = [n for n in census.missing if (n not in names or n in spared) and source.find(n)]
    with open_for(design, source, list(dict.fromkeys([*names, *gaps]))) as table:
        table = design.filled(table, [*roles.named().values(), *gaps])
        if gaps:
            complete, scorable = table.where(lambda batch: usable(batch, gaps)), design.scorable
            amounts = list(roles.weight_columns().values())

            def count(batch: Batch) -> int:
                return int(np.sum(scorable.usable(batch) & usable(batch, amounts, amounts)))

            n_pruned = census.pruned.n_singletons + census.pruned.n_separated
            if engine.reduce(complete, count) == census.n_rows + n_pruned:
                table = complete
        rule = replace(design.scorable, required=(*design.scorable.required, *extra))

        def look(table: Table) -> Survey:
            return survey(table, names, Checked(), roles, {}, whole_counts=False, rule=rule)

        found = look(table)
        if found.census.n_dropped and found.census.n_rows != census.n_rows:
            warn(found.census.dropped_note())
        n_usable = found.census.n_rows
        found = without_unseen(design, found, look, unseen, response=False)
        if n_unseen := n_usable - found.census.n_rows:
            warn(f"Left out {counted(n_unseen, 'row')} with a level that the model never saw.")
        ranges = replace(census, checksums={}).merge(found.census).ranges
        roles = replace(roles, **design.roles.imputation_options())
        if (roles, ranges) != (design.roles, design.ranges):  # a copy must plan its columns anew
            design = replace(design, roles=roles, ranges=ranges)
        rows = Rows(design, found.table, found.census)
        yield rows.in_levels(model.effects.kept) if model.effects else rows


def _roles_in(design: Encoding, source: Source) -> Roles:
    """Return the design's weights, counts and trials, where the data has them."""
    found = {
        role: name for role, name in design.roles.weight_columns().items() if source.find(name)
    }
    roles = Roles(found.get("weights"), found.get("counts"), found.get("trials"))
    roles = replace(roles, sampled=design.roles.sampled and "weights" in found)
    has_response = all(map(source.find, columns_of(design.response.expr)))
    return with_trials(design.response.expr, roles) if has_response else roles


def _factor_named(design: Encoding, name: str) -> Variable | None:
    return next((v for v in design.variables if v.levels and v.expr.text == name), None)


def column_levels(rows: Rows, name: str, limit: int = limits.COEFFICIENTS) -> tuple[Label, ...]:
    """List a column's labels: the model's if it is one of its factors, else those in the rows."""
    if factor := _factor_named(rows.design, name):
        return factor.levels or ()
    refusal = LimitError(
        f"{name!r} has more than {limit:,} values, which is the limit. Group them first."
    )
    return levels_of(rows, name, limit=limit, refusal=refusal)


@dataclass(frozen=True, eq=False)
class _Sums:
    """Each group's sums and weight, by its level codes."""

    groups: Mapping[tuple[int, ...], tuple[Matrix, float]]
    require_few: Callable[[int], None]

    def merge(self, other: "_Sums") -> "_Sums":
        keys = self.groups.keys() | other.groups.keys()
        require_few_groups(len(keys))
        self.require_few(len(keys))
        groups = {k: engine.merge(self.groups.get(k), other.groups.get(k)) for k in keys}
        _require_few_values(sum(sums.size for sums, _ in groups.values()))
        return _Sums(groups, self.require_few)


def require_few_groups(n_groups: int) -> None:
    """Refuse more groups than `by` may make."""
    if n_groups > limits.EFFECT_GROUPS:
        raise LimitError(
            f"by makes more than {limits.EFFECT_GROUPS:,} groups, the limit. Merge some."
        )


def _require_few_values(n_values: int) -> None:
    if n_values > limits.GRADIENT_VALUES:
        raise LimitError(
            f"The standard errors of these averages need more than {limits.GRADIENT_VALUES:,} "
            "derivatives, the limit. Use fewer groups, levels or terms."
        )


def average_by(
    model: LinearModel,
    rows: Rows,
    by: Sequence[str],
    total: Callable[[Batch, Floats], Matrix],
    require_few: Callable[[int], None],
) -> tuple[list[tuple[Label, ...]], list[Matrix]]:
    """Average within groups what `total` sums over a batch, given each row's weight.

    Counts, trials and sampling weights weight the average. Weights that are precisions do not.
    `require_few` may refuse a number of groups, before their sums are made.
    Returns the groups that occur, the first column of `by` fastest, and their averages.
    """
    design = rows.design
    if wide := [name for name in by if name in rows.table.fields and rows.table.fields[name].width]:
        raise BetahatError(f"by needs single columns, but {wide[0]!r} is a matrix. Name another.")
    factors = [
        _factor_named(design, name)
        or Variable(Name(name), column_levels(rows, name, limits.EFFECT_GROUPS))
        for name in by
    ]
    # The levels of a column that the model does not have are those in the rows.
    is_counted = len(by) == 1 and not _factor_named(design, by[0])
    roles = design.roles
    amounts = roles.counts, roles.trials, roles.weights if model.has_sampling_weights else None

    def sums(batch: Batch) -> tuple[Matrix, float]:
        weights = times(*(amount(batch, name) for name in amounts))
        weights = np.ones(len(batch)) if weights is None else weights
        return total(batch, weights), float(weights.sum())

    def by_group(batch: Batch) -> _Sums:
        if not factors:
            return _Sums({(): sums(batch)}, require_few)
        codes = np.array([factor.values(batch, design.state) for factor in factors])
        order = np.lexsort(codes)
        starts = 1 + np.flatnonzero(np.diff(codes[:, order]).any(axis=0))
        require_few_groups(1 + len(starts))
        require_few(1 + len(starts))
        groups, n_values = {}, 0
        for own in np.split(order, starts):
            found = groups[tuple(codes[:, own[0]].tolist())] = sums(batch[own])
            _require_few_values(n_values := n_values + found[0].size)
        return _Sums(groups, require_few)

    require_few(len(factors[0].levels or ()) if is_counted else 1)
    groups = rows.reduce_batches(by_group, batch_rows(model)).groups
    keys = sorted(groups, key=lambda key: key[::-1])
    levels = [factor.levels or () for factor in factors]
    labels = [tuple(own[code] for own, code in zip(levels, key, strict=True)) for key in keys]
    averages = []
    for own, weight in (groups[key] for key in keys):
        own /= weight  # in place, as they may fill much of memory
        averages.append(own)
    return labels, averages


def averaging_facts(model: LinearModel) -> list[tuple[str, str]]:
    """Say what `average_by` averages over, and so what its intervals are for."""
    facts = [("Averaged over", "these rows, with their predictors taken as fixed")]
    if (name := model.design.roles.weights) and not model.has_sampling_weights:
        facts.append(("Weights", f"{name} holds precisions, so the average is unweighted"))
    return facts


def batch_rows(model: LinearModel) -> int:
    """Return how many rows to predict at a time."""
    return min(model.design.block_rows, max(256, 600_000 // (len(model.mean_labels) or 1)))


def with_groups(groups: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Put columns that users named before a table's own. A name that is taken gains a _."""
    named: dict[str, Any] = {}
    for name, values in groups.items():
        while name in columns or name in named:
            name += "_"
        named[name] = list(values)
    return named | dict(columns)
