"""Analysis of variance and of deviance, and whether one fit is nested in another."""

import re
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.display import frame
from betahat.base.errors import (
    BetahatError,
    DataError,
    counted,
    listing,
    quoted,
    require_choice,
)
from betahat.base.keywords import checks_keywords
from betahat.design import Block, Encoding, Rows
from betahat.design.block import Gram, times
from betahat.design.layout import Term
from betahat.formula import span_of
from betahat.inference.anova.headings import models_heading, terms_heading
from betahat.inference.anova.random_terms import likelihood_table, unmatched_random_terms
from betahat.inference.anova.smooth_terms import deviance_table
from betahat.inference.anova.term_tests import as_chi_squared, term_table
from betahat.linalg.cholesky import orthogonalize
from betahat.results.fit import Fit
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel
from betahat.results.model import has_classes
from betahat.results.nested_fits import comparison_deviance, tests_by_deviance
from betahat.results.overdispersion import caveats_for_heading
from betahat.results.wald_tests import require_estimated, require_regular, wald_shares
from betahat.sources import Table, as_source

if TYPE_CHECKING:
    import polars as pl


_Atom = frozenset[Hashable]


@checks_keywords
def anova(*fits: Fit, data: object = None, kind: str = "sequential") -> "pl.DataFrame":
    """Compare nested fits, or test each term of one fit.

    The test is the likelihood ratio, or F where the dispersion is estimated, as by `ols`. With
    robust errors, sampling weights or Firth's penalty it is Wald's, as it is for `robust`, which
    has no deviance. Mixed models are compared by ML, even if they were fitted by REML. Fits with
    smooths are compared on their effective degrees of freedom, which is approximate.

    Parameters
    ----------
    *fits : Fit
        One fit; or several of the same rows, in any order, each a special case of the next larger.
    data : frame, dict, path or source, optional
        The rows they were fitted on. With several fits, nesting is then judged by what the columns
        span, not by the formulas. One fit by maximum likelihood needs it, for refits.
    kind : {"sequential", "I", "II", "III"}
        For one fit: test each term after those before it ("sequential" or "I"), after all that do
        not contain it, or after all others. Type III codes factors to sum to zero, whatever their
        baselines, and puts numbers at their means.

    Returns
    -------
    polars.DataFrame
        For several fits, a row for each from the smallest: `df_residual`, `deviance`, and against
        the row above `df`, `statistic` and `p_value`. For one, a row for each `term`: `df`,
        `sum_sq` or any fall in `deviance` that is tested, `statistic` and `p_value`. Clustered
        errors and Satterthwaite's method add `df_denominator`, for F. Type III adds `at`, if a term
        is tested at a number's mean.
        Several mixed models have `formula`, `n_parameters`, `log_likelihood`, `aic` and `bic`
        in place of the first two columns. It prints in full, under a heading that names the
        models, the test and its degrees of freedom.

    Examples
    --------
    >>> import betahat as bh
    >>> line = bh.ols("mpg ~ horsepower", "example:auto")
    >>> curve = bh.ols("mpg ~ poly(horsepower, 2)", "example:auto")
    >>> round(bh.anova(line, curve)["statistic"][1], 1)
    101.6
    """
    from betahat.base.headed_frame import headed

    require_choice("kind", kind, ("sequential", "I", "II", "III"))
    kind = "sequential" if kind == "I" else kind
    if not fits:
        raise BetahatError("anova needs a fit, or several nested ones.")
    ordered = sorted(map(_testable, fits), key=lambda model: model.rank)
    if len(ordered) == 1:
        columns = term_table(ordered[0], kind, data)
        heading = terms_heading(ordered[0], kind, columns)
    elif kind == "sequential":
        is_penalized = any(model.has("reml") for model in ordered)
        models = sorted(ordered, key=lambda model: model.n_parameters) if is_penalized else ordered
        columns = (_reml_table if is_penalized else _model_table)(models, data)
        heading = models_heading(models, columns)
    else:
        raise BetahatError(
            f"kind={quoted(kind)} tests the terms of one fit. Leave it out to compare fits."
        )
    heading = replace(heading, notes=[*heading.notes, *caveats_for_heading(ordered[-1])])
    return headed(frame(columns).fill_nan(None), heading, is_numbered="term" not in columns)


def _testable(fit: object) -> LinearModel:
    if not isinstance(fit, Fit):
        raise BetahatError(f"anova takes fits, not a {type(fit).__name__}. Give rows as data=.")
    return linear_model_of(fit, "anova", "wald", absorbed=True)


def _model_table(models: Sequence[LinearModel], data: object) -> dict[str, Sequence[Any]]:
    for small, big in pairwise(models):
        _require_comparable(small, big)
    with _opened(models, data) as table:
        tests = [_compare(small, big, models[-1], table) for small, big in pairwise(models)]
    dfs = [None, *(big.rank - small.rank for small, big in pairwise(models))]
    return {
        "df_residual": [model.df_residual for model in models],
        **({"deviance": [each.deviance for each in models]} if models[0].has("deviance") else {}),
        "df": dfs,
        **models[-1].wald.df_column(dfs, [model.wald for model in models]),
        "statistic": [np.nan, *(statistic for statistic, _ in tests)],
        "p_value": [np.nan, *(p_value for _, p_value in tests)],
    }


