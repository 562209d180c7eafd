"""What stands above an anova table: the models, the kind of test and its degrees of freedom."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from betahat.base.display import Summary, number
from betahat.base.errors import listing
from betahat.inference.anova.term_tests import own_tests
from betahat.results.linear_model import LinearModel
from betahat.results.nested_fits import tests_by_deviance
from betahat.vcov.wald import ONLY_ROUNDING

_CHI_SQUARED = "chi-squared, with the degrees of freedom in df"
_TYPES = {
    "sequential": "I (sequential), each term after those above it",
    "II": "II, each term after all that do not contain it",
    "III": "III, each term after all others",
}


def terms_heading(model: LinearModel, kind: str, columns: Mapping[str, Sequence[Any]]) -> Summary:
    """Head the tests of one fit's terms."""
    facts = [("Model", _named(model)), ("Type", _TYPES[kind])]
    facts += _test_facts([model], tests_by_deviance(model), columns)
    notes = [
        f"{columns['term'][row]} has the Anderson-Rubin test, an F on {df} and "
        f"{number(df_denominator)} degrees of freedom."
        for row, (_, df, df_denominator, _) in own_tests(model).items()
    ]
    if model.has("wald") and model.covariance.has_zero_variances:
        rows = zip(columns["term"], columns["df"], columns["statistic"], strict=True)
        terms = {item.name for item in model.design.layout.terms}
        if lost := [term for term, df, value in rows if term in terms and df and np.isnan(value)]:
            notes.append(
                f"No test of {listing(lost)}: the robust variance of some contrast is "
                f"{ONLY_ROUNDING}"
            )
    if model.has("smooths"):
        notes.append("Smooths are kept in every test. Their own tests are approximate.")
    return Summary(_title(model, tests_by_deviance(model)), facts, notes=notes)


def models_heading(models: Sequence[LinearModel], columns: Mapping[str, Sequence[Any]]) -> Summary:
    """Head a comparison of nested fits, given in the order of its rows."""
    biggest = models[-1]
    facts = [(f"Model {row}", _named(model)) for row, model in enumerate(models, 1)]
    title = _title(biggest, tests_by_deviance(biggest))
    if any(model.has("smooths") for model in models):
        title = _title(biggest, True)
        facts += _test_facts([biggest], True, columns)
        facts.append(("Smooths", "counted by effective degrees of freedom, so p is approximate"))
    elif any(model.has("reml") for model in models):
        title = "Likelihood ratio tests"
        facts.append(("Test", f"{_CHI_SQUARED}; each model is fitted by ML"))
    else:
        testers = [biggest] if tests_by_deviance(biggest) else models[1:]
        facts += _test_facts(testers, tests_by_deviance(biggest), columns)
    return Summary(f"{title}: each model against the one above it", facts)


def _named(model: LinearModel) -> str:
    return f"{model.formula} ({model.name})"


def _title(model: LinearModel, by_deviance: bool) -> str:
    if not by_deviance:
        return "Wald tests"
    return "Analysis of variance" if model.is_least_squares else "Analysis of deviance"


def _test_facts(
    testers: Sequence[LinearModel], by_deviance: bool, columns: Mapping[str, Sequence[Any]]
) -> list[tuple[str, str]]:
    """Name the statistic, given the fits whose variance or covariance it is scaled by."""
    walds = [model.wald for model in testers]
    if "df_denominator" in columns:
        method = " (Satterthwaite)" if walds[-1].satterthwaite else ""
        test = f"F, with the degrees of freedom in df and df_denominator{method}"
    elif np.isfinite(walds[-1].df):
        dfs = ", then ".join(number(own.df) for own in walds)
        test = f"F, with {dfs} denominator degrees of freedom"
    else:
        test = f"{'likelihood ratio, ' if by_deviance else ''}{_CHI_SQUARED}"
    errors = dict.fromkeys(own.errors for own in walds if not (by_deviance or own.is_classical))
    return [("Test", test), *([("Errors", ", then ".join(errors))] if errors else [])]