def _reml_table(models: Sequence[LinearModel], data: object) -> dict[str, Sequence[Any]]:
    for model in models:
        model.require("anova beside random terms or smooths", "family")
    has_smooths = any(model.has("smooths") for model in models)
    with _opened(models, data) as table:
        for small, big in pairwise(models):
            _require_comparable(small, big)
            if lacking := unmatched_random_terms(small.design, big.design):
                raise _not_nested(small, big, f"the second lacks some {lacking[0]}")
            if table is None:
                _require_nested_terms(small, big)
            else:
                _restrictions(small, big, table)
    return (deviance_table if has_smooths else likelihood_table)(models)


def _opened(models: Sequence[LinearModel], data: object) -> AbstractContextManager[Table | None]:
    kinds = {name: field.kind for model in models for name, field in model.design.fields.items()}
    return nullcontext() if data is None else as_source(data).open(kinds, kinds)


def _compare(
    small: LinearModel, big: LinearModel, biggest: LinearModel, table: Table | None
) -> tuple[float, float]:
    """Return the statistic and p-value of one step. F's denominator is the biggest fit's."""
    df, contrasts = big.rank - small.rank, None
    if table is None:
        _require_nested_terms(small, big)
    else:
        contrasts = _restrictions(small, big, table)
    if not tests_by_deviance(big):
        if contrasts is None:
            contrasts = _dropped_columns(small, big)
        else:
            require_estimated(big, np.flatnonzero(~big.aliased))
        chi_squared = wald_shares(big, contrasts).sum()
        require_regular(big, chi_squared, contrasts)
        return big.wald.test(chi_squared, df)
    if robust := next((model for model in (small, biggest) if not tests_by_deviance(model)), None):
        raise BetahatError(
            f"{robust.formula!r} has robust errors ({robust.wald.errors}) but {big.formula!r} does "
            "not. Refit them with the same vcov and cluster."
        )
    gain = comparison_deviance(small) - comparison_deviance(big)
    if gain < -1e-7 * np.fmax(small.null_deviance, comparison_deviance(small)):
        raise _not_nested(small, big, "it fits better, so their columns hold other values")
    return biggest.wald.test(as_chi_squared(max(gain, 0.0), biggest), df)


def _require_comparable(small: LinearModel, big: LinearModel) -> None:
    """Refuse two fits that do not model the same responses of the same rows in the same way."""
    ours, theirs = _aspects(small), _aspects(big)
    if small.has("reml") or big.has("reml"):  # which may be tested against a plain fit
        ours["models"], theirs["models"] = small.family.name, big.family.name
    for aspect in [aspect for aspect in ours if aspect in theirs]:
        first, second = ours[aspect], theirs[aspect]
        if first != second:
            raise BetahatError(
                f"The fits have different {aspect}, {first!r} and {second!r}, so anova cannot "
                "compare them. Refit them alike."
            )
    ours_absorbed, theirs_absorbed = (
        {frozenset(factor.columns) for factor in model.design.absorbed} for model in (small, big)
    )
    if ours_absorbed != theirs_absorbed:
        raise BetahatError(
            "anova compares only fits that absorb the same fixed effects. To test a factor, give "
            "it as a term."
        )
    if small.nobs != big.nobs:
        raise DataError(
            f"The fits used different rows: {counted(small.nobs, 'row')} and "
            f"{counted(big.nobs, 'row')}. If one dropped rows with missing values, drop those "
            "from the data and refit both."
        )
    if difference := small.census.difference(big.census):
        raise DataError(f"The fits used different rows: {difference}. Refit both on the same data.")


def _aspects(model: LinearModel) -> dict[str, object]:
    """List what nested fits must share, each under its name in the plural."""
    design = model.design
    aspects = model.assumptions() | {
        "responses": design.response.expr.text,
        "offsets": " + ".join(sorted(expr.text for expr in design.offsets)) or "none",
    }
    if has_classes(model):
        aspects |= {"orders of classes": model.class_order, "positive classes": model.positive}
    return aspects


def _has_constant(model: LinearModel) -> bool:
    return model.design.intercept or bool(model.effects)


def _not_nested(small: LinearModel, big: LinearModel, cause: str) -> BetahatError:
    """Return the refusal for fits that are not nested."""
    return BetahatError(
        f"{small.formula!r} is not nested in {big.formula!r}: {cause}. To choose between fits "
        "that are not nested, compare their AIC or cross-validate."
    )


def _require_nested_terms(small: LinearModel, big: LinearModel) -> None:
    """Refuse unless the formulas alone show that `big` spans `small`."""
    spanned: set[_Atom] = {frozenset()} if _has_constant(big) else set()
    for term in big.design.terms:
        own = _pieces(big.design, term)
        spanned |= own.literal
        if own.margins <= spanned:
            spanned |= own.atoms
    lacking = ["Intercept"] if small.design.intercept and frozenset() not in spanned else []
    for item in small.design.layout.terms:
        own = _pieces(small.design, item.term)
        if not (own.literal <= spanned or own.atoms | own.margins <= spanned):
            lacking.append(item.name)
    if lacking:
        hint = "if its columns span that all the same, pass data="
        raise _not_nested(small, big, f"the second lacks {listing(lacking)} ({hint})")


class _Pieces(NamedTuple):
    """The columns that a term spans, each as the set of parts that it multiplies together.

    A part is a power of a number, or a factor's contrasts. The empty set is the constant.
    """

    literal: set[_Atom]  # just as it is written
    atoms: set[_Atom]  # whatever the way of writing them, provided that `margins` are spanned
    margins: set[_Atom]


def _pieces(design: Encoding, term: Term) -> _Pieces:
    literal: list[list[Hashable]] = []
    atoms, padded = [], []
    for index, full in zip(term.variables, term.full, strict=True):
        variable = design.variables[index]
        parts, shifted = span_of(variable.expr, variable.width, bool(variable.levels))
        constant: list[Hashable] = [None] if variable.levels and full else []
        literal.append([variable.expr.source] if shifted and not constant else parts + constant)
        atoms.append(parts + constant)
        padded.append([*parts, None] if shifted else parts)

    def products(choices: Iterable[list[Hashable]]) -> set[_Atom]:
        return {frozenset(chosen) - {None} for chosen in product(*choices)}

    return _Pieces(products(literal), products(atoms), products(padded) - products(atoms))


def _dropped_columns(small: LinearModel, big: LinearModel) -> Floats:
    """Return the working contrasts that `small` sets to zero, going by the columns' names."""
    plain = partial(_plain, centred=_has_constant(small))
    kept = {plain(small.design.names[column]) for column in small.basis.kept}
    names = big.design.names
    dropped = big.places([j for j in big.basis.kept.tolist() if plain(names[j]) not in kept])
    if len(dropped) != big.rank - small.rank:
        raise BetahatError(
            f"A Wald test needs to know how the columns of {small.formula!r} are made from those "
            f"of {big.formula!r}. Pass data=."
        )
    require_estimated(big, dropped)
    return big.contrasts[dropped]


def _plain(name: str, centred: bool) -> str:
    """Name a polynomial's column whatever its highest degree.

    If constants do not matter, its first column is its variable.
    """
    if centred:
        name = re.sub(r"^poly\(([^,:]+), [^():]*\)\[1\]$", r"\1", name)
    return re.sub(r"poly\(([^,:]+), \d+\)", r"poly(\1)", name)


def _restrictions(small: LinearModel, big: LinearModel, table: Table) -> Floats:
    """Return the contrasts of the working coefficients that `small` sets to zero.

    They are found from the rows, refusing unless the columns of `big` span those of `small`.
    """
    with small.training_rows(table), big.training_rows(table) as own:
        rule = small.design.scorable
        if own.reduce_batches(lambda batch: int((~rule.usable(batch)).sum())):
            raise DataError(
                "The fits dropped different rows for missing values. Drop all those rows from the "
                "data and refit both."
            )
        spanning = big.basis.view(own).reserve(3 * small.basis.rank)
        if big.effects:  # they hold the constant, which the columns then lack
            spanning = spanning.map_blocks(lambda block: block.with_stored([0]))
        combinations, lengths, left = _regress(small, spanning)
    combinations, lengths = combinations[:, : big.basis.rank], lengths[: big.basis.rank]
    if (outside := small.basis.kept[left > tolerances.SPAN_LEFT_OVER]).size:
        names = [small.design.names[column] for column in outside]
        raise _not_nested(small, big, f"the columns of the second do not span {listing(names)}")
    axes = np.linalg.qr((combinations * lengths).T, mode="complete")[0]
    contrasts = np.kron(np.eye(len(big.centred)), axes[:, len(combinations) :].T * lengths)
    return np.pad(contrasts, [(0, 0), (0, big.rank - contrasts.shape[1])])  # cutpoints stay free


def _regress(small: LinearModel, rows: Rows) -> tuple[Floats, Floats, Floats]:
    """Regress a fit's working columns on those of `rows`.

    Return the coefficients, the lengths of the latter, and the share left of each of the former.
    """
    design, basis = small.design, small.basis

    def columns(block: Block) -> tuple[Floats, Floats]:
        weights = times(block.ones, block.total_weight, block.trials)
        assert weights is not None
        return basis.apply(design.encode(block.batch, response=False)).toarray().T, weights

    def products(block: Block) -> tuple[Gram, Floats]:
        values, weights = columns(block)
        return block.gram(weights), block.tdot(values * weights)

    summary, across = rows.reduce(products)
    gram = summary.matrix()
    combinations = across @ orthogonalize(gram).inverse()

    def squares(block: Block) -> tuple[Floats, Floats]:
        values, weights = columns(block)
        return (values - block.dot(combinations)) ** 2 @ weights, values**2 @ weights

    left, whole = rows.reduce(squares)
    return combinations, np.sqrt(gram.diagonal()), left / whole
